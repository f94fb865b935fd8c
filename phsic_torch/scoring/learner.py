"""How PHSIC and KernelPMI take pairs in, and how what they have learnt is kept and saved."""

import copy
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.kernels.base import EncoderLike, Kernel, as_encoder
from phsic_kernels.restoring import Restorer
from phsic_torch.data.pairs import Batch, as_pairs
from phsic_torch.data.passes import Passes
from phsic_torch.results import html_table
from phsic_torch.scoring.compact import Compacted
from phsic_torch.scoring.estimator import Estimator
from phsic_torch.scoring.form import Form, SolveFew
from phsic_torch.scoring.space import SIDES, Recipe, Space
from phsic_torch.scoring.statistics import Moments, Statistics
from phsic_torch.scoring.training import Fitted, Training

KernelLike = Kernel | EncoderLike | None
Choice = Kernel | Encoder | None


class Learner(Estimator):
    """Holds the fit of a kernel scorer. A subclass says which kernels to use, and how to solve."""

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

    def _solver_of_few(self) -> SolveFew | None:
        """A quicker way to many fits on few pairs, if there is one."""
        return None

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

    @in_plain_mode
    def hsic(self) -> float:
        """The squared norm of the features' cross-covariance: 0 if x and y are independent."""
        fitted = self._ready()
        if isinstance(fitted, Compacted):
            return fitted.hsic
        return self._hsic(fitted.space, fitted.statistics.moments)

    def _move(self, device: torch.device) -> None:
        self._fitted = self._fitted and self._fitted.to(device)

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
        space, solve_few = space.covering(passes), self._solver_of_few()
        return Training(passes, space, self._comoments, self._solve, self._seed, solve_few)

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
