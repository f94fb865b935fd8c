"""The means and co-moments of two sides' features: all that a solver needs of the pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import require_memory, saved_floats, whole_number
from phsic_kernels.devices import column_products, inner_products, on_device, transposed

Names = tuple[str, ...]  # of co-moments, such as "xy"; "x" is the diagonal of "xx" alone

BOUNDED = 4  # longer than the features of kernels that end at 1, even of a sum of several

_BLOCK = 384  # rows of a product at a time, which stay in the cache and skip a symmetric half
_CACHED_NUMBERS = 2**16
_OPEN_BATCHES, _PROVISIONAL_ROWS = 64, 64


def require_room(widths: dict[str, int], names: Names, device: torch.device, fits: int = 1) -> None:
    """Refuse at once unless the moments of so many fits can be held, and two copies to solve."""
    size = 8 * (fits + 2) * sum(math.prod(widths[side] for side in name) for name in names)
    what = f"the covariances of {widths['x']:,} and {widths['y']:,} features"
    require_memory(size, device, what, "lower the kernel's rank or the encoder's width")


def added(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """What two shards gathered, added item by item."""
    return [a + b for a, b in zip(first, second, strict=True)]


@dataclass
class Moments:
    """Counts, means and co-moments in float64, which add and subtract (Chan, Golub and LeVeque).

    `comoments` holds sums of centred products: "xy", and either "xx" and "yy", of which only the
    upper triangle is kept right, or their diagonals "x" and "y". Older files lack those diagonals.
    """

    count: int
    means: dict[str, Tensor]
    comoments: dict[str, Tensor]

    @classmethod
    def empty(cls, widths: dict[str, int], names: Names, device: torch.device) -> "Moments":
        require_room(widths, names, device)

        def zeros(sides: str) -> Tensor:
            return torch.zeros([widths[s] for s in sides], dtype=torch.float64, device=device)

        return cls(0, {side: zeros(side) for side in "xy"}, {name: zeros(name) for name in names})

    def absorb(self, features: dict[str, Tensor], dtype: torch.dtype) -> None:
        """Add one batch in place, multiplying in `dtype`."""
        if len(features["x"]):
            intake = Intake(self)
            intake.add(features, dtype, None)
            intake.close()

    def count_in(self, count: int, means: dict[str, Tensor]) -> None:
        """Account for `count` rows whose products, about their own `means`, were just added."""
        total = self.count + count
        gaps = {side: means[side] - self.means[side] for side in "xy"}
        if self.count and total:
            weight = self.count * count / total
            self.add_products({side: gap[None] for side, gap in gaps.items()}, weight)
        share = count / total if total else 0.0
        self.count, self.means = total, {s: self.means[s] + gaps[s] * share for s in "xy"}

    def add_products(self, rows: dict[str, Tensor], weights: Tensor | float) -> None:
        """Add the products of a few rows, each with a weight, to the co-moments alone."""
        for name, comoment in self.comoments.items():
            left, right = rows[name[0]] * weights, rows[name[-1]]
            if len(name) == 1:
                comoment += (left * right).sum(dim=0)
            else:
                comoment.addmm_(left.T, right)

    def __add__(self, other: "Moments", sign: int = 1) -> "Moments":
        theirs = on_device(vars(other), self.means["x"].device)
        names = [name for name in self.comoments if name in other.comoments]
        sums = {n: self.comoments[n].add(theirs["comoments"][n], alpha=sign) for n in names}
        result = Moments(self.count, self.means, sums)
        result.count_in(sign * other.count, theirs["means"])
        return result

    def __sub__(self, other: "Moments") -> "Moments":
        return self.__add__(other, -1)

    def variances(self, side: str) -> Tensor:
        held = self.comoments
        return (held[side] if side in held else held[side * 2].diagonal()) / self.count

    def covariance(self, name: str) -> Tensor:
        comoment = self.comoments[name]
        if name == "xy":
            return comoment / self.count
        return torch.where(_upper(comoment), comoment, comoment.T).div_(self.count)

    def widened(self, columns: dict[str, Tensor], widths: dict[str, int]) -> "Moments":
        """The same moments among more columns, in which every row so far was zero."""
        wide = Moments.empty(widths, tuple(self.comoments), self.means["x"].device)
        wide.count = self.count
        for side, mean in self.means.items():
            wide.means[side][columns[side]] = mean
        for name, comoment in self.comoments.items():
            places = torch.meshgrid([columns[side] for side in name], indexing="ij")
            wide.comoments[name][places] = comoment
        return wide

    def to_state(self) -> dict[str, Any]:
        packed = {n: m[_upper(m)] if n in ("xx", "yy") else m for n, m in self.comoments.items()}
        return {"count": self.count, "means": self.means, "comoments": packed}

    @classmethod
    def from_state(cls, state: dict[str, Any], widths: dict[str, int], names: Names) -> "Moments":
        means = {s: saved_floats("a mean", state["means"][s], widths[s]).double() for s in "xy"}
        comoments = {}
        for name in (name for name in names if len(name) == 2 or name in state["comoments"]):
            rows, saved = widths[name[0]], state["comoments"][name]
            if name not in ("xx", "yy"):
                comoments[name] = saved_floats(name, saved, *(widths[s] for s in name)).double()
            else:
                packed = saved_floats(name, saved, rows * (rows + 1) // 2).double()
                square = packed.new_zeros(rows, rows)
                comoments[name] = square.masked_scatter_(_upper(square), packed)
        return cls(whole_number("count", state["count"], 0, 2**62), means, comoments)


def _upper(square: Tensor) -> Tensor:
    return torch.ones_like(square, dtype=torch.bool).triu_()


def _column_squares(rows: Tensor) -> Tensor:
    """On a CPU, block by block: squaring them all at once takes twice as long."""
    first, *others = (
        torch.split(rows, max(1, _CACHED_NUMBERS // rows.shape[1])) if rows.is_cpu else [rows]
    )
    squares = first.square()
    for block in others:
        squares[: len(block)].addcmul_(block, block)
    return squares.sum(dim=0)


class Intake:
    """Adds batches to `moments`, each about a rough mean of its own, and seldom reads back.

    The moments are right only after `close`.
    """

    def __init__(self, moments: Moments) -> None:
        self._moments, self._open = moments, 0
        # For each open batch: its count, then each side's rough mean and its sums about that.
        # Small tensors in place of this table would fragment the heap, by gigabytes in a long fit.
        self._widths = [1, *(len(moments.means[side]) for side in "xxyy")]
        self._table = moments.means["x"].new_empty(_OPEN_BATCHES, sum(self._widths))

    def add(self, features: dict[str, Tensor], dtype: torch.dtype, usable: Tensor | None) -> None:
        """Multiply in `dtype`. The rows that are not `usable` count for nothing."""
        count, centred = len(features["x"]), {}
        weights = self._table.new_ones(count, dtype=dtype) if usable is None else usable.to(dtype)
        step = max(1, count // _PROVISIONAL_ROWS)
        shares, noted = normalize(weights[::step], p=1, dim=0), [weights.sum()[None]]
        for side, rows in features.items():
            shift = shares.to(rows.dtype) @ rows[::step]
            # A small mean costs no digits, and subtracting it would cost a pass.
            if rows.is_cpu and (shift.abs() <= 2 * (rows[::step] - shift).abs().mean(0)).all():
                shift, rows = shift * 0, rows.to(dtype)
            else:
                rows = (rows - shift).to(dtype)
            centred[side] = rows if usable is None else rows * usable[:, None]
            noted += [shift, weights @ centred[side]]
        self._add_products(centred)
        self._table[self._open] = torch.cat(noted)
        self._open += 1
        if self._open == _OPEN_BATCHES:
            self.close()

    def _add_products(self, centred: dict[str, Tensor]) -> None:
        comoments = self._moments.comoments
        if "xx" not in comoments:
            comoments["xy"] += column_products(centred["x"], centred["y"])
            for side in comoments.keys() & centred.keys():
                comoments[side] += _column_squares(centred[side])
            return
        columns = {side: transposed(rows) for side, rows in centred.items()}
        comoments["xy"] += inner_products(columns["x"], columns["y"])
        for side, rows in columns.items():
            block, total = _BLOCK if rows.is_cpu else -(-len(rows) // 2), comoments[side * 2]
            for at in range(0, len(total), block):
                total[at : at + block, at:].add_(inner_products(rows[at : at + block], rows[at:]))

    def close(self) -> None:
        """Move the open batches' products to the mean of all their rows, and count those in."""
        counts, *noted = torch.split(self._table[: self._open], self._widths, dim=1)
        total, self._open, means, gaps = int(counts.sum()), 0, {}, {}
        if not total:
            return
        for side, shifts, sums in zip("xy", noted[::2], noted[1::2], strict=True):
            rests = sums / counts.clamp(min=1)
            each = shifts + rests
            means[side] = each[0] + (counts * (each - each[0])).sum(dim=0) / total
            gaps[side] = torch.cat([each - means[side], rests])
        self._moments.add_products(gaps, torch.cat([counts, -counts]))
        self._moments.count_in(total, means)
