"""What the kernels of a distance share: a bandwidth, and random Fourier features."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from phsic_kernels.checks import one_of, positive_number, saved_floats
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.features import FeatureMap, VectorMap
from phsic_kernels.inputs import Inputs
from phsic_kernels.kernels.base import DEFAULT_RANK, EncoderLike, Kernel
from phsic_kernels.kernels.landmarks import SimilarityTo
from phsic_kernels.kernels.spread import deviation, median_distance
from phsic_kernels.products import inner_products


class StationaryKernel(Kernel):
    """A kernel that falls with the distance between two vectors."""

    _kind = "stationary"
    _methods = ("landmarks", "icd", "fourier")
    _norm: ClassVar[int]

    bandwidth: float | str = "median"
    bandwidth_scale: float = 1.0

    def __init__(
        self,
        encoder: EncoderLike | None = None,
        *,
        bandwidth: float | str = "median",
        bandwidth_scale: float = 1.0,
        rank: int = DEFAULT_RANK,
        method: str = "landmarks",
    ) -> None:
        super().__init__(encoder, rank=rank, method=method)
        self.bandwidth_scale = positive_number("bandwidth_scale", bandwidth_scale)
        self.bandwidth = (
            one_of("bandwidth, if not a number,", bandwidth, ("median", "scott", "silverman"))
            if isinstance(bandwidth, str)
            else positive_number("bandwidth", bandwidth)
        )

    @abstractmethod
    def _frequencies(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        """Fill `empty` with draws from the kernel's Fourier transform at bandwidth 1."""

    def _settings(self) -> dict[str, Any]:
        scale = {} if self.bandwidth_scale == 1 else {"bandwidth_scale": self.bandwidth_scale}
        return {"bandwidth": self.bandwidth, **scale, **super()._settings()}

    def _sample_size(self) -> int:
        needs_none = self.method == "fourier" and not isinstance(self.bandwidth, str)
        return 0 if needs_none else super()._sample_size()

    def _diagonal(self, similarity_to: SimilarityTo, vectors: Tensor) -> Tensor:
        return vectors.new_ones(len(vectors))

    def _bandwidth_for(self, vectors: Tensor) -> float:
        bandwidth = self.bandwidth_scale * self._unscaled_bandwidth(vectors)
        limits = torch.finfo(torch.promote_types(vectors.dtype, torch.float32))
        if not limits.tiny < bandwidth < limits.max:
            raise ValueError(
                f"a bandwidth of {bandwidth:.3g} is beyond what {limits.dtype} holds: "
                "rescale the vectors, or use float64"
            )
        return bandwidth

    def _unscaled_bandwidth(self, vectors: Tensor) -> float:
        if not isinstance(self.bandwidth, str):
            return self.bandwidth
        if self.bandwidth == "median":
            return median_distance(vectors, self._norm)
        count, width = vectors.shape
        # The rules scale each coordinate's spread; the norm turns those into one distance.
        spread = deviation(vectors, self._norm)
        effective = count if self.bandwidth == "scott" else count * (width + 2) / 4
        return float(spread * effective ** (-1 / (width + 4))) or 1.0

    def _fit(self, sample: Inputs, seed: int) -> FeatureMap:
        if self.method != "fourier":
            return super()._fit(sample, seed)
        needs_rows = self._sample_size() > 0
        vectors = self._usable_vectors(sample) if needs_rows else sample.vectors(self.encoder)
        # Drawn on the CPU, so that a seed gives the same features on every device.
        generator = torch.Generator().manual_seed(seed)
        empty = torch.empty(self.rank, vectors.shape[1], dtype=torch.float64, device="cpu")
        frequencies = self._frequencies(empty, generator) / self._bandwidth_for(vectors)
        phases = empty.new_empty(self.rank).uniform_(0, 2 * math.pi, generator=generator)
        return FourierMap(self.encoder, frequencies.to(sample.device), phases.to(sample.device))

    def _restore(self, state: dict[str, Any]) -> FeatureMap:
        if self.method != "fourier":
            return super()._restore(state)
        return FourierMap(self.encoder, state["frequencies"], state["phases"])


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
