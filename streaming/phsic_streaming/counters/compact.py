"""The default counter: exact while the budget lasts, and never over the truth after that."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from phsic_streaming.counters.base import WordCounts
from phsic_streaming.counters.exact import FULL, ExactCounter
from phsic_streaming.keys import mix
from phsic_streaming.saved_state import State, saved_int

_AFTER_PRUNING = 3 / 4  # of the budget: far enough under FULL that full rewrites stay rare
MARGIN = 1.3  # on a budget that is recommended from an estimate
_GRADES = 2**17
_PARTS_OF_A_BYTE = 256  # sizes are summed as integers, to be the same on every device
_AIM = 0.9
_RESERVE = 1 / 64  # of the budget, for rare pairs of rare words


class CompactCounter(ExactCounter):
    """The packed table of `ExactCounter`, pruned of its rarest keys when it is full.

    Keys share nothing, so a rare pair is never lifted over the threshold. A pruned key that comes
    again starts from zero: counts can be too low, but never too high. A small reserve
    holds rare pairs whose words seldom occur apart, so that a new topic can build up its counts.

    >>> counter = CompactCounter(256, seed=0, device=torch.device("cpu"))
    >>> counter.add(torch.arange(5000), torch.tensor([900] + [1] * 4999))
    >>> counter.is_full()
    True
    >>> counter.prune()
    >>> counter.nbytes <= 256, counter.get(torch.tensor([0])).item()
    (True, 900)
    """

    name = "compact"
    bounded = True
    prunings = 0

    def is_full(self, spare: bool = False) -> bool:
        if self.nbytes <= (FULL if spare else 1) * self.memory:
            return False
        self.merge_runs()
        return self.nbytes > FULL * self.memory

    def prune(self, word_counts: WordCounts | None = None) -> None:
        """Drop the keys with the lowest counts, but for a few that the words' counts speak for."""
        self.merge_runs()
        reserve = int(_RESERVE * self.memory) if word_counts else 0
        while self.nbytes > _AFTER_PRUNING * self.memory:
            self.prunings += 1
            # Aim low, since the keys that stay lie further apart and cost more bits each.
            self._keep(_AIM * _AFTER_PRUNING * self.memory, reserve, word_counts)
            reserve = reserve * 7 // 8

    def _keep(self, room: float, reserve: int, word_counts: WordCounts | None) -> None:
        """Keep `room` bytes of the keys by count, and `reserve` bytes of the others by loyalty."""

        def by_count(keys: Tensor, counts: Tensor) -> Tensor:
            return self._grades(keys, counts.float())

        def by_loyalty(keys: Tensor, counts: Tensor) -> Tensor:
            """c(x,y)^3 / (c(x) c(y)), which is high where two words seldom occur apart."""
            assert word_counts
            x, y = word_counts(keys)
            joint = counts.float()
            return self._grades(keys, (joint / x) * (joint / y) * joint * 2.0**40)

        cut = self._cut(by_count, room)
        if not reserve:
            return self.retain(lambda *chunk: by_count(*chunk) > cut)
        bar = self._cut(lambda *chunk: by_loyalty(*chunk) * (by_count(*chunk) <= cut), reserve)
        self.retain(lambda *chunk: (by_count(*chunk) > cut) | (by_loyalty(*chunk) > bar))

    def _grades(self, keys: Tensor, values: Tensor) -> Tensor:
        """Each value's exponent and six leading bits, then five bits of noise to split ties."""
        levels = (values.clamp(1, 2.0**63).view(torch.int32) >> 17) - (127 << 6)
        return levels << 5 | mix(keys, self.seed + self.prunings) & 31

    def _cut(self, grades: Callable[[Tensor, Tensor], Tensor], room: float) -> int:
        """The lowest grade above which the keys fit in `room`, each at its block's mean size."""
        histogram = torch.zeros(_GRADES, dtype=torch.int64, device=self.device)
        for block in self.runs[0].blocks:
            chunk = self.runs[0].decode(block)
            cost = _PARTS_OF_A_BYTE * block.nbytes // block.size
            histogram.index_add_(0, grades(*chunk), torch.full_like(chunk[0], cost))
        at_most = histogram.cumsum(0)
        return int((at_most[-1] - at_most > int(_PARTS_OF_A_BYTE * room)).sum())

    def merge(self, other: Self, recount: Callable[[Tensor, Tensor], None]) -> None:
        super().merge(other, recount)
        self.prunings += other.prunings

    @property
    def is_exact(self) -> bool:
        return not self.prunings

    def memory_needed(self, distinct_keys: int, table_bytes: int) -> int:
        if self.is_exact:
            return super().memory_needed(distinct_keys, table_bytes)
        return max(table_bytes, math.ceil(MARGIN * self.memory))

    def to_state(self) -> State:
        return super().to_state() | {"prunings": self.prunings}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.prunings = saved_int(state, "prunings")
