"""A Reranker's index: candidates are found by their vectors and their words, and then judged."""

import math
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from phsic_torch.data.columns import as_contexts, as_replies, column_batches
from phsic_torch.judging.replies.fitted import FittedReranker, probabilities
from phsic_torch.judging.replies.signals import BATCH_ROWS, EncodedContexts, EncodedTexts, Phrasing
from phsic_torch.judging.replies.terms import Postings, joined
from phsic_torch.results import progress_bar
from phsic_torch.scoring.form import Batches
from phsic_torch.scoring.index import Found, Index
from phsic_torch.scoring.space import Space, Tally

_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 2**22, 256
_COSINE_SPREAD = 0.1  # roughly, over random pairs


class RerankerIndex(Index):
    """Its `search` takes contexts, and gives the Reranker's own probabilities.

    A reply's vector is its own term of the kernel score, then the tensors of its `EncodedTexts`.
    """

    scorer: FittedReranker

    def __init__(self, fitted: FittedReranker, method: str) -> None:
        self._signals = signals = fitted.signals
        embedding = signals.anchors.shape[1]
        inner = fitted.space.maps["y"].parts[0].input_width - embedding
        self._widths = [1, len(signals.offset) + 1, embedding, inner, 1]
        super().__init__(fitted, "reranker", method, self._queries(fitted.probes, signals.anchors))
        phrasing = Phrasing.of([], None, fitted.space.device)
        self._words = phrasing, Postings(phrasing.bags, signals.rarity)

    def _response_vectors(self, responses: Any, tally: Tally) -> Batches:
        total = len(responses) if isinstance(responses, list) else None
        with progress_bar("encoding", total) as bar:
            for batch in map(as_replies, column_batches(responses, BATCH_ROWS)):
                found = self._signals.encode(batch.values, "y", tally)
                own = found.projected[:, :-1].square() @ self._signals.form.pmi_terms[1]
                parts = [own, found.projected, found.embedding, found.inner, found.length]
                tally.count(len(batch), found.usable)
                yield batch, torch.column_stack(parts), found.usable
                bar.update(len(batch))

    def _queries(self, variates: Tensor, embedding: Tensor) -> Tensor:
        """Vectors that order the rows by the kernel score, and then as many for the cosine."""
        vectors = variates.new_zeros(2, len(variates), sum(self._widths))
        own, projected, *_ = torch.split(vectors[0], self._widths, dim=1)
        own.fill_(1)
        projected[:, :-1] = variates * self._signals.form.pmi_terms[0]
        # On a par with the kernel's, since an inverted file is fitted to both at once.
        scale = projected.norm(dim=1, keepdim=True).clamp(min=1e-6) / _COSINE_SPREAD
        torch.split(vectors[1], self._widths, dim=1)[2].copy_(embedding * scale)
        return vectors.flatten(0, 1)

    def _search(self, queries: Any, k: int, effort: float, tally: Tally) -> list[Found]:
        contexts, results = as_contexts(queries), list[Found]()
        step = min(max(1, _SCORES_AT_ONCE // max(len(self), 1)), _QUERIES_AT_ONCE)
        for at in range(0, len(contexts), step):
            found = self._signals.encode_contexts(contexts[at : at + step], tally)
            tally.count(len(found.slots), found.usable)
            with self.responses.lock:
                results += self._judged(found, k, effort)
        return results

    def _judged(self, contexts: EncodedContexts, k: int, effort: float) -> Iterable[Found]:
        """Each context's best rows and their scores. NaN pads a list that is short."""
        if not len(vectors := self.responses.vectors):
            return [([], [])] * len(contexts.slots)
        (phrasing, postings), last = self._current_words(), contexts.turns[contexts.slots[:, 0]]
        size = min(math.ceil(2 * k * effort), len(vectors))
        queries = self._queries(self._signals.variates(contexts), last.embedding)
        by_vector = self.responses.shortlists(queries, size, effort)
        by_word = postings.bm25(last.bags).topk(min(by_vector.shape[1], size + 32), dim=1).indices
        rows = torch.cat([*by_vector.chunk(2), by_word], dim=1).sort(dim=1).values
        is_spare = (rows < 0) | (rows.diff(dim=1, prepend=rows[:, :1] - 1) == 0)
        used, places = torch.unique(rows.clamp(min=0), return_inverse=True)
        _, projected, embedding, inner, length = torch.split(vectors[used], self._widths, dim=1)
        replies = EncodedTexts(projected, embedding, inner, length[:, 0], used >= 0, phrasing[used])
        logits = self.scorer.judged(contexts, replies, places).masked_fill(is_spare, math.nan)
        order = logits.nan_to_num(-math.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
        scores = probabilities(logits.gather(1, order))
        return zip(rows.gather(1, order).tolist(), scores.tolist(), strict=True)

    def _current_words(self) -> tuple[Phrasing, Postings]:
        """Made from the texts at the first search after an `add` or a `load`."""
        parts, fluency, device = [self._words[0]], self._signals.fluency, self.scorer.space.device
        if added := [text or "" for text in self.responses.texts[len(parts[0].form) :]]:
            batches = (added[at : at + BATCH_ROWS] for at in range(0, len(added), BATCH_ROWS))
            phrasing = joined(parts + [Phrasing.of(b, fluency, device) for b in batches])
            self._words = phrasing, Postings(phrasing.bags, self._signals.rarity)
        return self._words

    def _scorer_state(self) -> dict[str, Any]:
        return self.scorer.to_state()

    @classmethod
    def _empty(cls, state: dict[str, Any], space: Space) -> Self:
        return cls(FittedReranker.from_state(state, space), state["method"])
