"""KernelPMI's default fit: scalings, kernels, ridges and directions compete on held-out pairs."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from phsic_kernels.encoders.base import Side
from phsic_kernels.kernels.linear import Linear
from phsic_kernels.kernels.stationary import Gaussian
from phsic_kernels.scaling import RULES
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.scoring.fitted import Fitted
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.held_out import (
    LEAST_PAIRS,
    Calibration,
    Fold,
    calibrated,
    folds_of,
    held_out_moments,
)
from phsic_torch.scoring.moments import Moments
from phsic_torch.scoring.sample import Sample
from phsic_torch.scoring.solver import SHAPES, PMISolver, Sided, shaped
from phsic_torch.scoring.space import BANDWIDTH_SCALE, LANDMARKS, SIDES, Space, Tally

Option = TypeVar("Option")
Held = tuple[Fold, Sided, Moments]  # a fold, its features, and the moments of the other pairs

_RANKS = (1, 2, 4, 8, 16, 32, 64)
_RANK_STEPS = (0.5, 0.7, 0.85, 1, 1.2, 1.5, 2)
_FIRST_RIDGE = 10.0  # in pairs' worth of the variance
_RIDGES = tuple(_FIRST_RIDGE * 5.0**power for power in range(-5, 4))
_BANDWIDTHS = (0.03, 0.1, 0.3, BANDWIDTH_SCALE, 2)  # in median distances
_TRIAL_LANDMARKS = 256
_WIDE = 64  # columns, beyond which few landmarks say little of what many would do
_ENOUGH_JUDGED, _RIVALS = 800, 40
_HELD_BY_HASH = 1024  # pairs, at least, unless that is over a quarter
_MARGIN = 0.01  # of merit, by which an option must beat a plainer one
_CLEARLY = 4  # standard errors above chance, since hundreds of settings have a try


class Entry(NamedTuple):
    """One choice of features."""

    labels: frozenset[Side]
    rule: str = "normal scores"
    bandwidth: float | None = BANDWIDTH_SCALE  # None for Linear
    landmarks: int = _TRIAL_LANDMARKS


class Outcome(NamedTuple):
    merit: float
    solver: PMISolver


class Contest:
    """Chooses what the `given` solver and the sample's recipes leave open."""

    def __init__(self, sample: Sample, given: PMISolver) -> None:
        self._sample, self._given = sample, given
        self._cosine = bool(given.cosine_weight or sample.has_cosines)
        # The rules for texts were chosen on held-out texts, whose features make each trial slow.
        few = Entry(sample.labels, landmarks=1)  # enough to tell which pairs are usable
        self._folds, self._is_apart = (
            ([], False) if sample.texts else sample.folds(self._space(few, True))
        )
        is_enough = self._folds and len(self._folds[0].judged) > _ENOUGH_JUDGED
        self._judged = self._folds[: 1 if is_enough else 2]
        self._judges: dict[Entry, _Judge] = {}
        self._ridges = {True: _FIRST_RIDGE, False: _FIRST_RIDGE}  # the latest, for Linear or not

    def winner(self, count: int) -> tuple[Space, PMISolver]:
        """The features and settings that best tell held-out pairs from mismatched ones.

        Args:
            count: How many pairs there are in all.
        """
        entry = Entry(self._sample.labels, landmarks=_TRIAL_LANDMARKS if self._folds else LANDMARKS)
        if not self._folds:
            return self._space(entry, True), self._given
        best, judged = self._best_entry(entry), sum(len(set(fold.groups)) for fold in self._judged)
        merit, solver = self._trial(best)
        if merit < _CLEARLY * math.pi / math.sqrt(3 * judged):
            # Features that chance had chosen would make the pairs look related to `p_value`.
            return self._space(entry, True), self._given
        if width := self._width_if_short_of_landmarks(best):
            best = best._replace(landmarks=min(max(count // 5, 2 * width, 512), LANDMARKS))
        return self._space(best, solver.cosine_weight != 0), solver

    def _best_entry(self, usual: Entry) -> Entry:
        def merit(entry: Entry) -> float:
            return self._trial(entry).merit

        def best_scaled(entry: Entry) -> Entry:
            ridge = self._trial(entry).solver.ridge_pairs  # at which the others are compared
            entries = (entry._replace(rule=rule) for rule in RULES)
            return _best(entries, lambda entry: self._judge(entry).trial(ridge).merit)

        for side in sorted(self._sample.maybe_labels - usual.labels):
            usual = _best([usual, usual._replace(labels=usual.labels | {side})], merit)
        if self._sample.numbers <= usual.labels:
            return usual
        curved = best_scaled(usual)
        curved = _climbed([curved._replace(bandwidth=b) for b in _BANDWIDTHS], curved, merit)
        if max(each.input_width for each in self._judge(curved).space.maps.values()) > LANDMARKS:
            return curved
        linear = best_scaled(usual._replace(bandwidth=None))
        is_close = 0.75 * merit(linear) < merit(curved) < merit(linear) + _MARGIN
        if is_close and self._width_if_short_of_landmarks(curved) > _WIDE:
            curved = curved._replace(landmarks=3 * _TRIAL_LANDMARKS)
        return _best([linear, curved], merit)

    def _width_if_short_of_landmarks(self, entry: Entry) -> int:
        """The width of the widest vectors that used up the entry's landmarks, or else 0."""
        maps = self._judge(entry).space.maps
        mains = [maps[side].parts[0] for side in self._sample.numbers - entry.labels]
        full = [m for m in mains if entry.bandwidth and m.width > 0.9 * entry.landmarks]
        return max((each.input_width for each in full), default=0)

    def _space(self, entry: Entry, cosine: bool) -> Space:
        labels, rule, bandwidth, landmarks = entry
        kernel = Gaussian(bandwidth_scale=bandwidth, rank=landmarks) if bandwidth else Linear()
        return self._sample.space(kernel, rule, labels, cosine and self._cosine and not labels)

    def _judge(self, entry: Entry) -> "_Judge":
        if entry not in self._judges:
            space, ridge = self._space(entry, True), self._ridges[not entry.bandwidth]
            features = self._sample.features(space)
            rests = held_out_moments(features, self._folds, len(self._judged))
            held = _held(self._judged, features, rests)
            self._judges[entry] = _Judge(space, self._given, held, ridge, _RANKS)
        return self._judges[entry]

    def _trial(self, entry: Entry) -> Outcome:
        trial = (judge := self._judge(entry)).best(_RIDGES)
        self._ridges[not entry.bandwidth] = judge.ridge
        return trial

    def settled(self, fitted: Fitted) -> tuple[Fitted, Calibration | None]:
        """Once all the pairs are in: finer steps of the ridge and the directions, and the link."""
        solver, space, folds = fitted.solver, fitted.space, self._folds
        assert isinstance(solver, PMISolver)
        if not folds:
            return fitted, None
        self._judges.clear()
        width, features = min(map(space.kernel_width, SIDES)), self._sample.features(space)
        count = len(self._judged if width > LANDMARKS / 2 else folds)  # each costs a solve
        total = fitted.moments if self._is_apart else None
        rests = held_out_moments(features, folds, count, total)
        if solver.ridge_pairs:  # or else nothing beat chance, and the usual rules stay
            judged = self._judged if width > _TRIAL_LANDMARKS else folds
            ranks = {math.ceil(solver.rank * s) for s in _RANK_STEPS} if solver.rank else _RANKS
            held = _held(judged, features, rests)
            judge = _Judge(space, self._given, held, solver.ridge_pairs, ranks)
            solver = judge.best([judge.ridge * 2.2**power for power in range(-3, 4)]).solver
        forms = (solver.solve(space, rest) for rest in rests)
        found = calibrated(forms, folds[:count], features, fitted.count)
        return replace(fitted, solver=solver), found


def calibrated_without_copies(fitted: Fitted, passes: Passes) -> Calibration | None:
    """Where many pairs repeat, the reference sample has copies in the fit, which flatter it.

    This holds out the pairs whose hashes are low, and so all their copies. None if few repeat.
    """
    if not passes.is_counted or fitted.count <= len(fitted.reference.lots):
        return None
    low = 2**64 // max(4, fitted.count // _HELD_BY_HASH)

    def with_low_hashes(shard: Shard) -> Any:
        found = [np.zeros((0, 2), np.int64)]
        for rows, xs, ys in shard.batches(8192):
            hashes = ys.fingerprints(xs.fingerprints(fitted.solver.seed))
            found.append(np.c_[rows, hashes.astype(np.int64)][hashes < low])
        return np.concatenate(found)

    rows, hashes = np.concatenate(passes.each("reading", with_low_hashes)).T
    _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if not LEAST_PAIRS <= len(sizes) < 0.9 * len(rows) or len(rows) > 8 * _HELD_BY_HASH:
        return None
    features, usable = fitted.space.features((rows, *passes.rows_at(rows)), Tally())
    folds = folds_of(groups[usable.numpy(force=True)], 1)
    forms = (fitted.solver.solve(fitted.space, fitted.moments - f.moments(features)) for f in folds)
    return calibrated(forms, folds, features, fitted.count) if folds else None


def _held(folds: list[Fold], features: Sided, rests: list[Moments]) -> list[Held]:
    return [(fold, fold.features(features), rest) for fold, rest in zip(folds, rests, strict=False)]


def _best(options: Iterable[Option], merit: Callable[[Option], float]) -> Option:
    """Of options that go from the plainest on."""
    return functools.reduce(lambda a, b: b if merit(b) > merit(a) + _MARGIN else a, options)


def _climbed(steps: Sequence[Option], start: Option, merit: Callable[[Option], float]) -> Option:
    """Walk up from `start`, or else down, for as long as that helps."""
    at = steps.index(start)
    for way in (1, -1):
        while 0 <= at + way < len(steps) and merit(steps[at + way]) > merit(steps[at]):
            at += way
        if steps[at] != start:
            break
    return steps[at]


@dataclass
class _Judge:
    """Tries settings in one space."""

    space: Space
    given: PMISolver
    folds: list[Held]
    ridge: float  # the best so far
    ranks: Collection[int]
    trials: dict[float | None, Outcome] = field(default_factory=dict)

    def best(self, ridges: Sequence[float]) -> Outcome:
        if self.given.ridge is None:
            self.ridge = _climbed(ridges, self.ridge, lambda ridge: self.trial(ridge).merit)
        return self.trial(self.ridge)

    def trial(self, ridge: float | None) -> Outcome:
        if ridge not in self.trials:
            solver = replace(self.given, ridge_pairs=ridge)
            forms = [solver.solve(self.space, rest) for _, _, rest in self.folds]
            ranks = [solver.rank] if solver.rank else _ranks_for(forms[0].correlations, self.ranks)
            merits: dict[PMISolver, float] = defaultdict(float)
            for form, (fold, features, _) in zip(forms, self.folds, strict=True):
                mismatches = fold.mismatches(_RIVALS)
                for variant, scores in _variants(solver, form, ranks, fold, features):
                    merits[variant] += _merit(scores.numpy(force=True), mismatches) / len(forms)
            # Where many are flawless the first wins, which keeps every direction.
            trials = (Outcome(round(merit, 4), variant) for variant, merit in merits.items())
            self.trials[ridge] = max(trials, key=lambda trial: trial.merit)
        return self.trials[ridge]


def _ranks_for(correlations: Tensor, usual: Collection[int]) -> list[int | None]:
    """The usual numbers of directions, that at which the correlations fall most, and all."""
    steepest = [1 + int(correlations.diff().argmin())] if len(correlations) > 1 else []
    return [*sorted(rank for rank in {*usual, *steepest} if rank < len(correlations)), None]


def _variants(
    solver: PMISolver, form: Form, ranks: Sequence[int | None], fold: Fold, features: Sided
) -> Iterator[tuple[PMISolver, Tensor]]:
    """The settings that one solve serves, each with its blocks of scores but for a constant."""
    has_cosine = form.space.recipes["x"].cosine is not None
    for shape in () if has_cosine and solver.cosine_weight else SHAPES:
        variant, found, start = shaped(form, shape), [], 0
        a, b = (fold.blocks(variant.projected(features[s], s).float(), _RIVALS) for s in SIDES)
        gains, penalties = (terms.float() for terms in variant.pmi_terms)
        own_x, own_y = ((each.square() * penalties).cumsum(dim=2) for each in (a, b))
        products = a.new_zeros(*a.shape[:2], a.shape[1])
        for rank in ranks:
            new = slice(start, start := min(rank or len(gains), len(gains)))
            products = products.baddbmm(a[..., new] * gains[new], b[..., new].mT)
            scores = products + own_x[:, :, None, start - 1] + own_y[:, None, :, start - 1]
            found.append((replace(solver, rank=rank, cosine_weight=0, shape=shape), scores))
        yield from reversed(found)
    if has_cosine:
        a, b = (fold.blocks(form.vectors_of_features(features[s], s), _RIVALS) for s in SIDES)
        yield solver, a @ b.mT


def _merit(scores: Any, mismatches: Any) -> float:
    """The mean log-odds that a true pair outscores a mismatched one.

    The true PMI does best at this, whatever link it goes through, and chance gets 0.
    """
    true, rivals = np.sort(scores.diagonal(0, 1, 2), axis=None), np.sort(scores[mismatches])
    beaten = (rivals.searchsorted(true) + rivals.searchsorted(true, "right") + 1) / 2
    return float(np.log(beaten / (len(rivals) + 1 - beaten)).mean())
