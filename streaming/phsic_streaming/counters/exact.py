"""Exact counts, at one to two bytes a pair."""

import bisect
import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from phsic_streaming.backends import GPU_KEYS, Backend
from phsic_streaming.counters.base import Counter
from phsic_streaming.counters.blocks import BlockRun, Chunks, add_streams
from phsic_streaming.keys import KeyChunk, gathered, select
from phsic_streaming.saved_state import State, require

# The share of a budget at which a table counts as full. The room above it takes new runs.
FULL = 7 / 8
_MAX_RUNS = 64


class ExactCounter(Counter):
    """Every key with its true count. It grows with the stream, whatever `memory` says.

    New counts form a sorted run of packed blocks, and runs of like size are merged, as in a
    log-structured merge tree. So a key is rewritten a logarithmic number of times, in sequence.

    >>> counter = ExactCounter(0, seed=0, device=torch.device("cpu"))
    >>> counter.add(torch.tensor([3, 8]), torch.tensor([1, 2**40]))
    >>> counter.get(torch.tensor([8, 5])).tolist()
    [1099511627776, 0]
    """

    name = "exact"
    keeps_keys = True
    bounded = False

    def __init__(self, memory: int, seed: int, device: torch.device, backend: Any = None) -> None:
        super().__init__(memory, seed, device)
        self.backend: Backend = backend or Backend(device)
        self.runs: list[BlockRun] = []

    def add(self, keys: Tensor, counts: Tensor) -> None:
        if not len(keys):
            return
        # A run goes on only after a well filled block. Merging runs repacks the small ones.
        last = self.runs[-1].blocks[-1] if self.runs else None
        if last is None or last.size < self.backend.block_keys // 8 or int(keys[0]) <= last.last:
            while len(self.runs) > 1 and self.runs[-2].nbytes <= 2 * self.runs[-1].nbytes:
                self._merge_last_runs()
            self.runs.append(BlockRun(self.backend))
        self.runs[-1].extend([(keys, counts)])

    def get(self, keys: Tensor) -> Tensor:
        wanted, order = (keys, None) if bool((keys.diff() >= 0).all()) else keys.sort()
        totals = torch.zeros_like(keys)
        for run in self.runs:
            bounds = keys.new_tensor([(block.first, block.last + 1) for block in run.blocks])
            spans = torch.searchsorted(wanted, bounds).tolist()
            for block, (start, stop) in zip(run.blocks, spans, strict=True):
                if start < stop:
                    stored, counts = run.decode(block)
                    at = torch.searchsorted(stored, wanted[start:stop])
                    totals[start:stop] += counts[at] * (stored[at] == wanted[start:stop])
        return totals if order is None else torch.empty_like(totals).scatter_(0, order, totals)

    def chunks(self) -> Chunks:
        """Every key once, in ascending order, with its count."""
        streams: list[Chunks] = [map(run.decode, run.blocks) for run in reversed(self.runs)]
        return functools.reduce(functools.partial(add_streams, self.backend), streams, iter(()))

    def row(self, x: int) -> list[KeyChunk]:
        """The keys whose left word is x, in pieces that may repeat a key."""
        pieces = []
        for run in self.runs:
            start = bisect.bisect_left(run.blocks, x, key=lambda block: block.last >> 32)
            stop = bisect.bisect_right(run.blocks, x, key=lambda block: block.first >> 32)
            pieces += [run.decode_row(block, x) for block in run.blocks[start:stop]]
        return pieces

    def fork(self) -> Self:
        """Blocks never change, so they are shared."""
        fork = copy.copy(self)
        fork.runs = [run.fork() for run in self.runs]
        return fork

    def emptied(self) -> Self:
        """A table with no keys, to take this one's place."""
        empty = copy.copy(self)
        empty.runs = []
        return empty

    def merge_runs(self) -> None:
        """Store each key once, which is the least room that the counts can take."""
        while len(self.runs) > 1:
            self._merge_last_runs()

    def retain(self, keep: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Forget the keys for which `keep(keys, counts)` is false."""
        self.merge_runs()
        if self.runs:
            kept = (select(chunk, keep(*chunk)) for chunk in self.runs.pop().drain())
            self.runs = [run] if (run := BlockRun(self.backend, kept)).blocks else []

    def stored_keys(self) -> int:
        """A key that is in several runs counts once for each."""
        return sum(block.size for run in self.runs for block in run.blocks)

    def stored_blocks(self) -> int:
        return sum(len(run.blocks) for run in self.runs)

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes for run in self.runs)

    def load(self) -> float:
        return self.nbytes / self.memory if self.bounded else 0.0

    def merge(self, other: Self, recount: Callable[[Tensor, Tensor], None]) -> None:
        for chunk in gathered(other.chunks(), min(2 * self.backend.step, GPU_KEYS)):
            recount(*chunk)

    def memory_needed(self, distinct_keys: int, table_bytes: int) -> int:
        return math.ceil(self.nbytes / FULL)

    def _merge_last_runs(self) -> None:
        merged = add_streams(self.backend, self.runs.pop().drain(), self.runs.pop().drain())
        self.runs.append(BlockRun(self.backend, merged))

    def to_state(self) -> State:
        return {"runs": [run.to_state() for run in self.runs]}

    def restore(self, state: State) -> None:
        require(len(state["runs"]) <= _MAX_RUNS, "runs")
        self.runs = [BlockRun(self.backend).restore(run) for run in state["runs"]]
