"""Choosing landmarks by Cholesky pivoting, and whitening them."""

import torch
from torch import Tensor

from phsic_kernels.maps.landmarks import SimilarityTo
from phsic_kernels.products import inner_products

# Below this share of the largest self-similarity, what is left of a direction is rounding noise.
_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}
_ROUNDS = 8


def greedy_pivots(
    similarity_to: SimilarityTo, sample: Tensor, diagonal: Tensor, rank: int
) -> Tensor:
    """The paper's incomplete Cholesky decomposition: always the row explained worst so far."""
    to_sample = similarity_to(sample)
    residual = diagonal.clone()
    floor = _TOLERANCE[sample.dtype] * diagonal.max()
    factor = sample.new_zeros(min(rank, len(sample)), len(sample))
    pivots: list[int] = []
    for step in range(len(factor)):
        pivot = int(residual.argmax())
        if pivots and residual[pivot] <= floor:
            break
        column = to_sample(sample[pivot, None])[0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / residual[pivot].sqrt()
        residual -= factor[step].square()
        residual[pivot] = 0
        pivots.append(pivot)
    return sample[pivots]


def random_pivots(
    similarity_to: SimilarityTo,
    sample: Tensor,
    diagonal: Tensor,
    rank: int,
    generator: torch.Generator,
) -> Tensor:
    """Randomly pivoted Cholesky in blocks: rows are drawn as far as they are still unexplained."""
    sample, rows = torch.unique(sample, dim=0, return_inverse=True)
    if len(sample) <= rank:
        return sample
    copies = torch.bincount(rows)
    residual = diagonal.new_zeros(len(sample)).scatter_reduce(0, rows, diagonal, "amax")
    floor = _TOLERANCE[sample.dtype] * float(diagonal.max())
    to_sample = similarity_to(sample)
    factor = sample.new_zeros(len(sample), 0)
    chosen: list[Tensor] = []
    for size in map(len, torch.arange(rank, device="cpu").tensor_split(min(_ROUNDS, rank))):
        weights = (residual * copies * (residual > floor)).cpu()
        size = min(size, int(weights.count_nonzero()))
        if not size:
            break
        pivots = torch.multinomial(weights, size, generator=generator).to(sample.device)
        columns = to_sample(sample[pivots]).T - inner_products(factor, factor[pivots])
        new = inner_products(columns, _inverse_root(columns[pivots], floor))
        factor = torch.cat([factor, new], dim=1)
        residual = (residual - new.square().sum(dim=1)).index_fill(0, pivots, 0)
        chosen.append(pivots)
    return sample[torch.cat(chosen)]


def whitening_for(similarity_to: SimilarityTo, landmarks: Tensor) -> Tensor:
    """W with W K W^T = I for the landmarks' Gram matrix K. It has as many rows as K has rank."""
    exact = landmarks.double()
    gram = similarity_to(exact)(exact)
    floor = _TOLERANCE[landmarks.dtype] * float(gram.diagonal().max())
    factor, failed = torch.linalg.cholesky_ex(gram)
    if not failed:
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
        # Several times faster than eigenvalues, and as good while no landmark is redundant.
        if inverse.square().sum(dim=0).max() * floor * 100 < 1:
            return inverse.to(landmarks.dtype).contiguous()
    return _inverse_root(gram, floor).to(landmarks.dtype).contiguous()


def _inverse_root(gram: Tensor, floor: float) -> Tensor:
    values, vectors = torch.linalg.eigh(gram.double())
    kept = values > floor
    root: Tensor = (vectors[:, kept] / values[kept].sqrt()).T
    return root.to(gram.dtype)
