"""A fitted score as an inner product: one vector for x, one for y."""

import functools
import math
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import positive_number, require_memory, saved_floats
from phsic_kernels.devices import inner_products, on_device
from phsic_kernels.encoders.base import Side
from phsic_kernels.features import Inputs, Projection
from phsic_torch.data.columns import Column, as_one_row_if_flat, column_batches, whole_column
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.results import progress_bar
from phsic_torch.scoring.space import SCORED_NAN, SIDES, Rows, Space, Tally

Batches = Iterator[tuple[Column, Tensor, Tensor]]  # rows, their vectors, and which are usable

TOO_LARGE = "the vectors are too large to multiply: scale them down, or use float64"
NO_SCORE = "the pair has a blank text or no known word or label, so it has no score"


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
        return {name: value for name, value in vars(self).copy().items() if name != "projections"}

    @cached_property
    def projections(self) -> dict[Side, Projection]:
        """For each side, the function from its inputs to a or b."""
        maps, means = self.space.maps, self.means
        matrices = {s: None if m is None else m.double() for s, m in self.matrices.items()}
        return {s: maps[s].projection(means[s].double(), matrices[s]) for s in SIDES}

    @property
    def width(self) -> int:
        matrix = self.matrices["y"]
        width = len(self.means["y"]) if matrix is None else matrix.shape[1]
        plain = self._plain_columns("y")
        return width + (0 if self.gains is None else 2 + plain.stop - plain.start)

    @property
    def pmi_terms(self) -> tuple[Tensor, Tensor]:
        """KernelPMI's gains and penalties."""
        assert self.gains is not None and self.penalties is not None
        return self.gains, self.penalties

    @property
    def correlations(self) -> Tensor:
        """KernelPMI's canonical correlations."""
        gains, penalties = self.pmi_terms
        return torch.where(penalties == 0, gains, -2 * penalties / gains)  # a ratio has none

    def vectors(self, inputs: Inputs) -> Tensor:
        """Rows for unscorable inputs are arbitrary: see `inputs.usable` afterwards."""
        side, projected = inputs.side, self.projections[inputs.side](inputs)
        if not self.cosine_weight:
            return self._completed(projected, projected[:, :0], side)
        plain_map = self.space.maps[side].parts[self.space.recipes[side].places["cosine"]]
        return self._completed(projected, plain_map(inputs).to(inputs.dtype), side)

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

    def score(self, batch: Rows, tally: Tally) -> Tensor:
        """The scores of one batch of pairs, with NaN for the unscorable."""
        x, y = self.space.inputs(batch, tally.check)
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
        what = f"a matrix of {rows:,} x {columns:,} scores"
        remedy = "score it in blocks of rows, or find the best with index(ys).search(xs)"
        require_memory(rows * columns * dtype.itemsize, self.space.device, what, remedy)

    def as_rows(self, column: Any, side: Side) -> Any:
        """A bare text, number or vector as a column of one row. Any other column as it is."""
        rows = as_one_row_if_flat(column, self.space.maps[side].input_width)
        return [rows] if isinstance(rows, str | int | float) else rows

    def as_column(self, column: Any, side: Side) -> Column:
        return whole_column(self.as_rows(column, side))

    def batch_vectors(self, column: Any, side: Side, tally: Tally) -> Batches:
        """For each batch of one side: its rows, their vectors, and which of them are usable."""
        column = self.as_rows(column, side)
        start = 0
        with progress_bar("encoding", len(column) if isinstance(column, list) else None) as bar:
            for batch in column_batches(column, self.space.batch_rows()):
                rows = range(start, start + len(batch))
                inputs = self.space.side_inputs(side, batch, rows, tally.check)
                vectors = self.vectors(inputs)
                tally.note(inputs)
                yield batch, vectors, inputs.usable
                start += len(batch)
                bar.update(len(batch))

    def column_vectors(self, column: Any, side: Side, tally: Tally) -> tuple[Tensor, Tensor]:
        """The vectors of a whole column, and which of them are usable."""
        with tally.put_off(self.space.device):
            batches = [batch[1:] for batch in self.batch_vectors(column, side, tally)]
        none = torch.zeros(0, self.width, dtype=torch.float32, device=self.space.device)
        vectors, usable = zip(*batches or [(none, none[:, 0].bool())], strict=True)
        return torch.cat(vectors), torch.cat(usable)

    def encoded(self, column: Any, side: Side, tally: Tally) -> Tensor:
        """The vectors of a whole column, with NaN in the rows that are unscorable."""
        vectors, usable = self.column_vectors(column, side, tally)
        return vectors.masked_fill(~usable[:, None], math.nan)

    def within(self, space: Space) -> "Form":
        """This form in a copy of its space on another device."""
        return Form.from_state(on_device(self.to_state(), space.device), space)

    def to_state(self) -> dict[str, Any]:
        return {name: value for name, value in self.__getstate__().items() if name != "space"}

    @classmethod
    def from_state(cls, state: dict[str, Any], space: Space) -> "Form":
        means, matrices, ranks = {}, {}, set()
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


def score_pairs(scorer: Any, passes: Passes) -> Tensor:
    """All the pairs' scores, by a `Form` or anything else with its `space` and `score`."""
    work = functools.partial(_scores_of, scorer)
    parts, tallies = zip(*passes.each("scoring", work), strict=True)
    scores, tally = torch.cat(parts).to(scorer.space.device), sum(tallies, Tally())
    if int((~scores.isfinite()).sum()) > tally.unscorable:
        raise ValueError(TOO_LARGE)
    tally.warn(SCORED_NAN)
    return scores


def _scores_of(scorer: Any, shard: Shard) -> tuple[Tensor, Tally]:
    """Into one tensor: small ones, kept between a batch's large ones, would fragment the heap."""
    tally, space = Tally(), scorer.space
    scores = torch.empty(shard.pairs.known_count() or 0, dtype=torch.float32, device=space.device)
    with tally.put_off(space.device):
        for batch in shard.batches(space.batch_rows()):
            start, part = tally.rows, scorer.score(batch, tally)
            if part.dtype == torch.float64:
                scores = scores.double()
            if tally.rows > len(scores):
                scores = torch.cat([scores, scores.new_empty(tally.rows)])
            scores[start : tally.rows] = part
    return scores[: tally.rows], tally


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


def quantiles(ordered: Tensor, count: int) -> Tensor:
    """So many evenly spaced ones of the sorted values."""
    middles = torch.arange(1, 2 * count, 2, device=ordered.device)
    return ordered[middles * len(ordered) // (2 * count)]


def best_first(scores: Tensor) -> Tensor:
    """Positions by falling score. Ties keep their order, and NaN comes last."""
    lowest = scores.masked_fill(scores.isnan(), -math.inf)
    return lowest.argsort(descending=True, stable=True)
