"""What every encoder does, and a function as an encoder."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.probe import PROBE_TEXTS, probe_values, probes_agree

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


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


class FunctionEncoder(Encoder):
    """Wraps a callable from a list of texts to (n, d) vectors. All zeros means unscorable."""

    def __init__(self, function: Callable[[list[str]], Any]) -> None:
        self.function = function
        self._width = 0

    def __repr__(self) -> str:
        return name_of(self.function)

    def _encode(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        rows = [row for row, text in enumerate(texts) if not is_blank(text)]
        if rows:
            vectors = self._call(composed(texts[row] for row in rows)).to(device)
        else:
            vectors = torch.zeros(
                0, self._width or self._call(list(PROBE_TEXTS)).shape[1], device=device
            )
        vectors = spread_rows(vectors, rows, len(texts))
        return Encoded(vectors, vectors.any(dim=1))

    def _call(self, texts: list[str]) -> Tensor:
        output = self.function(texts)
        if not isinstance(output, Tensor):
            dense = output.toarray() if hasattr(output, "toarray") else output
            output = torch.from_numpy(np.array(dense, dtype=np.float32))
        vectors: Tensor = output.detach().float().clone()
        if vectors.ndim != 2 or len(vectors) != len(texts):
            raise ValueError(
                f"the encoder {self!r} must return one vector per text: for {len(texts)} texts "
                f"it returned shape {tuple(vectors.shape)}"
            )
        bad = (~vectors.isfinite().all(dim=1)).nonzero()
        if len(bad):
            raise ValueError(
                f"the encoder {self!r} returned a NaN or an infinite value for "
                f"{texts[int(bad[0])][:60]!r}: return zeros for a text that cannot be encoded"
            )
        self._width = vectors.shape[1]
        return vectors

    @cached_property
    def _probe(self) -> list[float] | None:
        try:
            return probe_values(self._call(list(PROBE_TEXTS)))
        except Exception:  # it knows only its own texts, so it cannot be checked
            return None

    def _matches(self, probe: list[float] | None) -> bool:
        return probe is None or self._probe is None or probes_agree(self._probe, probe)

    def _to_state(self) -> dict[str, Any]:
        return {"kind": "function", "name": repr(self), "probe": self._probe}

    def _same_as(self, other: Encoder) -> bool:
        return isinstance(other, FunctionEncoder) and (
            self.function is other.function
            or (repr(self) == repr(other) and self._matches(other._probe))
        )
