"""What every feature map does."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.encoders.base import Encoder
from phsic_kernels.inputs import Inputs
from phsic_kernels.products import centred, inner_products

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
        if matrix is None:
            return lambda inputs: centred(self(inputs), mean, inputs.dtype)
        rows = by_dtype(matrix.T)
        return lambda inputs: inner_products(
            centred(self(inputs), mean, inputs.dtype), rows(inputs.dtype)
        )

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


def by_dtype(tensor: Tensor) -> Callable[[torch.dtype], Tensor]:
    """`tensor` in any dtype, contiguous, converted once."""
    return functools.cache(lambda dtype: tensor.to(dtype).contiguous())
