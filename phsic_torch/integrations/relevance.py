"""Any scorer or index as other systems want a reranker: many queries at once, scores in [0, 1]."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phsic_kernels.devices import in_plain_mode
from phsic_torch.data.columns import Contexts, Texts, Turns, as_turns
from phsic_torch.saving import load
from phsic_torch.scoring.form import best_first
from phsic_torch.scoring.index import Index
from phsic_torch.scoring.space import Tally


class RankedText(NamedTuple):
    position: int
    relevance: float  # from 0 to 1
    score: float | None  # the model's own; None for a text that it cannot score


class Relevance:
    """A `Reranker`'s probabilities stay as they are. A kernel score s becomes

        1/2 + arctan((s - median) / deviation) / pi

    by the median and deviation of mismatched pairs. Unlike a percentile or a logistic curve, that
    never reaches 1, so the best candidates keep their order.
    """

    @in_plain_mode
    def __init__(self, model: Any) -> None:
        model = load(model) if isinstance(model, str | os.PathLike) else model
        if not hasattr(model, "rank") and not isinstance(model, Index):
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
    def rank_all(self, questions: Sequence[tuple[Turns, Sequence[str]]]) -> list[list[RankedText]]:
        """For each question its documents, best first. Each distinct text is encoded once."""
        sizes = [len(texts) for _, texts in questions]
        documents = [text for _, texts in questions for text in texts]
        if not documents:
            return [[] for _ in questions]
        contexts = [turns for turns, texts in questions for _ in texts]
        scores = self._scores(contexts, documents).cpu()
        return [self._ranked(part) for part in torch.split(scores, sizes)]

    def search_all(self, searches: Sequence[tuple[Turns, int]]) -> list[list[dict[str, Any]]]:
        """For each context and number, that many of the index's best hits."""
        contexts, counts = zip(*searches, strict=True)
        queries = list(contexts) if self._is_reranker else list(map(_last, contexts))
        found = self.model.search(queries, max(counts))
        return list(map(list, map(itertools.islice, found, counts)))

    def _scores(self, contexts: list[Turns], documents: list[str]) -> Tensor:
        if self._is_reranker:
            batch = range(len(documents)), Contexts.of(contexts), Texts(documents)
            scores: Tensor = self._scorer.score(batch, Tally())
            return scores
        sides = Texts(list(map(_last, contexts))).distinct(), Texts(documents).distinct()
        a, b = (
            self._scorer.encoded(texts, side, Tally())[rows]
            for side, (texts, rows) in zip("xy", sides, strict=True)
        )
        return torch.sum(a * b, dim=1)

    def _ranked(self, scores: Tensor) -> list[RankedText]:
        order = best_first(scores)
        return [
            RankedText(position, self.of_score(score), None if math.isnan(score) else score)
            for position, score in zip(order.tolist(), scores[order].tolist(), strict=True)
        ]


def _last(turns: Turns) -> str:
    return turns[-1] if turns else ""
