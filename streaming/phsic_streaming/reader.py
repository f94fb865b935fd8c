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

from phsic_streaming.buffer import Buffer
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import (
    STEP,
    KeyChunk,
    add_sorted,
    both_orders,
    gathered,
    join,
    select,
    split,
    sum_by_key,
)
from phsic_streaming.lists import Ranked
from phsic_streaming.pairing import Documents, Records
from phsic_streaming.queries import check_measure_at_hand, word_lists
from phsic_streaming.words import Ints

_RECENT_KEYS = 4096
_SCANS_BEFORE_MIRROR = 2


class CountReader:
    """Every read of one count. Call `changed` whenever the count or its settings change."""

    def __init__(self, stream: StreamCounts) -> None:
        self._stream = stream
        self._fork: _Fork | None = None
        self._lists: Ranked | None = None
        self._rows_read = 0

    def changed(self) -> None:
        self._lists, self._rows_read = None, 0
        if self._fork and self._fork.origin != _origin(self._stream):
            self._fork = None

    def whole(self) -> StreamCounts:
        """The count with every waiting record counted. It must not be changed."""
        return self._followed(fold=True).stream

    def lists(self) -> Ranked:
        """Every word's list, kept until the next change."""
        if self._lists is None:
            self._lists = word_lists(self.whole())
        return self._lists

    def top(self, x: int) -> Ranked:
        """The list of the word with this id; empty for a negative id."""
        check_measure_at_hand(self._stream)
        if x < 0:
            return Ranked.empty(self._stream.device)
        if self._lists is None and not self._stream.candidates:
            fork = self._followed(fold=False)
            self._rows_read += 1
            # A row costs about one block, so past this many rows all the lists are cheaper.
            if self._rows_read <= 4 + fork.table.stored_blocks():
                return fork.top(x)
        lists = self.lists()
        # Keys are in order of x alone, which is all that these two searches compare.
        bounds = torch.searchsorted(lists.keys, lists.keys.new_tensor([x << 32, x + 1 << 32]))
        return lists.at(slice(*bounds.tolist()))

    def check_is_due(self) -> bool:
        """Whether the lists are approximate, and have not been checked since they could worsen."""
        fork = self._followed(fold=False)
        due = fork.stream.audit is not None and fork.checked is not self._stream.settings
        fork.checked = self._stream.settings
        return due

    def _followed(self, fold: bool) -> "_Fork":
        fork, self._fork = self._fork, None  # one that is interrupted is not used again
        if fork and not (fork.origin == _origin(self._stream) and fork.follow(self._stream)):
            fork = None  # free it before the next is made
        fork = fork or _Fork(self._stream)
        if fold:
            fork.fold()
        self._fork = fork
        return fork


def _origin(stream: StreamCounts) -> tuple[object, ...]:
    """What a fork depends on, beside the records in the buffer."""
    chosen_by = stream.settings if stream.candidates else None
    return stream.revision, stream.symmetric, chosen_by


def _tail_limit(stream: StreamCounts) -> int:
    """The pairs that fit an eighth of the budget at 16 bytes each. Candidates allow no tail."""
    return 1 if stream.candidates else max((stream.settings.memory - 2**13) // 128, 1)


def _most_keys(records: Records) -> Ints | range:
    """A bound on the distinct pairs up to each record, which rises by at least 1 with each."""
    if isinstance(records, Documents):
        return (records.host_lengths**2 + 1).cumsum()
    return records.running_costs()


def _last_records(buffer: Buffer, wanted: int) -> Records:
    parts: list[Records] = []
    for part in reversed(buffer.parts):
        parts.insert(0, part if len(part) <= wanted else part.part(len(part) - wanted, len(part)))
        wanted -= len(parts[0])
        if not wanted:
            break
    return parts[0].followed_by(parts[1:]) if len(parts) > 1 else parts[0]


class _Fork:
    """A count that has counted the buffer of another, but for a few `recent` keys."""

    def __init__(self, origin: StreamCounts) -> None:
        self.origin = _origin(origin)
        self.checked: object = None  # the settings under which its health was last judged
        self.stream = stream = copy.copy(origin)
        stream.buffer = Buffer(origin.settings.buffer, origin.large_steps)
        self._records, self._keys = origin.buffer.records, 0
        self._recent: KeyChunk | None = None
        # Where each unordered pair is stored once, a word's row is also a column of the table.
        self._mirror: ExactCounter | None = None
        self._column_scans = 0
        self._is_own = False
        if waiting := origin.buffer.contents():
            self._count_head_and_tail(origin, waiting)
        self._share(origin)

    @property
    def table(self) -> ExactCounter:
        assert isinstance(self.stream.counter, ExactCounter)
        return self.stream.counter

    def _share(self, origin: StreamCounts) -> None:
        stream = self.stream
        stream.settings, stream.marginals = origin.settings, origin.marginals
        stream.buffer.peak_bytes = max(origin.buffer.peak_bytes, 8 * origin.buffer.cost)

    def _count_head_and_tail(self, origin: StreamCounts, waiting: Records) -> None:
        stream, limit = self.stream, _tail_limit(origin)
        stream.counter, self._is_own = origin.counter.fork(), True
        stream.audit = origin.audit and origin.audit.fork()
        stream.candidates = origin.candidates and origin.candidates.fork()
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
        fresh = _last_records(origin.buffer, origin.buffer.records - self._records)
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
        for chunk in records.chunks(self.stream.large_steps):
            if records.symmetric and not self.stream.symmetric:
                chunk = sum_by_key(*both_orders(*chunk))
            self._recent = add_sorted(self._recent, chunk) if self._recent else chunk
            if len(self._recent[0]) > _RECENT_KEYS:
                self.fold()

    def fold(self) -> None:
        if self._recent:
            recent, self._recent = self._recent, None
            self.stream.count(*recent)
            if self._mirror:
                self._mirror.add(*_mirrored(recent))

    def top(self, x: int) -> Ranked:
        stream = self.stream
        pieces = self.table.row(x) + (self._column(x) if stream.symmetric else [])
        if self._recent:
            keys, counts = self._recent
            start, stop = torch.searchsorted(keys, keys.new_tensor([x << 32, x + 1 << 32])).tolist()
            pieces.append((keys[start:stop], counts[start:stop]))
        pieces = [piece for piece in pieces if len(piece[0])]
        if not pieces:
            return Ranked.empty(stream.device)
        row = functools.reduce(add_sorted, pieces)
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
            return [*map(column_of, self.table.chunks()), *recent]
        if self._mirror is None:
            mirror = ExactCounter(0, 0, self.stream.device)
            for chunk in gathered(self.table.chunks(), 4 * STEP):
                mirror.add(*_mirrored(chunk))
            mirror.merge_runs()
            self._mirror = mirror
        return self._mirror.row(x) + recent


def _mirrored(chunk: KeyChunk) -> KeyChunk:
    """Each pair of two different words the other way round."""
    xs, ys = split(chunk[0])
    return sum_by_key(*select((join(ys, xs), chunk[1]), xs != ys))
