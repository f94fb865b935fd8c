"""`evaluate`: how often chance, cosine and the scorers pick the true response."""

import copy
import math
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.encoders.sentence import SentenceEncoder, default_encoder
from phsic_kernels.inputs import Inputs
from phsic_kernels.kernels.base import EncoderLike, as_encoder
from phsic_torch.data.columns import (
    Column,
    Texts,
    joined,
    whole_column,
)
from phsic_torch.data.pairs import Pairs, as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_torch.io import CandidateFile
from phsic_torch.results import Table
from phsic_torch.scoring.kernel_pmi import KernelPMI
from phsic_torch.scoring.phsic import PHSIC
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import Tally


class Questions(NamedTuple):
    contexts: Column
    responses: Column  # distinct, so that equal candidates tie exactly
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
    responses, places = ys.distinct()
    rows = places[torch.from_numpy((steps + np.arange(count)[:, None]) % count)]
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
    return Questions(
        whole_column(contexts), whole_column(list(places)), padded.clamp(min=0), padded >= 0
    )


METRICS = ("recall_at_1", "recall_at_2", "mrr", "roc_auc")
_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def measure(scores: Tensor, present: Tensor) -> dict[str, Estimate]:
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


_BATCH_ROWS = 2048
_HARMLESS_LEAK = 0.05  # greetings and the like recur in any chat
Embedded = tuple[Tensor, Tensor]  # vectors, and which of them are usable


@in_plain_mode
@torch.no_grad()
def evaluate(
    train: Any,
    test: Any,
    *,
    encoder: EncoderLike | None = None,
    models: Mapping[str, Scorer] | None = None,
    candidates: int = 10,
    seed: int = 0,
    device: DeviceLike = None,
) -> Table[dict[str, Any]]:
    """Measure how often each scorer picks the true response out of several.

    Args:
        train: Pairs to fit on: `read_pairs(...)`, a tuple `(xs, ys)` or a list of pairs.
        test: Other pairs. Or questions with their own candidates: `read_candidates(...)`, or a
            list of (context, candidates, index of the right one).
        encoder: The encoder of every row. None is a small English sentence model.
        models: Scorers by name, in place of the default ones. A fitted one is not refitted.
        candidates: How many responses to choose among. The wrong ones come from other test rows.
        seed: For drawing those.
        device: "cpu" (the default) or "cuda".

    Returns:
        A row for chance, cosine and each scorer. It has the metrics, their 95% intervals as
        `_low` and `_high`, and `fit_seconds`, which leaves out a sentence model's encoding.

    Example:
        >>> from phsic_torch import HashedNgrams, evaluate, read_pairs, sample_path
        >>> pairs = list(read_pairs(sample_path()))
        >>> rows = evaluate(pairs[:150], pairs[150:], encoder=HashedNgrams(256), candidates=2)
        >>> rows[0]["scorer"], rows[0]["recall_at_1"]
        ('chance', 0.5)
    """
    resolved = resolve_device(device)
    shared = None if encoder is None else as_encoder(encoder)
    questions = _questions(test, whole_number("candidates", candidates, 2), seed)
    models_share_it = models is None or encoder is not None
    if models is None:
        models = {
            "phsic": PHSIC(shared, device=resolved, seed=seed),
            "kernel-pmi": KernelPMI(shared, device=resolved, seed=seed),
        }
    if shared is None and any(isinstance(side, Texts) for side in questions[:2]):
        shared = default_encoder()
    pairs = None if all(model.n_pairs for model in models.values()) else _pairs(train).rereadable()
    if pairs and models_share_it and isinstance(shared, SentenceEncoder):
        _encode_ahead(pairs, shared, resolved)

    if pairs:
        _warn_of_leak(pairs, questions)

    rows = [_row("chance", chance(questions.present), 0.0)]
    contexts = _unit_vectors(questions.contexts, shared, "x", resolved)
    responses = _unit_vectors(questions.responses, shared, "y", resolved)
    if contexts[0].shape[1] == responses[0].shape[1]:
        rows.append(_row("cosine", _measured(questions, contexts, responses), 0.0))
    for name, model in models.items():
        start = time.perf_counter()
        fitted = model if model.n_pairs else copy.copy(model).fit(pairs)
        seconds = 0.0 if model.n_pairs else time.perf_counter() - start
        form, tally = fitted._form(), Tally()
        contexts = form.column_vectors(questions.contexts, "x", tally)
        responses = form.column_vectors(questions.responses, "y", tally)
        tally.warn("they rank last in the test")
        rows.append(_row(name, _measured(questions, contexts, responses), seconds))
    return Table(rows)


def _pairs(data: Any) -> Pairs:
    return as_pairs(*data) if isinstance(data, tuple) and len(data) == 2 else as_pairs(data)


def _questions(test: Any, candidates: int, seed: int) -> Questions:
    is_triples = isinstance(test, list) and test and len(test[0]) == 3
    if isinstance(test, CandidateFile) or (is_triples and not isinstance(test[0], str)):
        return given_questions(test)
    return drawn_questions(_pairs(test), candidates, whole_number("seed", seed, 0))


def _warn_of_leak(pairs: Pairs, questions: Questions) -> None:
    contexts, responses = questions.contexts.values, questions.responses.values
    if isinstance(contexts, Tensor) or isinstance(responses, Tensor):
        return
    rights = (responses[row] for row in questions.candidates[:, 0].tolist())
    unseen = Counter(zip(contexts, rights, strict=True))
    for xs, ys in pairs.batches(_BATCH_ROWS):
        for pair in unseen.keys() & zip(xs.values, ys.values, strict=True):
            del unseen[pair]
    leaked = len(contexts) - unseen.total()
    if leaked > _HARMLESS_LEAK * len(contexts):
        warnings.warn(
            f"{leaked:,} of {len(contexts):,} test pairs are also training pairs, which flatters "
            "the fitted scorers: test on other pairs",
            stacklevel=5,
        )


def _encode_ahead(pairs: Pairs, encoder: Encoder, device: torch.device) -> None:
    """Fill the encoder's cache, so that the first scorer is not charged for all of them."""

    def encode(shard: Shard) -> None:
        for rows, xs, ys in shard.batches(_BATCH_ROWS):
            Inputs(xs.values, "x", device, rows).vectors(encoder)
            Inputs(ys.values, "y", device, rows).vectors(encoder)

    Passes(pairs).each("encoding", encode)


def _unit_vectors(
    column: Column, encoder: Encoder | None, side: Side, device: torch.device
) -> Embedded:
    vectors = Inputs(column.values, side, device).vectors(encoder)
    return torch.nn.functional.normalize(vectors, dim=1), vectors.any(dim=1)


def _measured(questions: Questions, contexts: Embedded, responses: Embedded) -> dict[str, Estimate]:
    (a, usable_a), (b, usable_b) = contexts, responses
    candidates = questions.candidates.to(a.device)
    scores = torch.stack([(a * b[column]).sum(dim=1) for column in candidates.T], dim=1)
    scores = scores.masked_fill(~(usable_a[:, None] & usable_b[candidates]), math.nan)
    return measure(scores.cpu(), questions.present)


def _row(scorer: str, estimates: dict[str, Estimate], seconds: float) -> dict[str, Any]:
    row: dict[str, Any] = {"scorer": scorer}
    for name, estimate in estimates.items():
        row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row | {"fit_seconds": seconds}
