"""From what is known of the training pairs to a `Form`: PHSIC's solver, and KernelPMI's."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from phsic_kernels.devices import inner_products, precise_products
from phsic_kernels.encoders.base import Side
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.moments import BOUNDED, Moments, Names
from phsic_torch.scoring.space import SIDES, Space

# The rules are functions of the moments alone, so a merged model equals one fitted whole.
_LEAST_RIDGE_PAIRS, _RIDGE_PAIRS_PER_ROOT = 9, 0.1  # the ridge, in pairs' worth of the variance
_LEXICAL_SHARE = 1 / 3  # the lexical kernel's variance, against the main kernel's
_COSINE_STEP = 0.75  # of a Newton step, which overshoots since true pairs' cosines vary more
_NATS_PER_BIT = math.log(2)
_USUAL_RANK, _STRONG = 256, 0.25  # correlations above this are kept even beyond the usual rank
_NEGLIGIBLE = 1e-6  # of a correlation, or in float32 of its square
_HIGHEST = 1 - 1e-6  # at 1, as when x is y and the ridge is tiny, the PMI is infinite
_EXACT_WIDTH, _OVERSAMPLING, _MOST_FEW_PAIRS = 768, 64, 4096

# How correlations make a score: see `shaped`.
SHAPES = ("gaussian", "unshrunk", "ratio")

Sided = dict[str, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]  # the directions of x, their correlations, and those of y


@dataclass(frozen=True)
class PHSICSolver:
    """The score is the features' product through their cross-covariance."""

    centred: bool
    seed: int
    comoments: ClassVar[Names] = ("xy", "x", "y")

    def solve(self, space: Space, moments: Moments) -> Form:
        covariance = self._covariance(moments)
        means = {side: moments.means[side] * self.centred for side in SIDES}
        # C goes to the wider side, so that the vectors to multiply have the smaller width.
        if covariance.shape[0] >= covariance.shape[1]:
            return Form(space, means, {"x": covariance, "y": None})
        return Form(space, means, {"x": None, "y": covariance.T})

    def hsic(self, space: Space, moments: Moments) -> float:
        return float(self._covariance(moments).square().sum())

    def directions(self, form: Form, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """For one pair, the vectors that turn a training pair's features into its term."""
        return {side: features[side][0].double() - mean for side, mean in form.means.items()}

    def _covariance(self, moments: Moments) -> Tensor:
        covariance = moments.covariance("xy")
        return covariance if self.centred else covariance.addr(*moments.means.values())


@dataclass(frozen=True)
class PMISolver:
    """Regularised canonical correlation analysis, and the PMI of a Gaussian along its directions.

    A setting that is None follows from the pairs.
    """

    ridge: float | None = None
    rank: int | None = None
    lexical_weight: float | None = None
    cosine_weight: float | None = None
    seed: int = 0
    ridge_pairs: float | None = None  # these two are only ever chosen on held-out pairs
    shape: str = SHAPES[0]
    comoments: ClassVar[Names] = ("xy", "xx", "yy")

    @property
    def has_usual_ridge(self) -> bool:
        return self.ridge is None and self.ridge_pairs is None

    def solve(
        self, space: Space, pairs: "Moments | FewPairs", dtype: torch.dtype = torch.float64
    ) -> Form:
        """Any features beyond the space's, such as a history's, get the main kernel's ridge."""
        ridges, chosen = Sided(), {}
        for side in SIDES:
            variances = pairs.variances(side)
            by_rule = self._ridge(float(variances[space.columns(side, "main")].sum()), pairs.count)
            ridge = chosen[f"ridge_{side}"] = by_rule if self.ridge is None else self.ridge
            weights = self.feature_weights(space, side, variances)
            ridges[side] = ridge / weights  # weighting features up is weighting their ridge down
            if space.recipes[side].lexical:
                chosen[f"lexical_weight_{side}"] = float(weights[space.kernel_width(side) - 1])
        if isinstance(pairs, Moments):
            x, s, y = found = self._by_covariances(pairs, ridges, dtype)
        else:
            (x, s, y), found = self._by_grams(pairs, ridges)
        weight, deviation, (mean, variance, missed) = 0.0, 1.0, _plain_cosine(space, pairs, found)
        if variance >= 1e-12:
            deviation = math.sqrt(variance)
            by_rule = max(0.0, _COSINE_STEP * missed / deviation / _NATS_PER_BIT)
            weight = by_rule if self.cosine_weight is None else self.cosine_weight
        means = {side: pairs.means[side][: len(ridges[side])] for side in SIDES}
        gains, chosen = s / (1 - s**2) / _NATS_PER_BIT, chosen | {"rank": len(s)}
        constant = -float(torch.log2(1 - s**2).sum()) / 2 - weight / deviation * mean
        terms = gains, -s * gains / 2, weight / deviation, constant
        form = Form(space, means, {"x": x, "y": y}, *terms, chosen | {"cosine_weight": weight})
        return shaped(form, self.shape)

    def _ridge(self, variance: float, count: int) -> float:
        """For features whose main kernel has this total variance over `count` pairs."""
        pairs = self.ridge_pairs or max(
            _LEAST_RIDGE_PAIRS, _RIDGE_PAIRS_PER_ROOT * math.sqrt(count)
        )
        return pairs * variance / count if variance > 0 else 1.0

    def feature_weights(self, space: Space, side: Side, variances: Tensor) -> Tensor:
        """The weight of each feature's kernel. Those for the plain cosine alone are left out."""
        weights = variances.new_ones(len(variances) - space.widths[side] + space.kernel_width(side))
        if space.recipes[side].lexical:
            lexical = space.columns(side, "lexical")
            main, words = float(variances[: lexical.start].sum()), float(variances[lexical].sum())
            by_rule = _LEXICAL_SHARE * main / words if main > 0 and words > 0 else 1.0
            weights[lexical] = self.lexical_weight or by_rule
        return weights

    def hsic(self, space: Space, moments: Moments) -> float:
        x, y = (self.feature_weights(space, side, moments.variances(side)) for side in SIDES)
        return float(x @ moments.covariance("xy")[: len(x), : len(y)].square() @ y)

    def directions(self, form: Form, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """For one pair, the vectors that turn a training pair's features into its term."""
        # Each correlation is a mean of a b over the training pairs, so gains a b splits by pair.
        scale = (form.pmi_terms[0] / form.correlations).nan_to_num().sqrt()
        return {
            side: matrix @ (form.projected(features[side], side)[0] * scale)
            for side, matrix in form.matrices.items()
            if matrix is not None
        }

    def _by_covariances(self, moments: Moments, ridges: Sided, dtype: torch.dtype) -> Triple:
        # Any square root whitens equally well, and Cholesky's is the cheapest.
        x, y = (
            _cholesky(moments.covariance(side * 2)[: len(ridge), : len(ridge)].to(dtype), ridge)
            for side, ridge in ridges.items()
        )
        whitened = _below(x, moments.covariance("xy")[: len(x), : len(y)].to(dtype))
        whitened = torch.linalg.solve_triangular(y.T, whitened, upper=True, left=False)
        leading = functools.partial(leading_svd, whitened, seed=self.seed)
        left, values, right = self._to_rank(leading, min(whitened.shape))
        return _above(x, left), values, _above(y, right)

    def _by_grams(self, pairs: "FewPairs", ridges: Sided) -> tuple[Triple, Triple]:
        """The same directions, far faster for few pairs, and the pairs' own values along them.

        With X a side's centred features and K = X X^T / ridge, R = K (K + n)^-1 smooths a vector
        of one number a pair. The squared correlations are the eigenvalues of R_x R_y, and a
        direction is X^T / ridge times such a vector.
        """
        count, roots = pairs.count, {}
        for side, (first, *others) in pairs.grams.items():
            gram = sum((gram / ridges[side][-1] for gram in others), first / ridges[side][0])
            roots[side] = _cholesky(gram.T, count)  # the same matrix, laid out as LAPACK wants it

        def smoothed(side: Side, vectors: Tensor) -> tuple[Tensor, Tensor]:
            """R times the vectors, and (K + n)^-1 times them."""
            solved = _above(roots[side], _below(roots[side], vectors))
            return vectors.sub(solved, alpha=count), solved

        def leading(wanted: int) -> Triple:
            basis = _random_basis(roots["x"], min(wanted + _OVERSAMPLING, count), self.seed)
            for _ in range(2 if basis.shape[1] < count else 1):
                basis = torch.linalg.qr(smoothed("y", smoothed("x", basis)[0])[0]).Q
            smooth_x, solved_x = smoothed("x", basis)
            smooth_y, solved_y = smoothed("y", smooth_x)
            sizes, axes = torch.linalg.eigh(precise_products(basis.T, smooth_x.T).double())
            whitening = axes * sizes.rsqrt().where(sizes > 100 * _NEGLIGIBLE, 0)
            inner = precise_products(smooth_x.T, smooth_y.T).double()
            squares, axes = torch.linalg.eigh(whitening.T @ inner @ whitening)
            squares, axes = squares.flip(0)[:wanted], (whitening @ axes.flip(1)[:, :wanted]).float()
            values = squares.where(squares > _NEGLIGIBLE, 0).sqrt()
            inverses = values.reciprocal().where(values > 0, 0).float()
            left, right = torch.cat([solved_x, smooth_x]), torch.cat([solved_y, smooth_y])
            return left @ axes, values, right @ (axes * inverses)

        left, values, right = self._to_rank(leading, count)
        (of_x, a), (of_y, b) = (both.mul(math.sqrt(count)).chunk(2) for both in (left, right))
        x, y = (
            inner_products(pairs.rows[side][:, : len(ridge)].T, of.T).double().div_(ridge[:, None])
            for (side, ridge), of in zip(ridges.items(), (of_x, of_y), strict=True)
        )
        return (x, values, y), (a, values, b)

    def _to_rank(self, leading: Callable[[int], Triple], most: int) -> Triple:
        """The directions to keep, from a function that gives at least so many of the `most`."""
        wanted = self.rank or _USUAL_RANK
        left, values, right = leading(wanted)
        while self.rank is None and len(values) < most and values[-1] > _STRONG:
            wanted *= 2
            left, values, right = leading(wanted)
        usual = min(_USUAL_RANK, int((values > _NEGLIGIBLE).sum()))
        rank = self.rank or max(1, usual, int((values > _STRONG).sum()))
        return left[:, :rank], values[:rank].clamp(max=_HIGHEST), right[:, :rank]


Solver = PHSICSolver | PMISolver


@dataclass(frozen=True)
class FewPairs:
    """Stands in for `Moments` where many fits share few pairs: the features themselves."""

    means: dict[str, Tensor]
    rows: dict[str, Tensor]  # about the means
    grams: dict[str, list[Tensor]]  # of each learnt kernel's rows
    cosines: Tensor | None  # the plain cosine of every x with every y

    @staticmethod
    def suit(space: Space, count: int) -> bool:
        """Narrow features are solved exactly, and quickly, from their covariances."""
        width = min(space.kernel_width(side) for side in SIDES)
        return width > _EXACT_WIDTH and count <= min(1.25 * width, _MOST_FEW_PAIRS)

    @classmethod
    def of(cls, space: Space, features: dict[str, Tensor]) -> "FewPairs | None":
        """None unless float32 will do, as it does under any kernel that ends at 1."""
        means = {side: rows.double().mean(dim=0) for side, rows in features.items()}
        rows = {side: (f - means[side].to(f.dtype)).float() for side, f in features.items()}
        lengths = (torch.linalg.vector_norm(each, dim=1) for each in rows.values())
        if not all(len(each) and each.median() > 0.01 and each.max() < BOUNDED for each in lengths):
            return None
        grams, cosines = dict[str, list[Tensor]](), None
        for side, recipe in space.recipes.items():
            blocks = rows[side].tensor_split(space.maps[side].edges[1:], 1)[: len(recipe.learnt)]
            grams[side] = [precise_products(block, block) for block in blocks]
        if space.recipes["x"].cosine:
            x, y = (features[side][:, space.columns(side, "cosine")].float() for side in SIDES)
            cosines = inner_products(x, y)
        return cls(means, rows, grams, cosines)

    @property
    def count(self) -> int:
        return len(self.rows["x"])

    def variances(self, side: str) -> Tensor:
        return self.rows[side].square().mean(dim=0)

    def __getitem__(self, places: Tensor) -> "FewPairs":
        """The pairs at these places, about their own means."""

        def among(products: Tensor) -> Tensor:
            return products.index_select(0, places).gather(1, places.expand(len(places), -1))

        def centred(gram: Tensor) -> Tensor:
            return gram.sub_(gram.mean(dim=0)).sub_(gram.mean(dim=1, keepdim=True))

        rows = {side: each.index_select(0, places) for side, each in self.rows.items()}
        shifts = {side: each.mean(dim=0) for side, each in rows.items()}
        return FewPairs(
            {side: self.means[side] + shift for side, shift in shifts.items()},
            {side: rows[side].sub_(shift) for side, shift in shifts.items()},
            {side: [centred(among(gram)) for gram in each] for side, each in self.grams.items()},
            None if self.cosines is None else among(self.cosines),
        )


def shaped(form: Form, shape: str) -> Form:
    """The Gaussian PMI along a form's directions, or another score along them.

    The ridge shrinks a and b and their correlation s, which "unshrunk" undoes. The "ratio" is
    1 + sum(s a b), the series for 2^PMI, which suits labels, clusters and curves.
    """
    if shape == "gaussian":
        return form
    s, matrices = form.correlations, dict(form.matrices)
    if shape == "ratio":
        return replace(form, gains=s, penalties=s * 0, cosine_weight=0.0, constant=1.0)
    for side, matrix in form.matrices.items():
        assert matrix is not None
        variances = 1 - form.chosen[f"ridge_{side}"] * matrix.square().sum(dim=0)
        scales = variances.clamp(min=_NEGLIGIBLE).rsqrt()
        s, matrices[side] = (s * scales).clamp(max=_HIGHEST), matrix * scales
    gains, constant = s / (1 - s**2) / _NATS_PER_BIT, -float(torch.log2(1 - s**2).sum()) / 2
    return Form(form.space, form.means, matrices, gains, -s * gains / 2, 0.0, constant, form.chosen)


def _plain_cosine(space: Space, pairs: Moments | FewPairs, found: Triple) -> tuple[float, ...]:
    """The mean and variance of the cosine of mismatched pairs, and what the directions miss.

    That is the part of true pairs' higher cosine which they fail to predict: nearly all of it
    with few pairs, and little with many. The cosine's weight makes up for it. `found` holds the
    directions, or for `FewPairs` the pairs' values along them.
    """
    if not space.recipes["x"].cosine:
        return 0.0, 0.0, 0.0
    (a, correlations, b), (x, y) = found, (space.columns(side, "cosine") for side in SIDES)
    if isinstance(pairs, Moments):
        xx, yy = pairs.covariance("xx"), pairs.covariance("yy")
        mean_x, mean_y = pairs.means["x"][x], pairs.means["y"][y]
        variance = (xx[x, x] * yy[y, y]).sum() + mean_x @ yy[y, y] @ mean_x
        variance, mean = variance + mean_y @ xx[x, x] @ mean_y, mean_x @ mean_y
        gap = pairs.comoments["xy"][x, y].trace() / pairs.count
        foreseen = (xx[x, : len(a)] @ a) * (yy[y, : len(b)] @ b)
    else:
        assert pairs.cosines is not None
        variance, mean = pairs.cosines.var(correction=0), pairs.cosines.mean()
        gap = pairs.cosines.diagonal().mean() - mean
        foreseen = a * inner_products(pairs.cosines, b.T) / pairs.count**2
    return float(mean), float(variance), float(gap - (foreseen * correlations).sum())


def _cholesky(covariance: Tensor, ridge: Tensor | float) -> Tensor:
    """Adds the ridge in place, and more if rounding has left the matrix slightly negative."""
    covariance.diagonal().add_(ridge)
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


def _below(root: Tensor, vectors: Tensor) -> Tensor:
    """root^-1 vectors, for a lower triangle."""
    return cast(Tensor, torch.linalg.solve_triangular(root, vectors, upper=False))


def _above(root: Tensor, vectors: Tensor) -> Tensor:
    """root^-T vectors."""
    return cast(Tensor, torch.linalg.solve_triangular(root.T, vectors, upper=True))


def _random_basis(matrix: Tensor, size: int, seed: int) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same fit on every device."""
    basis = torch.empty(len(matrix), size, dtype=torch.float32, device="cpu")
    return basis.normal_(generator=torch.Generator().manual_seed(seed)).to(matrix.device)


def leading_svd(matrix: Tensor, count: int, seed: int) -> Triple:
    """At least `count` singular triples, by subspace iteration where the matrix is large."""
    if min(matrix.shape) <= max(_EXACT_WIDTH, 2 * (count + _OVERSAMPLING)):
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return left, values, right.T
    basis = _random_basis(matrix, count + _OVERSAMPLING, seed)
    for step in [matrix.T.float().contiguous(), matrix.float().contiguous()] * 4:
        basis = torch.linalg.qr(inner_products(step, basis.T)).Q
    basis = torch.linalg.qr(basis.to(matrix.dtype)).Q
    right, values, small = torch.linalg.svd(matrix.T @ basis, full_matrices=False)
    return basis @ small.T[:, :count], values[:count], right[:, :count]
