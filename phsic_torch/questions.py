"""Test questions, each with one right response, and the metrics of answering them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_torch.data.columns import Column, Contexts, Positions, as_contexts, joined, whole_column
from phsic_torch.data.pairs import Pairs
from phsic_torch.judging.replies.fitted import padded_places


class Questions(NamedTuple):
    contexts: Column
    responses: Column  # distinct, so that equal candidates tie exactly
    candidates: Tensor  # (questions, most candidates) rows of `responses`, the right one first
    present: Tensor  # false where a question has fewer candidates


def drawn_questions(pairs: Pairs, candidates: int, seed: int) -> Questions:
    """Each pair's wrong responses are those of other rows, drawn without replacement.

    Where the contexts have histories, they come from other conversations.
    """
    pairs.first()
    contexts, ys = map(joined, zip(*pairs.batches(2**16), strict=True))
    count = len(contexts)
    if count < candidates:
        raise ValueError(
            f"choosing among {candidates} candidates needs at least {candidates} test pairs, "
            f"got {count}: give more pairs or fewer candidates"
        )
    ends, sizes = _conversations(contexts, ys, count - candidates + 1)
    generator = np.random.default_rng(seed)
    steps = np.zeros((count, candidates), dtype=np.int64)
    for column in range(1, candidates):
        # The k-th of the rows not yet taken: step over each taken one, in rising order.
        drawn = generator.integers(count - sizes + 1 - column, size=count)
        for taken in np.sort(steps[:, :column], axis=1).T:
            drawn += drawn >= taken
        steps[:, column] = drawn
    responses, places = ys.distinct()
    others = (steps[:, 1:] + ends[:, None] - 1) % count
    rows = places[torch.from_numpy(np.column_stack([np.arange(count), others]))]
    return Questions(contexts, responses, rows, torch.ones_like(rows, dtype=torch.bool))


def _conversations(contexts: Column, replies: Column, longest: int) -> tuple[Positions, Positions]:
    """For each row, where its conversation ends and how many rows it has.

    If one is too long to leave enough other rows, each row counts as a conversation of its own.
    """
    starts = np.ones(len(replies), dtype=bool)
    if isinstance(contexts, Contexts):
        steps = zip(contexts.turns[1:], contexts.values, replies.listed(), strict=False)
        starts[1:] = [turns[-2:] != (before, reply) for turns, before, reply in steps]
    sizes = np.diff(np.flatnonzero(starts), append=len(starts))
    sizes = sizes if sizes.max() <= longest else np.ones(len(starts), dtype=np.int64)
    return np.repeat(sizes.cumsum(), sizes), np.repeat(sizes, sizes)


def given_questions(questions: Iterable[Any]) -> Questions:
    """From (context, candidates, index of the right one)."""
    contexts, rows = [], []
    places: dict[str, int] = {}
    for number, (context, candidates, answer) in enumerate(questions):
        if len(candidates) < 2 or not 0 <= answer < len(candidates):
            raise ValueError(
                f"question {number} needs two or more candidates and the index of one of them, "
                f"got {len(candidates)} and {answer}"
            )
        contexts.append(context)
        rows.append([candidates[answer], *candidates[:answer], *candidates[answer + 1 :]])
    if not rows:
        raise ValueError("there are no test questions")
    padded = padded_places(rows, places, "cpu")
    column = as_contexts(contexts) if has_turns(contexts) else whole_column(contexts)
    return Questions(column, whole_column(list(places)), padded.clamp(min=0), padded >= 0)


def has_turns(contexts: Any) -> bool:
    """Whether a column in memory holds lists of texts or of messages."""
    return isinstance(contexts, list | tuple) and any(
        isinstance(row, list | tuple) and row and isinstance(row[0], str | Mapping)
        for row in contexts
    )


METRICS = ("recall_at_1", "recall_at_2", "mrr", "roc_auc")
_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def metrics(scores: Tensor, present: Tensor) -> dict[str, Estimate]:
    """From (questions, candidates) scores with the right one first; `present` marks real ones.

    An unscorable candidate ranks last.
    """
    scores = scores.double().nan_to_num(nan=-math.inf, neginf=-math.inf)
    right, wrong, is_wrong = scores[:, 0], scores[:, 1:], present[:, 1:]
    ranks = 1 + ((wrong >= right[:, None]) & is_wrong).sum(dim=1)
    estimates = _share(ranks <= 1), _share(ranks <= 2), _mean(1 / ranks.double())
    return dict(zip(METRICS, (*estimates, _roc_auc(right, wrong, is_wrong)), strict=True))


def chance(present: Tensor) -> dict[str, Estimate]:
    """The exact expectations for a random order."""
    sizes = present.sum(dim=1).double()
    reciprocals = 1 / torch.arange(1, present.shape[1] + 1, device=present.device).double()
    harmonic = (reciprocals * present).sum(dim=1)
    values = [float(hits.div(sizes).mean()) for hits in (sizes**0, sizes.clamp(max=2), harmonic)]
    return {name: Estimate(v, v, v) for name, v in zip(METRICS, [*values, 0.5], strict=True)}


def _share(hits: Tensor) -> Estimate:
    """Wilson's interval, which stays honest near 0 and 1."""
    share, pull = float(hits.double().mean()), _Z**2 / len(hits)
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - half, share), 0.0), min(max(centre + half, share), 1.0))


def _mean(values: Tensor) -> Estimate:
    mean = float(values.mean())
    half = _Z * float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    return Estimate(mean, max(mean - half, 0.0), min(mean + half, 1.0))


def _roc_auc(right: Tensor, wrong: Tensor, is_wrong: Tensor) -> Estimate:
    """Over all right and wrong pairs pooled, with DeLong's variance taken question by question."""
    negatives, positives = wrong[is_wrong].sort().values, right.sort().values
    beats = torch.searchsorted(negatives, right.contiguous()).double() / len(negatives)
    not_above = torch.searchsorted(positives, wrong.contiguous(), right=True)
    beaten = 1 - not_above.double() / len(positives)
    from_wrong = ((beaten - beats.mean()) * is_wrong).sum(dim=1) * len(right) / len(negatives)
    return _mean(beats + from_wrong)
