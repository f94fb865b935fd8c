"""The records that wait to be counted."""

import bisect
from collections.abc import Iterator

import torch

from phsic_streaming.backends import GPU_KEYS, sized
from phsic_streaming.keys import split
from phsic_streaming.pairing import (
    BUFFER_PAIRS,
    MAX_WINDOW,
    Documents,
    GivenPairs,
    Records,
    Windows,
)
from phsic_streaming.saved_state import State, require, saved_int, saved_vector

_MAX_PARTS = 4096


class Buffer:
    """Fills at the same record however the stream is batched, so results do not depend on that."""

    def __init__(self, max_records: int | None, large: bool) -> None:
        self.room = sized(BUFFER_PAIRS, large)
        self.max_records = max_records or GPU_KEYS
        self.parts: list[Records] = []
        self.records = self.cost = self.peak_bytes = 0

    def accepts(self, records: Records) -> bool:
        return not self.parts or self.parts[0].pairing == records.pairing

    @property
    def full(self) -> bool:
        return self.records >= self.max_records or self.cost >= self.room

    def fill(self, records: Records) -> Iterator[Records]:
        """Take the records part by part. The caller empties a full buffer before the next part."""
        costs = records.running_costs()
        start = spent = 0
        while start < len(records):
            stop = bisect.bisect_left(costs, spent + self.room - self.cost) + 1
            stop = min(stop, start + self.max_records - self.records, len(records))
            part = records.part(start, stop)
            self.records += stop - start
            self.cost += int(costs[stop - 1]) - spent
            start, spent = stop, int(costs[stop - 1])
            self.parts.append(part)
            if len(self.parts) > _MAX_PARTS:
                self.contents()
            yield part

    def contents(self) -> Records | None:
        if len(self.parts) > 1:
            self.parts = [self.parts[0].followed_by(self.parts[1:])]
        return self.parts[0] if self.parts else None

    def take(self) -> Records | None:
        records = self.contents()
        self.peak_bytes = max(self.peak_bytes, 8 * self.cost)
        self.parts, self.records, self.cost = [], 0, 0
        return records

    def to_state(self) -> State | None:
        records = self.contents()
        return None if records is None else records.to_state()

    def restore(self, state: State | None, words: int, device: torch.device) -> None:
        if state is None:
            return
        records = (_saved_pairs if "keys" in state else _saved_tokens)(state, words, device)
        require(len(records), "buffer")
        self.parts, self.records = [records], len(records)
        self.cost = int(records.running_costs()[-1])
        # One that a GPU saved may be more than full here.
        require(self.records < self.max_records and self.cost < GPU_KEYS, "buffer")


def _saved_pairs(state: State, words: int, device: torch.device) -> Records:
    keys = saved_vector(state, "keys", device)
    require(all((side < words).all() for side in split(keys[keys >= 0])), "buffer")
    if state["weights"] is None:
        return GivenPairs(keys)
    return GivenPairs(
        keys, saved_vector(state, "weights", device, size=len(keys), within=(0, 2**60))
    )


def _saved_tokens(state: State, words: int, device: torch.device) -> Records:
    ids = saved_vector(state, "ids", device, torch.int32, within=(-1, words - 1)).long()
    lengths = saved_vector(state, "lengths", device, within=(0, len(ids)))
    require(int(lengths.sum()) == len(ids), "buffer")
    units = state.get("units", "")
    require(isinstance(units, str), "buffer")
    if "window" in state:
        window = saved_int(state, "window", 1, MAX_WINDOW)
        return Windows(ids, lengths, window, bool(state["two_sided"]), units=units)
    documents = Documents(ids, lengths, units=units)
    documents.check_widths(1)
    return documents
