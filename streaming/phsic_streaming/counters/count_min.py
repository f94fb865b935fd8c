"""The count-min sketch of Cormode and Muthukrishnan, with conservative update."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from phsic_streaming.counters.base import Sketch
from phsic_streaming.keys import cell_indices
from phsic_streaming.saved_state import State, require, saved_vector

ROWS = 4
_CELL_MAX = 2**31 - 1


class CountMin(Sketch):
    """Four rows of 32-bit cells. A key reads as the least of its cells: never under the truth.

    >>> counter = CountMin(4096, seed=0, device=torch.device("cpu"))
    >>> counter.add(torch.tensor([3, 8]), torch.tensor([1, 300]))
    >>> counter.get(torch.tensor([8, 5])).tolist()
    [300, 0]
    """

    name = "count-min"
    ample_bytes_per_key = 24

    def __init__(self, memory: int, seed: int, device: torch.device) -> None:
        super().__init__(memory, seed, device)
        self.width = memory // (4 * ROWS)
        self.cells = torch.zeros(ROWS * self.width, dtype=torch.int32, device=device)

    def indices(self, keys: Tensor) -> Tensor:
        """Each row hashes the key afresh, so a collision in one says nothing of the next."""
        rows = [cell_indices(keys, self.width, self.seed * ROWS + row) for row in range(ROWS)]
        return torch.stack([cells + row * self.width for row, cells in enumerate(rows)])

    def add(self, keys: Tensor, counts: Tensor) -> None:
        indices = self.indices(keys)
        targets = self._saturate(self.cells[indices].amin(0) + counts)
        self.cells.scatter_reduce_(0, indices.view(-1), targets.repeat(ROWS), "amax")

    def get(self, keys: Tensor) -> Tensor:
        return self.cells[self.indices(keys)].amin(0).long()

    def merge(self, other: Self, recount: Callable[[Tensor, Tensor], None]) -> None:
        """Each cell bounds its keys from above, and so does the sum of two."""
        self.saturated |= other.saturated
        for mine, theirs in zip(*(torch.split(c.cells, 2**20) for c in (self, other)), strict=True):
            mine.copy_(self._saturate(mine.long() + theirs.to(self.device)))

    def _saturate(self, counts: Tensor) -> Tensor:
        self.saturated |= bool((counts >= _CELL_MAX).any())
        return counts.clamp(max=_CELL_MAX).int()

    def load(self) -> float:
        return int(self.cells.count_nonzero()) / len(self.cells)

    def restore(self, state: State) -> None:
        self.cells = saved_vector(state, "cells", self.device, torch.int32, size=len(self.cells))
        require(self.cells.min() >= 0, "cells")
        self.saturated = int(self.cells.max()) == _CELL_MAX
