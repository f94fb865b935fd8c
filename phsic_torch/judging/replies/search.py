"""A Reranker's index: candidates are found by their vectors and their words, and then judged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.devices import on_device
from phsic_kernels.encoders.base import Side
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import Column, column_batches
from phsic_torch.data.contexts import as_contexts, as_replies
from phsic_torch.judging.replies.history import BATCH_ROWS
from phsic_torch.judging.replies.signals import Described, Queries
from phsic_torch.judging.replies.terms import Bags, Postings
from phsic_torch.judging.replies.verdicts import Verdicts, count_rows, probabilities
from phsic_torch.results import Hits, progress_bar
from phsic_torch.scoring.index import Index
from phsic_torch.scoring.space import Space, Tally

_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 2**22, 256
_COSINE_SPREAD = 0.1  # roughly, over random pairs


@dataclass(frozen=True)
class _Rows:
    """Lays a described reply out as one row: its own kernel term, then its tensors."""

    verdicts: Verdicts

    @property
    def space(self) -> Space:
        return self.verdicts.signals.space

    @property
    def _widths(self) -> list[int]:
        signals = self.verdicts.signals
        embedding = signals.anchors.shape[1]
        inner = self.space.part("y", "main").input_width - embedding
        return [1, len(signals.variates.gains) + 1, embedding, inner, 1]

    @property
    def width(self) -> int:
        return sum(self._widths)

    def batch_vectors(
        self, column: Any, side: Side, tally: Tally
    ) -> Iterator[tuple[Column, Tensor, Tensor]]:
        signals = self.verdicts.signals
        with progress_bar("encoding", len(column) if isinstance(column, list) else None) as bar:
            for batch in map(as_replies, column_batches(column, BATCH_ROWS)):
                found = signals.describe(batch.values, side, tally)
                own = found.projected[:, :-1].square() @ signals.variates.penalties[:, None]
                parts = [own, found.projected, found.embedding, found.inner, found.length[:, None]]
                count_rows(tally, found.usable)
                yield batch, torch.cat(parts, dim=1), found.usable
                bar.update(len(batch))

    def described(self, rows: Tensor, bags: Bags) -> Described:
        _, projected, embedding, inner, length = torch.split(rows, self._widths, dim=1)
        usable = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
        return Described(projected, embedding, inner, length[:, 0], usable, bags)

    def queries(self, variates: Tensor, embedding: Tensor) -> Tensor:
        """Vectors that order the rows by the kernel score, and then as many for the cosine."""
        vectors = variates.new_zeros(2, len(variates), self.width)
        own, projected, *_ = torch.split(vectors[0], self._widths, dim=1)
        own.fill_(1)
        projected[:, :-1] = variates * self.verdicts.signals.variates.gains
        # On a par with the kernel's, since an inverted file is fitted to both at once.
        scale = projected.norm(dim=1, keepdim=True).clamp(min=1e-6) / _COSINE_SPREAD
        torch.split(vectors[1], self._widths, dim=1)[2].copy_(embedding * scale)
        return vectors.flatten(0, 1)

    def to_state(self) -> dict[str, Any]:
        return self.verdicts.to_state()


class RerankerIndex(Index):
    """Its `search` takes contexts, and gives the Reranker's own probabilities."""

    def __init__(self, verdicts: Verdicts, method: str) -> None:
        self._rows = _Rows(verdicts)
        probes = self._rows.queries(verdicts.probes, verdicts.signals.anchors)
        super().__init__(self._rows, "reranker", method, probes)
        bags = Bags.of([], self._rows.space.device)
        self._words = bags, Postings(bags, verdicts.signals.rarity)

    def _search(
        self, queries: Any, k: int, effort: float, return_documents: bool, tally: Tally
    ) -> list[Hits]:
        contexts, results = as_contexts(queries), []
        step = min(max(1, _SCORES_AT_ONCE // max(len(self), 1)), _QUERIES_AT_ONCE)
        for at in range(0, len(contexts), step):
            found = self._rows.verdicts.signals.queries(contexts[at : at + step], tally)
            count_rows(tally, found.usable)
            with self._lock:
                for rows, scores in zip(*self._judged(found, k, effort), strict=True):
                    count = sum(not math.isnan(score) for score in scores)
                    results.append(self._as_hits(rows[:count], scores[:count], k, return_documents))
        return results

    def _judged(
        self, queries: Queries, k: int, effort: float
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Each query's best rows and their scores. NaN pads a list that is short."""
        verdicts, vectors = self._rows.verdicts, self._responses.vectors
        if not len(vectors):
            return [[]] * len(queries.slots), [[]] * len(queries.slots)
        bags, postings = self._current_words()
        last = queries.turns[queries.slots[:, 0]]
        variates = verdicts.signals.variates.of_contexts(queries.turns.projected, queries.slots)
        size = min(math.ceil(2 * k * effort), len(vectors))
        by_vector = self._shortlists(self._rows.queries(variates, last.embedding), size, effort)
        by_word = postings.bm25(last.bags).topk(min(by_vector.shape[1], size + 32), dim=1).indices
        rows = torch.cat([*by_vector.chunk(2), by_word], dim=1).sort(dim=1).values
        is_spare = (rows < 0) | (rows.diff(dim=1, prepend=rows[:, :1] - 1) == 0)
        used, places = torch.unique(rows.clamp(min=0), return_inverse=True)
        logits = verdicts.judged(queries, self._rows.described(vectors[used], bags[used]), places)
        logits = logits.masked_fill(is_spare, math.nan)
        order = logits.nan_to_num(-math.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
        return rows.gather(1, order).tolist(), probabilities(logits.gather(1, order)).tolist()

    def _current_words(self) -> tuple[Bags, Postings]:
        """Made from the texts at the first search after an `add` or a `load`."""
        bags = self._words[0]
        if added := self._responses.texts[len(bags.sizes) :]:
            bags = Bags.joined([bags, Bags.of([text or "" for text in added], bags.sizes.device)])
            self._words = bags, Postings(bags, self._rows.verdicts.signals.rarity)
        return self._words

    def _to_state(self) -> dict[str, Any]:
        return {"method": self._method, **self._rows.to_state(), **self._responses_state()}

    @classmethod
    def _from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        state = on_device(state, device)
        space = Space.from_state(state["space"], Restorer(**given), device)
        index = cls(Verdicts.from_state(state, space), state["method"])
        index._restore_responses(state)
        return index
