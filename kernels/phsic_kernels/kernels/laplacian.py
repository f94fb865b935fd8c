"""The Laplacian kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from phsic_kernels.kernels.stationary import StationaryKernel


class Laplacian(StationaryKernel):
    """k(u, v) = exp(-|u - v|_1 / bandwidth). It has the arguments of `Gaussian`."""

    _kind = "laplacian"
    _norm = 1

    def _similarity_to(self, landmarks: Tensor, bandwidth: float) -> Callable[[Tensor], Tensor]:
        return lambda vectors: (torch.cdist(vectors, landmarks, p=1) / -bandwidth).exp()

    def _frequencies(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        return empty.cauchy_(generator=generator)
