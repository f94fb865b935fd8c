"""The default counter: exact while the budget lasts, and never over the truth after that."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from phsic_streaming.counters.exact import FULL, ExactCounter
from phsic_streaming.keys import mix
from phsic_streaming.saved_state import State, saved_int

_AFTER_PRUNING = 3 / 4  # of the budget: far enough under FULL that full rewrites stay rare
MARGIN = 1.3  # on a budget that is recommended from an estimate
_GRADES = 2**17


class CompactCounter(ExactCounter):
    """The packed table of `ExactCounter`, pruned of its rarest keys when it is full.

    Keys share nothing, so a rare pair is never lifted over the threshold. A pruned key that comes
    again starts from zero: counts can be too low, but never too high.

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

    def is_full(self) -> bool:
        """Whether `prune` must be called before more is added."""
        if self.nbytes <= self.memory:
            return False
        self.merge_runs()
        return self.nbytes > FULL * self.memory

    def prune(self) -> None:
        """Drop the keys with the lowest counts."""
        while self.nbytes > _AFTER_PRUNING * self.memory:
            self.prunings += 1
            # Aim low, since the keys that stay lie further apart and cost more bits each.
            self._keep_share(0.9 * _AFTER_PRUNING * self.memory / self.nbytes)

    def _grades(self, keys: Tensor, counts: Tensor) -> Tensor:
        """Each count's exponent and six leading bits, then five bits of noise to split ties."""
        levels = (counts.float().view(torch.int32) >> 17) - (127 << 6)
        return levels << 5 | mix(keys, self.seed + self.prunings) & 31

    def _keep_share(self, share: float) -> None:
        histogram = torch.zeros(_GRADES, dtype=torch.int64, device=self.device)
        for chunk in self.chunks():
            histogram += torch.bincount(self._grades(*chunk), minlength=_GRADES)
        at_most = histogram.cumsum(0)
        cut = int((at_most < (1 - share) * int(at_most[-1])).sum())
        self.retain(lambda keys, counts: self._grades(keys, counts) > cut)

    def emptied(self) -> Self:
        empty = super().emptied()
        empty.prunings = self.prunings
        return empty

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

    def remedy(self, needed: str, default: str) -> str:
        return f"Memory {needed} would do"

    def load(self) -> float:
        return self.nbytes / self.memory

    def to_state(self) -> State:
        return super().to_state() | {"prunings": self.prunings}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.prunings = saved_int(state, "prunings")
