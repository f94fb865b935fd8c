"""Pairs that are given as such."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phsic_streaming.builders.base import Records
from phsic_streaming.keys import Chunk, count_keys, select, split, sum_by_key
from phsic_streaming.saved_state import State


@dataclass
class Pairs(Records):
    """One key a record, negative where a word is left out. No weights means one each."""

    keys: Tensor
    weights: Tensor | None = None

    @property
    def pairing(self) -> str:
        return "pairs"

    @property
    def symmetric(self) -> bool:
        return False

    def __len__(self) -> int:
        return len(self.keys)

    def costs(self) -> Tensor:
        return self.keys.new_ones(1).expand(len(self))

    def most_pairs(self) -> float:
        return float(len(self) if self.weights is None else self.weights.double().sum())

    def part(self, start: int, stop: int) -> Self:
        weights = None if self.weights is None else self.weights[start:stop]
        return type(self)(self.keys[start:stop], weights)

    def followed_by(self, others: list[Self]) -> Self:
        parts = [self, *others]
        keys = torch.cat([part.keys for part in parts])
        if all(part.weights is None for part in parts):
            return type(self)(keys)
        return type(self)(keys, torch.cat([part.counts() for part in parts]))

    def counts(self) -> Tensor:
        present = (self.keys >= 0).long()
        return present if self.weights is None else present * self.weights

    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        (xs, ys), counts = split(self.keys.clamp(min=0)), self.counts()
        return (xs, counts), (ys, counts)

    def chunks(self) -> Iterator[Chunk]:
        if self.weights is None:
            yield count_keys(self.keys)
        else:
            yield sum_by_key(*select((self.keys, self.weights), self.counts() > 0))

    def to_state(self) -> State:
        return {"keys": self.keys, "weights": self.weights}
