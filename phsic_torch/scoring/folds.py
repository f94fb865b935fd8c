"""Cross-fitting: every pair is scored by a fit that has not seen it."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.devices import upload
from phsic_torch.data.columns import Column
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.scoring.fitted import Gathering
from phsic_torch.scoring.form import Form, as_float32
from phsic_torch.scoring.moments import Moments, added, require_room
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.solver import FewPairs, PMISolver, Solver
from phsic_torch.scoring.space import Rows, Space, Tally

FOLDS = 5
_LEFT_OUT = 255


@dataclass(frozen=True)
class CrossFit:
    """One fit for each fold of the pairs, on the other folds. The fits share their feature maps."""

    passes: Passes
    space: Space
    solver: Solver
    folds: Any  # one byte for each pair

    @classmethod
    def of(cls, model: Scorer, passes: Passes, folds: Any = None) -> "CrossFit":
        """With the settings of `model`. By default, copies of a pair share a fold."""
        space, solver, _ = model.choose(passes)
        require_room(space.widths, solver.comoments, space.device, FOLDS + 1)
        folds = fingerprints(passes, solver.seed, FOLDS) if folds is None else folds
        return cls(passes, space, solver, folds)

    def forms(self, trusted: Any = True) -> list[Form]:
        """For each fold, the fit on the other folds' `trusted` pairs."""
        space, folds = self.space, np.where(trusted, self.folds, _LEFT_OUT)
        # A given or chosen ridge may be too small for the float32 of a Gram matrix.
        solver = self.solver
        if isinstance(solver, PMISolver) and solver.has_usual_ridge and self._few[0]:
            pairs, kept = self._few[0], folds[self._few[1]]
            fits = [np.flatnonzero((kept != f) & (kept != _LEFT_OUT)) for f in range(FOLDS)]
            if min(map(len, fits)) >= 2:
                places = (torch.from_numpy(at).to(space.device) for at in fits)
                return [solver.solve(space, pairs[at]) for at in places]
        work = functools.partial(_moments_of, space, self.solver, folds)
        moments = self.passes.total("fitting", work, added)
        total = functools.reduce(operator.add, moments)
        if total.count - max(fold.count for fold in moments) < 2:
            raise ValueError(
                f"{total.count:,} usable pairs are too few, or too much alike, to judge each by "
                "the others: give more pairs, or filter with a fitted model"
            )
        return [self.solver.solve(space, total - moments.pop(0)) for _ in range(FOLDS)]

    def scores(self, forms: list[Form]) -> tuple[Tensor, Tally]:
        """Each pair's score under its fold's form."""
        work = functools.partial(_scores_of, forms, self.folds)
        scores, tallies = zip(*self.passes.each("scoring", work), strict=True)
        return torch.cat(scores), sum(tallies, Tally())

    @functools.cached_property
    def _few(self) -> tuple[FewPairs | None, Any]:
        """The usable pairs' features and which pairs those are, if they are few enough to hold."""
        if not FewPairs.suit(self.space, len(self.folds)):
            return None, None
        rows = np.arange(len(self.folds))
        features, usable = self.space.features((rows, *self.passes.rows_at(rows)), Tally())
        return FewPairs.of(self.space, features), usable.cpu().numpy()


def fingerprints(passes: Passes, seed: int = 0, groups: int = 0) -> Any:
    """A hash of each pair's content, or one byte that puts it in one of so many `groups`."""

    def hashes_of(shard: Shard) -> list[Any]:
        hashes = (ys.fingerprints(xs.fingerprints(seed)) for _, xs, ys in shard.batches(8192))
        return [(each % groups).astype(np.uint8) if groups else each for each in hashes]

    return np.concatenate([each for shard in passes.each("reading", hashes_of) for each in shard])


def held_out_scores(forms: list[Form], folds: Any, xs: Column, ys: Column) -> Tensor:
    """The score of each of a few pairs, by the form of the fold that is given for it."""
    return _scores_of(forms, folds, Shard(as_pairs(xs, ys)))[0]


def shuffled_within(folds: Any, random: np.random.Generator | None = None) -> Any:
    """For each row another of its fold, so that one fit has seen neither."""
    lenders = np.arange(len(folds))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        rows = random.permutation(rows) if random else rows
        lenders[rows] = np.roll(rows, 1)
    return lenders


def _by_fold(shard: Shard, size: int, folds: Any) -> Iterator[tuple[int, Rows]]:
    """Batches of about `size` pairs that are all of one fold."""
    for rows, xs, ys in shard.batches(size * FOLDS):
        for fold in range(FOLDS):
            if len(places := np.flatnonzero(folds[rows.start : rows.stop] == fold)):
                yield fold, (places + rows.start, xs[places], ys[places])


@torch.no_grad()
def _moments_of(space: Space, solver: Solver, folds: Any, shard: Shard) -> list[Moments]:
    tally = Tally()
    gatherings = [Gathering(space, solver, tally) for _ in range(FOLDS)]
    with tally.put_off(space.device):
        for fold, batch in _by_fold(shard, space.fitting_rows(), folds):
            gatherings[fold].add(batch, tally.rows)
    return [gathering.gathered()[0] for gathering in gatherings]


@torch.no_grad()
def _scores_of(forms: list[Form], folds: Any, shard: Shard) -> tuple[Tensor, Tally]:
    tally, space = Tally(), forms[0].space
    # The shard's length is not known here; pages that are never written take no memory.
    scores = torch.empty(len(folds) - shard.first_row, dtype=torch.float64, device=space.device)
    with tally.put_off(space.device):
        for fold, batch in _by_fold(shard, space.batch_rows(), folds):
            places = upload(torch.from_numpy(batch[0] - shard.first_row), space.device)
            scores.index_copy_(0, places, forms[fold].score(batch, tally).double())
    return as_float32(scores[: tally.rows]).cpu(), tally
