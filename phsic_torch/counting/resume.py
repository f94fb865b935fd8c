"""Counting an input from where its bookmark stands, and saving on the way.

No record is counted twice or missed.
"""

import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from phsic_torch.counting.ingest import Columns, Feed, Input
from phsic_torch.counting.ledger import HEAD_RECORDS, Bookmark, Ledger, uninterrupted
from phsic_torch.errors import InputError
from phsic_torch.io import joined

_RECORDS_THAT_IDENTIFY = 1000  # with this many, an input is known under another name too

_log = logging.getLogger("phsic_torch")


class Cursor:
    """An input being read, with a fingerprint that does not depend on the batch sizes."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self.batches = source.columns()
        self.mark = Bookmark(Path(source.path).name, str(source.reading))
        self._hashes = [xxhash.xxh3_64() for _ in range(5)]

    def advance(self, columns: Columns) -> None:
        for running, data in zip(self._hashes, _buffers(columns), strict=False):
            running.update(data)
        self.mark.head += _record_hashes(columns, HEAD_RECORDS - len(self.mark.head))
        self.mark.records += len(columns[0])
        self.mark.digest = xxhash.xxh3_128_hexdigest(b"".join(h.digest() for h in self._hashes))

    def find(self, marks: list[Bookmark]) -> Bookmark | None:
        """The bookmark whose first records are those of this input, which stays unread."""
        name = self.mark.name
        marks = [m for m in marks if m.name == name or m.records >= _RECORDS_THAT_IDENTIFY]
        head: list[int] = []
        held: list[Columns] = []
        while any(len(m.head) > len(head) and m.head[: len(head)] == head for m in marks):
            if (columns := next(self.batches, None)) is None:
                break
            held.append(columns)
            head += _record_hashes(columns, HEAD_RECORDS - len(head))
        self.batches = itertools.chain(held, self.batches)
        alike = (m for m in marks if head[: len(m.head)] == m.head)
        return max(alike, key=lambda m: (m.name == name, m.records), default=None)

    def skip(self, mark: Bookmark) -> bool:
        """Read past the bookmarked records, and tell whether they were the same."""
        while (wanted := mark.records - self.mark.records) and (
            columns := next(self.batches, None)
        ):
            self.advance([column[:wanted] for column in columns])
            if wanted < len(columns[0]):
                self.batches = itertools.chain([[c[wanted:] for c in columns]], self.batches)
        return self.mark.digest == mark.digest


def resume(source: Input, marks: list[Bookmark]) -> tuple[Cursor, Bookmark | None]:
    """A cursor at the first record that is still to count, and the bookmark that it passed."""
    cursor, path = Cursor(source), "standard input" if source.path == "-" else source.path
    mark = cursor.find(marks)
    namesakes = [m for m in marks if m.name == cursor.mark.name]
    for earlier in [mark] if mark else namesakes:
        if earlier.pairing != cursor.mark.pairing:
            raise ValueError(
                f"{path} was counted as {earlier.pairing}, not {cursor.mark.pairing}: "
                "use the same options, or start a new count"
            )
    if mark and cursor.skip(mark):
        _log.warning("%s: skipped %s records that were already counted", path, f"{mark.records:,}")
        return cursor, mark
    if mark and (mark in namesakes or not is_regular_file(source.path)):
        raise InputError(
            f"{path} starts like the {mark.records:,} records counted from {mark.name} but then "
            "differs. Restore it or start a new count; if it is new data, give it as a file of "
            "another name"
        )
    if namesakes and is_regular_file(source.path):
        message = f"{path} is not the {cursor.mark.name} counted before, so all of it is counted"
        warnings.warn(message, stacklevel=2)
    return Cursor(source) if mark else cursor, None


def is_regular_file(path: str) -> bool:
    return path != "-" and Path(path).is_file()


def _buffers(columns: Columns) -> Iterator[bytes]:
    for column in columns:
        if isinstance(column, np.ndarray):
            yield column.tobytes()
        else:
            offsets = np.frombuffer(column.buffers()[1], np.int64)[column.offset :]
            yield np.diff(offsets[: len(column) + 1]).astype("<u4").tobytes()
            yield joined(column)


def _record_hashes(columns: Columns, count: int) -> list[int]:
    rows = range(min(count, len(columns[0])))
    records = (b"".join(_buffers([column[row : row + 1] for column in columns])) for row in rows)
    return list(map(xxhash.xxh32_intdigest, records))


def count_input(
    ledger: Ledger, cursor: Cursor, passed: Bookmark | None, counted: Callable[[int], Any]
) -> list[str]:
    """Count the rest of an input, and give the warnings. Its bookmark moves with the counts."""
    source = cursor.source
    feed = Feed(ledger.stream, source.reading.window, source.reading.two_sided)
    feed.records = cursor.mark.records
    listed = False

    def advance(_: int) -> None:
        nonlocal listed
        if not listed:
            ledger.bookmarks = [m for m in ledger.bookmarks if m is not passed] + [cursor.mark]
            listed = True
        cursor.advance(columns)
        counted(len(columns[0]))

    for columns in _read_ahead(cursor.batches) if is_regular_file(source.path) else cursor.batches:
        try:
            with ledger.changing():
                feed.add([source.batch(columns, cursor.mark.records)], advance)
        except ValueError as error:
            raise InputError(f"{source.path}: {error}") from None
    return [f"{source.path}: {message}" for message in feed.warnings()]


def _read_ahead(batches: Iterator[Columns]) -> Iterator[Columns]:
    """Read the next batch while this one is counted. Not for pipes, whose reads may never end."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (columns := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield columns


@contextmanager
def checkpoints(
    save: Callable[[], None], progress: Callable[[], object], seconds: float
) -> Iterator[None]:
    """A thread keeps the time, since the counting one may wait on a quiet pipe for ever."""
    if not seconds > 0:
        raise ValueError(f"`checkpoint_every=` must be a positive number of seconds, got {seconds}")
    stop = threading.Event()

    def save_at_intervals(saved: object) -> None:
        while not stop.wait(min(seconds, threading.TIMEOUT_MAX)):
            if (reached := progress()) != saved:
                try:
                    save()
                    saved = reached
                except OSError as error:
                    warnings.warn(f"a checkpoint failed; counting goes on: {error}", stacklevel=1)

    timer = threading.Thread(target=save_at_intervals, args=(progress(),), daemon=True)
    timer.start()
    keep = True
    try:
        yield
    except Exception:  # after an error the last checkpoint stays as it was
        keep = False
        raise
    finally:
        with uninterrupted():
            stop.set()
            timer.join()
            if keep:
                save()
