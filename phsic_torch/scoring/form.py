"""A fitted score as an inner product: one vector for x, one for y."""

import math
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import positive_number, require_memory, saved_floats
from phsic_kernels.devices import on_device
from phsic_kernels.encoders.base import Side
from phsic_kernels.features import Projection
from phsic_kernels.inputs import Inputs
from phsic_kernels.products import inner_products
from phsic_torch.data.columns import (
    Column,
    as_one_row_if_flat,
    column_batches,
)
from phsic_torch.results import progress_bar
from phsic_torch.scoring.few_pairs import FewPairs
from phsic_torch.scoring.space import SIDES, Space, Tally
from phsic_torch.scoring.statistics import Moments


@dataclass(frozen=True)
class Form:
    """With a = (f(x) - means[x]) @ matrices[x] and b likewise, PHSIC's score is a . b.

    KernelPMI's is sum(gains a b + penalties (a^2 + b^2)) + cosine_weight cos(x, y) + constant.
    A matrix that is None is the identity. A form never changes once it is made.
    """

    space: Space
    means: dict[Side, Tensor]
    matrices: dict[Side, Tensor | None]
    gains: Tensor | None = None
    penalties: Tensor | None = None
    cosine_weight: float = 0.0
    constant: float = 0.0
    chosen: dict[str, float] = field(default_factory=dict)  # the settings used, for display

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if name != "_projections"}

    @cached_property
    def _projections(self) -> dict[Side, Projection]:
        return {s: self.space.maps[s].projection(self.means[s], self.matrices[s]) for s in SIDES}

    @property
    def width(self) -> int:
        matrix = self.matrices["y"]
        width = len(self.means["y"]) if matrix is None else matrix.shape[1]
        plain = self._plain_columns("y")
        return width + (0 if self.gains is None else 2 + plain.stop - plain.start)

    @property
    def correlations(self) -> Tensor:
        """KernelPMI's canonical correlations."""
        assert self.gains is not None and self.penalties is not None
        return (-2 * self.penalties / self.gains).nan_to_num()

    def vectors(self, inputs: Inputs) -> Tensor:
        """Rows for unscorable inputs are arbitrary: see `inputs.usable` afterwards."""
        projected = self._projections[inputs.side](inputs)
        if not self.cosine_weight:
            return self._completed(projected, projected[:, :0], inputs.side)
        plain_map = self.space.part(inputs.side, "cosine")
        return self._completed(projected, plain_map(inputs).to(inputs.dtype), inputs.side)

    def vectors_of_features(self, features: Tensor, side: Side) -> Tensor:
        plain = features[:, self._plain_columns(side)].double()
        return self._completed(self.projected(features, side), plain, side)

    def projected(self, features: Tensor, side: Side) -> Tensor:
        """a or b, in float64."""
        mean, matrix = self.means[side], self.matrices[side]
        rows = features[:, : len(mean)].double() - mean
        return rows if matrix is None else rows @ matrix

    def _plain_columns(self, side: Side) -> slice:
        return self.space.columns(side, "cosine") if self.cosine_weight else slice(0, 0)

    def _completed(self, projected: Tensor, plain: Tensor, side: Side) -> Tensor:
        if self.gains is None or self.penalties is None:
            return projected
        own_term = (projected.square() @ self.penalties.to(projected.dtype))[:, None]
        one = torch.ones_like(own_term)
        if side == "y":
            return torch.cat([projected, one, own_term, plain], dim=1)
        gained = projected * self.gains.to(projected.dtype)
        return torch.cat([gained, own_term + self.constant, one, plain * self.cosine_weight], dim=1)

    def score(self, rows: Sequence[int], xs: Column, ys: Column, tally: Tally) -> Tensor:
        """The scores of one batch of pairs, with NaN for the unscorable."""
        x, y = self.space.inputs(rows, xs, ys, tally.check)
        a, b = self.vectors(x), self.vectors(y)
        is_spare = a.dtype == b.dtype and not (a.requires_grad or b.requires_grad)
        scores = (a.mul_(b) if is_spare else a * b).sum(dim=1)
        usable = tally.note(x, y)
        return scores if usable is None else scores.where(usable, math.nan)

    def score_matrix(self, xs: Any, ys: Any, tally: Tally) -> Tensor:
        xs, ys = self.as_rows(xs, "x"), self.as_rows(ys, "y")
        if isinstance(xs, Sized) and isinstance(ys, Sized):
            self._require_room(len(xs), len(ys), torch.float32)  # before anything is encoded
        a, usable_x = self.column_vectors(xs, "x", tally)
        b, usable_y = self.column_vectors(ys, "y", tally)
        dtype = torch.promote_types(a.dtype, b.dtype)
        self._require_room(len(a), len(b), dtype)
        scores = inner_products(a.to(dtype), b.to(dtype))
        return scores.masked_fill_(~usable_x[:, None], math.nan).masked_fill_(~usable_y, math.nan)

    def _require_room(self, rows: int, columns: int, dtype: torch.dtype) -> None:
        require_memory(
            rows * columns * dtype.itemsize,
            self.space.device,
            f"a matrix of {rows:,} x {columns:,} scores",
            "score it in blocks of rows, or find the best with index(ys).search(xs)",
        )

    def as_rows(self, column: Any, side: Side) -> Any:
        """A bare text, number or vector as a column of one row. Any other column as it is."""
        rows = as_one_row_if_flat(column, self.space.maps[side].input_width)
        return [rows] if isinstance(rows, str | int | float) else rows

    def batch_vectors(
        self, column: Any, side: Side, tally: Tally
    ) -> Iterator[tuple[Column, Tensor, Tensor]]:
        """For each batch of one side: its rows, their vectors, and which of them are usable."""
        column = self.as_rows(column, side)
        start = 0
        with progress_bar("encoding", len(column) if isinstance(column, list) else None) as bar:
            for batch in column_batches(column, self.space.batch_rows()):
                rows = range(start, start + len(batch))
                inputs = Inputs(batch.values, side, self.space.device, rows, tally.check)
                vectors = self.vectors(inputs)
                tally.note(inputs)
                yield batch, vectors, inputs.usable
                start += len(batch)
                bar.update(len(batch))

    def column_vectors(self, column: Any, side: Side, tally: Tally) -> tuple[Tensor, Tensor]:
        """The vectors of a whole column, and which of them are usable."""
        with tally.put_off(self.space.device):
            batches = [batch[1:] for batch in self.batch_vectors(column, side, tally)]
        if not batches:
            none = torch.zeros(0, self.width, device=self.space.device)
            return none, none[:, 0].bool()
        vectors, usable = zip(*batches, strict=True)
        return torch.cat(vectors), torch.cat(usable)

    def encoded(self, column: Any, side: Side) -> Tensor:
        """The vectors of a whole column for a user, with NaN in the rows that are unscorable."""
        tally = Tally()
        vectors, usable = self.column_vectors(column, side, tally)
        tally.warn("their vectors are nan")
        return vectors.masked_fill(~usable[:, None], math.nan)

    def within(self, space: Space) -> "Form":
        """This form in a copy of its space on another device."""
        return Form.from_state(on_device(self.to_state(), space.device), space)

    def to_state(self) -> dict[str, Any]:
        return {name: value for name, value in self.__getstate__().items() if name != "space"}

    @classmethod
    def from_state(cls, state: dict[str, Any], space: Space) -> "Form":
        means: dict[Side, Tensor] = {}
        matrices: dict[Side, Tensor | None] = {}
        ranks = set()
        for side in SIDES:
            width, matrix = space.kernel_width(side), state["matrices"][side]
            means[side] = saved_floats("a mean", state["means"][side], width).double()
            if matrix is not None:
                matrix = saved_floats("a projection", matrix, width, None).double()
            matrices[side] = matrix
            ranks.add(width if matrix is None else matrix.shape[1])
        if len(ranks) > 1:
            raise ValueError("the two sides' projections differ in width")
        gains = penalties = None
        if state["gains"] is not None:
            gains = saved_floats("the gains", state["gains"], *ranks).double()
            penalties = saved_floats("the penalties", state["penalties"], *ranks).double()
        weight = positive_number("cosine_weight", state["cosine_weight"], or_zero=True)
        chosen = {str(name): value + 0 for name, value in state["chosen"].items()}
        constant = float(state["constant"])
        return cls(space, means, matrices, gains, penalties, weight, constant, chosen)


def require_float32(size: float, what: str) -> None:
    """Refuse numbers of this size where only float32 is kept, which would turn them to 0 or inf."""
    if size != 0 and not 1e-30 < size < 1e36:
        raise ValueError(
            f"{what} are too {'small' if size < 1 else 'large'} for float32, in which filters and "
            "indexes work: rescale the vectors to a size near 1, or use Cosine() or KernelPMI"
        )


def largest(values: Tensor) -> float:
    """The largest absolute value, NaN aside."""
    return float(values.detach().abs().nan_to_num(0, math.inf).max()) if values.numel() else 0.0


def as_float32(values: Tensor, what: str = "the scores") -> Tensor:
    if values.dtype == torch.float64:
        require_float32(largest(values), what)
    return values.float()


def best_first(scores: Tensor) -> Tensor:
    """Positions by falling score. Ties keep their order, and NaN comes last."""
    lowest = scores.masked_fill(scores.isnan(), -math.inf)
    return lowest.argsort(descending=True, stable=True)


Solve = Callable[[Space, Moments], Form]
SolveFew = Callable[[FewPairs, Tensor], Form]  # from the pairs at those places
