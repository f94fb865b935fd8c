"""`Index`: responses projected once, so that a query is one inner-product search."""

import itertools
import math
import threading
from typing import Any, Self, cast

import torch
from torch import Tensor

from phsic_kernels.checks import one_of, positive_number, saved_floats, whole_number
from phsic_kernels.devices import in_plain_mode, inner_products, on_device
from phsic_kernels.restoring import Restorer
from phsic_torch.results import Hits, Summarised, as_hits
from phsic_torch.scoring.form import Batches, Form, as_float32, largest, require_float32
from phsic_torch.scoring.ivf import InvertedFile
from phsic_torch.scoring.space import Space, Tally

Found = tuple[list[int], list[float]]  # a query's best rows, and their scores

_UNSCORABLE = -1
_SPARE_ROWS = 32  # looked at beyond k, so that rounding and ties cannot cost a hit its place
_FEW_ROWS = 512  # scanned whole, since cells fitted on half of them could miss the rest
_SCORES_AT_ONCE = 2**26


class Responses:
    """An id counts every response added. Copies of a text share a row, and so tie exactly."""

    def __init__(self, method: str, probes: Tensor) -> None:
        self.method, self.probes = one_of("method", method, ("exact", "faiss", "ivf")), probes
        if method == "ivf":
            require_float32(largest(probes) ** 2, "the queries' squared vectors")
        self.lock = threading.RLock()  # faiss may not be searched while it is added to
        self._inverted: InvertedFile | None = None
        self._buffer = probes.new_zeros(0, probes.shape[1], dtype=torch.float32)
        self.count = 0
        self.ids: list[list[int]] = []  # for each row
        self.texts: list[str | None] = []  # for each row; None for a given vector
        self._rows: dict[str, int] = {}

    @property
    def vectors(self) -> Tensor:
        return self._buffer[: len(self.ids)]

    def extend(self, batches: Batches) -> None:
        """Add all of the batches, or on an error none of them."""
        added: list[tuple[str | None, bool]] = []
        new_texts: set[str | None] = set()
        before = filled = len(self.ids)
        for column, vectors, usable in batches:
            texts = column.values if isinstance(column.values, list) else [None] * len(column)
            fresh = []
            for place, (text, flag) in enumerate(zip(texts, usable.tolist(), strict=True)):
                added.append((text, flag))
                if flag and (text is None or not (text in self._rows or text in new_texts)):
                    fresh.append(place)
                    new_texts.add(text)
            self._write(filled, as_float32(vectors[fresh], "the responses' vectors"))
            filled += len(fresh)
        for text, flag in added:
            self._enter(text, flag)
        if self.method == "ivf" and filled > before:
            if self._inverted is None or self._inverted.is_outgrown(filled):
                self._inverted, before = InvertedFile.train(self.probes, self.vectors), 0
            self._inverted.add(self.vectors[before:])

    def shortlists(self, queries: Tensor, k: int, effort: float) -> Tensor:
        """For each query, rows that include its best ones. A negative row stands for none."""
        vectors = self.vectors
        size = min(k + _SPARE_ROWS, len(vectors))
        if self._inverted and len(vectors) > _FEW_ROWS:
            rows = self._inverted.shortlists(queries, size, effort)
        elif self.method == "faiss" and size:
            import faiss

            arrays = queries.numpy(force=True), vectors.numpy(force=True)
            rows = faiss.knn(*arrays, size, metric=faiss.METRIC_INNER_PRODUCT)[1]
        else:  # this way round, the large matrix is not repacked
            return inner_products(vectors, queries).topk(size, dim=0).indices.T
        return torch.from_numpy(rows).to(vectors.device)

    def _write(self, start: int, vectors: Tensor) -> None:
        stop = start + len(vectors)
        if stop > len(self._buffer):
            grown = self._buffer.new_empty(stop + stop // 2, self._buffer.shape[1])
            grown[:start] = self._buffer[:start]
            self._buffer = grown
        self._buffer[start:stop] = vectors

    def _enter(self, text: str | None, is_usable: bool) -> None:
        if is_usable:
            row = len(self.ids) if text is None else self._rows.setdefault(text, len(self.ids))
            if row == len(self.ids):
                self.texts.append(text)
                self.ids.append([])
            self.ids[row].append(self.count)
        self.count += 1

    def to_state(self) -> dict[str, Any]:
        """A snapshot: a row, once added, is never written again."""
        rows = [_UNSCORABLE] * self.count
        for row, ids in enumerate(self.ids):
            for response in ids:
                rows[response] = row
        encoded = [(text or "").encode(errors="surrogatepass") for text in self.texts]
        responses = {
            "vectors": self.vectors,
            "rows": torch.tensor(rows, dtype=torch.long, device="cpu"),
            "text": torch.frombuffer(bytearray().join([*encoded, b"\n"]), dtype=torch.uint8),
            "text_sizes": torch.tensor(list(map(len, encoded)), dtype=torch.long, device="cpu"),
        }
        return {"responses": responses, "inverted": self._inverted and self._inverted.to_state()}

    def restore(self, state: dict[str, Any]) -> None:
        """Fill these, which are empty, from what `to_state` gave."""
        saved, width = state["responses"], self.probes.shape[1]
        sizes, text = saved["text_sizes"].tolist(), saved["text"].cpu().numpy().tobytes()
        self._buffer = saved_floats("the vectors", saved["vectors"], len(sizes), width).float()
        spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
        texts = [text[start:stop].decode(errors="surrogatepass") or None for start, stop in spans]
        for row in saved["rows"].tolist():
            self._enter(None if row == _UNSCORABLE else texts[row], row != _UNSCORABLE)
        if self.texts != texts:
            raise ValueError("the responses do not match their vectors")
        if state["inverted"] is not None:
            self._inverted = InvertedFile.from_state(state["inverted"], width)
            self._inverted.add(self.vectors)


class Index(Summarised):
    """Finds the best of many responses to a query. `model.index(responses)` makes one.

    Later training of that model does not change it. `len(index)` counts its responses.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> model = PHSIC(HashedNgrams(256)).fit(xs, ys)
        >>> model.index(ys).search("Where?", top_k=1)[0][0]["text"]
        'In Paris.'
    """

    def __init__(self, scorer: Any, kind: str, method: str, probes: Tensor) -> None:
        # A `Form` or a fitted Reranker, the kind of model that it is from, and sample queries.
        self.scorer, self.kind, self.responses = scorer, kind, Responses(method, probes)

    @property
    def method(self) -> str:
        """How it searches: "exact", "faiss" or "ivf"."""
        return self.responses.method

    @property
    def mismatched(self) -> Tensor:
        """The inner products of sample queries with a sample of the responses."""
        vectors = self.responses.vectors
        return (self.responses.probes @ vectors[:: max(1, len(vectors) // _FEW_ROWS)].T).flatten()

    def __len__(self) -> int:
        return self.responses.count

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
        with self.responses.lock:
            self.responses.extend(self._response_vectors(responses, tally))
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
        tally = Tally()
        found = self._search(queries, k, positive_number("effort", effort), tally)
        results = [self._hits(rows, scores, k, return_documents) for rows, scores in found]
        tally.warn("they have no hits")
        return results

    def _response_vectors(self, responses: Any, tally: Tally) -> Batches:
        return cast(Form, self.scorer).batch_vectors(responses, "y", tally)

    def _search(self, queries: Any, k: int, effort: float, tally: Tally) -> list[Found]:
        results, shortlists = [], self.responses.shortlists
        at_once = max(1, _SCORES_AT_ONCE // max(len(self.responses.vectors), 1))
        for _, batch, usable in self.scorer.batch_vectors(queries, "x", tally):
            vectors = as_float32(batch, "the queries' vectors")
            if batch.dtype == torch.float64:  # as vectors of an extreme size are
                some = self.responses.vectors[:_FEW_ROWS]
                require_float32(largest(batch) * largest(some), "the scores")
            with self.responses.lock:
                lists = [shortlists(q, k, effort) for q in torch.split(vectors, at_once)]
                each = zip(vectors, itertools.chain(*lists), usable.tolist(), strict=True)
                results += [self._best(q, rows[rows >= 0], k * flag) for q, rows, flag in each]
        return results

    def _best(self, query: Tensor, rows: Tensor, k: int) -> Found:
        vectors, rows = self.responses.vectors, rows.sort().values
        scores = (vectors.index_select(0, rows) * query).sum(dim=1)
        scores, order = scores.sort(descending=True, stable=True)
        if 0 < k < len(rows) < len(vectors) and scores[k - 1] == scores[-1]:
            # The tie goes on past the shortlist, and its earliest members must come first.
            reach = scores[-1] - 1e-5 * query.abs() @ vectors[rows[0]].abs()
            if len(tied := (torch.mv(vectors, query) >= reach).nonzero()[:, 0]) > len(rows):
                return self._best(query, tied, k)
        return rows[order[:k]].tolist(), scores[:k].tolist()

    def _hits(self, rows: list[int], scores: list[float], k: int, return_documents: bool) -> Hits:
        """The first k responses that stand in these rows, which are best first."""
        responses = self.responses
        found = sorted(
            (-score, response, row)
            for score, row in zip(scores, rows, strict=True)
            for response in responses.ids[row][:k]
            if not math.isnan(score)
        )[:k]
        texts = {response: responses.texts[row] for _, response, row in found}
        has_texts = return_documents and any(texts.values())
        return as_hits(texts, [-hit[0] for hit in found], texts.get if has_texts else None)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} responses, {self.kind}, method={self.method!r}>"

    def summary(self) -> dict[str, str | int | float]:
        """The facts that `phsic info` and Jupyter show."""
        distinct, width = self.responses.vectors.shape
        sizes = {"responses": len(self), "distinct": distinct, "width": width}
        return {"measure": self.kind, "method": self.method, **sizes}

    def to_state(self) -> dict[str, Any]:
        """Give what `save` writes."""
        shared = {"method": self.method, "space": self.scorer.space.to_state()}
        with self.responses.lock:
            return shared | self._scorer_state() | self.responses.to_state()

    def _scorer_state(self) -> dict[str, Any]:
        return {
            "measure": self.kind,
            "form": self.scorer.to_state(),
            "probes": self.responses.probes,
        }

    def __getstate__(self) -> dict[str, Any]:
        # A copy gets rows of its own to add to, and none of the spare room after them.
        with self.responses.lock:
            state = self.responses.to_state()
        state["responses"]["vectors"] = state["responses"]["vectors"].clone()
        return vars(self) | {"responses": (self.method, self.responses.probes, state)}

    @in_plain_mode
    def __setstate__(self, state: dict[str, Any]) -> None:
        method, probes, saved = state["responses"]
        vars(self).update(state, responses=Responses(method, probes))
        self.responses.restore(saved)

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        """Rebuild it from what `load` has read.

        Args:
            state: What `to_state` gave.
            device: Where it is to live.
            **given: The `encoder`, `similarity` and `cache` of `load`.
        """
        state = on_device(state, device)
        index = cls._empty(state, Space.from_state(state["space"], Restorer(**given), device))
        index.responses.restore(state)
        return index

    @classmethod
    def _empty(cls, state: dict[str, Any], space: Space) -> Self:
        form = Form.from_state(state["form"], space)
        probes = saved_floats("the sample queries", state["probes"], None, form.width).float()
        kind = one_of("measure", state["measure"], ("phsic", "kernel-pmi"))
        return cls(form, kind, state["method"], probes)
