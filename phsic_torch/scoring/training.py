"""Passes over the training pairs: one fit on all of them, or one on all but each fold."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, warn
from phsic_kernels.inputs import Inputs
from phsic_torch.data.columns import (
    Column,
    joined,
)
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.devices import on_device
from phsic_torch.scoring.diagnostics import mismatched_scores
from phsic_torch.scoring.form import Form, Solve
from phsic_torch.scoring.space import SIDES, Space, Tally
from phsic_torch.scoring.statistics import Moments, Statistics, draw_lots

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


def _absorb(
    moments: Moments, space: Space, inputs: tuple[Inputs, Inputs], tally: Tally
) -> tuple[dict[str, Tensor], Tensor]:
    """Add a batch to the moments. Gives the usable pairs' features, and which pairs those are."""
    features, usable = space.features(*inputs, tally)
    moments.absorb(features, torch.promote_types(inputs[0].dtype, inputs[1].dtype))
    return features, usable


@torch.no_grad()
def _statistics_of(
    shard: Shard, space: Space, names: tuple[str, ...], seed: int, before: int
) -> Statistics:
    empty = Statistics.empty(space, names)
    moments, reference, tally = empty.moments, empty.reference, empty.tally
    for rows, xs, ys in shard.batches(space.fitting_rows()):
        features, usable = _absorb(moments, space, space.inputs(rows, xs, ys), tally)
        lots = draw_lots(before + rows.start, len(rows), seed, space.device)
        reference = reference.offered(lots[usable], features)
    return Statistics(moments, reference, tally)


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

    def forms(self, trusted: Any = True) -> list[Form]:
        """For each fold, the fit on the other folds' `trusted` pairs."""
        passes, space, names, solve, _ = self.training
        folds = np.where(trusted, self.folds, _LEFT_OUT)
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
    moments = [Moments.empty(space.widths, names, space.device) for _ in range(FOLDS)]
    for fold, rows, xs, ys in _by_fold(shard, space.fitting_rows(), folds):
        _absorb(moments[fold], space, space.inputs(rows, xs, ys), Tally())
    return moments


def _added(first: list[Moments], second: list[Moments]) -> list[Moments]:
    return [a + b for a, b in zip(first, second, strict=True)]


@torch.no_grad()
def _scores_of(shard: Shard, forms: list[Form], folds: Any) -> tuple[Tensor, Tally]:
    tally = Tally()
    # The shard's length is not known here; pages that are never written take no memory.
    scores = torch.empty(len(folds) - shard.first_row, device="cpu")
    for fold, rows, xs, ys in _by_fold(shard, forms[0].space.batch_rows(), folds):
        scores[rows - shard.first_row] = forms[fold].score(rows, xs, ys, tally).float().cpu()
    return scores[: tally.rows].clone(), tally
