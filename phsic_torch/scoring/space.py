"""The features of the two sides: which kernels make them, and the maps that those have fitted."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from phsic_kernels.checks import MAX_WIDTH, warn
from phsic_kernels.devices import is_cpu, on_device
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.encoders.sentence import SentenceEncoder, default_encoder
from phsic_kernels.encoders.static import StaticEncoder
from phsic_kernels.features import FiniteCheck, Inputs, StackedMap, VectorMap, joint_mask
from phsic_kernels.kernels.base import Kernel, WeightedSum
from phsic_kernels.kernels.linear import Cosine
from phsic_kernels.kernels.stationary import Gaussian
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import Column, in_order, texts_in
from phsic_torch.data.pairs import Batch
from phsic_torch.data.passes import Passes, Shard

SIDES: tuple[Side, Side] = ("x", "y")
Role = Literal["main", "lexical", "cosine"]
Choice = Kernel | Encoder | None  # what a user gave for one side
Rows = tuple[Any, Column, Column]  # a batch of pairs: their positions, xs and ys

# What `Tally.warn` says of unscorable rows.
SCORED_NAN, LEFT_OUT = "their scores are nan", "they were left out of the fit"

LANDMARKS, BANDWIDTH_SCALE, _LEXICAL_WIDTH = 2048, 0.75, 1024
_STATIC_WIDTH = 512  # of both kernels: with no transformer to run, they are nearly all the work


@dataclass
class Tally:
    """The rows seen, left out and cut short in one call, so that it can warn once."""

    rows: int = 0
    unscorable: int = 0
    truncated: int = 0
    check: FiniteCheck | None = field(default=None, init=False)
    _left_out: list[Tensor] = field(default_factory=list, init=False)

    @contextmanager
    def put_off(self, device: torch.device) -> Iterator[None]:
        """Within this, a GPU is not waited for: bad and unusable rows come to light at the end."""
        if is_cpu(device):
            yield
            return
        check = self.check = FiniteCheck()
        try:
            yield
        except ValueError:
            check.settle()  # a bad row may be the cause
            raise
        finally:
            self.check, left_out, self._left_out = None, self._left_out, []
        check.settle()
        if left_out:
            self.unscorable += int(torch.stack(left_out).sum())

    def note(self, *sides: Inputs) -> Tensor | None:
        """Count one batch of pairs, or of single inputs. Gives the usable ones, or None for all."""
        usable = joint_mask(*sides)
        self.truncated += sum(side.truncated for side in sides)
        self.count(len(sides[0]), usable)
        return usable

    def count(self, rows: int, usable: Tensor | None) -> None:
        self.rows += rows
        if usable is not None and self.check:
            self._left_out.append((~usable).sum())
        elif usable is not None:
            self.unscorable += int((~usable).sum())

    def __add__(self, other: "Tally") -> "Tally":
        rows, unscorable = self.rows + other.rows, self.unscorable + other.unscorable
        return Tally(rows, unscorable, self.truncated + other.truncated)

    def warn(self, consequence: str | None) -> None:
        """Warn of truncated texts, and of unscorable rows if there is a `consequence` to tell."""
        if self.unscorable and consequence:
            warn(
                f"{self.unscorable:,} of {self.rows:,} rows have a blank text, no known word or "
                f"label, or a zero vector: {consequence}"
            )
        if self.truncated:
            warn(
                f"{self.truncated:,} texts are longer than the sentence model reads, and were "
                "truncated. `keep='end'` keeps their ends instead of their starts"
            )


@dataclass(frozen=True)
class Recipe:
    """One side's kernels, by their roles. Their features stand in this order."""

    main: Kernel
    lexical: Kernel | None = None  # on hashed words
    cosine: Kernel | None = None  # for the plain cosine of x and y; it may be `main` itself

    @property
    def learnt(self) -> list[Kernel]:
        """The kernels whose covariance makes the score."""
        return [self.main] if self.lexical is None else [self.main, self.lexical]

    @property
    def kernels(self) -> list[Kernel]:
        if self.cosine is None or self.cosine is self.main:
            return self.learnt
        return [*self.learnt, self.cosine]

    @property
    def sum(self) -> WeightedSum:
        return WeightedSum([(1.0, kernel) for kernel in self.kernels])

    @property
    def places(self) -> dict[Role, int]:
        """For each role that is filled, where its kernel stands among `kernels`."""
        places: dict[Role, int] = {"main": 0}
        if self.lexical:
            places["lexical"] = 1
        if self.cosine:
            places["cosine"] = 0 if self.cosine is self.main else len(self.learnt)
        return places

    def to_state(self) -> dict[str, Any]:
        return {
            "kernels": [kernel.to_state() for kernel in self.kernels],
            "lexical": self.places.get("lexical"),
            "plain": self.places.get("cosine"),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], side: Side, restorer: Restorer) -> "Recipe":
        saved = state.get("scaled_kernels") or state["kernels"]
        kernels = [restorer.kernel(kernel, side) for kernel in saved]
        places = state["lexical"], state["plain"]
        recipe = cls(kernels[0], *(None if at is None else kernels[at] for at in places))
        roles = recipe.places.get("lexical"), recipe.places.get("cosine")
        if roles != places or len(recipe.kernels) != len(kernels):
            raise ValueError(f"the kernels of {side} do not match their roles")
        return recipe


@dataclass(frozen=True)
class Space:
    """Turns texts or vectors into features. It never changes once it is made."""

    recipes: dict[Side, Recipe]
    maps: dict[Side, StackedMap]
    device: torch.device
    names: dict[Side, tuple[str, ...]] = field(default_factory=dict)  # of data frames' columns

    def __post_init__(self) -> None:
        for side, width in self.widths.items():
            if width > MAX_WIDTH:
                raise ValueError(
                    f"{side} has {width:,} features, whose covariance would take "
                    f"{8 * width**2 / 2**30:.1f} GB; the limit is {MAX_WIDTH:,}. Lower the rank "
                    "or width, or put very wide vectors through Gaussian(rank=...)"
                )

    @classmethod
    def fit(
        cls, recipes: dict[Side, Recipe], passes: Passes, device: torch.device, seed: int
    ) -> "Space":
        size = max(recipe.sum.rows_to_sample() for recipe in recipes.values())
        rows, sample = passes.sample(size, seed) if size else ([0], [c[:1] for c in passes.first()])
        maps = {
            side: recipes[side].sum.fit_features(Inputs(column.values, side, device, rows), seed)
            for side, column in zip(SIDES, sample, strict=True)
        }
        return cls(recipes, maps, device)

    @property
    def widths(self) -> dict[str, int]:
        return {side: feature_map.width for side, feature_map in self.maps.items()}

    def kernel_width(self, side: Side) -> int:
        """The number of features before those that are there only for the plain cosine."""
        return self.maps[side].edges[len(self.recipes[side].learnt)]

    def columns(self, side: Side, role: Role) -> slice:
        """Where the features of one kernel stand."""
        return self.maps[side].columns_of(self.recipes[side].places[role])

    def batch_rows(self) -> int:
        """On a CPU, few enough for the allocator to reuse. On a GPU, a share of its memory."""
        if is_cpu(self.device):
            return 2048
        width = sum(max(m.width, m.input_width) for m in self.maps.values())
        memory = torch.cuda.get_device_properties(self.device).total_memory
        return int(min(max(memory // (256 * width), 1024), 2**18))

    def fitting_rows(self) -> int:
        """More than `batch_rows` where they are so cheap that the upkeep of a batch would show."""
        parts = [part for stacked in self.maps.values() for part in stacked.parts]
        are_given = all(isinstance(part, VectorMap) and not part.encoder for part in parts)
        width = max(128, *(max(m.width, m.input_width) for m in self.maps.values()))
        return max(self.batch_rows(), 2**22 // width if are_given and width <= 512 else 0)

    def inputs(self, batch: Rows, check: FiniteCheck | None = None) -> tuple[Inputs, Inputs]:
        rows, xs, ys = batch
        return self.side_inputs("x", xs, rows, check), self.side_inputs("y", ys, rows, check)

    def side_inputs(
        self, side: Side, column: Column, rows: Any, check: FiniteCheck | None
    ) -> Inputs:
        values = in_order(column, self.names.get(side, ())).values
        return Inputs(values, side, self.device, rows, check)

    def features(self, batch: Rows, tally: Tally) -> tuple[dict[str, Tensor], Tensor]:
        """The features of the usable pairs, and which pairs those are."""
        x, y = self.inputs(batch)
        features: dict[str, Tensor] = {"x": self.maps["x"](x), "y": self.maps["y"](y)}
        if (usable := tally.note(x, y)) is None:
            return features, x.usable
        return {side: rows[usable] for side, rows in features.items()}, usable

    def covering(self, passes: Passes) -> "Space":
        """This space, with a column for each new value that a `Delta` kernel meets."""
        if not any(recipe.sum.features_grow for recipe in self.recipes.values()):
            return self
        passes.allow_rereading()
        return passes.total("listing values", functools.partial(_covering, space=self), Space.union)

    def union(self, other: "Space") -> "Space":
        maps = {}
        for side in SIDES:
            mine, theirs = self.recipes[side], other.recipes[side]
            if mine.places != theirs.places or not mine.sum.same_as(theirs.sum):
                hint = " (their encoders' weights or settings differ)"
                raise ValueError(
                    f"cannot merge models whose kernels for {side} differ: {mine.sum!r} and "
                    f"{theirs.sum!r}{hint if repr(mine.sum) == repr(theirs.sum) else ''}"
                )
            names = [each.names.get(side, ()) for each in (self, other)]
            if all(names) and names[0] != names[1]:
                raise ValueError(f"cannot merge models whose columns of {side} differ: {names}")
            try:
                maps[side] = self.maps[side].union(other.maps[side])
            except ValueError as error:
                raise ValueError(f"cannot merge the models' features of {side}: {error}") from None
        return replace(self, maps=maps)

    def to(self, device: torch.device) -> "Space":
        """The same kernels and encoders, with their fitted maps on `device`."""
        states = {side: on_device(self.maps[side].to_state(), device) for side in SIDES}
        maps = {side: self.recipes[side].sum.restore_features(states[side]) for side in SIDES}
        return replace(self, maps=maps, device=device)

    def to_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for side in SIDES:
            each = state[side] = self.recipes[side].to_state() | {"map": self.maps[side].to_state()}
            if self.names.get(side):
                each["columns"] = list(self.names[side])
            if "scaling" in each["map"]["parts"][0]:  # which an older release would overlook
                each["scaled_kernels"] = each.pop("kernels")
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], restorer: Restorer, device: torch.device) -> "Space":
        recipes = {side: Recipe.from_state(state[side], side, restorer) for side in SIDES}
        maps = {side: recipes[side].sum.restore_features(state[side]["map"]) for side in SIDES}
        return cls(recipes, maps, device, {s: tuple(state[s].get("columns", ())) for s in SIDES})


def _covering(shard: Shard, space: Space) -> Space:
    for batch in shard.batches(space.batch_rows()):
        maps = {i.side: space.maps[i.side].covering(i) for i in space.inputs(batch)}
        space = replace(space, maps=maps)
    return space


def pmi_recipes(
    choices: dict[Side, Choice], first: Batch, lexical: float | None, cosine: float | None
) -> dict[Side, Recipe]:
    """KernelPMI's kernels, for the weights and kernels that the user chose or left open."""
    is_text = {s: isinstance(c.values, list) for s, c in zip(SIDES, first, strict=True)}
    if lexical and not any(is_text.values()):
        raise ValueError("lexical_weight needs texts, but both sides are vectors")
    mains = {side: _main_kernel(choices[side], is_text[side], texts_in(first)) for side in SIDES}
    comparable = _are_comparable(mains, first)
    if cosine and not comparable:
        raise ValueError("cosine_weight needs both sides to share an encoder, or a vector width")
    # Under another kernel, given vectors need not be embeddings, whose angles mean something.
    expects_angles = is_text["x"] or all(
        not isinstance(choice, Kernel) or _is_cosine(choice) for choice in choices.values()
    )
    has_cosine = comparable and expects_angles if cosine is None else cosine > 0

    recipes = {}
    for side, main in mains.items():
        words = plain = None
        by_default = not isinstance(choices[side], Kernel | HashedNgrams)
        if is_text[side] and (by_default if lexical is None else lexical):
            width = _STATIC_WIDTH if isinstance(choices[side], StaticEncoder) else _LEXICAL_WIDTH
            words = Cosine(HashedNgrams(width, chars=()))
        if has_cosine:
            plain = main if _is_cosine(main) else Cosine(_plain_encoder(main))
        recipes[side] = Recipe(main, words, plain)
    return recipes


def _is_cosine(kernel: Kernel) -> bool:
    """A subclass with a similarity of its own has landmark features, not unit vectors."""
    return isinstance(kernel, Cosine) and kernel.has_exact_features


def _main_kernel(choice: Choice, is_text: bool, texts: list[str]) -> Kernel:
    if isinstance(choice, Kernel):
        return choice.for_text(texts) if is_text else choice
    if isinstance(choice, HashedNgrams):
        return Cosine(choice)
    if is_text and (choice is None or isinstance(choice, SentenceEncoder)):
        choice = (choice or default_encoder(texts=texts)).with_inner_layer(True)
    if isinstance(choice, StaticEncoder):
        return Gaussian(choice, bandwidth_scale=BANDWIDTH_SCALE, rank=_STATIC_WIDTH).for_text(texts)
    return Gaussian(choice, bandwidth_scale=BANDWIDTH_SCALE, rank=LANDMARKS)


def _plain_encoder(kernel: Kernel) -> Encoder | None:
    encoder = kernel.weighted_terms()[0][1].encoder
    if isinstance(encoder, SentenceEncoder) and not _is_cosine(kernel):
        return encoder.with_inner_layer(False)
    return encoder


def _are_comparable(mains: dict[Side, Kernel], first: Batch) -> bool:
    """Whether x and y lie in one vector space."""
    if not all(main.weighted_terms()[0][1].takes_vectors for main in mains.values()):
        return False
    x, y = (column.values for column in first)
    if not (isinstance(x, list) and isinstance(y, list)):
        return isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape[1] == y.shape[1] > 1
    encoder_x, encoder_y = map(_plain_encoder, mains.values())
    return bool(encoder_x and encoder_y and encoder_x.same_as(encoder_y))
