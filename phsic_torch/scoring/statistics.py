"""What is kept of the training pairs: their moments and a small sample. Both merge."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, saved_floats, warn, whole_number
from phsic_kernels.products import column_products, inner_products, transposed
from phsic_torch.scoring.space import Space, Tally

_BLOCK = 384  # rows of a product at a time, which stay in the cache and skip a symmetric half
_PROVISIONAL_ROWS = 64
_REFERENCE_ROWS = 512
_OUTLYING = 20  # times the length that nine rows in ten stay within
_BOUNDED = 4  # longer than the features of kernels that end at 1, even of a sum of several


@dataclass
class Moments:
    """Counts, means and co-moments in float64, which add and subtract (Chan, Golub and LeVeque).

    `comoments` holds sums of centred products: "xy", and perhaps "xx" and "yy".
    Of "xx" and "yy" only the upper triangle is kept right.
    """

    count: int
    means: dict[str, Tensor]
    comoments: dict[str, Tensor]

    @classmethod
    def empty(
        cls, widths: dict[str, int], names: tuple[str, ...], device: torch.device
    ) -> "Moments":
        # Twice over, since solving copies each of them.
        size = 2 * 8 * sum(widths[name[0]] * widths[name[1]] for name in names)
        what = f"the covariances of {widths['x']:,} and {widths['y']:,} features"
        require_memory(size, device, what, "lower the rank or width")

        def zeros(sides: str) -> Tensor:
            return torch.zeros([widths[s] for s in sides], dtype=torch.float64, device=device)

        return cls(0, {side: zeros(side) for side in "xy"}, {name: zeros(name) for name in names})

    def absorb(self, features: dict[str, Tensor], dtype: torch.dtype) -> None:
        """Add a batch in place, multiplying in `dtype` after taking away a rough mean of it."""
        count = len(features["x"])
        if not count:
            return
        centred, means, rests = {}, {}, {}
        for side, rows in features.items():
            _warn_of_outliers(rows, side)
            sample = rows[:: max(1, count // _PROVISIONAL_ROWS)]
            provisional = sample.mean(dim=0)
            if (provisional.abs() <= (sample - provisional).abs().mean(dim=0) * 2).all():
                # So small a mean costs no digits, and subtracting it would cost a pass.
                provisional, centred[side] = provisional * 0, rows.to(dtype)
            else:
                centred[side] = (rows - provisional).to(dtype)
            rests[side] = centred[side].mean(dim=0).double()
            means[side] = provisional.double() + rests[side]
        self._add_products(centred)
        self._move_means(count, means, rests)

    def _add_products(self, centred: dict[str, Tensor]) -> None:
        if len(self.comoments) == 1 and len(self.means["x"]) <= _BLOCK:
            self.comoments["xy"] += column_products(centred["x"], centred["y"])
            return
        columns = {side: transposed(rows) for side, rows in centred.items()}
        for name, total in self.comoments.items():
            left, right = columns[name[0]], columns[name[1]]
            for at in range(0, len(total), _BLOCK):
                first = 0 if name == "xy" else at
                block = inner_products(left[at : at + _BLOCK], right[first:])
                total[at : at + _BLOCK, first:] += block

    def _move_means(self, count: int, means: dict[str, Tensor], rests: dict[str, Tensor]) -> None:
        """Account for `count` rows whose products, about `means - rests`, were just added."""
        total = self.count + count
        gaps = {side: means[side] - self.means[side] for side in "xy"}
        weight = self.count * count / total if total else 0.0
        for name, comoment in self.comoments.items():
            left, right = name[0], name[1]
            scaled = torch.stack([gaps[left] * weight, rests[left] * -count], dim=1)
            comoment.addmm_(scaled, torch.stack([gaps[right], rests[right]]))
        share = count / total if total else 0.0
        self.count, self.means = total, {s: self.means[s] + gaps[s] * share for s in "xy"}

    def __add__(self, other: "Moments") -> "Moments":
        return self._combined(other, 1)

    def __sub__(self, other: "Moments") -> "Moments":
        return self._combined(other, -1)

    def _combined(self, other: "Moments", sign: int) -> "Moments":
        device = self.means["x"].device
        sums = {
            name: mine.add(other.comoments[name].to(device), alpha=sign)
            for name, mine in self.comoments.items()
        }
        result = Moments(self.count, self.means, sums)
        means = {side: mean.to(device) for side, mean in other.means.items()}
        result._move_means(sign * other.count, means, {s: m * 0 for s, m in means.items()})
        return result

    def covariance(self, name: str) -> Tensor:
        comoment = self.comoments[name]
        if name == "xy":
            return comoment / self.count
        return torch.where(_upper(comoment), comoment, comoment.T).div_(self.count)

    def widened(self, columns: dict[str, Tensor], widths: dict[str, int]) -> "Moments":
        """The same moments among more columns, in which every row so far was zero."""
        if all(len(columns[side]) == widths[side] for side in "xy"):
            return self
        wide = Moments.empty(widths, tuple(self.comoments), self.means["x"].device)
        wide.count = self.count
        for side, mean in self.means.items():
            wide.means[side][columns[side]] = mean
        for name, comoment in self.comoments.items():
            wide.comoments[name][columns[name[0]][:, None], columns[name[1]]] = comoment
        return wide

    def to_state(self) -> dict[str, Any]:
        packed = {n: m if n == "xy" else m[_upper(m)] for n, m in self.comoments.items()}
        return {"count": self.count, "means": self.means, "comoments": packed}

    @classmethod
    def from_state(
        cls, state: dict[str, Any], widths: dict[str, int], names: tuple[str, ...]
    ) -> "Moments":
        means = {s: saved_floats("a mean", state["means"][s], widths[s]).double() for s in "xy"}
        comoments = {}
        for name in names:
            rows, columns, saved = widths[name[0]], widths[name[1]], state["comoments"][name]
            if name == "xy":
                comoments[name] = saved_floats(name, saved, rows, columns).double()
            else:
                packed = saved_floats(name, saved, rows * (rows + 1) // 2).double()
                square = packed.new_zeros(rows, rows)
                comoments[name] = square.masked_scatter_(_upper(square), packed)
        return cls(whole_number("count", state["count"], 0, 2**62), means, comoments)


def _warn_of_outliers(features: Tensor, side: str) -> None:
    """Under a kernel with no upper bound, a few rows can make up a covariance by themselves."""
    lengths = torch.linalg.vector_norm(features.detach(), dim=1)
    if lengths.max() <= _BOUNDED:
        return
    usual = lengths.kthvalue(max(1, len(lengths) * 9 // 10)).values
    squares, is_far = lengths.double().square(), lengths > _OUTLYING * usual
    if usual > 0 and squares[is_far].sum() > squares[~is_far].sum():
        warn(
            f"a few rows of {side} are so much larger than the rest that they decide the fit: "
            "remove them, or use Cosine() or Gaussian(), which withstand outliers"
        )


def _upper(square: Tensor) -> Tensor:
    return torch.ones_like(square, dtype=torch.bool).triu_()


@dataclass(frozen=True)
class Reference:
    """The features of a small random sample of the pairs, for percentiles and p-values.

    It holds the rows with the lowest lots. Lots depend on position alone, not on batching.
    """

    lots: Tensor
    features: dict[str, Tensor]

    @classmethod
    def empty(cls, widths: dict[str, int], device: torch.device) -> "Reference":
        features = {side: torch.zeros(0, width, device=device) for side, width in widths.items()}
        return cls(torch.zeros(0, dtype=torch.float64, device=device), features)

    def __add__(self, other: "Reference") -> "Reference":
        device = self.lots.device
        lots = torch.cat([self.lots, other.lots.to(device)])
        kept = lots.argsort(stable=True)[:_REFERENCE_ROWS]
        features = {
            side: torch.cat([mine, other.features[side].to(device)]).index_select(0, kept)
            for side, mine in self.features.items()
        }
        return Reference(lots[kept], features)

    def offered(self, lots: Tensor, features: dict[str, Tensor]) -> "Reference":
        """With those of a batch's rows that beat the highest lot held."""
        rows = (lots < (self.lots[-1] if len(self.lots) == _REFERENCE_ROWS else 1)).nonzero()[:, 0]
        if not len(rows):
            return self
        return self + Reference(
            lots[rows], {s: f.index_select(0, rows) for s, f in features.items()}
        )

    def widened(self, columns: dict[str, Tensor], widths: dict[str, int]) -> "Reference":
        features = {
            side: rows.new_zeros(len(rows), widths[side]).index_copy_(1, columns[side], rows)
            for side, rows in self.features.items()
        }
        return Reference(self.lots, features)

    def to_state(self) -> dict[str, Any]:
        return {"lots": self.lots, "features": self.features}

    @classmethod
    def from_state(cls, state: dict[str, Any], widths: dict[str, int]) -> "Reference":
        lots = saved_floats("the lots", state["lots"], None).double()[:_REFERENCE_ROWS]
        features = {
            side: saved_floats("the reference sample", state["features"][side], len(lots), width)
            for side, width in widths.items()
        }
        return cls(lots, features)


def draw_lots(first_row: int, count: int, seed: int, device: torch.device) -> Tensor:
    generator = np.random.Generator(np.random.PCG64(seed).advance(first_row))
    return torch.from_numpy(generator.random(count)).to(device)


@dataclass(frozen=True)
class Statistics:
    """What a pass over training pairs leaves behind."""

    moments: Moments
    reference: Reference
    tally: Tally

    @classmethod
    def empty(cls, space: Space, names: tuple[str, ...]) -> "Statistics":
        moments = Moments.empty(space.widths, names, space.device)
        return cls(moments, Reference.empty(space.widths, space.device), Tally())

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.moments + other.moments, self.reference + other.reference, self.tally + other.tally
        )

    def moved(self, space: Space, union: Space) -> "Statistics":
        """These statistics of `space`, in the columns of a space that grew out of it."""
        if space.widths == union.widths:
            return self
        layout = space.columns_in(union), union.widths
        return Statistics(
            self.moments.widened(*layout), self.reference.widened(*layout), self.tally
        )

    def to_state(self) -> dict[str, Any]:
        return {"moments": self.moments.to_state(), "reference": self.reference.to_state()}

    @classmethod
    def from_state(
        cls, state: dict[str, Any], space: Space, names: tuple[str, ...]
    ) -> "Statistics":
        moments = Moments.from_state(state["moments"], space.widths, names)
        return cls(moments, Reference.from_state(state["reference"], space.widths), Tally())
