"""Fingerprints of the records that an input began with, and a reader that makes them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from phsic_streaming.saved_state import require, saved_int
from phsic_streaming.sentences import as_texts, text_bytes
from phsic_torch.counting.ingest import Columns, Input

HEAD_RECORDS = 16
_TAIL_RECORDS = 4
_LONGEST_SEARCHED_CUT = 4096


@dataclass(eq=False)
class Bookmark:
    """How much of one input has been counted. Older files lack the last three fields."""

    name: str
    pairing: str
    records: int = 0
    head: list[int] = field(default_factory=list)  # a hash of each of the first records
    digest: str = ""  # of all the records
    milestones: list[str] = field(default_factory=list)  # the digest at 32, 64, 128 ... records
    tail: list[int] = field(default_factory=list)  # a hash of each of the last records
    last: list[float] = field(default_factory=list)  # the last record's sizes in bytes, and weight

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Bookmark":
        mark = cls(**state)
        size = min(saved_int(state, "records", 1), HEAD_RECORDS)
        lists = mark.head, mark.milestones, mark.tail, mark.last
        require(all(isinstance(part, list) for part in lists), "bookmarks")
        texts = mark.name, mark.pairing, mark.digest, *mark.milestones
        require(all(isinstance(text, str) for text in texts), "bookmarks")
        numbers = *mark.head, *mark.tail, *mark.last
        require(all(isinstance(number, int | float) for number in numbers), "bookmarks")
        require(len(mark.head) == size, "bookmarks")
        return mark

    def may_start(self, longer: "Bookmark") -> bool:
        """Whether these records can be the first of a longer run, as far as its hashes tell."""
        return self.head == longer.head[: len(self.head)] and (
            not longer.last or self.milestones == longer.milestones[: len(self.milestones)]
        )


def next_milestone(records: int) -> int:
    """The next number of records, past the head, at which a bookmark keeps a digest."""
    return max(1 << records.bit_length(), 2 * HEAD_RECORDS)


class Cursor:
    """An input being read. `mark` covers the records passed, whatever the batch sizes were."""

    def __init__(self, source: Input, batches: Iterator[Columns] | None = None) -> None:
        self.source = source
        self.mark = Bookmark(Path(source.path).name, str(source.reading))
        self._batches = source.columns() if batches is None else batches
        self._waiting: Columns | None = None
        self._hashes = [xxhash.xxh3_64() for _ in range(5)]

    def __iter__(self) -> Iterator[Columns]:
        """The batches to come. The caller passes each to `advance`."""
        waiting, self._waiting = self._waiting, None
        return itertools.chain([waiting] if waiting else [], self._batches)

    def peek(self, most: int = 1) -> Columns | None:
        """At least one of the next records, without passing them. None at the end."""
        self._waiting = self._waiting or next(self._batches, None)
        return self._waiting and _rows(self._waiting, 0, most)

    def skip_to(self, records: int) -> bool:
        """Pass records until this many are behind, and tell whether there were enough."""
        while (wanted := records - self.mark.records) > 0 and (columns := self.peek(wanted)):
            rest = _rows(self._waiting or columns, wanted, None)
            self._waiting = rest if len(rest[0]) else None
            self.advance(columns)
        return wanted == 0

    def advance(self, columns: Columns) -> None:
        """Add records to the bookmark."""
        mark = self.mark
        head = range(min(HEAD_RECORDS - len(mark.head), len(columns[0])))
        mark.head += [_head_hash(_rows(columns, row, row + 1)) for row in head]
        mark.tail += _row_hashes(_rows(columns, -_TAIL_RECORDS, None))
        del mark.tail[:-_TAIL_RECORDS]
        mark.last = _measured(_rows(columns, -1, None))
        while len(columns[0]):
            milestone = next_milestone(mark.records)
            part = _rows(columns, 0, milestone - mark.records)
            columns = _rows(columns, len(part[0]), None)
            mark.digest = _digest(self._hashes, part)
            mark.records += len(part[0])
            mark.milestones += [mark.digest] * (mark.records == milestone)

    def last_of(self, mark: Bookmark) -> Columns | None:
        """The next record as it was when it ended `mark`: the same, or cut short. Else None."""
        if (record := self.peek()) is None:
            return None
        sizes = _measured(record)
        cuts = [mark.last]
        if not mark.last:
            cell = min(len(sizes), 2) - 1
            shorter = range(int(min(sizes[cell], _LONGEST_SEARCHED_CUT)))
            cuts = [[*sizes[:cell], size, *sizes[cell + 1 :]] for size in shorter]
        halves = (self._cut(record, cut) for cut in cuts if len(cut) == len(record))
        for earlier in itertools.chain([record], halves):
            if _digest([running.copy() for running in self._hashes], earlier) == mark.digest:
                return earlier
        return None

    def _cut(self, record: Columns, sizes: list[float]) -> Columns:
        cells = []
        for cell, size in zip(record, sizes, strict=True):
            if isinstance(cell, np.ndarray):
                cells.append(np.array([size], cell.dtype))
            else:
                closing = self.source.closing
                text = bytes(_bytes_of(cell)[: max(int(size) - len(closing), 0)]) + closing
                cells.append(as_texts(memoryview(text), np.array([0, len(text)], np.int64)))
        return cells


def holds_tail(source: Input, mark: Bookmark) -> bool:
    """Whether the records just before a bookmark's last are anywhere in a file."""
    wanted = mark.tail[:-1]
    hashes: list[int] = []
    for columns in source.columns():
        hashes = hashes[-len(wanted) :] + _row_hashes(columns)
        starts = np.flatnonzero(np.array(hashes) == wanted[0]).tolist()
        if any(hashes[at : at + len(wanted)] == wanted for at in starts):
            return True
    return False


def _rows(columns: Columns, start: int, stop: int | None) -> Columns:
    return [column[start:stop] for column in columns]


def _bytes_of(texts: Any) -> memoryview:
    data, offsets = text_bytes(texts)
    return data[offsets[0] : offsets[-1]]


def _measured(record: Columns) -> list[float]:
    return [float(c[0]) if isinstance(c, np.ndarray) else len(_bytes_of(c)) for c in record]


def _buffers(columns: Columns) -> Iterator[bytes | memoryview]:
    for column in columns:
        if isinstance(column, np.ndarray):
            yield column.tobytes()
        else:
            yield np.diff(text_bytes(column)[1]).astype("<u4").tobytes()
            yield _bytes_of(column)


def _digest(hashes: list[xxhash.xxh3_64], columns: Columns) -> str:
    for running, data in zip(hashes, _buffers(columns), strict=False):
        running.update(data)
    return xxhash.xxh3_128_hexdigest(b"".join(running.digest() for running in hashes))


def _head_hash(record: Columns) -> int:
    running = xxhash.xxh32()
    for data in _buffers(record):
        running.update(data)
    return running.intdigest()


def _row_hashes(columns: Columns) -> list[int]:
    """A hash of each record's texts, each text's hash seeding the next."""
    hashes = [0] * len(columns[0])
    for data, offsets in map(text_bytes, columns[:2]):
        cells = map(
            data.__getitem__, itertools.starmap(slice, itertools.pairwise(offsets.tolist()))
        )
        hashes = list(map(xxhash.xxh32_intdigest, cells, hashes))
    return hashes
