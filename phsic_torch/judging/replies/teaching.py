"""Fitting a Reranker: its kernel on all the pairs, and its judges on some that are held out."""

import functools
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import warn
from phsic_kernels.encoders.base import Side, is_blank
from phsic_kernels.inputs import Inputs
from phsic_kernels.products import column_products
from phsic_torch.data.columns import Positions, Texts
from phsic_torch.data.contexts import Contexts
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.replies.history import BATCH_ROWS, HistorySpace, Learnt, Variates
from phsic_torch.judging.replies.negatives import MOST_GIVEN, Held, Lesson, of_kind
from phsic_torch.judging.replies.panel import Panel
from phsic_torch.judging.replies.signals import Signals
from phsic_torch.judging.replies.verdicts import Verdicts
from phsic_torch.scoring.space import Recipe, Space, Tally

_LEAST_PAIRS, _SAMPLE_ROWS, _ANCHORS, _QUANTILES = 10, 3072, 256, 2048
_FOLDS, _LEAST_HELD, _MOST_HELD, _MOST_TAUGHT, _LONGEST_BLOCK = 5, 1000, 5000, 4000, 100
_TAUGHT_RIDGE, _FEW_PAIRS = 2.0, 100
_TOO_FEW = f"a Reranker needs at least {_LEAST_PAIRS} usable pairs, and a few hundred to do well"


class TooFewPairsError(ValueError):
    """The pairs are too few, or too much alike, to make wrong replies from."""


def teach(passes: Passes, recipes: dict[Side, Recipe], device: torch.device, seed: int) -> Verdicts:
    if passes.count() < _LEAST_PAIRS:
        raise TooFewPairsError(f"{_TOO_FEW}: got {passes.count()}")
    space = Space.fit(recipes, passes, device, seed)
    contexts, replies = passes.sample(_SAMPLE_ROWS, seed)[1]
    assert isinstance(contexts, Contexts)
    history = HistorySpace.fit(space, contexts, replies, seed)

    positions, held = _held_out(passes, seed)
    folds = [np.flatnonzero(held.folds == fold) for fold in np.unique(held.folds)]
    shards = (Shard(as_pairs(held.contexts[rows], held.replies[rows])) for rows in folds)
    parts = [history.learn(shard, skipped=positions[:0]) for shard in shards]
    rest = passes.total(
        "fitting", functools.partial(history.learn, skipped=positions), Learnt.merged
    )
    moments, rarity, tally = functools.reduce(Learnt.merged, parts, rest)
    del rest  # its moments take some 300 MB
    if moments.count - max(part.moments.count for part in parts) < _LEAST_PAIRS // 2:
        raise TooFewPairsError(f"{_TOO_FEW}: got {moments.count} among {tally.rows}")
    tally.warn("they were left out of the fit")
    if moments.count < _FEW_PAIRS:
        warn(f"{moments.count} pairs are few for a Reranker: trust its scores from a few hundred")

    variates = history.solve(moments, seed)
    direction, taught = _taught(history, variates, held)
    signals = Signals(space, variates.with_taught(direction), rarity, torch.empty(0))
    sample = signals.queries(contexts[:_ANCHORS], Tally())
    signals = replace(signals, anchors=sample.turns.embedding[sample.slots[:, 0]])
    lessons = []
    for rows, part in zip(folds, parts, strict=True):
        without = history.solve(moments - part.moments, seed).with_taught(direction)
        lessons.append(Lesson(replace(signals, variates=without), held, rows, seed).groups(taught))
    measured, weights = (torch.cat(tensors) for tensors in zip(*lessons, strict=True))
    random = of_kind("random", measured, weights)
    if not len(random) or not len(of_kind("true", measured, weights)):
        raise TooFewPairsError(
            "the replies are all alike, so there is no wrong one to learn against"
        )
    panel = Panel.fit(measured, weights, has_history=variates.groups > 1, seed=seed)
    probes = variates.of_contexts(sample.turns.projected, sample.slots)
    places = (torch.arange(_QUANTILES, device=device) + 0.5) * (len(random) / _QUANTILES)
    mismatched = panel.logits(random).sort().values[places.long()]
    return Verdicts(signals, panel, moments.count, mismatched, probes)


def _held_out(passes: Passes, seed: int) -> tuple[Positions, Held]:
    """Whole blocks of rows, since neighbours often come from one conversation or one document.

    One fold is enough where the pairs are many. Pairs with negatives are held out first.
    """
    count = passes.count()
    size = min(max(count // (4 * _FOLDS), 1), _LONGEST_BLOCK)
    ranks = np.random.default_rng(seed).permutation(-(-count // size))
    with_negatives = np.concatenate(passes.each("reading", _rows_with_negatives))
    with_negatives = with_negatives[np.argsort(ranks[with_negatives // size], kind="stable")][
        :_MOST_TAUGHT
    ]
    per_fold = max(1, min(len(ranks) // _FOLDS, _MOST_HELD // size))
    folds = min(math.ceil(max(_LEAST_HELD, len(with_negatives)) / (per_fold * size)), _FOLDS)
    rows = (np.flatnonzero(ranks < folds * per_fold)[:, None] * size + np.arange(size)).flatten()
    positions = np.union1d(rows[rows < count], with_negatives)
    contexts, replies = passes.rows_at(positions)
    assert isinstance(contexts, Contexts) and isinstance(replies, Texts)
    return positions, Held(contexts, replies, ranks[positions // size] % folds, positions // size)


def _rows_with_negatives(shard: Shard) -> Positions:
    found = [np.zeros(0, dtype=np.int64)]
    for rows, contexts, _ in shard.batches(BATCH_ROWS):
        assert isinstance(contexts, Contexts)
        found.append(np.flatnonzero(list(map(bool, contexts.negatives))) + rows.start)
    return np.concatenate(found)


def _taught(
    history: HistorySpace, variates: Variates, held: Held
) -> tuple[Tensor, dict[str, float]]:
    """A ridge regression that tells true replies from given wrong ones, by the reply alone.

    Gives its weights, and for each text that it was fitted on the value without that text.
    """
    rows = list(zip(held.contexts.negatives, held.replies.values, strict=True))
    wrong = dict.fromkeys(text for negatives, _ in rows for text in negatives[:MOST_GIVEN])
    true = dict.fromkeys(y for negatives, y in rows if negatives and not is_blank(y))
    others = [y for _, y in rows if y not in true and not is_blank(y)]
    true |= dict.fromkeys(others[: max(0, min(len(wrong), _MOST_TAUGHT) - len(true))])
    # A text on both lists is wrong only for its context, which this cannot see.
    sides = (
        [t for t in true if t not in wrong],
        [t for t in wrong if t not in true][: 2 * _MOST_TAUGHT],
    )
    mean, scale = variates.means["y"], history.weights["y"].sqrt()
    if not all(sides):
        return torch.zeros_like(mean), {}
    texts, space = [*sides[0], *sides[1]], history.space
    batches = (
        Inputs(texts[at : at + BATCH_ROWS], "y", space.device)
        for at in range(0, len(texts), BATCH_ROWS)
    )
    features = (torch.cat([space.maps["y"](batch) for batch in batches]) - mean) * scale
    centre = features.mean(dim=0)
    features -= centre
    targets = (torch.arange(len(texts), device=mean.device) < len(sides[0])).double()
    targets -= targets.mean()
    gram = column_products(features, features).double()
    gram.diagonal().add_(_TAUGHT_RIDGE * float(gram.trace()) / len(texts) + 1e-9)
    root = torch.linalg.cholesky(gram)
    whitened = torch.linalg.solve_triangular(root, features.T.double(), upper=False)
    direction = torch.linalg.solve_triangular(root.T, (whitened @ targets)[:, None], upper=True)[
        :, 0
    ]
    leverage = whitened.square().sum(dim=0)
    left_out = (whitened @ targets @ whitened - leverage * targets) / (1 - leverage)
    values = left_out + centre.double() @ direction
    return direction * scale, dict(zip(texts, values.tolist(), strict=True))
