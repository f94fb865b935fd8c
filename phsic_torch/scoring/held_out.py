"""A sample of the training pairs in folds, on which fits that left each fold out are judged."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_torch.scoring.form import Form
from phsic_torch.scoring.link import Floats, Link
from phsic_torch.scoring.moments import Moments
from phsic_torch.scoring.solver import PMISolver, Sided
from phsic_torch.scoring.space import SIDES, Space

LEAST_PAIRS = 20  # unlike each other: fewer give a fold too little to judge

_FOLDS, _COPIES_JUDGED = 5, 4
_SKETCH_WIDTH, _BLOCK = 32, 256
_NEAR = 1 / 3  # of the distance at which a shuffled pair has its nearest neighbour


@dataclass(frozen=True)
class Fold:
    """Rows of a sample. Copies share a group, and a group is never split between folds."""

    rows: Any
    judged: Any  # so many copies of a pair would drown the other pairs
    groups: Any  # of those that are judged

    def blocks(self, values: Any, size: int) -> Any:
        """The values of the judged rows, in equal blocks within which every x meets every y."""
        count = -(-len(values) // size)
        size = len(values) // count
        return values[: count * size].reshape(count, size, *values.shape[1:])

    def features(self, features: Sided) -> Sided:
        return _rows_of(features, self.judged)

    def mismatches(self, size: int) -> Any:
        groups = self.blocks(self.groups, size)
        return groups[:, :, None] != groups[:, None]

    def moments(self, features: Sided) -> Moments:
        own = _rows_of(features, self.rows)
        widths = {side: rows.shape[1] for side, rows in own.items()}
        moments = Moments.empty(widths, PMISolver.comoments, own["x"].device)
        moments.absorb(own, torch.promote_types(own["x"].dtype, own["y"].dtype))
        return moments


class Calibration(NamedTuple):
    """A link, and the mean of the bits that it gives held-out pairs, with its standard error."""

    link: Link
    bits: float
    error: float


def _rows_of(features: Sided, rows: Any) -> Sided:
    return {side: each[torch.from_numpy(rows).to(each.device)] for side, each in features.items()}


def folds_of(groups: Any, count: int = _FOLDS) -> list[Fold]:
    """For a sample in random order. There are none if it has too few groups."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    earlier = np.empty_like(groups)  # how many of its group come before each row
    starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    earlier[np.argsort(groups, kind="stable")] = np.arange(len(groups)) - starts
    folds = []
    for fold in range(count if len(sizes) >= LEAST_PAIRS else 0):
        rows = np.flatnonzero(groups % count == fold)
        judged = rows[earlier[rows] < _COPIES_JUDGED]
        folds.append(Fold(rows, judged, groups[judged]))
    return folds


def held_out_moments(
    features: Sided, folds: list[Fold], count: int, total: Moments | None = None
) -> list[Moments]:
    """For the first so many folds, the `total` without that fold. By default it is the folds'."""
    own = [fold.moments(features) for fold in (folds[:count] if total else folds)]
    total = total or functools.reduce(operator.add, own)
    return [total - fold for fold in own[:count]]


def calibrated(
    forms: Iterable[Form], folds: list[Fold], features: Sided, count: int
) -> Calibration:
    """The link for a fit of `count` pairs, from each fold's form."""
    true, mismatched, groups = [], [], []
    for form, fold in zip(forms, folds, strict=True):
        own = fold.features(features)
        a, b = (form.vectors_of_features(own[side], side) for side in SIDES)
        scores = (fold.blocks(a, _BLOCK) @ fold.blocks(b, _BLOCK).mT).numpy(force=True)
        mismatched.append(scores[fold.mismatches(_BLOCK)])
        true.append((a * b).sum(dim=1).numpy(force=True))
        groups.append(fold.groups)
    distinct, places = np.unique(np.concatenate(groups), return_inverse=True)
    scores = np.concatenate(true)
    link = Link.fit(scores, np.concatenate(mismatched), len(distinct), count)
    bits = link(torch.from_numpy(scores)).numpy()
    error = np.linalg.norm(np.bincount(places, bits - bits.mean())) / len(bits)  # copies err alike
    # A level link gives every pair the same bits, which are still no surer than one pair's share.
    return Calibration(link, float(bits.mean()), max(float(error), 1 / len(distinct), 1e-3))


def calibrated_on_sample(
    space: Space, solver: PMISolver, moments: Moments, features: Sided
) -> Calibration | None:
    """For a fit that kept a sample of its features. None if the pairs are too few."""
    groups = copy_groups(features, all(map(are_labels, features.values())), solver.seed)
    # Each fold costs a solve, and may take up to a quarter of the pairs.
    folds = folds_of(groups, -(-4 * len(groups) // moments.count))
    forms = (solver.solve(space, moments - fold.moments(features)) for fold in folds)
    return calibrated(forms, folds, features, moments.count) if folds else None


def are_labels(rows: Tensor) -> bool:
    """Whether the rows are a few whole numbers that repeat, as labels and their indicators do."""
    if (rows != rows.round()).any() or rows.count_nonzero() > 8 * len(rows):
        return False
    return 4 * len(torch.unique(rows, dim=0)) <= len(rows)


def copy_groups(sides: Sided, repeat_by_nature: bool, seed: int) -> Any:
    """For each pair, the first of which it is a copy or a near-copy.

    Nearness is judged against shuffled pairs, since narrow data is full of close neighbours.
    """
    leaders, random = np.arange(len(sides["x"])), np.random.default_rng(seed)
    if repeat_by_nature or len(leaders) < LEAST_PAIRS:
        return leaders
    x, y = (_sketch(rows, random) for rows in sides.values())
    pairs, shuffled = np.c_[x, y], np.c_[x, random.permutation(y)]
    nearest = np.partition(_squared_distances(shuffled[:_BLOCK], shuffled), 1)[:, 1]
    reach = _NEAR**2 * np.quantile(nearest, 0.75) - 1e-12
    for start in range(0, len(pairs), _BLOCK):
        block = slice(start, start + _BLOCK)
        is_near = _squared_distances(pairs[block], pairs[: block.stop]) < reach
        np.fill_diagonal(is_near[:, block], True)
        leaders[block] = is_near.argmax(axis=1)
    while (leaders != leaders[leaders]).any():
        leaders = leaders[leaders]
    return leaders


def _sketch(rows: Tensor, random: np.random.Generator) -> Floats:
    """Few columns with about the same distances, at a usual length of 1."""
    sketch: Floats = rows.double().numpy(force=True)
    if sketch.shape[1] > _SKETCH_WIDTH:
        sketch = sketch @ random.normal(size=(sketch.shape[1], _SKETCH_WIDTH))
    sketch = sketch - np.median(sketch, axis=0)
    return sketch / (float(np.quantile(np.linalg.norm(sketch, axis=1), 0.9)) or 1.0)


def _squared_distances(rows: Floats, others: Floats) -> Floats:
    squares: Floats = (-2 * rows) @ others.T
    squares += np.square(rows).sum(axis=1)[:, None]
    squares += np.square(others).sum(axis=1)
    return squares
