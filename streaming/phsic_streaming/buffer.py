"""The records that wait to be counted."""

import bisect
from collections.abc import Iterator

import torch

from phsic_streaming.backends import GPU_KEYS, Backend
from phsic_streaming.keys import split
from phsic_streaming.pairing import Pairing
from phsic_streaming.records import GivenPairs, Records, documents_of
from phsic_streaming.saved_state import State, require, saved_vector

_MAX_PARTS = 4096


class Buffer:
    """Fills at the same record however the stream is batched, so results do not depend on that."""

    def __init__(self, max_records: int | None, backend: Backend) -> None:
        self.backend, self.room = backend, backend.buffer_pairs
        self.max_records = max_records or GPU_KEYS
        self.parts: list[Records] = []
        self.records = self.cost = self.peak_bytes = 0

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
            self.parts = [self.parts[0].joined(self.parts)]
        return self.parts[0] if self.parts else None

    def take(self) -> Records | None:
        records = self.contents()
        self.peak_bytes = max(self.peak_bytes, 8 * self.cost)
        self.parts, self.records, self.cost = [], 0, 0
        return records

    def last(self, wanted: int) -> Records:
        """The last records, at a cost that does not grow with those before them."""
        parts: list[Records] = []
        for part in reversed(self.parts):
            parts.insert(0, part.part(max(len(part) - wanted, 0), len(part)))
            if not (wanted := wanted - len(parts[0])):
                break
        return parts[0].joined(parts) if len(parts) > 1 else parts[0]

    def restore(self, state: State, words: int) -> None:
        records = (self._saved_pairs if "keys" in state else self._saved_documents)(state, words)
        require(len(records), "buffer")
        self.parts, self.records = [records], len(records)
        self.cost = int(records.running_costs()[-1])
        # One that a GPU saved may be more than full here.
        require(self.records < self.max_records and self.cost < GPU_KEYS, "buffer")

    def _saved_pairs(self, state: State, words: int) -> Records:
        keys, weights = saved_vector(state, "keys", self.backend.device), state["weights"]
        require(all((side < words).all() for side in split(keys[keys >= 0])), "buffer")
        if weights is not None:
            weights = saved_vector(state, "weights", keys.device, size=len(keys), within=(0, 2**60))
        return GivenPairs(keys, weights)

    def _saved_documents(self, state: State, words: int) -> Records:
        ids = saved_vector(state, "ids", self.backend.device, torch.int32, within=(-1, words - 1))
        lengths = saved_vector(state, "lengths", torch.device("cpu"), within=(0, len(ids))).numpy()
        if "pairing" in state:
            pairing = Pairing.from_state(state["pairing"])
        else:  # an older file
            units = (name in state.get("units", "") for name in ("sentences", "paragraphs"))
            pairing = Pairing(state.get("window"), state.get("two_sided", False), *units)
        require(lengths.sum() == len(ids) and not pairing.pairs, "buffer")
        records = documents_of(ids.long(), lengths, pairing, self.backend)
        records.check_widths(1)
        return records
