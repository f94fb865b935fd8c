"""`Index`: responses projected once, so that a query is one inner-product search."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from phsic_kernels.checks import one_of, positive_number, saved_floats, whole_number
from phsic_kernels.devices import in_plain_mode, on_device
from phsic_kernels.encoders.base import Side
from phsic_kernels.products import inner_products
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import (
    Column,
    Texts,
)
from phsic_torch.results import Hits, as_hits, html_table
from phsic_torch.scoring.estimator import Guarded
from phsic_torch.scoring.form import Form, as_float32, largest, require_float32
from phsic_torch.scoring.ivf import InvertedFile
from phsic_torch.scoring.space import Space, Tally

_UNSCORABLE = -1


class Projector(Protocol):
    """What an index needs of a `Form`: vectors whose inner products are scores."""

    @property
    def space(self) -> Space: ...

    @property
    def width(self) -> int: ...

    def batch_vectors(
        self, column: Any, side: Side, tally: Tally
    ) -> Iterator[tuple[Column, Tensor, Tensor]]: ...

    def to_state(self) -> dict[str, Any]: ...


class Responses:
    """An id counts every response added. Copies of a text share a row, and so tie exactly."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._buffer = torch.zeros(0, width, device=device)
        self.count = 0
        self.ids: list[list[int]] = []  # for each row
        self.texts: list[str | None] = []  # for each row; None for a given vector
        self._rows: dict[str, int] = {}

    @property
    def vectors(self) -> Tensor:
        return self._buffer[: len(self.ids)]

    def extend(self, column: Any, form: Projector, tally: Tally) -> None:
        """Add all of the column, or on an error none of it."""
        added: list[str | None] = []
        usable: list[bool] = []
        new_texts: set[str] = set()
        filled = len(self.ids)
        for values, vectors, is_usable in form.batch_vectors(column, "y", tally):
            texts, flags = _texts_of(values), is_usable.tolist()
            fresh = []
            for place, (text, flag) in enumerate(zip(texts, flags, strict=True)):
                if flag and text not in self._rows and text not in new_texts:
                    fresh.append(place)
                    new_texts.update([] if text is None else [text])
            self._write(filled, as_float32(vectors[fresh], "the responses' vectors"))
            filled += len(fresh)
            added += texts
            usable += flags
        for text, flag in zip(added, usable, strict=True):
            if flag:
                self._enter(text)
            self.count += 1

    def _write(self, start: int, vectors: Tensor) -> None:
        stop = start + len(vectors)
        if stop > len(self._buffer):
            grown = self._buffer.new_empty(stop + stop // 2, self._buffer.shape[1])
            grown[:start] = self._buffer[:start]
            self._buffer = grown
        self._buffer[start:stop] = vectors

    def _enter(self, text: str | None) -> None:
        row = len(self.ids) if text is None else self._rows.setdefault(text, len(self.ids))
        if row == len(self.ids):
            self.texts.append(text)
            self.ids.append([self.count])
        else:
            self.ids[row].append(self.count)

    def to_state(self) -> dict[str, Tensor]:
        rows = [_UNSCORABLE] * self.count
        for row, ids in enumerate(self.ids):
            for response in ids:
                rows[response] = row
        encoded = [(text or "").encode(errors="surrogatepass") for text in self.texts]
        return {
            "vectors": self.vectors,
            "rows": torch.tensor(rows, dtype=torch.long, device="cpu"),
            "text": torch.frombuffer(bytearray().join([*encoded, b"\n"]), dtype=torch.uint8),
            "text_sizes": torch.tensor(list(map(len, encoded)), dtype=torch.long, device="cpu"),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], width: int, device: torch.device) -> "Responses":
        responses = cls(width, device)
        sizes, text = state["text_sizes"].tolist(), state["text"].cpu().numpy().tobytes()
        responses._buffer = saved_floats("the vectors", state["vectors"], len(sizes), width).float()
        spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
        texts = [text[start:stop].decode(errors="surrogatepass") or None for start, stop in spans]
        for row in state["rows"].tolist():
            if row != _UNSCORABLE:
                responses._enter(texts[row])
            responses.count += 1
        if responses.texts != texts:
            raise ValueError("the responses do not match their vectors")
        return responses


def _texts_of(column: Column) -> list[str | None]:
    return [*column.values] if isinstance(column, Texts) else [None] * len(column)


_SPARE_ROWS = 32  # looked at beyond k, so that rounding and ties cannot cost a hit its place
_FEW_ROWS = 512  # scanned whole, since cells fitted on half of them could miss the rest
_SCORES_AT_ONCE = 2**26


class Index(Guarded):
    """Finds the best of many responses to a query. `model.index(responses)` makes one.

    Later training of that model does not change it. `len(index)` counts its responses.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> model = PHSIC(HashedNgrams(256)).fit(xs, ys)
        >>> model.index(ys).search("Where?", top_k=1)[0][0]["text"]
        'In Paris.'
    """

    def __init__(self, form: Projector, measure: str, method: str, probes: Tensor) -> None:
        self._form, self._measure, self._probes = form, measure, probes
        self._method = one_of("method", method, ("exact", "faiss", "ivf"))
        if method == "ivf":
            require_float32(largest(probes) ** 2, "the queries' squared vectors")
        self._responses = Responses(form.width, form.space.device)
        self._inverted: InvertedFile | None = None

    @property
    def method(self) -> str:
        """How it searches: "exact", "faiss" or "ivf"."""
        return self._method

    def __len__(self) -> int:
        return self._responses.count

    @in_plain_mode
    @torch.no_grad()
    def add(self, responses: Any) -> Self:
        """Add responses, whose `corpus_id`s go on from the last.

        Args:
            responses: Texts or vectors, or `read_texts(...)`.

        Returns:
            This index.
        """
        tally = Tally()
        with self._lock:
            before = len(self._responses.vectors)
            self._responses.extend(responses, self._form, tally)
            vectors = self._responses.vectors
            if self._method == "ivf" and len(vectors) > before:
                if self._inverted is None or self._inverted.is_outgrown(len(vectors)):
                    self._inverted, before = InvertedFile.train(self._probes, vectors), 0
                self._inverted.add(vectors[before:])
        tally.warn("they keep their ids, but will never be found")
        return self

    @in_plain_mode
    @torch.no_grad()
    def search(
        self,
        queries: Any,
        k: int = 10,
        *,
        top_k: int | None = None,
        return_documents: bool = True,
        effort: float = 1.0,
    ) -> list[Hits]:
        """Find the best responses to each query.

        Args:
            queries: Texts or vectors. A bare text is one query.
            k: How many hits to give for each.
            top_k: Another name for `k`, as `rank` has it. It wins if both are given.
            return_documents: Whether each hit includes its `text`.
            effort: With the "ivf" method, 2 looks at twice as many responses.

        Returns:
            For each query, its hits as `rank` gives them, with the model's own scores.
        """
        k = whole_number("k", k, 0) if top_k is None else whole_number("top_k", top_k, 0)
        effort = positive_number("effort", effort)
        tally = Tally()
        results = self._search(queries, k, effort, return_documents, tally)
        tally.warn("they have no hits")
        return results

    def _search(
        self, queries: Any, k: int, effort: float, return_documents: bool, tally: Tally
    ) -> list[Hits]:
        results = []
        at_once = max(1, _SCORES_AT_ONCE // max(len(self._responses.vectors), 1))
        for _, batch, usable in self._form.batch_vectors(queries, "x", tally):
            vectors = as_float32(batch, "the queries' vectors")
            if batch.dtype == torch.float64:  # as vectors of an extreme size are
                some = self._responses.vectors[:_FEW_ROWS]
                require_float32(largest(batch) * largest(some), "the scores")
            with self._lock:  # faiss may not be searched while it is added to
                lists = [
                    self._shortlists(part, k, effort) for part in torch.split(vectors, at_once)
                ]
                for query, rows, flag in zip(
                    vectors, itertools.chain(*lists), usable.tolist(), strict=True
                ):
                    results.append(self._hits(query, rows[rows >= 0], k * flag, return_documents))
        return results

    def _shortlists(self, queries: Tensor, k: int, effort: float) -> Tensor:
        """For each query, rows that include its best ones. A negative row stands for none."""
        vectors = self._responses.vectors
        size = min(k + _SPARE_ROWS, len(vectors))
        if self._inverted and len(vectors) > _FEW_ROWS:
            rows = self._inverted.shortlists(queries, size, effort)
        elif self._method == "faiss" and size:
            import faiss

            arrays = queries.numpy(force=True), vectors.numpy(force=True)
            rows = faiss.knn(*arrays, size, metric=faiss.METRIC_INNER_PRODUCT)[1]
        elif len(queries) == 1:
            return torch.mv(vectors, queries[0]).topk(size).indices[None]
        else:  # this way round, the large matrix is not repacked
            return inner_products(vectors, queries).topk(size, dim=0).indices.T
        return torch.from_numpy(rows).to(vectors.device)

    def _hits(self, query: Tensor, rows: Tensor, k: int, return_documents: bool) -> Hits:
        responses = self._responses
        rows = rows.sort().values
        best = (
            (responses.vectors.index_select(0, rows) * query)
            .sum(dim=1)
            .sort(descending=True, stable=True)
        )
        if 0 < k < len(rows) < len(responses.ids) and best.values[k - 1] == best.values[-1]:
            # The tie goes on past the shortlist, and its earliest members must come first.
            reach = best.values[-1] - 1e-5 * query.abs() @ responses.vectors[rows[0]].abs()
            tied = (torch.mv(responses.vectors, query) >= reach).nonzero()[:, 0]
            if len(tied) > len(rows):
                return self._hits(query, tied, k, return_documents)
        best_rows, scores = rows[best.indices[:k]].tolist(), best.values[:k].tolist()
        return self._as_hits(best_rows, scores, k, return_documents)

    def _as_hits(
        self, rows: list[int], scores: list[float], k: int, return_documents: bool
    ) -> Hits:
        """The first k responses that stand in these rows, which are best first."""
        responses = self._responses
        found = sorted(
            (-score, response, row)
            for score, row in zip(scores, rows, strict=True)
            for response in responses.ids[row][:k]
        )[:k]
        texts = {response: responses.texts[row] for _, response, row in found}
        has_texts = return_documents and any(texts.values())
        return as_hits(texts, [-hit[0] for hit in found], texts.get if has_texts else None)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} responses, {self._measure}, method={self._method!r}>"

    def _repr_html_(self) -> str:
        return html_table([], self._summary().items(), "Index")

    def _summary(self) -> dict[str, str | int | float]:
        sizes = {"responses": len(self), "distinct": len(self._responses.ids)}
        return {
            "measure": self._measure,
            "method": self._method,
            **sizes,
            "width": self._form.width,
        }

    def _to_state(self) -> dict[str, Any]:
        with self._lock:
            return {
                "measure": self._measure,
                "method": self._method,
                "space": self._form.space.to_state(),
                "form": self._form.to_state(),
                "probes": self._probes,
                **self._responses_state(),
            }

    def _responses_state(self) -> dict[str, Any]:
        """A snapshot: a row, once added, is never written again."""
        with self._lock:
            inverted = self._inverted.to_state() if self._inverted else None
            return {"responses": self._responses.to_state(), "inverted": inverted}

    def _restore_responses(self, state: dict[str, Any]) -> None:
        width, device = self._form.width, self._form.space.device
        self._responses = Responses.from_state(state["responses"], width, device)
        self._inverted = None
        if state["inverted"] is not None:
            self._inverted = InvertedFile.from_state(state["inverted"], width)
            self._inverted.add(self._responses.vectors)

    def __getstate__(self) -> dict[str, Any]:
        # A copy gets rows of its own to add to, and none of the spare room after them.
        state = self._responses_state()
        state["responses"]["vectors"] = state["responses"]["vectors"].clone()
        return super().__getstate__() | {"_responses": state, "_inverted": None}

    @in_plain_mode
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._restore_responses(state["_responses"])

    @classmethod
    def _from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        state = on_device(state, device)
        form = Form.from_state(
            state["form"], Space.from_state(state["space"], Restorer(**given), device)
        )
        probes = saved_floats("the sample queries", state["probes"], None, form.width).float()
        measure = one_of("measure", state["measure"], ("phsic", "kernel-pmi"))
        index = cls(form, measure, state["method"], probes)
        index._restore_responses(state)
        return index
