"""`evaluate`: test questions, and how often chance, cosine and the scorers answer them rightly."""

import copy
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import warn, whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.encoders.sentence import SentenceEncoder, default_encoder
from phsic_kernels.features import Inputs
from phsic_kernels.kernels.base import EncoderLike, as_encoder
from phsic_torch.data.columns import (
    Column,
    Contexts,
    Positions,
    Records,
    Texts,
    as_contexts,
    joined,
    texts_in,
    whole_column,
)
from phsic_torch.data.pairs import Pairs, as_conversations, as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.io import CandidateFile, ConversationFile
from phsic_torch.judging.replies.reranker import Reranker
from phsic_torch.judging.replies.scorer import ReplyScorer
from phsic_torch.judging.replies.signals import padded_places
from phsic_torch.judging.replies.terms import Bags, Rarity, overlap
from phsic_torch.judging.replies.training import TooFewPairsError
from phsic_torch.results import Table
from phsic_torch.scoring.scorer import PHSIC, KernelPMI, Scorer
from phsic_torch.scoring.space import Tally

METRICS = ("recall_at_1", "recall_at_2", "mrr", "roc_auc")
_Z = 1.959964
_BATCH_ROWS = 2048
_HARMLESS_LEAK = 0.05  # greetings and the like recur in any chat


class Questions(NamedTuple):
    contexts: Column
    responses: Column  # distinct, so that equal candidates tie exactly
    candidates: Tensor  # (questions, most candidates) rows of `responses`, the right one first
    present: Tensor  # false where a question has fewer candidates, and for a candidate's copies

    @classmethod
    def of(cls, contexts: Column, responses: Column, candidates: Tensor) -> "Questions":
        """Short rows end in -1. A text is one candidate, so no copy of the right one is wrong."""
        ordered, places = candidates.sort(dim=1, stable=True)
        is_first = ordered.diff(dim=1, prepend=ordered[:, :1] - 1) > 0
        present = is_first.scatter(1, places, is_first) & (candidates >= 0)
        if not present[:, 1:].any():
            raise ValueError("each test question has only copies of its right response: add others")
        return cls(contexts, responses, candidates.clamp(min=0), present)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@in_plain_mode
@torch.no_grad()
def evaluate(
    train: Any,
    test: Any,
    *,
    encoder: EncoderLike | None = None,
    models: Mapping[str, Scorer | ReplyScorer[Any]] | None = None,
    candidates: int = 10,
    seed: int = 0,
    device: DeviceLike = None,
) -> Table[dict[str, Any]]:
    """Measure how often each scorer picks the true response out of several.

    Args:
        train: Pairs to fit on: `read_conversations(...)`, `read_pairs(...)`, a tuple `(xs, ys)` or
            a list of pairs. Only a `Reranker` reads more of a context than its last turn.
        test: Other pairs. Or questions with their own candidates: `read_candidates(...)`, or a
            list of (context, candidates, index of the right one).
        encoder: The encoder of every row. None is a small sentence model that reads the texts.
        models: Scorers by name, in place of the default ones. A fitted one is not refitted.
            `train` may be None if each is fitted or has a language model.
        candidates: How many responses to choose among. The wrong ones come from other test rows.
            Equal ones count once, so a copy of the true response is right. Any other tie is wrong.
        seed: For drawing those.
        device: "cpu" (the default) or "cuda".

    Returns:
        A row for chance, cosine and each scorer, and for BM25 beside a `Reranker`. It has the
        metrics, their 95% intervals as `_low` and `_high`, `fit_seconds` (without a sentence
        model's encoding), and `beats_echo`: how often the true response outscores the last turn.

    Example:
        >>> from phsic_torch import HashedNgrams, evaluate, read_pairs, sample_path
        >>> pairs = list(read_pairs(sample_path()))
        >>> rows = evaluate(pairs[:150], pairs[150:], encoder=HashedNgrams(256), candidates=2)
        >>> rows[0]["scorer"], rows[0]["recall_at_1"]
        ('chance', 0.5)
    """
    resolved = resolve_device(device)
    shared = None if encoder is None else as_encoder(encoder)
    questions = with_turns = _questions(test, whole_number("candidates", candidates, 2), seed)
    if isinstance(test, CandidateFile) and not isinstance(train, ConversationFile):
        questions = given_questions(test)  # the turns joined, as read_pairs gives them for a fit
    is_text = [isinstance(side.values, list) for side in questions[:2]]
    has_tables = any(isinstance(side, Records) for side in questions[:2])
    models_share_it = (models is None or encoder is not None) and not has_tables
    if models is None:
        models = {
            "phsic": PHSIC(shared, device=resolved, seed=seed),
            "kernel-pmi": KernelPMI(shared, device=resolved, seed=seed),
            **({"reranker": Reranker(shared, resolved, seed=seed)} if all(is_text) else {}),
        }
    if shared is None and any(is_text):
        shared = default_encoder(texts=texts_in(questions[:2]))
    unfitted: dict[str, Any] = {
        name: model for name, model in models.items() if _is_to_fit(model, train)
    }
    pairs = _pairs(train).rereadable() if unfitted else None
    if pairs and models_share_it and isinstance(shared, SentenceEncoder):
        _encode_ahead(pairs, shared, resolved)
    if pairs:
        _warn_of_leak(pairs, questions)

    asked = _with_echoes(questions) if all(is_text) else questions
    rows = [_row("chance", chance(questions.present), 0.0, 0.5 if all(is_text) else None)]

    def add_row(name: str, scores: Tensor, seconds: float = 0.0) -> None:
        scores, width = scores.cpu(), questions.candidates.shape[1]
        beats_echo = float((scores[:, 0] > scores[:, -1]).double().mean()) if all(is_text) else None
        rows.append(_row(name, metrics(scores[:, :width], questions.present), seconds, beats_echo))

    if not has_tables:
        contexts = _unit_vectors(asked.contexts, shared, "x", resolved)
        responses = _unit_vectors(asked.responses, shared, "y", resolved)
        if contexts.shape[1] == responses.shape[1]:
            add_row("cosine", _products(contexts, responses, asked.candidates))
    for name, model in models.items():
        start = time.perf_counter()
        try:
            fitted = copy.copy(unfitted[name]).fit(pairs) if name in unfitted else model
        except TooFewPairsError as error:
            warn(f"{name} is left out: {error}")
            continue
        seconds = time.perf_counter() - start if name in unfitted else 0.0
        if isinstance(fitted, Reranker) and all(row["scorer"] != "bm25" for row in rows):
            add_row("bm25", _bm25(asked, len(questions.responses), resolved))
        its_own = _with_echoes(with_turns) if isinstance(fitted, ReplyScorer) else asked
        add_row(name, _scores(fitted, its_own), seconds)
    return Table(rows)


def _is_to_fit(model: Any, train: Any) -> bool:
    goes_without = train is None and getattr(model, "language_model", None)
    return hasattr(model, "fit") and not (model.n_pairs or goes_without)


def _pairs(data: Any) -> Pairs:
    if isinstance(data, tuple) and len(data) == 2:
        return as_conversations(*data) if has_turns(data[0]) else as_pairs(*data)
    is_turns = (
        isinstance(data, list)
        and data
        and isinstance(data[0], list | tuple)
        and isinstance(data[0][-1], str)
        and has_turns([pair[0] for pair in data])
    )
    return as_conversations(data) if is_turns else as_pairs(data).true_ones()


def _with_echoes(questions: Questions) -> Questions:
    """With one more candidate for each context: its own last turn."""
    last_turns: Any = questions.contexts.values
    texts = Texts([*questions.responses.listed(), *last_turns])
    responses, places = texts.distinct()
    candidates = torch.column_stack([questions.candidates, places[len(questions.responses) :]])
    return questions._replace(responses=responses, candidates=candidates)


def _scores(model: Scorer | ReplyScorer[Any], questions: Questions) -> Tensor:
    tally = Tally()
    if isinstance(model, ReplyScorer):
        scores: Tensor = model.fitted().logits(*questions[:3], tally)
    else:
        form, (contexts, responses, *_) = model.fitted().form, questions
        a, b = form.encoded(contexts, "x", tally), form.encoded(responses, "y", tally)
        scores = _products(a, b, questions.candidates)
    tally.warn("they rank last in the test")
    return scores


def _bm25(questions: Questions, corpus_size: int, device: torch.device) -> Tensor:
    """Of the last turn, with the word statistics of the first responses, which are no echoes."""
    sides: list[Any] = [side.values for side in questions[:2]]
    queries, replies = (Bags.of(texts, device) for texts in sides)
    rarity = Rarity.of(replies[torch.arange(corpus_size, device=device)])
    blocks = torch.split(torch.arange(len(queries.sizes), device=device), _BATCH_ROWS // 8)
    candidates = questions.candidates.to(device)
    found = (overlap(queries, rows[:, None], replies, candidates[rows], rarity) for rows in blocks)
    return torch.cat([block.bm25 for block in found])


def _questions(test: Any, candidates: int, seed: int) -> Questions:
    is_triples = isinstance(test, list) and test and len(test[0]) == 3
    if isinstance(test, CandidateFile):
        return given_questions(test.with_turns())
    if is_triples and not isinstance(test[0], str):
        return given_questions(test)
    return drawn_questions(_pairs(test), candidates, whole_number("seed", seed, 0))


def _warn_of_leak(pairs: Pairs, questions: Questions) -> None:
    contexts, responses = questions.contexts.values, questions.responses.values
    if not (isinstance(contexts, list) and isinstance(responses, list)):
        return
    rights = (responses[row] for row in questions.candidates[:, 0].tolist())
    unseen = Counter(zip(contexts, rights, strict=True))
    for xs, ys in pairs.batches(_BATCH_ROWS):
        sides: list[Any] = [xs.values, ys.values]
        for pair in unseen.keys() & zip(*sides, strict=True):
            del unseen[pair]
    leaked = len(contexts) - unseen.total()
    if leaked > _HARMLESS_LEAK * len(contexts):
        warn(
            f"{leaked:,} of {len(contexts):,} test pairs are also training pairs, which flatters "
            "the fitted scorers: test on other pairs",
        )


def _encode_ahead(pairs: Pairs, encoder: Encoder, device: torch.device) -> None:
    """Fill the encoder's cache, so that the first scorer is not charged for all of them."""

    def encode(shard: Shard) -> None:
        for rows, xs, ys in shard.batches(_BATCH_ROWS):
            Inputs(xs.values, "x", device, rows).vectors(encoder)
            Inputs(ys.values, "y", device, rows).vectors(encoder)

    Passes(pairs).each("encoding", encode)


def _unit_vectors(rows: Column, encoder: Encoder | None, side: Side, device: Any) -> Tensor:
    """With NaN for those that are unscorable."""
    vectors = Inputs(rows.values, side, device).vectors(encoder)
    return normalize(vectors, dim=1).where(vectors.any(dim=1, keepdim=True), math.nan)


def _products(a: Tensor, b: Tensor, candidates: Tensor) -> Tensor:
    return torch.stack([(a * b[column]).sum(dim=1) for column in candidates.to(a.device).T], dim=1)


def _row(
    scorer: str, estimates: dict[str, Estimate], seconds: float, beats_echo: float | None
) -> dict[str, Any]:
    row: dict[str, Any] = {"scorer": scorer}
    for name, estimate in estimates.items():
        row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row | {"fit_seconds": seconds, "beats_echo": beats_echo}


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
    return Questions.of(contexts, responses, rows)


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
    return Questions.of(column, whole_column(list(places)), padded)


def has_turns(contexts: Any) -> bool:
    """Whether a column in memory holds lists of texts or of messages."""
    return isinstance(contexts, list | tuple) and any(
        isinstance(row, list | tuple) and row and isinstance(row[0], str | Mapping)
        for row in contexts
    )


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
