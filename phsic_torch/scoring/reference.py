"""A small random sample of the training pairs' features, for percentiles and p-values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats

SIZE = 512


@dataclass(frozen=True)
class Reference:
    """The rows with the lowest lots. Lots depend on position alone, so batching changes nothing."""

    lots: Tensor
    features: dict[str, Tensor]

    @classmethod
    def empty(cls, widths: dict[str, int], device: torch.device) -> "Reference":
        features = {side: torch.zeros(0, width, device=device) for side, width in widths.items()}
        return cls(torch.zeros(0, dtype=torch.float64, device=device), features)

    def __add__(self, other: "Reference") -> "Reference":
        device = self.lots.device
        lots = torch.cat([self.lots, other.lots.to(device)])
        kept = lots.argsort(stable=True)[:SIZE]
        features = {
            side: torch.cat([mine, other.features[side].to(device)]).index_select(0, kept)
            for side, mine in self.features.items()
        }
        return Reference(lots[kept], features)

    def offered(self, lots: Tensor, features: dict[str, Tensor]) -> "Reference":
        """With those of a batch's rows that beat the highest lot held."""
        rows = (lots < (self.lots[-1] if len(self.lots) == SIZE else 1)).nonzero()[:, 0]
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
        lots = saved_floats("the lots", state["lots"], None).double()[:SIZE]
        features = {
            side: saved_floats("the reference sample", state["features"][side], len(lots), width)
            for side, width in widths.items()
        }
        return cls(lots, features)


def draw_lots(first_row: int, count: int, seed: int, device: torch.device) -> Tensor:
    generator = np.random.Generator(np.random.PCG64(seed).advance(first_row))
    return torch.from_numpy(generator.random(count)).to(device)
