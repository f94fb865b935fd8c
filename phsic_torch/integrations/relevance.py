"""Any scorer or index as other systems want a reranker: many queries at once, scores in [0, 1]."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from phsic_kernels.devices import CPU, in_plain_mode
from phsic_torch.data.columns import Contexts, Turns, as_turns
from phsic_torch.judging.replies.fitted import probabilities
from phsic_torch.judging.replies.signals import padded_places
from phsic_torch.saving import load
from phsic_torch.scoring.index import Index
from phsic_torch.scoring.space import Tally

Question = tuple[Turns, Sequence[str]]  # a context and its candidates

_UNSCORABLE_GAP = 100  # how far a blank text's score lies below 0 and all the others


class RankedText(NamedTuple):
    position: int
    relevance: float  # from 0 to 1
    score: float  # a kernel score, or the log-odds of a Reranker's probability


class Relevance:
    """A `Reranker`'s probabilities stay as they are. A kernel score s becomes

        1/2 + arctan((s - median) / deviation) / pi

    by the median and deviation of mismatched pairs. Unlike a percentile or a logistic curve, that
    never reaches 1, so the best candidates keep their order.
    """

    @in_plain_mode
    def __init__(self, model: Any) -> None:
        model = load(model) if isinstance(model, str | os.PathLike) else model
        if not hasattr(model, "percentile") and not isinstance(model, Index):
            raise TypeError(
                "model must be a fitted PHSIC, KernelPMI or Reranker, or the path of a saved one, "
                f"got {type(model).__name__}"
            )
        self.model, self._is_reranker = model, model.kind == "reranker"
        fit: Any = model if isinstance(model, Index) else model.fitted()
        self._scorer = fit.scorer if fit is model else fit if self._is_reranker else fit.form
        mismatched = fit.mismatched
        is_spread = len(mismatched) > 1 and bool(mismatched.std() > 0)
        self._median = float(mismatched.median()) if is_spread else 0.0
        self._deviation = float(mismatched.std()) if is_spread else 1.0

    def of_score(self, score: float) -> float:
        if math.isnan(score):
            return 0.0
        if self._is_reranker:
            return score
        return math.atan2(self._deviation, self._median - score) / math.pi

    def rank(self, query: Any, documents: Sequence[str]) -> list[RankedText]:
        return self.rank_all([(as_turns(query), documents)])[0]

    @in_plain_mode
    @torch.no_grad()
    def rank_all(self, questions: Sequence[Question]) -> list[list[RankedText]]:
        """For each question its documents, best first.

        Questions of about one size are scored together, so that padding at most doubles the work.
        """
        groups: dict[int, list[int]] = {}
        for at, (_, texts) in enumerate(questions):
            if texts:
                groups.setdefault(len(texts).bit_length(), []).append(at)
        rankings: list[list[RankedText]] = [[] for _ in questions]
        for group in groups.values():
            scores = self._scores([questions[at] for at in group]).cpu()
            for at, ranking in zip(group, self._ranked(scores), strict=True):
                rankings[at] = ranking[: len(questions[at][1])]
        return rankings

    def search_all(self, searches: Sequence[tuple[Turns, int]]) -> list[list[dict[str, Any]]]:
        """For each context and number, that many of the index's best hits."""
        contexts, counts = zip(*searches, strict=True)
        queries = list(contexts) if self._is_reranker else Contexts.of(contexts).values
        found = self.model.search(queries, max(counts))
        return list(map(list, map(itertools.islice, found, counts)))

    def _scores(self, questions: list[Question]) -> Tensor:
        """A padded row for each question. Its context, and each distinct text, is encoded once."""
        turns, documents = zip(*questions, strict=True)
        contexts, places = Contexts.of(turns), {"": 0}  # the padding, which is no work
        rows = padded_places(documents, places, CPU).clamp(min=0)
        if self._is_reranker:
            return cast(Tensor, self._scorer.logits(contexts, list(places), rows, Tally()))
        a = self._scorer.encoded(contexts.values, "x", Tally())
        b = self._scorer.encoded(list(places), "y", Tally())
        return torch.gather((a @ b.T).cpu(), 1, rows)

    def _ranked(self, scores: Tensor) -> Iterator[list[RankedText]]:
        """Each row's ranking. It ends with the blank texts, and then the padding."""
        order = scores.nan_to_num(-math.inf).argsort(dim=1, descending=True, stable=True)
        scores = raw = scores.gather(1, order).double()
        if self._is_reranker:
            scores = probabilities(scores)
            raw = scores.logit()
        lowest = raw.nan_to_num().amin(dim=1, keepdim=True).clamp(max=0)
        raw = raw.where(~raw.isnan(), lowest - _UNSCORABLE_GAP)
        for positions, own, shown in zip(*map(Tensor.tolist, (order, scores, raw)), strict=True):
            yield list(map(RankedText, positions, map(self.of_score, own), shown))
