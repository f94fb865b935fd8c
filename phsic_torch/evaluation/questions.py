"""Contexts with one right response and some wrong ones."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.inputs import Values
from phsic_torch.data.pairs import Pairs
from phsic_torch.data.values import joined
from phsic_torch.scoring.ranking import distinct


class Questions(NamedTuple):
    contexts: Values
    responses: Values  # distinct, so that equal candidates tie exactly
    candidates: Tensor  # (questions, most candidates) rows of `responses`, the right one first
    present: Tensor  # false where a question has fewer candidates


def drawn_questions(pairs: Pairs, candidates: int, seed: int) -> Questions:
    """Each pair's wrong responses are those of other rows, drawn without replacement."""
    pairs.first()
    contexts, ys = map(joined, zip(*pairs.batches(2**16), strict=True))
    count = len(contexts)
    if count < candidates:
        raise ValueError(
            f"choosing among {candidates} candidates needs at least {candidates} test pairs, "
            f"got {count}: give more pairs or fewer candidates"
        )
    generator = np.random.default_rng(seed)
    steps = np.zeros((count, candidates), dtype=np.int64)
    for column in range(1, candidates):
        # The k-th of the rows not yet taken: step over each taken one, in rising order.
        drawn = generator.integers(count - column, size=count)
        for taken in np.sort(steps[:, :column], axis=1).T:
            drawn += drawn >= taken
        steps[:, column] = drawn
    responses, places = distinct(ys)
    rows = places.cpu()[torch.from_numpy((steps + np.arange(count)[:, None]) % count)]
    return Questions(contexts, responses, rows, torch.ones_like(rows, dtype=torch.bool))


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
        ordered = [candidates[answer], *candidates[:answer], *candidates[answer + 1 :]]
        contexts.append(context)
        rows.append([places.setdefault(text, len(places)) for text in ordered])
    if not rows:
        raise ValueError("there are no test questions")
    most = max(map(len, rows))
    padded = torch.tensor([row + [-1] * (most - len(row)) for row in rows], device="cpu")
    return Questions(contexts, list(places), padded.clamp(min=0), padded >= 0)
