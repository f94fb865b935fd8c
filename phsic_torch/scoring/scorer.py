"""The interface that PHSIC and KernelPMI share."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Sized
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.kernels.base import EncoderLike, Kernel, as_encoder
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import Column, whole_column
from phsic_torch.data.pairs import Batch, Pairs, as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_torch.results import Hits, as_hits, html_table
from phsic_torch.scoring import diagnostics
from phsic_torch.scoring.compact import Compacted
from phsic_torch.scoring.estimator import Estimator, one_number_for_sklearn
from phsic_torch.scoring.form import Form, best_first
from phsic_torch.scoring.index import Index
from phsic_torch.scoring.space import SIDES, Recipe, Space, Tally
from phsic_torch.scoring.statistics import Moments, Statistics
from phsic_torch.scoring.training import Fitted, Training

KernelLike = Kernel | EncoderLike | None
Choice = Kernel | Encoder | None

_P_VALUE_ROWS = 1024


class Scorer(Estimator):
    """What the kernel scorers share. A subclass says which kernels to use, and how to solve."""

    _measure: ClassVar[str]
    _comoments: ClassVar[tuple[str, ...]]

    def __init__(
        self, kernel: KernelLike, kernel_y: KernelLike, device: DeviceLike, seed: int
    ) -> None:
        self._choices: dict[Side, Choice] = {"x": _as_choice(kernel), "y": _as_choice(kernel_y)}
        self._device = resolve_device(device)
        self._seed = whole_number("seed", seed, 0, 2**32)
        # Replaced whole and never changed, so whoever reads it once has a snapshot.
        self._fitted: Fitted | Compacted | None = None

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The keyword arguments of the subclass that decide its scores."""

    @abstractmethod
    def _recipes(self, first: Batch) -> dict[Side, Recipe]:
        """The kernels for data that starts with this pair."""

    @abstractmethod
    def _solve(self, space: Space, moments: Moments) -> Form: ...

    @abstractmethod
    def _directions(self, form: Form, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """For one pair, the vectors that turn a training pair's features into its term."""

    @abstractmethod
    def _hsic(self, space: Space, moments: Moments) -> float: ...

    @property
    def n_pairs(self) -> int:
        """The number of pairs fitted so far."""
        return self._fitted.count if self._fitted else 0

    @in_plain_mode
    def fit(self, xs: Any, ys: Any = None, *, client: Any = None) -> Self:
        """Learn from pairs that belong together, forgetting any earlier ones.

        Args:
            xs: Texts, or an (n, d) array or tensor. With no `ys`, the pairs themselves:
                `read_pairs(...)`, a table of two columns, or an iterable of pairs or of batches.
            ys: The other side, with as many rows.
            client: A `distributed.Client`, to do the work on a Dask cluster.

        Returns:
            This model.
        """
        passes = Passes(as_pairs(xs, ys).true_ones(), client)
        fitted = self._training(passes).fitted()
        if fitted.count < 2:
            raise ValueError(
                f"fitting needs at least 2 usable pairs, got {fitted.count} "
                f"among {fitted.statistics.tally.rows}"
            )
        fitted.form(self._solve)
        fitted.statistics.tally.warn("they were left out of the fit")
        with self._lock:
            self._fitted = fitted
        return self

    @in_plain_mode
    def partial_fit(self, xs: Any, ys: Any = None, *, client: Any = None) -> Self:
        """Learn from more pairs. The first call fixes any bandwidth and landmarks.

        Args:
            xs: One side, or the pairs, as `fit` takes them.
            ys: The other side.
            client: A `distributed.Client`, to do the work on a Dask cluster.

        Returns:
            This model.
        """
        pairs = as_pairs(xs, ys).true_ones()
        with self._lock:
            before = self._fitted and self._whole("be trained further", least=0)
            if pairs.known_count() == 0:
                return self
            training = self._training(Passes(pairs, client), before.space if before else None)
            added = training.fitted(self.n_pairs)
            added.statistics.tally.warn("they were left out of the fit")
            if before is None:
                added.warn_of_poor_start()
            self._fitted = before.merged(added.space, added.statistics) if before else added
        return self

    @in_plain_mode
    def merge(self, other: Self) -> Self:
        """Add what another model has learnt, as if this one had seen its pairs too.

        Args:
            other: A fitted model with the same settings and features: see `empty_copy`.

        Returns:
            This model.
        """
        if type(other) is not type(self):
            raise TypeError(f"cannot merge a {type(other).__name__} into a {type(self).__name__}")
        for name, value in self._settings().items():
            if value != other._settings()[name]:
                raise ValueError(
                    f"cannot merge models whose {name} differs: "
                    f"{value!r} and {other._settings()[name]!r}"
                )
        if self._fitted is None or other._fitted is None:
            raise ValueError("cannot merge a model that is not fitted: call fit on both first")
        with self._lock:
            mine, theirs = (model._whole("be merged", least=0) for model in (self, other))
            self._fitted = mine.merged(theirs.space, theirs.statistics)
        return self

    @in_plain_mode
    def empty_copy(self) -> Self:
        """Make a model to `partial_fit` on another part of the data, and `merge` later.

        Returns:
            A model with these fitted features and no pairs.
        """
        space = self._whole("be trained further", least=0).space
        empty = copy.copy(self)
        empty._fitted = Fitted(space, Statistics.empty(space, self._comoments))
        return empty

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
        sum((tally for _, tally in results), Tally()).warn("their scores are nan")
        scores = [batch for batches, _ in results for batch in batches]
        return torch.cat(scores).to(self._device) if scores else torch.zeros(0, device=self._device)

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
    def hsic(self) -> float:
        """The squared norm of the features' cross-covariance: 0 if x and y are independent."""
        fitted = self._ready()
        if isinstance(fitted, Compacted):
            return fitted.hsic
        return self._hsic(fitted.space, fitted.statistics.moments)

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

    def _move(self, device: torch.device) -> None:
        self._fitted = self._fitted and self._fitted.to(device)

    @in_plain_mode
    def _percentiles(self, scores: Tensor) -> Tensor:
        return diagnostics.percentiles(scores, self._mismatched())

    @in_plain_mode
    def _mismatched(self) -> Tensor:
        """The sorted scores of mismatched training pairs."""
        fitted = self._ready()
        return (
            fitted.mismatched if isinstance(fitted, Compacted) else fitted.mismatched(self._solve)
        )

    def _choice(self, side: Side) -> Choice:
        return self._choices[side] or self._choices["x"]

    @torch.no_grad()
    def _training(self, passes: Passes, space: Space | None = None) -> Training:
        """The training on these pairs, in new features unless a `space` is given."""
        space = space or Space.fit(self._recipes(passes.first()), passes, self._device, self._seed)
        return Training(passes, space.covering(passes), self._comoments, self._solve, self._seed)

    def _ready(self, least: int = 2) -> Fitted | Compacted:
        fitted = self._fitted
        if fitted is None or fitted.count < least:
            raise ValueError(
                f"this {type(self).__name__} is not fitted yet: call fit(xs, ys) "
                "with at least 2 pairs, or load a saved model"
            )
        return fitted

    def _whole(self, purpose: str, least: int = 2) -> Fitted:
        """What was fitted, for a `purpose` that needs the training statistics."""
        fitted = self._ready(least)
        if isinstance(fitted, Compacted):
            raise ValueError(
                f"this {type(self).__name__} cannot {purpose}: it comes from a compact file, which "
                "leaves out the training statistics. Use the model saved without `compact=True`"
            )
        return fitted

    @in_plain_mode
    def _form(self, fitted: Fitted | Compacted | None = None) -> Form:
        fitted = fitted or self._ready()
        return fitted.form if isinstance(fitted, Compacted) else fitted.form(self._solve)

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

    def __repr__(self) -> str:
        given = zip(("kernel", "kernel_y"), self._choices.values(), strict=True)
        arguments = {**dict(given), **self._settings()}
        shown = ", ".join(f"{k}={v!r}" for k, v in arguments.items() if v is not None)
        state = f"fitted on {self.n_pairs:,} pairs" if self._fitted else "not fitted"
        return f"<{type(self).__name__}({shown}), {state}>"

    def _repr_html_(self) -> str:
        return html_table([], self._summary().items(), type(self).__name__)

    @in_plain_mode
    def _summary(self) -> dict[str, str | int | float]:
        facts: dict[str, str | int | float] = {"pairs": self.n_pairs}
        if self._fitted:
            space = self._fitted.space
            for side, recipe in space.recipes.items():
                facts[f"kernel_{side}"] = " + ".join(map(repr, recipe.learnt))
                facts[f"features_{side}"] = space.kernel_width(side)
        if isinstance(self._fitted, Compacted):
            facts["compact"] = "yes"
        if self.n_pairs >= 2:
            facts |= {**self._form().chosen, "hsic": self.hsic()}
        return facts

    def _arguments_state(self) -> dict[str, Any]:
        choices = {side: _choice_state(choice) for side, choice in self._choices.items()}
        return {"choices": choices, "settings": self._settings(), "seed": self._seed}

    def _to_state(self) -> dict[str, Any]:
        fitted = self._ready(least=0)
        if isinstance(fitted, Compacted):
            return self._to_compact_state()
        return self._arguments_state() | {
            "space": fitted.space.to_state(),
            "statistics": fitted.statistics.to_state(),
            "form": self._form(fitted).to_state() if fitted.count >= 2 else None,
        }

    def _to_compact_state(self) -> dict[str, Any]:
        model, sample = copy.copy(self), None  # a copy, which no other thread trains
        fitted = model._ready()
        if isinstance(fitted, Fitted):
            sample, probes = fitted.statistics.reference.features, fitted.probes(self._solve)
            fitted = Compacted(
                model._form(), fitted.count, model.hsic(), model._mismatched(), probes
            )
        return self._arguments_state() | {"compacted": fitted.to_state(sample)}

    @classmethod
    def _from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        state, restorer = on_device(state, device), Restorer(**given)
        choices = [_restored_choice(state["choices"][side], side, restorer) for side in SIDES]
        model = cls(choices[0], choices[1], device, seed=state["seed"], **state["settings"])
        if "compacted" in state:
            model._fitted = Compacted.from_state(state["compacted"], restorer, device)
            return model
        space = Space.from_state(state["space"], restorer, device)
        statistics = Statistics.from_state(state["statistics"], space, cls._comoments)
        form = None if state["form"] is None else Form.from_state(state["form"], space)
        model._fitted = Fitted(space, statistics, form)
        return model


def _is_one(rows: Any) -> bool:
    return isinstance(rows, Sized) and len(rows) == 1


def _as_choice(kernel: KernelLike) -> Choice:
    return kernel if kernel is None or isinstance(kernel, Kernel) else as_encoder(kernel)


def _choice_state(choice: Choice) -> dict[str, Any] | None:
    if choice is None:
        return None
    return {"kernel" if isinstance(choice, Kernel) else "encoder": choice._to_state()}


def _restored_choice(state: dict[str, Any] | None, side: Side, restorer: Restorer) -> Choice:
    if state is None:
        return None
    if "kernel" in state:
        return restorer.kernel(state["kernel"], side)
    return restorer.encoder(state["encoder"], side)


def _scores_of(shard: Shard, form: Form) -> tuple[list[Tensor], Tally]:
    tally = Tally()
    return [form.score(*batch, tally) for batch in shard.batches(form.space.batch_rows())], tally
