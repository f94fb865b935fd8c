"""`evaluate`: chance, cosine and the scorers side by side."""

import copy
import math
import time
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.encoders.sentence import SentenceEncoder, default_encoder
from phsic_kernels.inputs import Inputs, Values
from phsic_kernels.kernels.base import EncoderLike, as_encoder
from phsic_torch.data.pairs import Pairs, as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.devices import DeviceLike, resolve_device
from phsic_torch.evaluation.metrics import Estimate, chance, measure
from phsic_torch.evaluation.questions import Questions, drawn_questions, given_questions
from phsic_torch.modes import in_plain_mode
from phsic_torch.reading import CandidateFile
from phsic_torch.scoring.kernel_pmi import KernelPMI
from phsic_torch.scoring.phsic import PHSIC
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.tally import Tally
from phsic_torch.table import Table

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
    """How often each scorer picks the true response out of `candidates`.

    `train` and `test` are `read_pairs(...)`, a tuple `(xs, ys)` or a list of pairs. `test` may
    bring its own candidates: `read_candidates(...)`, or a list of (context, candidates, index).
    `models` replaces the default PHSIC and KernelPMI over `encoder`; fitted ones are not refitted.
    Each row has the metrics, their 95% intervals as `_low` and `_high`, and `fit_seconds`,
    which leaves out a sentence model's encoding.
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
    if shared is None and any(isinstance(side, list) for side in questions[:2]):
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
    contexts, responses = questions.contexts, questions.responses
    if isinstance(contexts, Tensor) or isinstance(responses, Tensor):
        return
    rights = (responses[row] for row in questions.candidates[:, 0].tolist())
    unseen = Counter(zip(contexts, rights, strict=True))
    for xs, ys in pairs.batches(_BATCH_ROWS):
        for pair in unseen.keys() & zip(xs, ys, strict=True):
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
            Inputs(xs, "x", device, rows).vectors(encoder)
            Inputs(ys, "y", device, rows).vectors(encoder)

    Passes(pairs).each("encoding", encode)


def _unit_vectors(
    values: Values, encoder: Encoder | None, side: Side, device: torch.device
) -> Embedded:
    vectors = Inputs(values, side, device).vectors(encoder)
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
