"""What every encoder does."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Side = Literal["x", "y"]


class Encoded(NamedTuple):
    vectors: Tensor  # float32, with zeros where a text is not usable
    usable: Tensor
    truncated: int = 0


class Encoder(ABC):
    """Turns texts into vectors."""

    def __call__(self, texts: str | Iterable[str], side: Side = "x") -> Tensor:
        """One row per text, on the CPU. A text with nothing to encode gets zeros."""
        listed = [texts] if isinstance(texts, str) else list(texts)
        return self._select(self._encode(listed, side, torch.device("cpu")).vectors)

    @abstractmethod
    def _encode(self, texts: list[str], side: Side, device: torch.device) -> Encoded: ...

    @abstractmethod
    def _to_state(self) -> dict[str, Any]:
        """Plain JSON values: the kind, the settings, and what tells if the encoder has changed."""

    def _same_as(self, other: "Encoder") -> bool:
        return self._to_state() == other._to_state()

    @property
    def _source(self) -> object:
        """Encoders with one source share a call of `_encode`, and each `_select`s its columns."""
        return self

    def _select(self, vectors: Tensor) -> Tensor:
        return vectors


def composed(texts: Iterable[str]) -> list[str]:
    """The texts in Unicode's composed form, so that both spellings of an accent are one."""
    return [unicodedata.normalize("NFC", text) for text in texts]


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def spread_rows(vectors: Tensor, rows: list[int], count: int) -> Tensor:
    """`count` rows of zeros, with `vectors` put in at `rows`."""
    if len(rows) == count:
        return vectors
    spread = vectors.new_zeros(count, vectors.shape[1])
    spread[torch.tensor(rows, dtype=torch.long, device=vectors.device)] = vectors
    return spread
