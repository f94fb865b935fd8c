"""What is kept of the training pairs: their moments and a small sample. Both merge."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, saved_floats, whole_number
from phsic_kernels.devices import is_cpu, upload
from phsic_torch.scoring.intake import Intake
from phsic_torch.scoring.space import Space, Tally

REFERENCE_ROWS = 512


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
        if len(features["x"]):
            intake = Intake(self.comoments)
            intake.add(features, dtype, None)
            self.count_in(*intake.close())

    def count_in(self, count: int, means: dict[str, Tensor]) -> None:
        """Account for `count` rows whose products, about their own `means`, were just added."""
        total = self.count + count
        gaps = {side: means[side] - self.means[side] for side in "xy"}
        if self.count and total:
            for name, comoment in self.comoments.items():
                comoment.addr_(gaps[name[0]], gaps[name[1]], alpha=self.count * count / total)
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
        result.count_in(sign * other.count, means)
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
        return self.merged([other])

    def merged(self, others: list["Reference"]) -> "Reference":
        parts, device = [self, *others], self.lots.device
        lots = torch.cat([part.lots.to(device) for part in parts])
        lots, kept = (part[:REFERENCE_ROWS] for part in lots.sort(stable=True))
        features = {
            side: torch.cat([p.features[side].to(device) for p in parts]).index_select(0, kept)
            for side in self.features
        }
        return Reference(lots, features)

    def challengers(self, lots: Tensor, features: dict[str, Tensor]) -> "Reference":
        """Those of a batch's rows that beat the highest lot held. A lot of 1 is a blank."""
        if is_cpu(lots.device):
            highest = self.lots[-1] if len(self.lots) == REFERENCE_ROWS else 1
            rows = (lots < highest).nonzero()[:, 0]
        if not is_cpu(lots.device) or len(rows) > REFERENCE_ROWS:
            lots, rows = lots.topk(min(len(lots), REFERENCE_ROWS), largest=False)
        else:
            lots = lots[rows]
        return Reference(lots, {s: f.index_select(0, rows) for s, f in features.items()})

    def without_blanks(self) -> "Reference":
        count = int((self.lots < 1).sum())
        return Reference(self.lots[:count], {s: f[:count] for s, f in self.features.items()})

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
        lots = saved_floats("the lots", state["lots"], None).double()[:REFERENCE_ROWS]
        features = {
            side: saved_floats("the reference sample", state["features"][side], len(lots), width)
            for side, width in widths.items()
        }
        return cls(lots, features)


def draw_lots(first_row: int, count: int, seed: int, device: torch.device) -> Tensor:
    generator = np.random.Generator(np.random.PCG64(seed).advance(first_row))
    return upload(torch.from_numpy(generator.random(count)), device)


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
