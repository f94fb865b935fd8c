"""What every encoder does, and a function as an encoder."""

import math
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import regex
import torch
from torch import Tensor

from phsic_kernels.devices import CPU, in_plain_mode
from phsic_kernels.subclasses import Given, Pluggable

Side = Literal["x", "y"]

# Saved models hold what their encoders made of these, to tell if they have changed since.
PROBE_TEXTS = [
    "The quick answer is yes, and we can talk about it at 9 in the café.",
    "Was ist das? Je ne sais pas. No lo sé. Я не знаю. 我不知道。 a b c 1 2 3",
]
CLASS_PROBE_TEXTS = [*PROBE_TEXTS, "Oh, no! I'm NOT going; are you?", "hello"]
_PROJECTIONS = 16
_MANY_MARKS = regex.compile(r"[^\P{M}\u034f]{30}(?=[^\P{M}\u034f])")


class Encoded(NamedTuple):
    vectors: Tensor  # float32, with zeros where a text is not usable
    usable: Tensor
    truncated: int = 0


@dataclass
class _Request:
    """What `encode(texts)` has no argument for, on its way through a user's `encode` to ours."""

    side: Side
    device: torch.device
    truncated: int = 0


_request: ContextVar[_Request] = ContextVar("request")


class Encoder(Pluggable):
    """Turns texts into vectors. Subclass it and write `encode` to make your own.

    A subclass works wherever ours do. It may have any `__init__`. `save` stores its attributes,
    and `load` finds the class again by name in a program that has defined it.

    Example:
        >>> from phsic_torch import PHSIC, Encoder, Gaussian, read_pairs, sample_path
        >>> class Shape(Encoder):
        ...     def encode(self, texts):
        ...         return [[len(text) / 10, "?" in text] for text in texts]
        >>> Shape()(["Is it you?", "It is", ""]).tolist()
        [[1.0, 1.0], [0.5, 0.0], [0.0, 0.0]]
        >>> model = PHSIC(Gaussian(Shape(), rank=20)).fit(read_pairs(sample_path()))
    """

    _role = "encoder"
    _kind = "encoder"
    _method_to_write = "encode"
    _shortcuts = ("encode_side", "_source", "_select", "with_inner_layer")
    _last_width = 0

    @abstractmethod
    def encode(self, texts: list[str]) -> Any:
        """Turn texts into vectors: the one method that a subclass writes.

        Args:
            texts: A list of one or more texts, none blank, with their accents composed (NFC).

        Returns:
            One row for each text, always of the same width: a tensor, an array, a sparse matrix
            or a list of lists. A row depends on its text alone. All zeros means unscorable.
        """

    @in_plain_mode
    def __call__(self, texts: str | Iterable[str], side: Side = "x") -> Tensor:
        """Encode texts as a model would, blank ones included.

        Args:
            texts: One text, or any number of them.
            side: "x" or "y". It chooses the prompt of a sentence model.

        Returns:
            A float32 tensor on the CPU, one row a text. A text with nothing to encode gets zeros.
        """
        listed = [texts] if isinstance(texts, str) else list(texts)
        return self._select(self.encode_side(listed, side, CPU).vectors)

    def encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        """What a model calls: the texts' vectors, and which of them are usable.

        Args:
            texts: Any texts, blank ones included.
            side: "x" or "y".
            device: Where the vectors are wanted.
        """
        rows = [row for row, text in enumerate(texts) if not is_blank(text)]
        token = _request.set(request := _Request(side, device))
        try:
            if rows:
                vectors = _checked_vectors(self, composed(texts[row] for row in rows)).to(device)
            else:
                width = self._last_width or _checked_vectors(self, list(PROBE_TEXTS)).shape[1]
                vectors = torch.zeros(0, width, dtype=torch.float32, device=device)
        finally:
            _request.reset(token)
        vars(self)["_last_width"] = vectors.shape[1]  # past the guard of a frozen dataclass
        if len(rows) < len(texts):
            places = torch.tensor(rows, dtype=torch.long, device=device)
            zeros = vectors.new_zeros(len(texts), vectors.shape[1])
            vectors = zeros.index_copy_(0, places, vectors)
        return Encoded(vectors, vectors.any(dim=1), request.truncated)

    @in_plain_mode
    def _encode_as(self, ours: Any, texts: list[str]) -> Tensor:
        """The `encode` of the class `ours`, whose shortcuts a user's subclass does not have."""
        if isinstance(texts, str):
            raise TypeError(f"texts must be a list of texts, got the one text {texts[:60]!r}")
        request = _request.get(_Request("x", CPU))
        encoded = ours.encode_side(self, list(texts), request.side, request.device)
        request.truncated += encoded.truncated
        vectors: Tensor = ours._select(self, encoded.vectors)
        return vectors.cpu()

    def _probed(self) -> Tensor:
        return _checked_vectors(self, list(CLASS_PROBE_TEXTS)).cpu()

    def same_as(self, other: "Encoder") -> bool:
        return type(self) is type(other) and self.to_state() == other.to_state()

    @property
    def _source(self) -> object:
        """Encoders with one source share an `encode_side`, and each `_select`s its columns."""
        return id(self)

    def _select(self, vectors: Tensor) -> Tensor:
        return vectors

    def with_inner_layer(self, inner_layer: bool) -> Self:
        """This encoder with or without its model's inner layer, where it has one to offer.

        Args:
            inner_layer: Whether to append it.
        """
        return self


class FunctionEncoder(Encoder):
    """Wraps a callable from a list of texts to (n, d) vectors. All zeros means unscorable."""

    _kind = "function"

    def __init__(self, function: Callable[[list[str]], Any]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return name_of(self.function)

    def encode(self, texts: list[str]) -> Any:
        return self.function(texts)

    @cached_property
    def _probe(self) -> list[float] | None:
        try:
            return probe_values(_checked_vectors(self, list(PROBE_TEXTS)))
        except Exception:  # it knows only its own texts, so it cannot be checked
            return None

    def _matches(self, probe: list[float] | None) -> bool:
        return probe is None or self._probe is None or probes_agree(self._probe, probe)

    def to_state(self) -> dict[str, Any]:
        return {"kind": self._kind, "name": repr(self), "probe": self._probe}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        if not callable(given.encoder):
            raise ValueError(hand_back("encoder", state["name"]))
        encoder = cls(given.encoder)
        if not encoder._matches(state["probe"]):
            raise ValueError(
                f"the encoder given does not behave like {state['name']}, with which it was fitted"
            )
        return encoder

    def same_as(self, other: Encoder) -> bool:
        return isinstance(other, FunctionEncoder) and (
            self.function is other.function
            or (repr(self) == repr(other) and self._matches(other._probe))
        )


def _checked_vectors(encoder: Encoder, texts: list[str]) -> Tensor:
    output = encoder.encode(texts)
    if not isinstance(output, Tensor):
        dense = output.toarray() if hasattr(output, "toarray") else output
        try:
            output = torch.from_numpy(np.array(dense, dtype=np.float32))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the encoder {encoder!r} must return rows of numbers, all of one width: {error}"
            ) from error
    vectors: Tensor = output.detach().float().clone()
    if vectors.ndim != 2 or len(vectors) != len(texts):
        raise ValueError(
            f"the encoder {encoder!r} must return one vector per text: for {len(texts)} texts "
            f"it returned shape {tuple(vectors.shape)}"
        )
    bad = (~vectors.isfinite().all(dim=1)).nonzero()
    if len(bad):
        raise ValueError(
            f"the encoder {encoder!r} returned a NaN or an infinite value for "
            f"{texts[int(bad[0])][:60]!r}: return zeros for a text that cannot be encoded"
        )
    return vectors


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def hand_back(argument: str, name: str) -> str:
    return (
        f"it was fitted with your own function {name}, which a file cannot hold: "
        f"pass it as load(..., {argument}={name})"
    )


def composed(texts: Iterable[str]) -> list[str]:
    """The texts in Unicode's composed form, so that both spellings of an accent are one.

    Composing sorts each run of marks in quadratic time. So a run is broken after 30 by a grapheme
    joiner, as in Unicode's stream-safe format.
    """
    safe = (text if text.isascii() else _MANY_MARKS.sub("\\g<0>\u034f", text) for text in texts)
    return [unicodedata.normalize("NFC", text) for text in safe]


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def probe_values(output: Tensor) -> list[float]:
    """A few numbers that stand for an output: its size, its length and some fixed projections."""
    flat = output.detach().flatten().double().cpu()
    places = torch.arange(len(flat), dtype=torch.float64, device="cpu")
    projections = [float(flat @ torch.cos(places * (step + 1))) for step in range(_PROJECTIONS)]
    return [float(len(flat)), float(flat.norm()), *projections]


def probes_agree(first: list[float], second: list[float]) -> bool:
    """Equal, but for the rounding that differs between machines."""
    tolerance = 0.01 * max(first[1], second[1])
    return first[0] == second[0] and all(
        math.isclose(a, b, abs_tol=tolerance) for a, b in zip(first, second, strict=False)
    )
