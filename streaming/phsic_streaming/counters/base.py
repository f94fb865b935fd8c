"""What every pair counter offers."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from phsic_streaming.saved_state import State


class Counter(ABC):
    """Counts by int64 key.

    Tables keep their keys and can list them. Sketches only answer for the keys they are asked.
    """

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


class Sketch(Counter):
    """A counter of fixed size in which keys share cells."""

    # Bytes per distinct key at which collisions stop spoiling lists: docs/benchmarks-counting.md.
    ample_bytes_per_key: int
