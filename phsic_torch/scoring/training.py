"""Passes over the training pairs: one fit on all of them, or one on all but each fold."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, warn
from phsic_kernels.devices import is_cpu, on_device, upload
from phsic_torch.data.columns import (
    Column,
    joined,
)
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.scoring.diagnostics import mismatched_scores
from phsic_torch.scoring.few_pairs import FewPairs
from phsic_torch.scoring.form import Form, Solve, SolveFew, as_float32
from phsic_torch.scoring.intake import OPEN_BATCHES, Intake, Notes, warn_of_outliers
from phsic_torch.scoring.space import SIDES, Space, Tally
from phsic_torch.scoring.statistics import REFERENCE_ROWS, Moments, Reference, Statistics, draw_lots

FOLDS = 5
_LEFT_OUT = 255
_COPIES_TO_SOLVE = 2  # of the covariances, beside the moments themselves


class Fitted:
    """Feature maps and statistics, and what follows from them, worked out on first use."""

    def __init__(self, space: Space, statistics: Statistics, form: Form | None = None) -> None:
        self.space, self.statistics = space, statistics
        self._form = form
        self._mismatched: Tensor | None = None

    @property
    def count(self) -> int:
        return self.statistics.moments.count

    def form(self, solve: Solve) -> Form:
        # Threads that race here do the same work twice, and come to the same result.
        if self._form is None:
            self._form = solve(self.space, self.statistics.moments)
        return self._form

    def mismatched(self, solve: Solve) -> Tensor:
        if self._mismatched is None:
            self._mismatched = mismatched_scores(self.space, self.statistics, solve)
        return self._mismatched

    def probes(self, solve: Solve) -> Tensor:
        """The vectors of sample queries, for which an index arranges its responses."""
        sample = self.statistics.reference.features["x"]
        return self.form(solve).vectors_of_features(sample, "x").float()

    def warn_of_poor_start(self) -> None:
        """Say so if these pairs are too few, or too alike, to fix the features of all to come."""
        for side in SIDES:
            rows = self.statistics.reference.features[side][:, self.space.columns(side, "main")]
            is_sampled = self.space.recipes[side].main._sample_size() > 0
            if is_sampled and len(rows) > 1 and torch.allclose(rows, rows[0], atol=1e-5):
                warn(
                    f"the first partial_fit fixes the landmarks, and its {side} is all one value, "
                    "so later values will hardly be told apart: shuffle the pairs, or use "
                    "Delta() for labels"
                )
        if self.count < self.space.wanted_landmarks():
            warn(
                f"the first partial_fit fixes the landmarks, and it had only {self.count:,} pairs "
                f"for a rank of {self.space.wanted_landmarks():,}: give it more, or pass the "
                "whole stream to fit"
            )

    def to(self, device: torch.device) -> "Fitted":
        space, names = self.space.to(device), tuple(self.statistics.moments.comoments)
        state = on_device(self.statistics.to_state(), device)
        form = self._form and self._form.within(space)
        return Fitted(space, Statistics.from_state(state, space, names), form)

    def merged(self, space: Space, statistics: Statistics) -> "Fitted":
        union = self.space.union(space)
        mine = self.statistics.moved(self.space, union)
        return Fitted(union, mine + statistics.moved(space, union))


class Training(NamedTuple):
    """Pairs, the features to take of them, and what a scorer makes of their moments."""

    passes: Passes
    space: Space
    comoments: tuple[str, ...]
    solve: Solve
    seed: int
    solve_few: SolveFew | None = None

    def require_room(self, fits: int = 1) -> None:
        """Refuse at once if the moments of so many fits, and solving one, cannot be held."""
        widths = self.space.widths
        size = 8 * sum(
            widths[first] * widths[second] for first, second in map(tuple, self.comoments)
        )
        require_memory(
            size * (fits + _COPIES_TO_SOLVE),
            self.space.device,
            f"the covariances of {widths['x']:,} and {widths['y']:,} features",
            "lower the kernel's rank or the encoder's width",
        )

    def fitted(self, rows_before: int = 0) -> Fitted:
        """The statistics of all the pairs, which may follow some that were fitted earlier."""
        self.require_room()
        work = functools.partial(
            _statistics_of,
            space=self.space,
            names=self.comoments,
            seed=self.seed,
            before=rows_before,
        )
        statistics: Statistics = self.passes.total("fitting", work, operator.add)
        if not all(total.sum().isfinite() for total in statistics.moments.comoments.values()):
            raise ValueError(
                "the vectors are too large to multiply: scale them down, or use float64"
            )
        return Fitted(self.space, statistics)


class _Gathering:
    """The statistics of the batches so far, in tensors that stay on the device."""

    def __init__(self, space: Space, names: tuple[str, ...], seed: int, tally: Tally) -> None:
        self._space, self._seed, self._tally = space, seed, tally
        self._moments = Moments.empty(space.widths, names, space.device)
        self._reference = Reference.empty(space.widths, space.device)
        self._challengers: list[Reference] = []  # they wait, since a merge copies the whole sample
        self._rows, self._squares = 0, np.zeros(2)
        self._open()

    def _open(self) -> None:
        self._intake = Intake(self._moments.comoments)
        self._open_squares = [Notes(1, self._space.device) for _ in SIDES]

    def add(self, rows: Sequence[int], xs: Column, ys: Column, first_lot: int) -> None:
        space = self._space
        if len(self._intake) == OPEN_BATCHES and is_cpu(space.device):
            self._count_in()
        x, y = space.inputs(rows, xs, ys, self._tally.check)
        features = {"x": space.maps["x"](x), "y": space.maps["y"](y)}
        usable = self._tally.note(x, y)
        self._open_squares[0].append(x.squares_of(features["x"]))
        self._open_squares[1].append(y.squares_of(features["y"]))
        self._rows += len(rows)
        self._intake.add(features, torch.promote_types(x.dtype, y.dtype), usable)
        lots = draw_lots(first_lot, len(rows), self._seed, space.device)
        lots = lots if usable is None else lots.masked_fill(~usable, 1)
        if len((found := self._reference.challengers(lots, features)).lots):
            self._challengers.append(found)
        if sum(len(waiting.lots) for waiting in self._challengers) >= REFERENCE_ROWS:
            self._reference, self._challengers = self._reference.merged(self._challengers), []

    def _count_in(self) -> None:
        if len(self._intake):
            self._moments.count_in(*self._intake.close())
            squares = torch.cat([notes.stacked() for notes in self._open_squares], dim=1)
            self._squares += squares.sum(dim=0).tolist()
            self._open()

    def statistics(self) -> Statistics:
        self._count_in()
        reference = self._reference.merged(self._challengers).without_blanks()
        for side, squares in zip(SIDES, self._squares, strict=True):
            warn_of_outliers(side, squares / max(self._rows, 1), reference.features[side])
        return Statistics(self._moments, reference, self._tally)


@torch.no_grad()
def _statistics_of(
    shard: Shard, space: Space, names: tuple[str, ...], seed: int, before: int
) -> Statistics:
    tally = Tally()
    gathering = _Gathering(space, names, seed, tally)
    with tally.put_off(space.device):
        for rows, xs, ys in shard.batches(space.fitting_rows()):
            gathering.add(rows, xs, ys, before + rows.start)
    return gathering.statistics()


@dataclass(frozen=True)
class CrossFit:
    """Scores every pair by a fit that has not seen it. The folds share their feature maps."""

    training: Training
    folds: Any  # one byte for each pair

    @classmethod
    def prepare(cls, training: Training) -> "CrossFit":
        training.require_room(FOLDS + 1)
        folds = training.passes.each("reading", functools.partial(_folds_of, seed=training.seed))
        return cls(training, np.concatenate(folds))

    def scores(self, forms: list[Form]) -> tuple[Tensor, Tally]:
        """Each pair's score under its fold's form."""
        work = functools.partial(_scores_of, forms=forms, folds=self.folds)
        scores, tallies = zip(*self.training.passes.each("scoring", work), strict=True)
        return torch.cat(scores), sum(tallies, Tally())

    @functools.cached_property
    def _few(self) -> tuple[FewPairs, Any] | None:
        """The usable pairs' features and which pairs those are, if they are few enough to hold."""
        space = self.training.space
        if not FewPairs.suits(space, len(self.folds)):
            return None
        shards = self.training.passes.each("encoding", functools.partial(_features_of, space=space))
        batches, usable = zip(*itertools.chain(*shards), strict=True)
        pairs = FewPairs(space, {s: torch.cat([batch[s] for batch in batches]) for s in "xy"})
        return (pairs, torch.cat(usable).cpu().numpy()) if pairs.is_well_scaled() else None

    def forms(self, trusted: Any = True) -> list[Form]:
        """For each fold, the fit on the other folds' `trusted` pairs."""
        passes, space, names, solve, _, solve_few = self.training
        folds = np.where(trusted, self.folds, _LEFT_OUT)
        if solve_few and self._few:
            pairs, usable = self._few
            kept = folds[usable]
            fits = [np.flatnonzero((kept != f) & (kept != _LEFT_OUT)) for f in range(FOLDS)]
            if min(map(len, fits)) >= 2:
                return [solve_few(pairs, torch.from_numpy(at).to(space.device)) for at in fits]
        work = functools.partial(_moments_of, space=space, names=names, folds=folds)
        moments = passes.total("fitting", work, _added)
        total = functools.reduce(operator.add, moments)
        if total.count - max(fold.count for fold in moments) < 2:
            raise ValueError(
                f"{total.count:,} usable pairs are too few, or too much alike, to judge each by "
                "the others: give more pairs, or filter with a fitted model"
            )
        return [solve(space, total - moments.pop(0)) for _ in range(FOLDS)]


def _folds_of(shard: Shard, seed: int) -> Any:
    """By content, so that copies of a pair share a fold and cannot vouch for each other."""
    hashes = (ys.fingerprints(xs.fingerprints(seed)) for _, xs, ys in shard.batches(8192))
    return np.concatenate([np.zeros(0, np.uint8), *((h % FOLDS).astype(np.uint8) for h in hashes)])


def _by_fold(shard: Shard, size: int, folds: Any) -> Iterator[tuple[int, Any, Column, Column]]:
    """Batches whose pairs are all of one fold: the fold, the pairs' positions, xs and ys.

    All but the last are full, since the allocator and oneDNN hold on to memory for each new shape.
    """
    waiting: dict[int, tuple[Any, Column, Column]] = {}
    for rows, xs, ys in shard.batches(size):
        for fold in range(FOLDS):
            places = np.flatnonzero(folds[rows.start : rows.stop] == fold)
            at, x, y = places + rows.start, xs[places], ys[places]
            if held := waiting.get(fold):
                at, x, y = np.append(held[0], at), joined([held[1], x]), joined([held[2], y])
            if len(at) >= size:
                yield fold, at[:size], x[:size], y[:size]
                at, x, y = at[size:], x[size:], y[size:]
            waiting[fold] = at, x, y
    yield from ((fold, *batch) for fold, batch in waiting.items() if len(batch[0]))


@torch.no_grad()
def _moments_of(shard: Shard, space: Space, names: tuple[str, ...], folds: Any) -> list[Moments]:
    tally = Tally()
    gatherings = [_Gathering(space, names, 0, tally) for _ in range(FOLDS)]
    with tally.put_off(space.device):
        for fold, rows, xs, ys in _by_fold(shard, space.fitting_rows(), folds):
            gatherings[fold].add(rows, xs, ys, tally.rows)
    return [gathering.statistics().moments for gathering in gatherings]


@torch.no_grad()
def _features_of(shard: Shard, space: Space) -> list[tuple[dict[str, Tensor], Tensor]]:
    return [space.features(*space.inputs(*b), Tally()) for b in shard.batches(space.batch_rows())]


def _added(first: list[Moments], second: list[Moments]) -> list[Moments]:
    return [a + b for a, b in zip(first, second, strict=True)]


@torch.no_grad()
def _scores_of(shard: Shard, forms: list[Form], folds: Any) -> tuple[Tensor, Tally]:
    tally, space = Tally(), forms[0].space
    # The shard's length is not known here; pages that are never written take no memory.
    scores = torch.empty(len(folds) - shard.first_row, dtype=torch.float64, device=space.device)
    with tally.put_off(space.device):
        for fold, rows, xs, ys in _by_fold(shard, space.batch_rows(), folds):
            places = upload(torch.from_numpy(rows - shard.first_row), space.device)
            scores.index_copy_(0, places, forms[fold].score(rows, xs, ys, tally).double())
    return as_float32(scores[: tally.rows]).cpu(), tally
