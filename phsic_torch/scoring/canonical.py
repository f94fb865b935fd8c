"""Regularised canonical correlation analysis from covariances."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from phsic_kernels.products import inner_products

_USUAL_RANK = 256
_STRONG = 0.25  # correlations above this are kept even beyond the usual rank
_NEGLIGIBLE = 1e-6
_HIGHEST = 1 - 1e-6  # at 1, as when x is y and the ridge is tiny, the PMI is infinite
EXACT_WIDTH = 768
OVERSAMPLING, _ITERATIONS = 64, 4


class Canonical(NamedTuple):
    """a = centred f @ x and b = centred g @ y have the diagonal covariance `correlations`."""

    x: Tensor
    y: Tensor
    correlations: Tensor

    def pmi_terms(self) -> tuple[Tensor, Tensor, float]:
        """The Gaussian PMI in bits is sum(gains a b + penalties (a^2 + b^2)) + information."""
        s = self.correlations
        gains = s / (1 - s**2) / math.log(2)
        return gains, -s * gains / 2, -float(torch.log2(1 - s**2).sum()) / 2


def canonical_directions(
    xx: Tensor, yy: Tensor, xy: Tensor, rank: int | None, seed: int
) -> Canonical:
    """From covariances that already hold their ridges. `rank=None` leaves it to the spectrum."""
    # Any square root whitens equally well, and Cholesky's is the cheapest.
    root_x, root_y = cholesky(xx), cholesky(yy)
    whitened = torch.linalg.solve_triangular(root_x, xy, upper=False)
    whitened = torch.linalg.solve_triangular(root_y.T, whitened, upper=True, left=False)
    left, right, values = to_rank(lambda k: leading_svd(whitened, k, seed), rank, min(xy.shape))
    return Canonical(
        torch.linalg.solve_triangular(root_x.T, left, upper=True),
        torch.linalg.solve_triangular(root_y.T, right, upper=True),
        values,
    )


def to_rank(
    leading: Callable[[int], tuple[Tensor, Tensor, Tensor]], rank: int | None, most: int
) -> Canonical:
    """The singular triples to keep, from a function that gives at least so many of the `most`."""
    wanted = rank or _USUAL_RANK
    left, values, right = leading(wanted)
    while rank is None and len(values) < most and values[-1] > _STRONG:
        wanted *= 2
        left, values, right = leading(wanted)
    if rank is None:
        usual = min(_USUAL_RANK, int((values > _NEGLIGIBLE).sum()))
        rank = max(1, usual, int((values > _STRONG).sum()))
    return Canonical(left[:, :rank], right[:, :rank], values[:rank].clamp(max=_HIGHEST))


def cholesky(covariance: Tensor) -> Tensor:
    """Rounding can leave a singular covariance slightly negative; then its diagonal is raised."""
    root, failed = torch.linalg.cholesky_ex(covariance)
    lift = 1e-7 * float(covariance.diagonal().abs().max()) or 1.0
    if not math.isfinite(lift):
        raise ValueError("the vectors are too large to multiply: scale them down")
    while failed:
        covariance.diagonal().add_(lift)
        root, failed = torch.linalg.cholesky_ex(covariance)
        lift *= 10
    result: Tensor = root
    return result


def leading_svd(matrix: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """At least `count` singular triples, by subspace iteration where the matrix is large."""
    size = count + OVERSAMPLING
    if min(matrix.shape) <= max(EXACT_WIDTH, 2 * size):
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return left, values, right.T
    generator = torch.Generator().manual_seed(seed)
    basis = torch.randn(len(matrix), size, generator=generator, device="cpu").to(matrix.device)
    forward, backward = matrix.float().contiguous(), matrix.T.float().contiguous()
    for _ in range(_ITERATIONS):
        for step in (backward, forward):
            basis = torch.linalg.qr(inner_products(step, basis.T)).Q
    basis = torch.linalg.qr(basis.to(matrix.dtype)).Q
    right, values, small = torch.linalg.svd(matrix.T @ basis, full_matrices=False)
    return basis @ small.T[:, :count], values[:count], right[:, :count]
