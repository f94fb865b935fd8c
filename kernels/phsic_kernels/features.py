"""Feature maps: fitted kernels, whose inner products give the kernel."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.encoders.base import Encoder
from phsic_kernels.inputs import Inputs
from phsic_kernels.products import inner_products

Projection = Callable[[Inputs], Tensor]


class FeatureMap(ABC):
    """f, such that k(u, v) is f(u) . f(v). A map never changes once it is made."""

    width: int
    input_width = 1

    @abstractmethod
    def __call__(self, inputs: Inputs) -> Tensor:
        """The (n, width) features, in `inputs.dtype` or wider."""

    @abstractmethod
    def to_state(self) -> dict[str, Any]:
        """What was fitted. The kernel that fitted it restores the map from this."""

    def projection(self, mean: Tensor, matrix: Tensor | None) -> Projection:
        """The function (f(inputs) - mean) @ matrix. None stands for the identity."""
        parts = functools.cache(functools.partial(_split, mean))
        rows = None if matrix is None else by_dtype(matrix.T)

        def project(inputs: Inputs) -> Tensor:
            features = self(inputs)
            rounded, rest = parts(features.dtype)
            moved = features - rounded
            moved = (moved if rest is None else moved.sub_(rest)).to(inputs.dtype)
            return moved if rows is None else inner_products(moved, rows(inputs.dtype))

        return project

    def covering(self, inputs: Inputs) -> Self:
        """This map, with new columns if it needs them for `inputs`. Only `Delta`'s ever does."""
        return self

    def union(self, other: Self) -> Self:
        """A map that serves for both, or an error if their features are not comparable."""
        theirs = other.to_state()
        for name, mine in self.to_state().items():
            if isinstance(mine, Tensor):
                if not torch.equal(mine, theirs[name].to(mine.device)):
                    raise ValueError(
                        "they were fitted on different samples, so their features differ. Fit one "
                        "model, then partial_fit each other shard into its empty_copy(), "
                        "or use phsic fit --like"
                    )
            elif mine != theirs[name]:
                raise ValueError(f"their {name.replace('_', ' ')} is {mine} and {theirs[name]}")
        return self

    def columns_in(self, union: Self, device: torch.device) -> Tensor:
        """Where this map's columns stand among those of a map that grew out of it."""
        return torch.arange(self.width, device=device)


class VectorMap(FeatureMap):
    """A map of vectors of one width, which an encoder makes where the inputs are texts."""

    def __init__(self, encoder: Encoder | None, input_width: int) -> None:
        self.encoder, self.input_width = encoder, input_width

    def to_state(self) -> dict[str, Any]:
        return {"input_width": self.input_width}

    def vectors(self, inputs: Inputs) -> Tensor:
        vectors = inputs.vectors(self.encoder)
        if vectors.shape[1] != self.input_width:
            source = f" from {self.encoder!r}" if self.encoder else ""
            raise ValueError(
                f"{inputs.side} has vectors of width {vectors.shape[1]}, but the model was fitted "
                f"on width {self.input_width}{source}: pass the kind of input that it was fitted on"
            )
        return vectors


def _split(mean: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A mean in `dtype`, and the digits that this drops of a large one."""
    rounded = mean.to(dtype)
    return rounded, None if dtype == mean.dtype else (mean - rounded).to(dtype)


def by_dtype(tensor: Tensor) -> Callable[[torch.dtype], Tensor]:
    """`tensor` in any dtype, contiguous, converted once."""
    return functools.cache(lambda dtype: tensor.to(dtype).contiguous())


class StackedMap(FeatureMap):
    """f = [sqrt(w1) f1, sqrt(w2) f2, ...], the features of w1 k1 + w2 k2 + ..."""

    def __init__(self, weights: Sequence[float], parts: Sequence[FeatureMap]) -> None:
        self.weights, self.parts = list(weights), list(parts)
        self.edges = [0, *itertools.accumulate(part.width for part in parts)]
        self.width = self.edges[-1]
        self.input_width = max(part.input_width for part in parts)

    def __call__(self, inputs: Inputs) -> Tensor:
        blocks = [
            part(inputs) if weight == 1 else part(inputs) * weight**0.5
            for weight, part in zip(self.weights, self.parts, strict=True)
        ]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    def columns_of(self, part: int) -> slice:
        return slice(self.edges[part], self.edges[part + 1])

    def projection(self, mean: Tensor, matrix: Tensor | None) -> Projection:
        """A matrix with rows for only the first parts leaves the others out."""
        if matrix is None:
            return super().projection(mean, None)
        first, *others = (
            part.projection(mean[columns] / weight**0.5, matrix[columns] * weight**0.5)
            for index, (weight, part) in enumerate(zip(self.weights, self.parts, strict=True))
            if (columns := self.columns_of(index)).stop <= len(matrix)
        )
        return lambda inputs: sum((project(inputs) for project in others), first(inputs))

    def to_state(self) -> dict[str, Any]:
        return {"parts": [part.to_state() for part in self.parts]}

    def covering(self, inputs: Inputs) -> Self:
        return type(self)(self.weights, [part.covering(inputs) for part in self.parts])

    def union(self, other: Self) -> Self:
        pairs = zip(self.parts, other.parts, strict=True)
        return type(self)(self.weights, [mine.union(theirs) for mine, theirs in pairs])

    def columns_in(self, union: Self, device: torch.device) -> Tensor:
        parts = zip(self.parts, union.parts, union.edges, strict=False)
        return torch.cat([mine.columns_in(grown, device) + edge for mine, grown, edge in parts])
