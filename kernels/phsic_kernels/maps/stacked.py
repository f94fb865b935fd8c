"""Several maps side by side, which adds their kernels."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.inputs import Inputs
from phsic_kernels.maps.base import FeatureMap, Projection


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
