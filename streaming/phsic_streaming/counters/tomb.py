"""The Talbot-Osborne-Morris-Bloom counter, as Van Durme and Lall use it."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from phsic_streaming.counters.base import Sketch
from phsic_streaming.keys import cell_indices, mix, sort_keys, uniform
from phsic_streaming.saved_state import State, saved_int, saved_vector

BASE = 1.25
_HASHES = 3
# Bits per cell and percent of the memory, by layer. Few keys climb high, so high layers are small.
_LAYERS = ((1, 28), (1, 18), (2, 25), (2, 14), (4, 13), (8, 2))


class _Layer(NamedTuple):
    bits: int
    first_byte: int
    width: int
    salt: int
    height: int  # the most that a cell holds


class Tomb(Sketch):
    """Morris counters whose levels are kept in layers of Bloom filters with narrow cells.

    A key at level r moves up with probability b^-r and reads as (b^r - 1) / (b - 1).
    Without collisions that is unbiased, with a spread of about 35% of the count. A layer's value
    is the least of the key's cells, and a full layer carries on into the next. Cell-by-cell
    addition would add logarithms, so two of these cannot be merged.

    >>> counter = Tomb(4096, seed=0, device=torch.device("cpu"))
    >>> counter.add(torch.tensor([3, 8]), torch.tensor([1, 1000]))
    >>> once, often = counter.get(torch.tensor([3, 8])).tolist()
    >>> once, 300 < often < 3000
    (1, True)
    """

    name = "tomb"
    ample_bytes_per_key = 8

    def __init__(self, memory: int, seed: int, device: torch.device) -> None:
        super().__init__(memory, seed, device)
        self.cells = torch.zeros(memory, dtype=torch.uint8, device=device)
        self.draws = 0
        self.layers: list[_Layer] = []
        first_byte = 0
        for depth, (bits, percent) in enumerate(_LAYERS):
            size = memory * percent // 100
            salt = (seed * len(_LAYERS) + depth) * _HASHES
            self.layers.append(_Layer(bits, first_byte, size * 8 // bits, salt, 2**bits - 1))
            first_byte += size
        levels = range(sum(layer.height for layer in self.layers) + 1)
        values = [min((BASE**level - 1) / (BASE - 1), 2.0**62) for level in levels]
        self._values = torch.tensor(values, dtype=torch.float64, device=device)
        stay = [1 - BASE**-level for level in levels]
        self._log_stay = self._values.new_tensor(stay).log().clamp(max=-(2.0**-62))

    def add(self, keys: Tensor, counts: Tensor) -> None:
        before = self._levels(keys)
        after = self._climb(keys, before, counts)
        floor = 0
        for layer in self.layers:
            rising = (after > before.clamp(min=floor)) & (before < floor + layer.height)
            self._raise(layer, keys[rising], (after[rising] - floor).clamp(max=layer.height))
            floor += layer.height

    def get(self, keys: Tensor) -> Tensor:
        # Rounding up or down at random, always alike for one key, keeps small counts unbiased.
        return (self._values[self._levels(keys)] + uniform(keys, self.seed)).long()

    def check_mergeable(self) -> None:
        raise ValueError(
            "TOMB counters cannot be merged, since their cells hold logarithms: "
            "count with the compact, exact or count-min counter"
        )

    def merge(self, other: Self, recount: Callable[[Tensor, Tensor], None]) -> None:
        self.check_mergeable()

    def remedy(self, needed: str, default: str) -> str:
        return f"TOMB counts are noisy at any budget: {default} would do"

    def _climb(self, keys: Tensor, levels: Tensor, counts: Tensor) -> Tensor:
        """The levels after `counts` single updates: the wait for each step up is geometric."""
        levels, left = levels.clone(), counts.double()
        self.draws += 1
        noise = mix(keys ^ self.seed, -self.draws)
        climbing = torch.arange(len(keys), device=self.device)
        while len(climbing):
            level = levels[climbing]
            waits = uniform(noise[climbing] + level, 0).log() / self._log_stay[level]
            left = left - (waits.floor() + 1)
            stepped = (left >= 0) & (level < len(self._values) - 1)
            levels[climbing] = level + stepped
            going_on = stepped & (left > 0)
            climbing, left = climbing[going_on], left[going_on]
        return levels

    def _levels(self, keys: Tensor) -> Tensor:
        levels = torch.zeros_like(keys)
        carried = torch.arange(len(keys), device=self.device)
        for layer in self.layers:
            values = self._read(layer, self._positions(layer, keys[carried])).amin(0)
            levels[carried] += values
            carried = carried[values == layer.height]
        return levels

    def _positions(self, layer: _Layer, keys: Tensor) -> Tensor:
        """The bit at which each of a key's cells starts."""
        cells = [cell_indices(keys, layer.width, layer.salt + row) for row in range(_HASHES)]
        return torch.stack(cells) * layer.bits + 8 * layer.first_byte

    def _read(self, layer: _Layer, positions: Tensor) -> Tensor:
        return (self.cells[positions >> 3] >> (positions & 7)) & layer.height

    def _raise(self, layer: _Layer, keys: Tensor, values: Tensor) -> None:
        # Cells share bytes, so find each cell's highest value first and then add the rise.
        wishes = sort_keys((self._positions(layer, keys) << 8 | values).view(-1))
        highest = wishes[(wishes >> 8).diff(append=wishes.new_tensor([-1])) != 0]
        positions = highest >> 8
        rises = ((highest & 255) - self._read(layer, positions)).clamp(min=0)
        self.cells.index_add_(0, positions >> 3, (rises << (positions & 7)).to(torch.uint8))

    def load(self) -> float:
        """The share of bits set in the first layer."""
        first = self.cells[: self.layers[1].first_byte]
        ones = sum(int((first & (1 << bit)).count_nonzero()) for bit in range(8))
        return ones / self.layers[0].width

    def to_state(self) -> State:
        return {"cells": self.cells, "draws": self.draws}

    def restore(self, state: State) -> None:
        self.cells = saved_vector(state, "cells", self.device, torch.uint8, size=self.memory)
        self.draws = saved_int(state, "draws")
