"""Maps with a closed form: the vectors themselves, unit vectors, and random Fourier features."""

from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.inputs import Inputs
from phsic_kernels.maps.base import VectorMap
from phsic_kernels.products import inner_products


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


class FourierMap(VectorMap):
    """f(u) = sqrt(2 / width) cos(frequencies @ u + phases), after Rahimi and Recht (2007)."""

    def __init__(self, encoder: Encoder | None, frequencies: Tensor, phases: Tensor) -> None:
        self.frequencies = saved_floats("frequencies", frequencies, None, None).double()
        self.phases = saved_floats("phases", phases, len(frequencies)).double()
        super().__init__(encoder, frequencies.shape[1])
        self.width = len(frequencies)

    def __call__(self, inputs: Inputs) -> Tensor:
        # In float64: no sample says where the data lies, and far from 0 float32 loses the phase.
        angles = inner_products(self.vectors(inputs).double(), self.frequencies, self.phases)
        features: Tensor = angles.cos() * (2 / self.width) ** 0.5
        return features

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"frequencies": self.frequencies, "phases": self.phases}
