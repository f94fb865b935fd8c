"""KernelPMI: the PMI of a joint Gaussian over kernel features."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phsic_kernels.checks import positive_number, whole_number
from phsic_kernels.devices import DeviceLike
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.encoders.sentence import SentenceEncoder, default_encoder
from phsic_kernels.kernels.base import Kernel
from phsic_kernels.kernels.gaussian import Gaussian
from phsic_kernels.kernels.linear import Cosine
from phsic_torch.data.pairs import Batch
from phsic_torch.scoring.canonical import Canonical, canonical_directions
from phsic_torch.scoring.few_pairs import FewPairs, Smoother, Subset, canonical_coefficients
from phsic_torch.scoring.form import Form, SolveFew
from phsic_torch.scoring.learner import Choice, KernelLike
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import SIDES, Recipe, Space
from phsic_torch.scoring.statistics import Moments

_LANDMARKS = 2048
_BANDWIDTH_SCALE = 0.75
_LEXICAL_WIDTH = 1024
# The rules are functions of the moments alone, so a merged model equals one fitted whole.
_LEAST_RIDGE_PAIRS, _RIDGE_PAIRS_PER_ROOT = 9, 0.1  # the ridge, in pairs' worth of the variance
_LEXICAL_SHARE = 1 / 3  # the lexical kernel's variance, against the main kernel's
_COSINE_STEP = 0.75  # of a Newton step, which overshoots since true pairs' cosines vary more
_NATS_PER_BIT = math.log(2)


class _PlainCosine(NamedTuple):
    """The mean and variance of the cosine of mismatched pairs, and what true pairs add unforeseen.

    `missed` is the part of their higher cosine that the canonical directions fail to predict:
    nearly all of it with few pairs, and little with many. The cosine's weight makes up for it.
    """

    mean: float = 0.0
    variance: float = 0.0
    missed: float = 0.0


class KernelPMI(Scorer):
    """Scores pairs by their pointwise mutual information in bits, from kernel features.

    It whitens each side's features, and so ranks better than `PHSIC`. The four settings that
    may be None then follow from the training pairs.

    Args:
        kernel: A kernel, which is used as it is. Or an encoder, which gets a Gaussian kernel and
            one on words: an `Encoder`, a function, a sentence model's name or "hashed". None is
            a small English sentence model.
        kernel_y: The same for y. None uses the settings of x.
        device: "cpu" (the default) or "cuda".
        ridge: Added to each side's covariance. More makes a smoother model.
        rank: The number of canonical directions to keep.
        lexical_weight: The weight of the kernel on words. 0 leaves it out.
        cosine_weight: The bits added for each standard deviation of the plain cosine of x and
            y. 0 leaves it out.
        seed: For the sample from which bandwidths and landmarks are chosen.

    Example:
        >>> from phsic_torch import HashedNgrams, KernelPMI, read_pairs, sample_path
        >>> model = KernelPMI(HashedNgrams(512)).fit(read_pairs(sample_path()))
        >>> model.rank("When is the train?", ["Add salt.", "The train is at ten."])[0]["corpus_id"]
        1
    """

    _measure = "kernel-pmi"
    _comoments = ("xy", "xx", "yy")

    def __init__(
        self,
        kernel: KernelLike = None,
        kernel_y: KernelLike = None,
        device: DeviceLike = None,
        *,
        ridge: float | None = None,
        rank: int | None = None,
        lexical_weight: float | None = None,
        cosine_weight: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(kernel, kernel_y, device, seed)
        self._ridge = _optional_weight("ridge", ridge)
        self._rank = None if rank is None else whole_number("rank", rank)
        self._lexical_weight = _optional_weight("lexical_weight", lexical_weight)
        self._cosine_weight = _optional_weight("cosine_weight", cosine_weight)

    def _hsic(self, space: Space, moments: Moments) -> float:
        x, y = (self._feature_weights(space, moments, side) for side in SIDES)
        return float(x @ moments.covariance("xy")[: len(x), : len(y)].square() @ y)

    def _settings(self) -> dict[str, Any]:
        weights = {"lexical_weight": self._lexical_weight, "cosine_weight": self._cosine_weight}
        return {"ridge": self._ridge, "rank": self._rank, **weights}

    def _recipes(self, first: Batch) -> dict[Side, Recipe]:
        choices = {side: self._choice(side) for side in SIDES}
        return default_recipes(choices, first, self._lexical_weight, self._cosine_weight)

    def _feature_weights(self, space: Space, moments: Moments, side: Side) -> Tensor:
        """The weight of the kernel to which each feature belongs."""
        variances = moments.comoments[side * 2].diagonal()[: space.kernel_width(side)]
        weights = torch.ones_like(variances)
        if space.recipes[side].lexical:
            lexical = space.columns(side, "lexical")
            main, words = float(variances[: lexical.start].sum()), float(variances[lexical].sum())
            weights[lexical] = self._lexical_weight or usual_lexical_weight(main, words)
        return weights

    def _solve(self, space: Space, moments: Moments) -> Form:
        covariances = {name: moments.covariance(name) for name in self._comoments}
        widths = {side: space.kernel_width(side) for side in SIDES}
        ridged, chosen = {}, {}
        for side, width in widths.items():
            ridged[side] = covariances[side * 2][:width, :width].clone()
            variance = float(ridged[side].diagonal()[space.columns(side, "main")].sum())
            by_rule = usual_ridge(variance, moments.count)
            ridge = chosen[f"ridge_{side}"] = by_rule if self._ridge is None else self._ridge
            # Weighting a kernel's features up is the same as weighting their ridge down.
            weights = self._feature_weights(space, moments, side)
            ridged[side].diagonal().add_(ridge / weights)
            if space.recipes[side].lexical:
                chosen[f"lexical_weight_{side}"] = float(weights[-1])
        cross = covariances["xy"][: widths["x"], : widths["y"]]
        canonical = canonical_directions(ridged["x"], ridged["y"], cross, self._rank, self._seed)
        cosine = _cosine_of_moments(space, moments, covariances, canonical)
        return self._assembled(space, moments.means, canonical, cosine, chosen)

    def _solver_of_few(self) -> SolveFew | None:
        # A given ridge may be too small for float32.
        return self._solve_few if self._ridge is None else None

    def _solve_few(self, pairs: FewPairs, places: Tensor) -> Form:
        """What `_solve` gives for the moments of the pairs at `places`."""
        space, subsets = pairs.space, {side: Subset(pairs, side, places) for side in SIDES}
        smoothers, chosen = [], {}
        for side, subset in subsets.items():
            variance, weight = subset.variance("main"), None
            ridge = chosen[f"ridge_{side}"] = usual_ridge(variance, len(places))
            if space.recipes[side].lexical:
                by_rule = usual_lexical_weight(variance, subset.variance("lexical"))
                weight = chosen[f"lexical_weight_{side}"] = self._lexical_weight or by_rule
            smoothers.append(Smoother(subset, ridge, weight))
        x, y, correlations = canonical_coefficients(
            smoothers[0], smoothers[1], self._rank, self._seed
        )
        matrices = []
        for side, found in zip(SIDES, (x, y), strict=True):
            matrix = subsets[side].rows[:, : space.kernel_width(side)].T @ found.coefficients
            if space.recipes[side].lexical:
                matrix[space.columns(side, "lexical")] *= chosen[f"lexical_weight_{side}"]
            matrices.append(matrix.double())
        canonical = Canonical(matrices[0], matrices[1], correlations)
        cosine = _cosine_of_rows(space, subsets, [x.variates, y.variates], correlations)
        means = {side: subset.mean for side, subset in subsets.items()}
        return self._assembled(space, means, canonical, cosine, chosen)

    def _assembled(
        self,
        space: Space,
        means: Mapping[Any, Tensor],
        canonical: Canonical,
        cosine: _PlainCosine,
        chosen: dict[str, float],
    ) -> Form:
        weight, deviation = 0.0, 1.0
        if cosine.variance >= 1e-12:
            deviation = math.sqrt(cosine.variance)
            by_rule = max(0.0, _COSINE_STEP * cosine.missed / deviation / _NATS_PER_BIT)
            weight = by_rule if self._cosine_weight is None else self._cosine_weight
        gains, penalties, information = canonical.pmi_terms()
        return Form(
            space,
            {side: means[side][: space.kernel_width(side)] for side in SIDES},
            {"x": canonical.x, "y": canonical.y},
            gains,
            penalties,
            weight / deviation,
            information - weight / deviation * cosine.mean,
            chosen | {"rank": len(gains), "cosine_weight": weight},
        )

    def _directions(self, form: Form, features: dict[str, Tensor]) -> dict[str, Tensor]:
        # Each correlation is a mean of a b over the training pairs, so gains a b splits by pair.
        scale = ((1 - form.correlations**2) * _NATS_PER_BIT).rsqrt()
        return {
            side: matrix @ (form.projected(features[side], side)[0] * scale)
            for side, matrix in form.matrices.items()
            if matrix is not None
        }


def _cosine_of_moments(
    space: Space, moments: Moments, covariances: dict[str, Tensor], canonical: Canonical
) -> _PlainCosine:
    if not all(recipe.cosine for recipe in space.recipes.values()):
        return _PlainCosine()
    x, y = space.columns("x", "cosine"), space.columns("y", "cosine")
    xx, yy = covariances["xx"][x, x], covariances["yy"][y, y]
    mean_x, mean_y = moments.means["x"][x], moments.means["y"][y]
    variance = (xx * yy).sum() + mean_x @ yy @ mean_x + mean_y @ xx @ mean_y
    with_a = covariances["xx"][x, : len(canonical.x)] @ canonical.x
    with_b = covariances["yy"][y, : len(canonical.y)] @ canonical.y
    missed = covariances["xy"][x, y].trace() - (with_a * with_b * canonical.correlations).sum()
    return _PlainCosine(float(mean_x @ mean_y), float(variance), float(missed))


def _cosine_of_rows(
    space: Space, subsets: dict[Side, Subset], variates: list[Tensor], correlations: Tensor
) -> _PlainCosine:
    if not all(recipe.cosine for recipe in space.recipes.values()):
        return _PlainCosine()
    x, y = (subsets[side].rows[:, space.columns(side, "cosine")] for side in SIDES)
    mean_x, mean_y = (subsets[side].mean[space.columns(side, "cosine")] for side in SIDES)
    count = len(x)
    across = (x @ mean_y.float()).square().mean() + (y @ mean_x.float()).square().mean()
    within = subsets["x"].crossed().square_().mean()  # the sum of xx * yy
    predicted = ((x.T @ variates[0]) * (y.T @ variates[1]) * correlations).sum() / count**2
    missed = (x * y).sum() / count - predicted
    return _PlainCosine(float(mean_x @ mean_y), float(within + across), float(missed))


def usual_ridge(variance: float, count: int) -> float:
    """For features whose main kernel has this total variance over `count` pairs."""
    pairs = max(_LEAST_RIDGE_PAIRS, _RIDGE_PAIRS_PER_ROOT * math.sqrt(count))
    return pairs * variance / count if variance > 0 else 1.0


def usual_lexical_weight(main: float, lexical: float) -> float:
    """From the total variances of the two kernels' features."""
    return _LEXICAL_SHARE * main / lexical if main > 0 and lexical > 0 else 1.0


def _optional_weight(name: str, value: float | None) -> float | None:
    return None if value is None else positive_number(name, value, or_zero=True)


def default_recipes(
    choices: dict[Side, Choice],
    first: Batch,
    lexical_weight: float | None,
    cosine_weight: float | None,
) -> dict[Side, Recipe]:
    """The kernels for what the user chose, or left open."""
    is_text = {
        side: isinstance(column.values, list) for side, column in zip(SIDES, first, strict=True)
    }
    if lexical_weight and not any(is_text.values()):
        raise ValueError("lexical_weight needs texts, but both sides are vectors")
    mains = {side: _main_kernel(choices[side], is_text[side]) for side in SIDES}
    comparable = _are_comparable(mains, first)
    if cosine_weight and not comparable:
        raise ValueError("cosine_weight needs both sides to share an encoder, or a vector width")
    # Under another kernel, given vectors need not be embeddings, whose angles mean something.
    expects_angles = is_text["x"] or all(
        not isinstance(choice, Kernel) or _is_cosine(choice) for choice in choices.values()
    )
    has_cosine = comparable and expects_angles if cosine_weight is None else cosine_weight > 0

    recipes = {}
    for side, main in mains.items():
        lexical = cosine = None
        by_default = not isinstance(choices[side], Kernel | HashedNgrams)
        if is_text[side] and (by_default if lexical_weight is None else lexical_weight):
            lexical = Cosine(HashedNgrams(_LEXICAL_WIDTH, chars=()))
        if has_cosine:
            cosine = main if _is_cosine(main) else Cosine(_plain_encoder(main))
        recipes[side] = Recipe(main, lexical, cosine)
    return recipes


def _is_cosine(kernel: Kernel) -> bool:
    """A subclass with a similarity of its own has landmark features, not unit vectors."""
    return isinstance(kernel, Cosine) and kernel._is_exact


def _main_kernel(choice: Choice, is_text: bool) -> Kernel:
    if isinstance(choice, Kernel):
        return choice._for_text() if is_text else choice
    if isinstance(choice, HashedNgrams):
        return Cosine(choice)
    if is_text and (choice is None or isinstance(choice, SentenceEncoder)):
        choice = (choice or default_encoder())._variant(inner_layer=True)
    return Gaussian(choice, bandwidth_scale=_BANDWIDTH_SCALE, rank=_LANDMARKS)


def _plain_encoder(kernel: Kernel) -> Encoder | None:
    encoder = kernel._terms()[0][1].encoder
    if isinstance(encoder, SentenceEncoder) and not _is_cosine(kernel):
        return encoder._variant(inner_layer=False)
    return encoder


def _are_comparable(mains: dict[Side, Kernel], first: Batch) -> bool:
    """Whether x and y lie in one vector space."""
    if not all(main._terms()[0][1]._takes_vectors for main in mains.values()):
        return False
    x, y = (column.values for column in first)
    if isinstance(x, Tensor) or isinstance(y, Tensor):
        return isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape[1] == y.shape[1] > 1
    encoder_x, encoder_y = map(_plain_encoder, mains.values())
    return bool(encoder_x and encoder_y and encoder_x._same_as(encoder_y))
