"""What every pair counter offers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

from phsic_streaming.saved_state import State

# From keys to the exact counts of their left words and of their right words.
WordCounts = Callable[[Tensor], tuple[Tensor, Tensor]]


class Counter(ABC):
    """Counts by int64 key, and answers for its own merging, pruning and health.

    A table keeps its keys and can list them: build on `ExactCounter`. A sketch only answers for
    the keys that it is asked: build on `Sketch`.
    """

    name: ClassVar[str]  # what users give as `counter=`
    keeps_keys: ClassVar[bool]  # whether it is a table; if not, keys are hashes of the words
    bounded: ClassVar[bool] = True  # whether it stays within `memory`
    saturated = False  # whether some count has stopped at the most that a cell holds

    def __init__(self, memory: int, seed: int, device: torch.device) -> None:
        self.memory, self.seed, self.device = memory, seed, device

    @abstractmethod
    def add(self, keys: Tensor, counts: Tensor) -> None:
        """Add positive counts to distinct keys. Tables need the keys in ascending order."""

    @abstractmethod
    def get(self, keys: Tensor) -> Tensor:
        """The count of each key, in any order."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def load(self) -> float:
        """The share of the counter's room that is in use."""

    @abstractmethod
    def to_state(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None:
        """Take the contents of a saved counter with the same settings."""

    def fork(self) -> Self:
        """A copy that can go on counting while this one stays as it is."""
        return copy.deepcopy(self)

    def is_full(self, spare: bool = False) -> bool:
        """Whether `prune` is due: to keep within the budget, or to `spare` an eighth of it."""
        return False

    def prune(self, word_counts: WordCounts | None = None) -> None:  # noqa: B027 - few are ever full
        """Make room by forgetting keys."""

    def check_mergeable(self) -> None:  # noqa: B027
        """Raise a ValueError that gives the reason if counters of this kind cannot be merged."""

    @abstractmethod
    def merge(self, other: Self, recount: Callable[[Tensor, Tensor], None]) -> None:
        """Add a counter with the same settings.

        A table's keys are numbered by its own vocabulary, so it gives them, with their counts, to
        `recount`. That renumbers them and adds them to this counter.
        """

    @property
    def is_exact(self) -> bool:
        """Whether every count so far is certain to be true."""
        return self.keeps_keys

    @abstractmethod
    def memory_needed(self, distinct_keys: int, table_bytes: int) -> int:
        """A budget that would do. At `table_bytes` the default counter would be exact."""

    def remedy(self, needed: str, default: str) -> str:
        """What would mend unreliable lists: the memory `needed`, or the `default` counter."""
        return f"Memory {needed} would do" + f", or {default}" * (not self.keeps_keys)


class Sketch(Counter):
    """A counter of fixed size in which keys share cells. It saves them under the name "cells"."""

    keeps_keys = False
    # Bytes per distinct key at which collisions stop spoiling lists: docs/benchmarks-counting.md.
    ample_bytes_per_key: ClassVar[int]
    cells: Tensor

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes

    def to_state(self) -> State:
        return {"cells": self.cells}

    def memory_needed(self, distinct_keys: int, table_bytes: int) -> int:
        return distinct_keys * self.ample_bytes_per_key
