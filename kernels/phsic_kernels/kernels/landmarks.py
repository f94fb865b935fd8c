"""Features for any kernel: similarities to a few well-chosen rows, whitened (Nystrom)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.features import Projection, VectorMap, by_dtype
from phsic_kernels.inputs import Inputs
from phsic_kernels.products import inner_products

# Given landmarks, the function from (n, d) vectors to their (n, landmarks) similarities.
SimilarityTo = Callable[[Tensor], Callable[[Tensor], Tensor]]

_BLOCK = 512  # features at a time, which skips most of a triangular whitening's zeros


class LandmarkMap(VectorMap):
    """f(u) = whitening @ k(landmarks, u), where whitening^T whitening inverts their Gram matrix."""

    def __init__(
        self,
        encoder: Encoder | None,
        similarity_to: SimilarityTo,
        landmarks: Tensor,
        whitening: Tensor,
        bandwidth: float | None,
    ) -> None:
        self.landmarks = saved_floats("landmarks", landmarks, None, None)
        self.whitening = saved_floats("whitening", whitening, None, len(landmarks))
        super().__init__(encoder, landmarks.shape[1])
        self.similarity_to, self.bandwidth, self.width = similarity_to, bandwidth, len(whitening)
        self._is_triangular = not self.whitening.triu(1).any()
        self._prepared: dict[torch.dtype, Callable[[Tensor], Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": {}}

    def __call__(self, inputs: Inputs) -> Tensor:
        similarities, whitening = self._similarities(inputs), self.whitening.to(inputs.dtype)
        if not self._is_triangular or self.width < 2 * _BLOCK:
            return inner_products(similarities, whitening)
        blocks = [
            inner_products(
                similarities[:, : at + _BLOCK], whitening[at : at + _BLOCK, : at + _BLOCK]
            )
            for at in range(0, self.width, _BLOCK)
        ]
        return torch.cat(blocks, dim=1)

    def projection(self, mean: Tensor, matrix: Tensor | None) -> Projection:
        # The whitening folds into the matrix, which saves scoring its largest product.
        whitening = self.whitening.double()
        rows = by_dtype(whitening if matrix is None else matrix.T @ whitening)
        bias = by_dtype(-mean if matrix is None else -mean @ matrix)
        return lambda inputs: inner_products(
            self._similarities(inputs), rows(inputs.dtype), bias(inputs.dtype)
        )

    def is_whitened(self) -> bool:
        """Whether the whitening still turns the landmarks' Gram matrix into the identity."""
        landmarks, whitening = self.landmarks.double(), self.whitening[-4:].double()
        lengths = (whitening @ self.similarity_to(landmarks)(landmarks) * whitening).sum(1)
        return bool((lengths - 1).abs().max() <= 0.01)

    def _similarities(self, inputs: Inputs) -> Tensor:
        if inputs.dtype not in self._prepared:
            self._prepared[inputs.dtype] = self.similarity_to(self.landmarks.to(inputs.dtype))
        return self._prepared[inputs.dtype](self.vectors(inputs))

    def to_state(self) -> dict[str, Any]:
        fitted = {"landmarks": self.landmarks, "whitening": self.whitening}
        return super().to_state() | fitted | {"bandwidth": self.bandwidth}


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
