"""What a pass over training pairs leaves behind, and how two such results merge."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch

from phsic_torch.data.passes import Passes, Shard
from phsic_torch.scoring.moments import Moments
from phsic_torch.scoring.reference import Reference, draw_lots
from phsic_torch.scoring.space import Space
from phsic_torch.scoring.tally import Tally


@dataclass(frozen=True)
class Statistics:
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


def gather_statistics(
    passes: Passes, space: Space, names: tuple[str, ...], seed: int, rows_before: int
) -> Statistics:
    work = functools.partial(_of_shard, space=space, names=names, seed=seed, before=rows_before)
    statistics: Statistics = passes.total("fitting", work, operator.add)
    if not all(total.sum().isfinite() for total in statistics.moments.comoments.values()):
        raise ValueError("the vectors are too large to multiply: scale them down, or use float64")
    return statistics


@torch.no_grad()
def _of_shard(
    shard: Shard, space: Space, names: tuple[str, ...], seed: int, before: int
) -> Statistics:
    empty = Statistics.empty(space, names)
    moments, reference, tally = empty.moments, empty.reference, empty.tally
    for rows, xs, ys in shard.batches(space.fitting_rows()):
        x, y = space.inputs(rows, xs, ys)
        features, usable = space.features(x, y, tally)
        moments.absorb(features, torch.promote_types(x.dtype, y.dtype))
        lots = draw_lots(before + rows.start, len(rows), seed, space.device)
        reference = reference.offered(lots[usable], features)
    return Statistics(moments, reference, tally)
