"""The kernel scorers: `PHSIC` (Yokoi, Kobayashi, Fukumizu, Suzuki and Inui, 2018) and `KernelPMI`.

They differ only in their kernels and their solver.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.checks import positive_number, whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_kernels.encoders.base import Side
from phsic_kernels.kernels.base import EncoderLike, Kernel, as_encoder
from phsic_kernels.kernels.linear import Cosine
from phsic_kernels.kernels.stationary import Gaussian
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import Column, texts_in
from phsic_torch.data.pairs import Batch, Pairs, as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.results import Hits, progress_bar
from phsic_torch.scoring.choosing import Contest, calibrated_without_copies
from phsic_torch.scoring.compact import Compacted
from phsic_torch.scoring.diagnostics import Explanation, explain
from phsic_torch.scoring.estimator import Estimator, one_number_for_sklearn, percentiles, ranked
from phsic_torch.scoring.fitted import Fitted, Gathering, fit_pairs
from phsic_torch.scoring.form import best_first, score_pairs
from phsic_torch.scoring.held_out import LEAST_PAIRS, Calibration
from phsic_torch.scoring.index import Index
from phsic_torch.scoring.sample import Sample, has_no_angles, is_word
from phsic_torch.scoring.solver import PHSICSolver, PMISolver, Solver
from phsic_torch.scoring.space import (
    LEFT_OUT,
    SCORED_NAN,
    SIDES,
    Choice,
    Recipe,
    Space,
    Tally,
    pmi_recipes,
)

Chosen = tuple[Space, Solver, Contest | None]
KernelLike = Kernel | EncoderLike | None


class Scorer(Estimator[Fitted | Compacted]):
    """A kernel scorer. A subclass chooses the kernels and the solver."""

    def __init__(
        self, kernel: KernelLike, kernel_y: KernelLike, device: DeviceLike, solver: Solver
    ) -> None:
        self._choices: dict[Side, Choice] = {"x": _as_choice(kernel), "y": _as_choice(kernel_y)}
        self._device = resolve_device(device)
        self.solver = replace(solver, seed=whole_number("seed", solver.seed, 0, 2**32))

    @abstractmethod
    def _recipes(self, choices: dict[Side, Choice], first: Batch) -> dict[Side, Recipe]:
        """The kernels for data that starts with these pairs."""

    @abstractmethod
    def _choose_from(self, sample: Sample, count: int) -> Chosen:
        """The features and settings for a sample's sides, out of so many pairs."""

    @torch.no_grad()
    def choose(self, passes: Passes) -> Chosen:
        """Choose features and settings, for the library's other jobs. The model is unchanged.

        Args:
            passes: The pairs.
        """
        first = passes.first()
        recipes = self._recipes(self._sided_choices, first)
        if left_open := self._left_open(first):
            sample = Sample(passes, recipes, left_open, self._device, self.solver.seed)
            space, solver, contest = self._choose_from(sample, passes.count())
        else:
            space = Space.fit(recipes, passes, self._device, self.solver.seed)
            solver, contest = self.solver, None
        names = {side: column.names for side, column in zip(SIDES, first, strict=True)}
        return replace(space, names=names).covering(passes), solver, contest

    @torch.no_grad()
    def first_fit(self, passes: Passes) -> tuple[Fitted, Tally, Calibration | None]:
        """Fit for the library's other jobs, with any held-out bits. The model is unchanged.

        Args:
            passes: The pairs.
        """
        space, solver, contest = self.choose(passes)
        fitted, tally = fit_pairs(passes, space, solver, 0)
        fitted, found = contest.settled(fitted) if contest else (fitted, None)
        is_named = all(isinstance(choice, Kernel) for choice in self._sided_choices.values())
        if isinstance(solver, PMISolver) and not (found or is_named):
            found = calibrated_without_copies(fitted, passes)
        return replace(fitted, first_link=found.link if found else None), tally, found

    @property
    def _sided_choices(self) -> dict[Side, Choice]:
        return {side: self._choices[side] or self._choices["x"] for side in SIDES}

    def _left_open(self, first: Batch) -> list[Side]:
        """The sides whose values are to decide their kernels."""
        left_open = []
        for side, column in zip(SIDES, first, strict=True):
            choice, values = self._sided_choices[side], column.values
            if isinstance(values, Tensor):
                is_open = choice is None and (isinstance(self, KernelPMI) or has_no_angles(values))
            elif isinstance(values, list):
                is_open = choice is None and is_word(values[0])
            else:
                is_open = not isinstance(choice, Kernel)
            left_open += [side] * is_open
        return left_open

    @in_plain_mode
    def fit(self, xs: Any, ys: Any = None, *, client: Any = None) -> Self:
        """Learn from pairs that belong together, forgetting any earlier ones.

        Args:
            xs: Texts, labels, an (n, d) array or tensor, or a data frame. With no `ys`, the pairs
                themselves: `read_pairs(...)`, a table of two columns, or an iterable of pairs or
                of batches.
            ys: The other side, with as many rows.
            client: A `distributed.Client`, to do the work on a Dask cluster.

        Returns:
            This model.
        """
        passes = Passes(as_pairs(xs, ys).true_ones(), client)
        fitted, tally, _ = self.first_fit(passes)
        if fitted.count < 2:
            raise ValueError(
                f"fitting needs at least 2 usable pairs, got {fitted.count} among {tally.rows}"
            )
        fitted.form = fitted.solver.solve(fitted.space, fitted.moments)
        tally.warn(LEFT_OUT)
        with self._lock:
            self._fitted = fitted
        return self

    @in_plain_mode
    def partial_fit(self, xs: Any, ys: Any = None, *, client: Any = None) -> Self:
        """Learn from more pairs. The first call fixes the features, and all that a fit chooses.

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
            passes = Passes(pairs, client)
            if before:
                space = before.space.covering(passes)
                new, tally = fit_pairs(passes, space, before.solver, before.count)
            else:
                new, tally, _ = self.first_fit(passes)
                new.warn_of_poor_start()
            tally.warn(LEFT_OUT)
            self._fitted = before + new if before else new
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
            if value != (other_value := other._settings()[name]):
                raise ValueError(
                    f"cannot merge models whose {name} differs: {value!r} and {other_value!r}"
                )
        with self._lock:
            self._fitted = self._whole("be merged", least=0) + other._whole("be merged", least=0)
        return self

    @in_plain_mode
    def empty_copy(self) -> Self:
        """Make a model to `partial_fit` on another part of the data, and `merge` later.

        Returns:
            A model with these fitted features and no pairs.
        """
        fitted, empty = self._whole("be trained further", least=0), copy.copy(self)
        moments, reference = Gathering(fitted.space, self.solver, Tally()).gathered()
        empty._fitted = replace(fitted, moments=moments, reference=reference)
        return empty

    @in_plain_mode
    def hsic(self) -> float:
        """The squared norm of the features' cross-covariance: 0 if x and y are independent."""
        return self.fitted().hsic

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
        form = self.fitted().form
        if ys is not None and _is_one(form.as_rows(xs, "x")) and not _is_one(form.as_rows(ys, "y")):
            return self.score_matrix(xs, ys)[0]
        return score_pairs(form, Passes(self._pairs(xs, ys), client))

    @in_plain_mode
    def score_matrix(self, xs: Any, ys: Any) -> Tensor:
        """Score every x with every y.

        Args:
            xs: n texts or vectors.
            ys: m texts or vectors.

        Returns:
            A tensor (n, m).
        """
        scores = self.fitted().form.score_matrix(xs, ys, tally := Tally())
        tally.warn(SCORED_NAN)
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
        return self._encoded(xs, "x")

    @in_plain_mode
    def encode_document(self, ys: Any) -> Tensor:
        """Give the vectors to store in a vector database. They change with any further training.

        Args:
            ys: m texts or vectors. A bare text is one row.

        Returns:
            A tensor (m, width), as `encode_query` describes.
        """
        return self._encoded(ys, "y")

    @in_plain_mode
    @torch.no_grad()
    def rank(
        self,
        query: Any,
        documents: Any,
        top_k: int | None = None,
        return_documents: bool = False,
        **keywords: Any,
    ) -> Hits:
        """Order candidates for one query, as `CrossEncoder.rank` does.

        Args:
            query: One x: a text or a vector.
            documents: The candidates for y.
            top_k: How many to give. None gives all.
            return_documents: Whether each hit includes its `text`.
            **keywords: Those of `CrossEncoder`, as `predict` takes them.

        Returns:
            Dicts of `corpus_id` (the position in `documents`) and `score`, best first.
        """
        form, tally = self.fitted().form, Tally()
        query, column = self._one(query, "x"), form.as_column(documents, "y")
        unique, places = column.distinct()
        scores = form.score_matrix(query, unique, tally)[0].cpu()[places]
        Tally(len(scores), int(scores.isnan().sum()), tally.truncated).warn(SCORED_NAN)
        shown = column if return_documents else None
        return ranked(self._activation(keywords)(scores), best_first(scores), top_k, shown)

    @in_plain_mode
    def index(self, responses: Any, *, method: str = "exact") -> Index:
        """Prepare many responses for repeated search.

        Args:
            responses: Texts or vectors for y, or `read_texts(...)`.
            method: "exact", "faiss" (also exact) or "ivf" (approximate, for large sets).

        Returns:
            An `Index`.
        """
        fitted = self.fitted()
        return Index(fitted.form, self.kind, method, fitted.probes).add(responses)

    def percentile(self, xs: Any, ys: Any = None) -> Tensor:
        """Put scores on a common scale, by comparing them with those of mismatched pairs.

        Args:
            xs: One side, or the pairs, as `fit` takes them.
            ys: The other side.

        Returns:
            For each pair, the percentage of mismatched training pairs that it outscores.
        """
        return self.percentiles(self.score(xs, ys))

    @in_plain_mode
    def percentiles(self, scores: Tensor) -> Tensor:
        """Give the `percentile` of scores that are already worked out.

        Args:
            scores: As `score` gave them.
        """
        return percentiles(scores, self.fitted().mismatched)

    @in_plain_mode
    @torch.no_grad()
    def p_value(self, xs: Any = None, ys: Any = None, *, permutations: int = 999) -> float:
        """Test whether x and y are related at all, from the HSIC of all the pairs.

        Args:
            xs: Pairs as `fit` takes them. None uses the training pairs.
            ys: The other side.
            permutations: How many shuffles to make of up to 64 pairs. More pairs need none.

        Returns:
            The chance of so high an HSIC if the sides were unrelated.
        """
        fitted = self._whole("test for dependence")
        permutations = whole_number("permutations", permutations)
        if xs is not None:
            passes = Passes(self._pairs(xs, ys).true_ones())
            passes.first()
            solver = PHSICSolver(True, self.solver.seed)  # whose moments are the cheapest
            fitted, tally = fit_pairs(passes, fitted.space.covering(passes), solver, 0)
            tally.warn("they were left out of the test")
        return fitted.p_value(permutations)

    @in_plain_mode
    @torch.no_grad()
    def explain(
        self, x: Any, y: Any, train_xs: Any, train_ys: Any = None, *, top_k: int = 5
    ) -> Explanation:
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
        fitted, pair = self._whole("explain a score"), ([0], self._one(x, "x"), self._one(y, "y"))
        passes = Passes(as_pairs(train_xs, train_ys).true_ones())
        return explain(fitted, pair, passes, whole_number("top_k", top_k))

    @in_plain_mode
    def summary(self) -> dict[str, str | int | float]:
        """The facts that `phsic info` and Jupyter show."""
        facts: dict[str, str | int | float] = {"pairs": self.n_pairs}
        if self._fitted:
            space = self._fitted.space
            for side, recipe in space.recipes.items():
                facts[f"kernel_{side}"] = " + ".join(map(repr, recipe.learnt))
                if scaling := getattr(space.maps[side].parts[0], "scaling", None):
                    facts[f"scaling_{side}"] = scaling.rule
                facts[f"features_{side}"] = space.kernel_width(side)
        if isinstance(self._fitted, Compacted):
            facts["compact"] = "yes"
        if self.n_pairs >= 2:
            facts |= {**self.fitted().form.chosen, "hsic": self.hsic()}
        return facts

    def __repr__(self) -> str:
        given = zip(("kernel", "kernel_y"), self._choices.values(), strict=True)
        arguments = {**dict(given), **self._settings()}
        shown = ", ".join(f"{k}={v!r}" for k, v in arguments.items() if v is not None)
        state = f"fitted on {self.n_pairs:,} pairs" if self._fitted else "not fitted"
        return f"<{type(self).__name__}({shown}), {state}>"

    def _settings(self) -> dict[str, Any]:
        """The keyword arguments of the subclass that decide its scores."""
        others = ("seed", "ridge_pairs", "shape")
        return {name: value for name, value in vars(self.solver).items() if name not in others}

    def _whole(self, purpose: str, least: int = 2) -> Fitted:
        """What was fitted, for a `purpose` that needs the training statistics."""
        fitted = self.fitted(least)
        if isinstance(fitted, Compacted):
            raise ValueError(
                f"this {type(self).__name__} cannot {purpose}: it comes from a compact file, which "
                "leaves out the training statistics. Use the model saved without `compact=True`"
            )
        return fitted

    def _encoded(self, column: Any, side: Side) -> Tensor:
        vectors = self.fitted().form.encoded(column, side, tally := Tally())
        tally.warn("their vectors are nan")
        return vectors

    def _pairs(self, xs: Any, ys: Any) -> Pairs:
        rows = self.fitted().form.as_rows
        return as_pairs(xs) if ys is None else as_pairs(rows(xs, "x"), rows(ys, "y"))

    def _one(self, value: Any, side: Side) -> Column:
        values = self.fitted().form.as_column(value, side)
        if len(values) != 1:
            raise ValueError(f"expected one text or vector for {side}, got {len(values)}")
        return values

    def to_state(self, compact: bool = False) -> dict[str, Any]:
        """Give what `save` writes.

        Args:
            compact: Whether to keep only what scoring needs.
        """
        choices = {side: _choice_state(choice) for side, choice in self._choices.items()}
        state = {"choices": choices, "settings": self._settings(), "seed": self.solver.seed}
        fitted = self.fitted(least=2 if compact else 0)
        if compact or isinstance(fitted, Compacted):
            return state | {"compacted": Compacted.state_of(fitted)}
        return state | {"space": fitted.space.to_state()} | fitted.to_state()

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        """Rebuild it from what `load` has read.

        Args:
            state: What `to_state` gave.
            device: Where it is to live.
            **given: The `encoder`, `similarity` and `cache` of `load`.
        """
        state, restorer = on_device(state, device), Restorer(**given)
        choices = [_restored_choice(state["choices"][side], side, restorer) for side in SIDES]
        model = cls(choices[0], choices[1], device, seed=state["seed"], **state["settings"])  # type: ignore[call-arg]
        space = Space.from_state(state.get("compacted", state)["space"], restorer, device)
        if "compacted" in state:
            model._fitted = Compacted.from_state(state["compacted"], space)
        else:
            model._fitted = Fitted.from_state(state, space, model.solver)
        return model


@contextmanager
def batch_scorer(model: Scorer) -> Iterator[Callable[[Any], Tensor]]:
    """Scores a file's batches as they are written out, with one progress bar and one warning."""
    form, tally = model.fitted().form, Tally()

    @in_plain_mode
    def scores_of(batch: Any) -> Tensor:
        shard = Shard(as_pairs(batch.xs, batch.ys), tally.rows, bar.update)
        return torch.cat([form.score(b, tally) for b in shard.batches(form.space.batch_rows())])

    with progress_bar("scoring") as bar:
        yield scores_of
    tally.warn(SCORED_NAN)


def _is_one(rows: Any) -> bool:
    return isinstance(rows, Sized) and len(rows) == 1


def _as_choice(kernel: KernelLike) -> Choice:
    return kernel if kernel is None or isinstance(kernel, Kernel) else as_encoder(kernel)


def _choice_state(choice: Choice) -> dict[str, Any] | None:
    if choice is None:
        return None
    return {"kernel" if isinstance(choice, Kernel) else "encoder": choice.to_state()}


def _restored_choice(state: dict[str, Any] | None, side: Side, restorer: Restorer) -> Choice:
    if state and "kernel" in state:
        return restorer.kernel(state["kernel"], side)
    return None if state is None else restorer.encoder(state["encoder"], side)


class PHSIC(Scorer):
    """Scores pairs by Pointwise HSIC: the quickest scorer to fit, and the paper's estimator.

    PHSIC(x, y) = (f(x) - mean f)^T C (g(y) - mean g), where C is the covariance of the features
    f and g over the training pairs.

    Args:
        kernel: A kernel, or an encoder to put under `Cosine`: an `Encoder`, a function, a
            sentence model's name or "hashed". None is a small sentence model that reads the texts.
            Labels then get `Delta`, and one column, or columns in unlike units, `Gaussian`.
        kernel_y: The same for y. None uses the settings of x.
        device: "cpu" (the default) or "cuda".
        centred: False takes the means as zero.
        seed: For the sample from which bandwidths and landmarks are chosen.

    Example:
        >>> from phsic_torch import PHSIC, Linear
        >>> model = PHSIC(Linear()).fit([-1.0, 0.0, 1.0], [-3.0, 0.0, 3.0])
        >>> model.score([1.0, 1.0], [3.0, -3.0]).tolist()
        [6.0, -6.0]
    """

    kind = "phsic"

    def __init__(
        self,
        kernel: KernelLike = None,
        kernel_y: KernelLike = None,
        device: DeviceLike = None,
        *,
        centred: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(kernel, kernel_y, device, PHSICSolver(bool(centred), seed))

    def _recipes(self, choices: dict[Side, Choice], first: Batch) -> dict[Side, Recipe]:
        recipes = {}
        for (side, choice), column in zip(choices.items(), first, strict=True):
            kernel = choice if isinstance(choice, Kernel) else Cosine(choice)
            is_text = isinstance(column.values, list)
            recipes[side] = Recipe(kernel.for_text(texts_in(first)) if is_text else kernel)
        return recipes

    def _choose_from(self, sample: Sample, count: int) -> Chosen:
        space = sample.space(Gaussian(), "normal scores", sample.labels, cosine=False)
        return space, self.solver, None


class KernelPMI(Scorer):
    """Ranks pairs by a `score` of kernel features, and gives their `pmi` in bits.

    It whitens each side's features, and so ranks better than `PHSIC`. On vectors, labels and
    data frames, all that is left as None is chosen on held-out pairs: see `summary`. With texts
    or a named kernel, the four settings follow from the training pairs by fixed rules.

    Args:
        kernel: A kernel, which is used as it is. Or an encoder, which gets a Gaussian kernel and
            one on words: an `Encoder`, a function, a sentence model's name or "hashed". None is
            a small sentence model that reads the texts, and otherwise whatever does best.
        kernel_y: The same for y. None uses the settings of x.
        device: "cpu" (the default) or "cuda".
        ridge: Added to each side's covariance. More makes a smoother model.
        rank: The number of canonical directions to keep.
        lexical_weight: The weight of the kernel on words. 0 leaves it out.
        cosine_weight: What the score gains for each standard deviation of the plain cosine of x
            and y. 0 leaves it out.
        seed: For the sample on which the choices are made.

    Example:
        >>> from phsic_torch import HashedNgrams, KernelPMI, read_pairs, sample_path
        >>> model = KernelPMI(HashedNgrams(512)).fit(read_pairs(sample_path()))
        >>> model.rank("When is the train?", ["Add salt.", "The train is at ten."])[0]["corpus_id"]
        1
    """

    kind = "kernel-pmi"

    def __init__(
        self,
        kernel: KernelLike = None,
        kernel_y: KernelLike = None,
        device: DeviceLike = None,
        *,
        ridge: float | None = None,
        rank: int | None = None,
        lexical_weight: float | None = None,
        cosine_weight: float | None = None,
        seed: int = 0,
    ) -> None:
        ridge = _optional_weight("ridge", ridge)
        rank = None if rank is None else whole_number("rank", rank)
        lexical = _optional_weight("lexical_weight", lexical_weight)
        cosine = _optional_weight("cosine_weight", cosine_weight)
        super().__init__(kernel, kernel_y, device, PMISolver(ridge, rank, lexical, cosine, seed))

    def _recipes(self, choices: dict[Side, Choice], first: Batch) -> dict[Side, Recipe]:
        settings = self._settings()
        return pmi_recipes(choices, first, settings["lexical_weight"], settings["cosine_weight"])

    def _choose_from(self, sample: Sample, count: int) -> Chosen:
        assert isinstance(self.solver, PMISolver)
        contest = Contest(sample, self.solver)
        return *contest.winner(count), contest

    @in_plain_mode
    def pmi(self, xs: Any, ys: Any = None) -> Tensor:
        """Give each pair's pointwise mutual information in bits, calibrated on held-out pairs.

        It rises with `score`. At 3 bits, a pair is 8 times as likely as chance would make it.

        Args:
            xs: One side, or the pairs, as `score` takes them.
            ys: The other side.

        Returns:
            A tensor (n,), with NaN where a side is blank.
        """
        if (link := self.fitted().link) is None:
            raise ValueError(
                "this KernelPMI needs a refit to give `pmi`: an earlier release saved it, or it "
                f"has fewer than {LEAST_PAIRS} pairs that are unlike each other"
            )
        return link(self.score(xs, ys))


def _optional_weight(name: str, value: float | None) -> float | None:
    return None if value is None else positive_number(name, value, or_zero=True)
