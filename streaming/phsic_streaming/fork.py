"""Reading a count without changing it, and one word's list at the cost of that word's row.

Counting a buffer early would change when a table is pruned. So reads go to a fork of the count,
which shares its packed blocks and has counted the waiting records. The fork follows the buffer,
and what it holds depends on the stream alone, never on when it was read:

- The head of the buffer, up to a multiple of `_tail_limit` pairs, is counted as a flush would.
- The tail is counted exactly, as it comes, in the room that a table keeps free for new runs.
"""

import bisect
import copy
import functools

import torch

from phsic_streaming.backends import STEP
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import KeyChunk, add_sorted, gathered, join, select, split, sum_by_key
from phsic_streaming.lists import Ranked
from phsic_streaming.records import Buffer, Documents, Records
from phsic_streaming.word_table import Ints

_RECENT_KEYS = 4096
_SCANS_BEFORE_MIRROR = 2


def _tail_limit(stream: StreamCounts) -> int:
    """The pairs that fit an eighth of the budget at 16 bytes each. Candidates allow no tail."""
    return 1 if stream.candidates else max((stream.settings.memory - 2**13) // 128, 1)


def _most_keys(records: Records) -> Ints | range:
    """A bound on the distinct pairs up to each record, which rises by at least 1 with each."""
    if isinstance(records, Documents) and not records.pairing.window:
        return (records.lengths**2 + 1).cumsum()
    return records.running_costs()


class Fork:
    """A count that has counted the buffer of another, but for a few `recent` keys."""

    def __init__(self, origin: StreamCounts) -> None:
        self._revision, self._settings = origin.revision, origin.settings
        self.checked: object = None  # the settings under which its health was last judged
        self.stream = stream = copy.copy(origin)
        stream.buffer = Buffer(origin.settings.buffer, origin.backend)
        self._records, self._keys = origin.buffer.records, 0
        self._recent: KeyChunk | None = None
        # Where each unordered pair is stored once, a word's row is also a column of the table.
        self._mirror: ExactCounter | None = None
        self._column_scans = 0
        self._is_own = False
        if waiting := origin.buffer.contents():
            self._count_head_and_tail(origin, waiting)
        self._share(origin)

    def is_of(self, origin: StreamCounts) -> bool:
        """Whether it can still follow this count, whose counter may have changed."""
        same_choice = not origin.candidates or origin.settings == self._settings
        return same_choice and origin.revision == self._revision

    def _share(self, origin: StreamCounts) -> None:
        stream = self.stream
        stream.settings, stream.marginals = origin.settings, origin.marginals
        stream.buffer.peak_bytes = max(origin.buffer.peak_bytes, 8 * origin.buffer.cost)

    def _count_head_and_tail(self, origin: StreamCounts, waiting: Records) -> None:
        stream, limit = self.stream, _tail_limit(origin)
        stream.counter, self._is_own = origin.counter.fork(), True
        stream.audit = origin.audit and origin.audit.fork()
        stream.candidates = copy.copy(origin.candidates)
        ends = _most_keys(waiting)
        self._keys = int(ends[-1])
        marked = self._keys // limit * limit
        head = bisect.bisect_left(ends, marked) + 1 if marked else 0
        tail = waiting.part(head, len(waiting)) if head < len(waiting) else None
        if tail:  # pruning looks at the marginals, which must not depend on the tail's length
            stream.marginals = origin.marginals.without(tail)
        if head:
            stream.buffer.parts = [waiting.part(0, head)]
            stream.flush()
        if limit > 1 and stream.counter.is_full(spare=True):
            stream.prune()
        stream.marginals = origin.marginals
        if tail:
            self._add(tail)

    def follow(self, origin: StreamCounts) -> bool:
        """Count what has joined the buffer, or answer that a new fork is needed."""
        self._share(origin)
        if origin.buffer.records == self._records:
            return True
        fresh = origin.buffer.last(origin.buffer.records - self._records)
        keys, limit = self._keys + int(_most_keys(fresh)[-1]), _tail_limit(origin)
        longer_head = keys // limit > self._keys // limit
        if not self._is_own or (longer_head and not self._is_roomy()):
            return False
        self._add(fresh)
        self._records, self._keys = origin.buffer.records, keys
        return not longer_head or self._is_roomy()

    def _is_roomy(self) -> bool:
        """Whether the counts are so far from being pruned that their batches cannot matter."""
        counter = self.stream.counter
        is_small = not counter.bounded or counter.nbytes < counter.memory // 2
        return self.stream.audit is None and is_small

    def _add(self, records: Records) -> None:
        for chunk in self.stream.keyed(records):
            self._recent = self._sum([self._recent, chunk]) if self._recent else chunk
            if len(self._recent[0]) > _RECENT_KEYS:
                self.fold()

    def _sum(self, chunks: list[KeyChunk]) -> KeyChunk:
        return functools.reduce(functools.partial(add_sorted, self.stream.backend), chunks)

    def fold(self) -> None:
        if self._recent:
            recent, self._recent = self._recent, None
            self.stream.count(*recent)
            if self._mirror:
                self._mirror.add(*_mirrored(recent))

    def top(self, x: int) -> Ranked:
        stream = self.stream
        pieces = stream.table.row(x) + (self._column(x) if stream.symmetric else [])
        if self._recent:
            keys, counts = self._recent
            start, stop = torch.searchsorted(keys, keys.new_tensor([x << 32, x + 1 << 32])).tolist()
            pieces.append((keys[start:stop], counts[start:stop]))
        if not (pieces := [piece for piece in pieces if len(piece[0])]):
            return Ranked.empty(stream.device)
        row = self._sum(pieces)
        keys, counts = select(row, row[1] >= stream.settings.min_count)
        if not stream.counter.is_exact:
            counts = stream.marginals.clamp(keys, counts)
        scores = stream.score(keys, counts)
        best = scores.argsort(descending=True, stable=True)[: stream.settings.top_k]
        return Ranked(keys, counts, scores).at(best)

    def _column(self, x: int) -> list[KeyChunk]:
        """The pairs of x that later words lead. A mirror is made once scans have cost as much."""

        def column_of(chunk: KeyChunk) -> KeyChunk:
            keys, counts = select(chunk, (chunk[0] & 0xFFFFFFFF == x) & (chunk[0] >> 32 != x))
            return keys >> 32 | x << 32, counts

        recent = [column_of(self._recent)] if self._recent else []
        self._column_scans += 1
        if self._column_scans <= _SCANS_BEFORE_MIRROR:
            return [*map(column_of, self.stream.table.chunks()), *recent]
        if self._mirror is None:
            mirror = ExactCounter(0, 0, self.stream.device, self.stream.backend)
            for chunk in gathered(self.stream.table.chunks(), 4 * STEP):
                mirror.add(*_mirrored(chunk))
            mirror.merge_runs()
            self._mirror = mirror
        return self._mirror.row(x) + recent


def _mirrored(chunk: KeyChunk) -> KeyChunk:
    """Each pair of two different words the other way round."""
    xs, ys = split(chunk[0])
    return sum_by_key(*select((join(ys, xs), chunk[1]), xs != ys))
