"""A sample of the training pairs, from which the default kernels learn what each side is."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.blending import are_embeddings
from phsic_kernels.encoders.base import Side
from phsic_kernels.features import Inputs, StackedMap, VectorMap, joint_mask
from phsic_kernels.kernels.base import Kernel, LandmarkMap, replaced
from phsic_kernels.kernels.delta import CategoryMap, Delta
from phsic_kernels.kernels.stationary import near_copies_of_one
from phsic_kernels.scaling import RULES, Scaling, text_columns
from phsic_torch.data.columns import Column
from phsic_torch.data.passes import Passes
from phsic_torch.scoring.held_out import LEAST_PAIRS, Fold, are_labels, copy_groups, folds_of
from phsic_torch.scoring.solver import Sided
from phsic_torch.scoring.space import SIDES, Recipe, Space

_ROWS, _CROWD_KEPT = 6144, 4
_MOST_NUMBERED, _MOST_NAMED, _PLAINLY_LABELS = 1024, 100, 20  # distinct values
_FEW_COLUMNS, _UNLIKE = 64, 30  # no embedding is so narrow, with spreads so many times apart
_REPEATS = 10  # of each value, on average, before it is taken for a label without a trial


class Sample:
    """The sides that a user left open are vectors or tables to be scaled, labels, or texts.

    Texts, and the other sides, keep the kernels of their recipes.
    """

    def __init__(
        self,
        passes: Passes,
        recipes: dict[Side, Recipe],
        left_open: list[Side],
        device: torch.device,
        seed: int,
    ) -> None:
        size = max(_ROWS, *(recipe.sum.rows_to_sample() for recipe in recipes.values()))
        rows, columns = passes.sample(size, seed)
        self._recipes, self._device, self._seed = recipes, device, seed
        self._is_whole = len(rows) == passes.count()
        self._columns = dict(zip(SIDES, columns, strict=True))
        self._inputs = {s: Inputs(c.values, s, device, rows) for s, c in self._columns.items()}
        self._scalings: dict[tuple[Side, str], tuple[Scaling, Inputs]] = {}
        self._fixed: dict[Side, StackedMap] = {}
        texts = {side for side in SIDES if self._inputs[side].is_text}
        kinds = {side: _labels_in(self._columns[side]) for side in left_open}
        # Whole numbers that repeat may be labels, or amounts such as ages.
        self.maybe_labels = frozenset(side for side in left_open if kinds[side])
        few = max(2, min(_PLAINLY_LABELS, len(rows) // _REPEATS))
        self.labels = frozenset(s for s in self.maybe_labels if s in texts or kinds[s] <= few)
        self.numbers, self.texts = set(left_open) - texts, texts - self.labels

    @functools.cached_property
    def has_cosines(self) -> bool:
        """A row of zeros has none, and would be left out of the fit. Nor has a row with a gap."""
        sides = (self._inputs[side].values for side in self.numbers)
        return all(isinstance(rows, Tensor) and rows.any(dim=1).all() for rows in sides)

    def space(self, kernel: Kernel, rule: str, labels: Collection[Side], cosine: bool) -> Space:
        """With `kernel` on the numbers, scaled by `rule`, and perhaps with the plain cosine."""
        recipes, maps = {}, {}
        for side, recipe in self._recipes.items():
            recipe = recipe if cosine else replace(recipe, cosine=None)
            if side in labels:
                recipe, inputs = Recipe(Delta()), self._inputs[side]
                none = torch.zeros(0, dtype=torch.long, device=self._device)
                maps[side] = StackedMap([1.0], [CategoryMap(none, is_closed=True).covering(inputs)])
            elif side in self.numbers:
                recipe = replace(recipe, main=replaced(kernel, encoder=self._encoder(side)))
                scaling, rows = self._scaled(side, rule)
                maps[side] = recipe.sum.fit_features(rows, self._seed)
                main = maps[side].parts[0]
                assert isinstance(main, VectorMap)
                main.scaling = scaling
                if isinstance(main, LandmarkMap) and isinstance(self._inputs[side].values, Tensor):
                    main.is_telling = are_embeddings(self._inputs[side].vectors(None), None)
            else:
                maps[side] = self._fixed_map(side, len(recipe.kernels))
            recipes[side] = recipe
        return Space(recipes, maps, self._device)

    def _fixed_map(self, side: Side, kernels: int) -> StackedMap:
        if side not in self._fixed:
            inputs, kernel = self._inputs[side], self._recipes[side].sum
            self._fixed[side] = kernel.fit_features(inputs, self._seed).covering(inputs)
        return StackedMap([1.0] * kernels, self._fixed[side].parts[:kernels])

    def _encoder(self, side: Side) -> Any:
        rows: Any = self._inputs[side].values
        texts = [text for name in text_columns(rows) for text in rows.columns[name]]
        return self._recipes[side].main.for_text(texts).encoder if texts else None

    def _scaled(self, side: Side, rule: str) -> tuple[Scaling, Inputs]:
        """A scaling and the rows under it, without a crowd, whose spread is only noise."""
        if (side, rule) not in self._scalings:
            usual = np.flatnonzero(~self._crowd | (self._crowd.cumsum() <= _CROWD_KEPT))
            inputs = Inputs(self._columns[side][usual].values, side, self._device)
            assert not isinstance(inputs.values, list)
            scaling = Scaling.fit(inputs.values, rule, self._device)
            rows = inputs.scaled(scaling, self._encoder(side)).float()
            self._scalings[side, rule] = scaling, Inputs(rows, side, self._device)
        return self._scalings[side, rule]

    @functools.cached_property
    def _crowd(self) -> Any:
        """Which pairs are near-copies of one, if most are."""
        x, y = (inputs.values for inputs in self._inputs.values())
        if (
            isinstance(x, Tensor)
            and isinstance(y, Tensor)
            and (crowd := near_copies_of_one(x)).any()
        ):
            return (crowd & near_copies_of_one(y)).numpy(force=True)
        return np.zeros(len(x), dtype=bool)

    def features(self, space: Space) -> Sided:
        """Those of the usable pairs. Scaled numbers are all near 1, so float32 will do."""
        features = {side: space.maps[side](inputs) for side, inputs in self._inputs.items()}
        usable = joint_mask(*self._inputs.values())
        features = {s: f.float() if s in self.numbers else f for s, f in features.items()}
        return {side: f if usable is None else f[usable] for side, f in features.items()}

    def folds(self, usual: Space) -> tuple[list[Fold], bool]:
        """The folds, and whether the pairs beyond the sample seem free of its pairs' copies."""
        sides = self.features(usual)
        usable = self._inputs["x"].usable & self._inputs["y"].usable
        for side in self.numbers - self.labels:
            scaling, _ = self._scaled(side, RULES[0])
            sides[side] = self._inputs[side].scaled(scaling, self._encoder(side))[usable]
        groups = np.full(len(sides["x"]), -1)
        others = ~self._crowd[usable.numpy(force=True)]
        by_nature = all(self._repeats_by_nature(side, sides[side]) for side in SIDES)
        sides = {side: rows.cpu()[torch.from_numpy(others)] for side, rows in sides.items()}
        groups[others] = copy_groups(sides, by_nature, self._seed)
        return folds_of(groups), self._is_whole or len(set(groups)) > 0.98 * len(groups)

    def _repeats_by_nature(self, side: Side, features: Tensor) -> bool:
        values = self._inputs[side].values
        if isinstance(values, list) or side in self.maybe_labels:
            return True
        if isinstance(values, Tensor):
            return are_labels(values.double())
        are_whole = all(c.dtype == object or not (c % 1 > 0).any() for c in values.columns.values())
        return are_whole and 4 * len(torch.unique(features, dim=0)) <= len(features)


def _labels_in(column: Column) -> int:
    """How many there are, if the column could be of labels: whole numbers, or single words."""
    values = column.values
    if isinstance(values, list):
        most = min(_MOST_NAMED, len(values) // _REPEATS)
        return len(words) if len(words := set(values)) <= most and all(map(is_word, words)) else 0
    if not isinstance(values, Tensor) or values.shape[1] > 1 or (values.double() % 1).any():
        return 0
    count = len(torch.unique(values))
    return count if count <= min(_MOST_NUMBERED, max(2, len(values) // 2)) else 0


def has_no_angles(rows: Tensor) -> bool:
    """Whether they are one column, or a few whose units are so unlike that a cosine hides some."""
    if rows.shape[1] > _FEW_COLUMNS or len(rows) < LEAST_PAIRS:
        return rows.shape[1] == 1
    values = rows.detach().cpu().double()
    spreads = (values - values.median(dim=0).values).abs().median(dim=0).values
    return len(spreads) == 1 or bool(((spreads > 0) & (spreads < spreads.max() / _UNLIKE)).any())


def is_word(text: str) -> bool:
    return len(text.split()) <= 1
