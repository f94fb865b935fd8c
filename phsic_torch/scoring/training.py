"""Passes over the training pairs: one fit on all of them, or one on all but each fold."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from phsic_kernels.encoders.base import composed
from phsic_kernels.inputs import Values
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.data.values import joined, picked
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import Space, Tally
from phsic_torch.scoring.statistics import Moments

FOLDS = 5
_LEFT_OUT = 255


@dataclass(frozen=True)
class CrossFit:
    """Pairs split into folds, with one set of feature maps for them all."""

    model: Scorer
    passes: Passes
    space: Space
    folds: Any  # one byte for each pair

    @classmethod
    def prepare(cls, model: Scorer, passes: Passes) -> "CrossFit":
        passes.allow_rereading()
        space = model._new_space(passes)
        folds = passes.each("reading", functools.partial(_folds_of, seed=model._seed))
        return cls(model, passes, space, np.concatenate(folds))

    def scores(self, forms: list[Form]) -> tuple[Tensor, Tally]:
        """Each pair's score under its fold's form."""
        work = functools.partial(_scores_of, forms=forms, folds=self.folds)
        scores, tallies = zip(*self.passes.each("scoring", work), strict=True)
        return torch.cat(scores), sum(tallies, Tally())

    def forms(self, trusted: Any = True) -> list[Form]:
        """For each fold, the fit on the other folds' `trusted` pairs."""
        names, folds = self.model._comoments, np.where(trusted, self.folds, _LEFT_OUT)
        work = functools.partial(_moments_of, space=self.space, names=names, folds=folds)
        moments = self.passes.total("fitting", work, _added)
        total = functools.reduce(operator.add, moments)
        if total.count - max(fold.count for fold in moments) < 2:
            raise ValueError(
                f"{total.count:,} usable pairs are too few, or too much alike, to judge each by "
                "the others: give more pairs, or filter with a fitted model"
            )
        return [self.model._solve(self.space, total - moments.pop(0)) for _ in range(FOLDS)]


def _folds_of(shard: Shard, seed: int) -> Any:
    """By content, so that copies of a pair share a fold and cannot vouch for each other."""
    folds = bytearray()
    for _, xs, ys in shard.batches(8192):
        folds.extend(
            xxhash.xxh3_64_intdigest(y, xxhash.xxh3_64_intdigest(x, seed)) % FOLDS
            for x, y in zip(_contents(xs), _contents(ys), strict=True)
        )
    return np.frombuffer(folds, dtype=np.uint8)


def _contents(values: Values) -> Any:
    if isinstance(values, Tensor):
        return values.detach().double().cpu().contiguous().numpy()
    return [text.encode(errors="surrogatepass") for text in composed(values)]


def _by_fold(shard: Shard, size: int, folds: Any) -> Iterator[tuple[int, Any, Values, Values]]:
    """Batches whose pairs are all of one fold: the fold, the pairs' positions, xs and ys.

    All but the last are full, since the allocator and oneDNN hold on to memory for each new shape.
    """
    waiting: dict[int, tuple[Any, Values, Values]] = {}
    for rows, xs, ys in shard.batches(size):
        for fold in range(FOLDS):
            places = np.flatnonzero(folds[rows.start : rows.stop] == fold)
            at, x, y = places + rows.start, picked(xs, places), picked(ys, places)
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
    for fold, rows, xs, ys in _by_fold(shard, space.batch_rows(), folds):
        x, y = space.inputs(rows, xs, ys)
        features, _ = space.features(x, y, Tally())
        moments[fold].absorb(features, torch.promote_types(x.dtype, y.dtype))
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
