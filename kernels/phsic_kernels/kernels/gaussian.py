"""The Gaussian kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from phsic_kernels.kernels.stationary import StationaryKernel
from phsic_kernels.products import inner_products

_LEAST_EXPONENT = -40.0  # further down, products become subnormal numbers, which are very slow


class Gaussian(StationaryKernel):
    """k(u, v) = exp(-|u - v|^2 / (2 bandwidth^2)).

    `bandwidth` is a number, "median", "scott" or "silverman", times `bandwidth_scale`.
    `rank` is the most features. `method` is "landmarks", "icd" (the paper's) or "fourier".
    """

    _kind = "gaussian"
    _norm = 2

    def _similarity_to(self, landmarks: Tensor, bandwidth: float) -> Callable[[Tensor], Tensor]:
        # Expanding the square gives one matrix product, accurate only near the origin.
        centre = landmarks.mean(dim=0)
        moved = landmarks - centre
        scale = bandwidth**-2
        weights, bias = moved * scale, moved.square().sum(dim=1) * (-scale / 2)

        def similarity(vectors: Tensor) -> Tensor:
            near = vectors - centre
            exponents = inner_products(near, weights, bias)
            exponents.sub_(torch.linalg.vecdot(near, near)[:, None], alpha=scale / 2)
            return exponents.clamp_(_LEAST_EXPONENT, 0).exp_()

        return similarity

    def _frequencies(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        return empty.normal_(generator=generator)

    def _refined(self, landmarks: Tensor, vectors: Tensor) -> Tensor:
        """One step of k-means: the centre of a few rows explains more than any one of them."""
        centre = landmarks.mean(dim=0)
        moved, rows = landmarks - centre, vectors - centre
        nearest = inner_products(rows, moved, -moved.square().sum(dim=1) / 2).argmax(dim=1)
        shifts = torch.zeros_like(moved).index_add_(0, nearest, vectors - landmarks[nearest])
        counts = torch.bincount(nearest, minlength=len(landmarks)).clamp(min=1)
        return landmarks + shifts / counts[:, None]
