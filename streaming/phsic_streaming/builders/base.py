"""What every pair builder offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from phsic_streaming.keys import Chunk
from phsic_streaming.saved_state import State

BUFFER_PAIRS = 2**21


class Records(ABC):
    """Records as tensors of word ids, in which -1 holds the place of a word left out."""

    @property
    @abstractmethod
    def pairing(self) -> str:
        """How pairs are made, in words. Only records of one pairing are joined."""

    @property
    @abstractmethod
    def symmetric(self) -> bool:
        """Whether (x, y) always comes with (y, x), so that chunks hold unordered keys."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def costs(self) -> Tensor:
        """The room that each record takes in a buffer, out of `BUFFER_PAIRS`."""

    @abstractmethod
    def most_pairs(self) -> float:
        """An upper bound on the sum of the counts."""

    @abstractmethod
    def part(self, start: int, stop: int) -> Self: ...

    @abstractmethod
    def followed_by(self, others: list[Self]) -> Self: ...

    @abstractmethod
    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """For the left side and then the right: word ids, and the pairs that each takes part in."""

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """The pairs with their counts, in pieces of bounded size."""

    @abstractmethod
    def to_state(self) -> State: ...


@dataclass
class TokenRecords(Records):
    """Documents laid end to end."""

    ids: Tensor
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.lengths)

    def most_pairs(self) -> float:
        return float(self.lengths.double().square().sum())

    def part(self, start: int, stop: int) -> Self:
        first, lengths = int(self.lengths[:start].sum()), self.lengths[start:stop]
        return replace(self, ids=self.ids[first : first + int(lengths.sum())], lengths=lengths)

    def followed_by(self, others: list[Self]) -> Self:
        parts = [self, *others]
        ids, lengths = torch.cat([p.ids for p in parts]), torch.cat([p.lengths for p in parts])
        return replace(self, ids=ids, lengths=lengths)

    def per_token(self, values: Tensor) -> Tensor:
        """Repeat each document's value for each of its tokens."""
        return values.repeat_interleave(self.lengths, output_size=len(self.ids))

    def to_state(self) -> State:
        return {"ids": self.ids.int(), "lengths": self.lengths}
