"""Canonical directions from Gram matrices, for many fits on fewer pairs than there are features.

With X the centred features, K = X X^T and r = n ridge, R = K (K + r)^-1 smooths a vector of one
number a pair. The squared correlations are the eigenvalues of R_x R_y, and a direction is X^T
times such a vector. The fits share K, and none makes a covariance.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from phsic_kernels.encoders.base import Side
from phsic_kernels.products import inner_products
from phsic_torch.scoring.canonical import (
    EXACT_WIDTH,
    OVERSAMPLING,
    cholesky,
    to_rank,
)
from phsic_torch.scoring.intake import BOUNDED
from phsic_torch.scoring.space import SIDES, Role, Space

_MOST_PAIRS = 4096
_BLOCK = 384
_ITERATIONS = 2
_NOISE = 1e-6  # of a squared correlation, in float32


class FewPairs:
    """The features of all the pairs, about their mean, and their Gram matrix for each kernel."""

    def __init__(self, space: Space, features: dict[str, Tensor]) -> None:
        self.space = space
        self.means = {side: rows.double().mean(dim=0) for side, rows in features.items()}
        self.rows = {s: (f - self.means[s].to(f.dtype)).float() for s, f in features.items()}
        self._grams: dict[tuple[Side, int], Tensor] = {}

    @staticmethod
    def suits(space: Space, count: int) -> bool:
        """Narrow features are solved exactly, and quickly, from their covariances."""
        width = min(space.kernel_width(side) for side in SIDES)
        return width > EXACT_WIDTH and count <= min(1.25 * width, _MOST_PAIRS)

    def is_well_scaled(self) -> bool:
        """Whether float32 will do, as it does under any kernel that ends at 1."""
        lengths = (torch.linalg.vector_norm(rows, dim=1) for rows in self.rows.values())
        return all(len(each) and each.median() > 0.01 and each.max() < BOUNDED for each in lengths)

    def gram(self, side: Side, role: Role) -> Tensor:
        key = side, self.space.recipes[side].places[role]
        if key not in self._grams:
            rows = self.rows[side][:, self.space.columns(side, role)]
            self._grams[key] = _gram(rows)
        return self._grams[key]

    @cached_property
    def crossed(self) -> Tensor:
        """X Y^T, of the features for the plain cosine."""
        x, y = (self.rows[side][:, self.space.columns(side, "cosine")] for side in SIDES)
        return x @ y.T


class Subset:
    """One side of the pairs that one fit learns from."""

    def __init__(self, pairs: FewPairs, side: Side, places: Tensor) -> None:
        self._pairs, self._side, self._places = pairs, side, places
        self.rows = pairs.rows[side].index_select(0, places)
        shift = self.rows.mean(dim=0)
        self.rows -= shift
        self.mean = pairs.means[side] + shift
        self._grams: dict[int, Tensor] = {}

    def gram(self, role: Role) -> Tensor:
        """About the mean of these pairs."""
        key = self._pairs.space.recipes[self._side].places[role]
        if key not in self._grams:
            self._grams[key] = self._part_of(self._pairs.gram(self._side, role))
        return self._grams[key]

    def crossed(self) -> Tensor:
        return self._part_of(self._pairs.crossed)

    def _part_of(self, products: Tensor) -> Tensor:
        part = products.index_select(0, self._places)
        part = part.gather(1, self._places.expand(len(part), -1))
        part -= part.mean(dim=0)
        return part.sub_(part.mean(dim=1, keepdim=True))

    def variance(self, role: Role) -> float:
        """The total over one kernel's features."""
        return float(self.gram(role).diagonal().mean())


class Smoother:
    """R for one side, whose kernel on words has `lexical_weight`, if it has one."""

    def __init__(self, subset: Subset, ridge: float, lexical_weight: float | None) -> None:
        self._subset, self._weight = subset, lexical_weight
        self.penalty = ridge * len(subset.rows)

    @cached_property
    def _root(self) -> Tensor:
        gram = self._subset.gram("main").clone()
        if self._weight is not None:
            gram.add_(self._subset.gram("lexical"), alpha=self._weight)
        gram.diagonal().add_(self.penalty)
        return cholesky(gram.T)  # the same matrix, laid out as LAPACK wants it

    def __len__(self) -> int:
        return len(self._subset.rows)

    def solved(self, vectors: Tensor) -> Tensor:
        """(K + r)^-1 vectors."""
        half = torch.linalg.solve_triangular(self._root, vectors, upper=False)
        whole: Tensor = torch.linalg.solve_triangular(self._root.T, half, upper=True)
        return whole

    def __call__(self, vectors: Tensor, solved: Tensor | None = None) -> Tensor:
        return vectors.sub(self.solved(vectors) if solved is None else solved, alpha=self.penalty)


class Found(NamedTuple):
    """One side's directions, as coefficients of the pairs, and the pairs' values along them."""

    coefficients: Tensor
    variates: Tensor


def canonical_coefficients(
    x: Smoother, y: Smoother, rank: int | None, seed: int
) -> tuple[Found, Found, Tensor]:
    """The directions of both sides, and their correlations."""

    def leading(count: int) -> tuple[Tensor, Tensor, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        size = min(count + OVERSAMPLING, len(x))
        basis = torch.randn(len(x), size, generator=generator, device="cpu").to(x._root.device)
        for _ in range(_ITERATIONS if size < len(x) else 1):
            basis = torch.linalg.qr(y(x(basis))).Q
        solved_x = x.solved(basis)
        smooth_x = x(basis, solved_x)
        solved_y = y.solved(smooth_x)
        whitening = _inverse_root(basis.T @ smooth_x)
        smooth_y = y(smooth_x, solved_y)
        inner = (smooth_x.T @ smooth_y).double()
        squares, axes = torch.linalg.eigh(whitening.T @ inner @ whitening)
        squares, axes = squares.flip(0)[:count], (whitening @ axes.flip(1)[:, :count]).float()
        values = squares.where(squares > _NOISE, 0).sqrt()
        inverses = values.reciprocal().where(values > 0, 0).float()
        left, right = torch.cat([solved_x, smooth_x]), torch.cat([solved_y, smooth_y])
        return left @ axes, values, right @ (axes * inverses)

    left, right, values = to_rank(leading, rank, len(x))
    found_x, found_y = (Found(*(both * math.sqrt(len(x))).chunk(2)) for both in (left, right))
    return found_x, found_y, values


def _gram(rows: Tensor) -> Tensor:
    """Only the upper blocks are multiplied."""
    gram = rows.new_empty(len(rows), len(rows))
    for at in range(0, len(rows), _BLOCK):
        block = inner_products(rows[at : at + _BLOCK], rows[at:])
        gram[at:, at : at + _BLOCK], gram[at : at + _BLOCK, at:] = block.T, block
    return gram


def _inverse_root(gram: Tensor) -> Tensor:
    """With columns of zeros for the directions that are only rounding noise."""
    values, vectors = torch.linalg.eigh(gram.double())
    root: Tensor = vectors * values.rsqrt().where(values > 100 * _NOISE, 0)
    return root
