"""The two kernels whose features are the vectors themselves."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.features import VectorMap
from phsic_kernels.inputs import Inputs
from phsic_kernels.kernels.base import VectorKernel


class IdentityMap(VectorMap):
    def __init__(self, encoder: Encoder | None, input_width: int) -> None:
        super().__init__(encoder, input_width)
        self.width = input_width

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.vectors(inputs)


class UnitMap(IdentityMap):
    def __call__(self, inputs: Inputs) -> Tensor:
        vectors = self.vectors(inputs)
        if not inputs.is_text:
            # Given vectors may differ only far down their digits, which float32 would round away.
            vectors = vectors.double()
        lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
        inputs.leave_out(lengths[:, 0] == 0)
        unit: Tensor = vectors / lengths.masked_fill(lengths == 0, 1)
        return unit


class _ExactKernel(VectorKernel):
    _map: ClassVar[type[IdentityMap]]

    def _fit(self, sample: Inputs, seed: int) -> IdentityMap:
        return self._map(self.encoder, sample.vectors(self.encoder).shape[1])

    def _restore(self, state: dict[str, Any]) -> IdentityMap:
        return self._map(self.encoder, whole_number("input_width", state["input_width"]))


class Linear(_ExactKernel):
    """k(u, v) = u . v"""

    _kind = "linear"
    _map = IdentityMap


class Cosine(_ExactKernel):
    """k(u, v) = u . v / (|u| |v|). A zero vector has no direction, and is unscorable."""

    _kind = "cosine"
    _map = UnitMap

    def _fit(self, sample: Inputs, seed: int) -> IdentityMap:
        fitted = super()._fit(sample, seed)
        if fitted.width == 1:
            warnings.warn(
                f"{sample.side} has one number a row, of which Cosine keeps only the sign: "
                "use Linear() or Gaussian() for numbers, or Delta() for labels",
                stacklevel=2,
            )
        return fitted
