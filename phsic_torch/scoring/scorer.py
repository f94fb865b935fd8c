"""What a fitted PHSIC or KernelPMI answers: scores, rankings, vectors and explanations."""

import functools
from abc import abstractmethod
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.devices import in_plain_mode
from phsic_kernels.encoders.base import Side
from phsic_torch.data.columns import Column, whole_column
from phsic_torch.data.pairs import Pairs, as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.results import Hits, as_hits
from phsic_torch.scoring import diagnostics
from phsic_torch.scoring.compact import Compacted
from phsic_torch.scoring.estimator import one_number_for_sklearn
from phsic_torch.scoring.form import Form, best_first
from phsic_torch.scoring.index import Index
from phsic_torch.scoring.learner import KernelLike as KernelLike
from phsic_torch.scoring.learner import Learner
from phsic_torch.scoring.space import SIDES, Tally

_P_VALUE_ROWS = 1024


class Scorer(Learner):
    """The interface that the kernel scorers share."""

    @abstractmethod
    def _directions(self, form: Form, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """For one pair, the vectors that turn a training pair's features into its term."""

    @one_number_for_sklearn
    @in_plain_mode
    def score(self, xs: Any, ys: Any = None, *, client: Any = None) -> Tensor:
        """Score each x with the y in the same row.

        Args:
            xs: One side, or the pairs, as `fit` takes them. A single x is scored with every y.
            ys: The other side.
            client: A `distributed.Client`, to do the work on a Dask cluster.

        Returns:
            A tensor (n,), with NaN where a side is blank. Gradients reach given tensors.
        """
        form = self._form()
        if ys is not None and _is_one(form.as_rows(xs, "x")) and not _is_one(form.as_rows(ys, "y")):
            return self.score_matrix(xs, ys)[0]
        work = functools.partial(_scores_of, form=form)
        results = Passes(self._pairs(xs, ys), client).each("scoring", work)
        tally = sum((tally for _, tally in results), Tally())
        scores = torch.cat([part for part, _ in results] or [torch.zeros(0)]).to(self._device)
        if int((~scores.isfinite()).sum()) > tally.unscorable:
            raise ValueError(
                "the vectors are too large to multiply: scale them down, or use float64"
            )
        tally.warn("their scores are nan")
        return scores

    @in_plain_mode
    def score_matrix(self, xs: Any, ys: Any) -> Tensor:
        """Score every x with every y.

        Args:
            xs: n texts or vectors.
            ys: m texts or vectors.

        Returns:
            A tensor (n, m).
        """
        tally = Tally()
        scores = self._form().score_matrix(xs, ys, tally)
        tally.warn("their scores are nan")
        return scores

    @in_plain_mode
    def encode_query(self, xs: Any) -> Tensor:
        """Give the vectors to search a vector database with, by inner product.

        Args:
            xs: n texts or vectors. A bare text is one row.

        Returns:
            A tensor (n, width), such that `encode_query(xs) @ encode_document(ys).T` is
            `score_matrix(xs, ys)`. A blank text has a row of NaN. Do not normalise the rows.
        """
        return self._form().encoded(xs, "x")

    @in_plain_mode
    def encode_document(self, ys: Any) -> Tensor:
        """Give the vectors to store in a vector database. They change with any further training.

        Args:
            ys: m texts or vectors. A bare text is one row.

        Returns:
            A tensor (m, width), as `encode_query` describes.
        """
        return self._form().encoded(ys, "y")

    @in_plain_mode
    @torch.no_grad()
    def rank(
        self, query: Any, documents: Any, top_k: int | None = None, return_documents: bool = False
    ) -> Hits:
        """Order candidates for one query, as `CrossEncoder.rank` does.

        Args:
            query: One x: a text or a vector.
            documents: The candidates for y.
            top_k: How many to give. None gives all.
            return_documents: Whether each hit includes its `text`.

        Returns:
            Dicts of `corpus_id` (the position in `documents`) and `score`, best first.
        """
        top_k = None if top_k is None else whole_number("top_k", top_k, 0)
        query, column = self._one(query, "x"), self._column(documents, "y")
        unique, places = column.distinct()
        tally = Tally()
        scores = self._form().score_matrix(query, unique, tally)[0].cpu()[places]
        Tally(len(scores), int(scores.isnan().sum()), tally.truncated).warn("their scores are nan")
        order = best_first(scores)[:top_k]
        text = column.values.__getitem__ if return_documents else None
        return as_hits(order.tolist(), scores[order].tolist(), text)

    @in_plain_mode
    def index(self, responses: Any, *, method: str = "exact") -> Index:
        """Prepare many responses for repeated search.

        Args:
            responses: Texts or vectors for y, or `read_texts(...)`.
            method: "exact", "faiss" (also exact) or "ivf" (approximate, for large sets).

        Returns:
            An `Index`.
        """
        fitted = self._ready()
        probes = fitted.probes if isinstance(fitted, Compacted) else fitted.probes(self._solve)
        return Index(self._form(fitted), self._measure, method, probes).add(responses)

    @in_plain_mode
    def percentile(self, xs: Any, ys: Any = None) -> Tensor:
        """Put scores on a common scale, by comparing them with those of mismatched pairs.

        Args:
            xs: One side, or the pairs, as `fit` takes them.
            ys: The other side.

        Returns:
            For each pair, the percentage of mismatched training pairs that it outscores.
        """
        return self._percentiles(self.score(xs, ys))

    @in_plain_mode
    @torch.no_grad()
    def p_value(self, xs: Any = None, ys: Any = None, *, permutations: int = 999) -> float:
        """Test whether x and y are related at all, by shuffling pairs and comparing their HSIC.

        Args:
            xs: Pairs as `fit` takes them, of which up to 1,024 are used. None uses 512 of the
                training pairs.
            ys: The other side.
            permutations: How many shuffles to make.

        Returns:
            The chance of so high an HSIC if the sides were unrelated.
        """
        permutations = whole_number("permutations", permutations)
        fitted = self._whole("test for dependence")
        space, features = fitted.space, fitted.statistics.reference.features
        if xs is not None:
            passes = Passes(self._pairs(xs, ys).true_ones())
            passes.first()
            rows, sample = passes.sample(_P_VALUE_ROWS, self._seed)
            features, _ = space.features(*space.inputs(rows, *sample), Tally())
        fx, fy = (features[side][:, : space.kernel_width(side)] for side in SIDES)
        return diagnostics.permutation_p_value(fx, fy, permutations, self._seed)

    @in_plain_mode
    @torch.no_grad()
    def explain(
        self, x: Any, y: Any, train_xs: Any, train_ys: Any = None, *, top_k: int = 5
    ) -> diagnostics.Explanation:
        """Find the training pairs that raise and lower one pair's score most.

        Args:
            x: One text or vector.
            y: Its partner.
            train_xs: The training pairs again, as `fit` took them. A model keeps no texts.
            train_ys: Their other side.
            top_k: How many pairs to list in each direction.

        Returns:
            An `Explanation`.
        """
        top_k = whole_number("top_k", top_k)
        fitted = self._whole("explain a score")
        form, pair = self._form(fitted), (self._one(x, "x"), self._one(y, "y"))
        features, usable = form.space.features(*form.space.inputs([0], *pair), Tally())
        if not usable.all():
            raise ValueError("the pair has a blank text or no known word, so it has no score")
        score = float(form.score([0], *pair, Tally()))
        passes = Passes(as_pairs(train_xs, train_ys).true_ones())
        directions = self._directions(form, features)
        return diagnostics.explain(form, directions, fitted.count, passes, score, top_k)

    @in_plain_mode
    def _percentiles(self, scores: Tensor) -> Tensor:
        return diagnostics.percentiles(scores, self._mismatched())

    def _pairs(self, xs: Any, ys: Any) -> Pairs:
        if ys is None:
            return as_pairs(xs)
        return as_pairs(self._form().as_rows(xs, "x"), self._form().as_rows(ys, "y"))

    def _column(self, column: Any, side: Side) -> Column:
        return whole_column(self._form().as_rows(column, side))

    def _one(self, value: Any, side: Side) -> Column:
        values = self._column(value, side)
        if len(values) != 1:
            raise ValueError(f"expected one text or vector for {side}, got {len(values)}")
        return values


def _is_one(rows: Any) -> bool:
    return isinstance(rows, Sized) and len(rows) == 1


def _scores_of(shard: Shard, form: Form) -> tuple[Tensor, Tally]:
    """Into one tensor: small ones, kept between a batch's large ones, would fragment the heap."""
    tally, device = Tally(), form.space.device
    scores = torch.empty(shard.pairs.known_count() or 0, device=device)
    with tally.put_off(device):
        for batch in shard.batches(form.space.batch_rows()):
            start, part = tally.rows, form.score(*batch, tally)
            if part.dtype == torch.float64:
                scores = scores.double()
            if tally.rows > len(scores):
                scores = torch.cat([scores, scores.new_empty(tally.rows)])
            scores[start : tally.rows] = part
    return scores[: tally.rows], tally
