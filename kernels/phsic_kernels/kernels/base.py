"""What every kernel does, and weighted sums of kernels."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from phsic_kernels.checks import positive_number
from phsic_kernels.encoders.base import Encoder, FunctionEncoder
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.encoders.sentence import (
    SentenceEncoder,
    default_encoder,
    is_sentence_transformer,
)
from phsic_kernels.features import FeatureMap, StackedMap
from phsic_kernels.inputs import Inputs

EncoderLike = Encoder | Callable[[list[str]], Any] | str | os.PathLike[str]


def as_encoder(encoder: EncoderLike) -> Encoder:
    if isinstance(encoder, Encoder):
        return encoder
    name = encoder if isinstance(encoder, str) else ""
    if name == "hashed":
        return HashedNgrams()
    if name in ("linear", "cosine", "gaussian", "laplacian", "delta"):
        raise ValueError(f"a string names a sentence model: for the kernel, pass {name.title()}()")
    if isinstance(encoder, str | os.PathLike) or is_sentence_transformer(encoder):
        return SentenceEncoder(encoder)
    if callable(encoder) and not isinstance(encoder, type):
        return FunctionEncoder(encoder)
    raise TypeError(
        "encoder must be an encoder such as HashedNgrams(), a model's name, or a function from "
        f"texts to vectors, got {encoder!r}"
    )


class Kernel(ABC):
    """A measure of similarity. Kernels combine as `Gaussian() + 0.4 * Cosine(HashedNgrams())`."""

    _kind: ClassVar[str]
    _grows = False  # whether its map must first be shown every training value
    encoder: Encoder | None = None

    def __add__(self, other: "Kernel") -> "Kernel":
        if not isinstance(other, Kernel):
            return NotImplemented
        return WeightedSum([*self._terms(), *other._terms()])

    def __mul__(self, weight: float) -> "Kernel":
        factor = positive_number("a kernel's weight", weight)
        return WeightedSum([(factor * old, kernel) for old, kernel in self._terms()])

    __rmul__ = __mul__

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._settings().items()]
        arguments = [repr(self.encoder), *settings] if self.encoder else settings
        return f"{type(self).__name__}({', '.join(arguments)})"

    @abstractmethod
    def _fit(self, sample: Inputs, seed: int) -> FeatureMap:
        """The map for data like `sample`, whose rows are in random order."""

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> FeatureMap:
        """The map whose `to_state()` gave `state`."""

    def _sample_size(self) -> int:
        """How many rows `_fit` should see. With 0, any row will do, for its width."""
        return 0

    def _settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, as JSON values."""
        return {}

    def _terms(self) -> list[tuple[float, "Kernel"]]:
        return [(1.0, self)]

    def _for_text(self) -> Self:
        """This kernel, with the default encoder wherever it needs one and has none."""
        return self

    def _to_state(self) -> dict[str, Any]:
        encoder = self.encoder._to_state() if self.encoder else None
        return {"kind": self._kind, "encoder": encoder, "settings": self._settings()}

    def _same_as(self, other: "Kernel") -> bool:
        if type(self) is not type(other) or self._settings() != other._settings():
            return False
        if self.encoder and other.encoder:
            return self.encoder._same_as(other.encoder)
        return self.encoder is other.encoder


class VectorKernel(Kernel):
    """A kernel on vectors. Texts go through `encoder`, by default a small sentence model."""

    def __init__(self, encoder: EncoderLike | None = None) -> None:
        self.encoder = None if encoder is None else as_encoder(encoder)

    def _for_text(self) -> Self:
        kernel = copy.copy(self)
        kernel.encoder = self.encoder or default_encoder()
        return kernel


class WeightedSum(Kernel):
    """k = w1 k1 + w2 k2 + ..., as `+` and `*` make it."""

    _kind = "sum"

    def __init__(self, terms: Sequence[tuple[float, Kernel]]) -> None:
        if not terms:
            raise ValueError("a sum needs at least one kernel")
        self.weights = [positive_number("a kernel's weight", weight) for weight, _ in terms]
        self.kernels = [kernel for _, kernel in terms]
        self._grows = any(kernel._grows for kernel in self.kernels)

    def __repr__(self) -> str:
        return " + ".join(repr(k) if w == 1 else f"{w:g} * {k!r}" for w, k in self._terms())

    def _terms(self) -> list[tuple[float, Kernel]]:
        return list(zip(self.weights, self.kernels, strict=True))

    def _fit(self, sample: Inputs, seed: int) -> StackedMap:
        parts = [kernel._fit(sample, seed + index) for index, kernel in enumerate(self.kernels)]
        return StackedMap(self.weights, parts)

    def _restore(self, state: dict[str, Any]) -> StackedMap:
        parts = zip(self.kernels, state["parts"], strict=True)
        return StackedMap(self.weights, [kernel._restore(part) for kernel, part in parts])

    def _sample_size(self) -> int:
        return max(kernel._sample_size() for kernel in self.kernels)

    def _for_text(self) -> Self:
        return type(self)([(weight, kernel._for_text()) for weight, kernel in self._terms()])

    def _to_state(self) -> dict[str, Any]:
        return {"kind": self._kind, "terms": [[w, k._to_state()] for w, k in self._terms()]}

    def _same_as(self, other: Kernel) -> bool:
        return (
            isinstance(other, WeightedSum)
            and self.weights == other.weights
            and all(a._same_as(b) for a, b in zip(self.kernels, other.kernels, strict=True))
        )
