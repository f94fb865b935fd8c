"""Counting each input from where its bookmark stands.

An input is known by its records, since logs are renamed and compressed. A `Bookmark` holds hashes
of the records that were counted, and a `Cursor` makes one as it reads. All the files of a call are
compared with the bookmarks before any is counted, and each bookmark serves one of them.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from phsic_kernels.checks import warn
from phsic_streaming.backends import ahead
from phsic_streaming.pairing import Pairing
from phsic_streaming.saved_state import require, saved_int
from phsic_streaming.utf8 import as_texts, joined_bytes, text_bytes
from phsic_torch.counting.batching import Columns
from phsic_torch.counting.checkpoints import uninterrupted
from phsic_torch.counting.feed import Feed
from phsic_torch.counting.inputs import Input
from phsic_torch.counting.ledger import Ledger
from phsic_torch.errors import InputError
from phsic_torch.io import counted

_HEAD_RECORDS = 16
_TAIL_RECORDS = 8  # fewer than the ten that `tail -f` gives again
_MORE_THAN_A_BANNER = 64  # records
_RECORDS_THAT_IDENTIFY = 1000  # with this many, a copy is known even beside its original
_LONGEST_SEARCHED_CUT = 4096
_PIPE_BYTES_HELD = 2**26

_log = logging.getLogger("phsic_torch")


@dataclass(eq=False)
class Bookmark:
    """How much of one input has been counted. Older files lack some fields after `digest`."""

    name: str
    pairing: Pairing
    records: int = 0
    head: list[int] = field(default_factory=list)  # a hash of each of the first records
    digest: str = ""  # of all the records
    milestones: list[str] = field(default_factory=list)  # the digest at 32, 64, 128 ... records
    tail: list[int] = field(default_factory=list)  # a hash of each of the last records
    last: list[float] = field(default_factory=list)  # the last record's sizes in bytes, and weight
    tail_sizes: list[int] = field(default_factory=list)  # a byte each, which is quick to search for
    folder: str = ""  # of a file

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Bookmark":
        mark = replace(cls(**state), pairing=Pairing.from_state(state["pairing"]))
        texts = [mark.name, mark.folder, mark.digest] + mark.milestones  # noqa: RUF005
        require(all(isinstance(text, str) for text in texts), "bookmarks")
        numbers = mark.head + mark.tail + mark.last + list(bytes(mark.tail_sizes[:]))
        require(all(isinstance(number, int | float) for number in numbers), "bookmarks")
        require(len(mark.head) == min(saved_int(state, "records", 1), _HEAD_RECORDS), "bookmarks")
        return mark

    def may_start(self, longer: "Bookmark") -> bool:
        """Whether these records can be the first of a longer run, as far as its hashes tell."""
        passes = not longer.last or self.milestones == longer.milestones[: len(self.milestones)]
        return passes and self.head == longer.head[: len(self.head)]

    @property
    def ending(self) -> list[int]:
        """Hashes by which to know these records anywhere. The very last may be half written."""
        return self.tail[: max(len(self.tail) - 1, 2)]


def _next_milestone(records: int) -> int:
    return max(1 << records.bit_length(), 2 * _HEAD_RECORDS)


class Cursor:
    """An input being read. `mark` covers the records passed, whatever the batch sizes were."""

    def __init__(self, source: Input, batches: Iterator[Columns] | None = None) -> None:
        self.source, path = source, Path(source.path).absolute()
        self.mark = Bookmark(path.name, source.pairing, folder=str(path.parent) * source.is_file)
        self.sought: list[Bookmark] = []  # whose endings to look for among the records to come
        self.found: dict[Bookmark, bool] = {}  # True if at the same place as in its own input
        self._batches = source.columns() if batches is None else batches
        self._waiting: Columns | None = None
        self.held: list[Columns] | None = None  # set to keep what is read, so as to `restart`
        self._room = _PIPE_BYTES_HELD
        self._hashes = [xxhash.xxh3_64() for _ in range(5)]

    def __iter__(self) -> Iterator[Columns]:
        """The batches to come. The caller passes each to `advance`."""
        waiting, self._waiting = self._waiting, None
        return itertools.chain([waiting] if waiting else [], self._batches)

    def peek(self, most: int = 1) -> Columns | None:
        """At least one of the next records, without passing them. None at the end."""
        if not self._waiting and (columns := next(self._batches, None)):
            self.held = [*self.held, columns] if self.held is not None and self._room >= 0 else None
            self._waiting, self._room = columns, self._room - sum(c.nbytes for c in columns)
        return self._waiting and _rows(self._waiting, 0, most)

    def restart(self) -> "Cursor | None":
        """A cursor at the start of the same pipe, if all that was read is still held."""
        held = self.held
        return None if held is None else Cursor(self.source, itertools.chain(held, self._batches))

    def skip_to(self, records: int) -> bool:
        """Pass records until this many are behind, and tell whether there were enough."""
        while (wanted := records - self.mark.records) > 0 and (columns := self.peek(wanted)):
            rest = _rows(self._waiting or columns, wanted, None)
            self._waiting = rest if len(rest[0]) else None
            self.advance(columns)
        return wanted == 0

    def advance(self, columns: Columns) -> None:
        """Add records to the bookmark."""
        mark, last = self.mark, _rows(columns, -_TAIL_RECORDS, None)
        if self.sought:
            self._search(columns)
        for row in range(min(_HEAD_RECORDS - len(mark.head), len(columns[0]))):
            mark.head += [xxhash.xxh32_intdigest(b"".join(_buffers(_rows(columns, row, row + 1))))]
        mark.tail = (mark.tail + _row_hashes(last))[-_TAIL_RECORDS:]
        mark.tail_sizes = [*mark.tail_sizes, *_row_sizes(last)][-_TAIL_RECORDS:]
        mark.last = _cell_sizes(_rows(columns, -1, None))
        while len(columns[0]):
            milestone = _next_milestone(mark.records)
            part = _rows(columns, 0, milestone - mark.records)
            columns = _rows(columns, len(part[0]), None)
            mark.digest = _digest(self._hashes, part)
            mark.records += len(part[0])
            mark.milestones += [mark.digest] * (mark.records == milestone)

    def _search(self, columns: Columns) -> None:
        sizes, tail = bytes(self.mark.tail_sizes) + _row_sizes(columns), self.mark.tail
        likely = [mark for mark in self.sought if bytes(mark.tail_sizes[:-1]) in sizes]
        hashes = np.array(tail + _row_hashes(columns), np.uint32).tobytes() if likely else b""
        for mark in likely:
            at = hashes.rfind(np.array(mark.ending).astype(np.uint32).tobytes()) // 4 - len(tail)
            if at > -min(len(mark.ending), len(tail) + 1):  # so it ends among these records
                self.found[mark] = self.mark.records + at == mark.records - len(mark.tail)
                self.sought.remove(mark)

    def warn_of_copies(self) -> None:
        while self.found:
            mark, in_place = self.found.popitem()
            if not (in_place and mark.head[0] == self.mark.head[0]):  # that is a shared banner
                warn(
                    f"{self.source.label} holds the last records counted from {mark.name}. If "
                    "they were copied there, they count twice: only a new count can mend that"
                )

    def last_of(self, mark: Bookmark) -> Columns | None:
        """The next record as it was when it ended `mark`: the same, or cut short. Else None."""
        if (record := self.peek()) is None:
            return None
        sizes, cuts = _cell_sizes(record), [mark.last]
        if not mark.last:  # an older bookmark does not tell where the record was cut
            cell = min(len(sizes), 2) - 1
            shorter = range(int(min(sizes[cell], _LONGEST_SEARCHED_CUT)))
            cuts = [[*sizes[:cell], size, *sizes[cell + 1 :]] for size in shorter]
        halves = (list(map(self._cut, record, cut)) for cut in cuts if len(cut) == len(record))
        for earlier in itertools.chain([record], halves):
            if _digest([running.copy() for running in self._hashes], earlier) == mark.digest:
                return earlier
        return None

    def _cut(self, cell: Any, size: float) -> Any:
        if isinstance(cell, np.ndarray):
            return np.array([size], cell.dtype)
        closing = b"]]" * (self.source.file is None)  # it ends CoNLL-U's JSON, however short
        text = bytes(joined_bytes(cell)[: max(int(size) - len(closing), 0)]) + closing
        return as_texts(memoryview(text), np.array([0, len(text)], np.int64))


def _rows(columns: Columns, start: int, stop: int | None) -> Columns:
    return [column[start:stop] for column in columns]


def _cell_sizes(record: Columns) -> list[float]:
    return [float(c[0]) if isinstance(c, np.ndarray) else len(joined_bytes(c)) for c in record]


def _buffers(columns: Columns) -> Iterator[bytes | memoryview]:
    for column in columns:
        if isinstance(column, np.ndarray):
            yield column.tobytes()
        else:
            yield from (
                np.diff(text_bytes(column)[1]).astype("<u4").tobytes(),
                joined_bytes(column),
            )


def _digest(hashes: list[xxhash.xxh3_64], columns: Columns) -> str:
    for running, data in zip(hashes, _buffers(columns), strict=False):
        running.update(data)
    return xxhash.xxh3_128_hexdigest(b"".join(running.digest() for running in hashes))


def _row_sizes(columns: Columns) -> bytes:
    sizes = [np.diff(text_bytes(texts)[1]) for texts in columns[:2]]
    return bytes((16 * sizes[0] + sizes[-1]).astype(np.uint8))


def _row_hashes(columns: Columns) -> list[int]:
    """A hash of each record's texts, each text's hash seeding the next."""
    hashes = [0] * len(columns[0])
    for data, offsets in map(text_bytes, columns[:2]):
        cells = (data[start:stop] for start, stop in itertools.pairwise(offsets.tolist()))
        hashes = list(map(xxhash.xxh32_intdigest, cells, hashes))
    return hashes


def _differ(first: Columns, second: Columns | None) -> bool:
    return second is None or any(a[0] != b[0] for a, b in zip(first, second, strict=True))


class SharedStart:
    """What the start of one input has in common with some bookmarks, and where it goes on from."""

    def __init__(self, source: Input, marks: list[Bookmark]) -> None:
        self.source = source
        self.matches: dict[Bookmark, bool] = {}  # it holds all of these; True if the last has grown
        self.shared: dict[Bookmark, int] = {}  # it starts with at least so many records of these
        self.mark: Bookmark | None = None  # the match that it goes on from
        cursor = Cursor(source)
        cursor.held = None if source.is_file else []
        self.name, self.folder = cursor.mark.name, cursor.mark.folder
        self._compare(cursor, marks)
        self._pipe = None if source.is_file else cursor  # a file is closed until its turn
        ends = source.is_file and self.matches and cursor.skip_to(cursor.mark.records + 1)
        self._whole = cursor.mark if ends and not cursor.peek() else None  # of all its records

    def _compare(self, cursor: Cursor, marks: list[Bookmark]) -> None:
        while marks:
            at = cursor.mark.records
            for mark in marks:
                if mark.records == at + 1 and (last := cursor.last_of(mark)):
                    grown = _differ(last, cursor.peek())
                    # A pipe's first line may start like the one line of the pipe before.
                    if at or self.source.is_file or not grown:
                        self.matches[mark] = grown
            marks = [mark for mark in marks if mark.records > at + 1]
            step = at + 1 if at == 0 or not self.source.is_file else _HEAD_RECORDS
            stop = step if at < _HEAD_RECORDS else _next_milestone(at)
            if not (marks and cursor.skip_to(min(stop, *(mark.records - 1 for mark in marks)))):
                return
            marks = [mark for mark in marks if cursor.mark.may_start(mark)]
            for mark in marks:
                passed = len(cursor.mark.milestones) if mark.last else 0
                self.shared[mark] = len(cursor.mark.head) << passed

    def is_weak(self, mark: Bookmark) -> bool:
        """Whether another log could well start with the same records: like lines, or a banner."""
        elsewhere = bool(self.folder) and mark.folder not in ("", self.folder)
        is_uniform = mark.records > 1 and len(set(mark.head)) == 1 >= len(set(mark.tail))
        return is_uniform or (elsewhere and mark.records < _MORE_THAN_A_BANNER)

    def continues(self, mark: Bookmark, given: set[Path]) -> bool:
        """Whether this input, which holds a bookmark's records, is its input and no like one."""
        is_namesake = self.name == mark.name
        if (is_namesake or mark.records >= _RECORDS_THAT_IDENTIFY) and not self.is_weak(mark):
            return True
        is_related = mark.records >= _HEAD_RECORDS or self.name.startswith(mark.name.split(".")[0])
        if not (is_namesake or (is_related and mark.pairing == self.source.pairing)):
            return False
        original = Path(mark.folder or self.folder, mark.name).absolute()
        with suppress(InputError):  # then it is no longer what was counted
            if original not in given and original.is_file():
                source = replace(self.source, path=str(original), may_be_empty=True)
                return not SharedStart(source.opened(), [mark]).matches
        return True

    def check(self, free: list[Bookmark]) -> None:
        """Refuse an input that cannot be resumed, and tell of any doubt about it."""
        source, own = self.source, self.mark
        namesakes = [mark for mark in free if mark.name == self.name]
        for mark in [own] if own else namesakes:
            if mark.pairing != source.pairing:
                raise ValueError(
                    f"{source.label} was counted as {mark.pairing}, not {source.pairing}: "
                    "use the same options, or start a new count"
                )
        for mark in namesakes:
            if self.shared.get(mark, 0) > (own.records if own else 0) and self._was_edited(mark):
                raise self._differing(mark)
        # Where an edit could not have been told, a shorter likeness is worth a warning.
        least = _HEAD_RECORDS << (source.is_file and all(mark.last for mark in namesakes))
        repeated = {mark: size for mark, size in self.shared.items() if size >= least}
        repeated |= {m: m.records for m, grown in self.matches.items() if m.records > grown}
        is_known = own and (own.name == self.name or own.records >= _MORE_THAN_A_BANNER)
        if own is None and repeated:
            mark = max(repeated, key=repeated.__getitem__)
            warn(
                f"{source.label} starts with {counted(repeated[mark], 'record')} or more that came "
                f"before in {mark.name}. It is taken as new, so they count again"
            )
        elif own and self.is_weak(own):
            warn(
                f"{source.label} is taken as the {Path(own.folder, own.name)} counted before. If "
                f"it is another log, its first {counted(own.records, 'record')} went uncounted"
            )
        elif namesakes and source.is_file and not is_known:
            warn(
                f"{source.label} is not the {self.name} counted before, so it is counted as new. "
                "If that one was rotated, give it too, and what it has gained is counted"
            )

    def _was_edited(self, mark: Bookmark) -> bool:
        """Whether a file that starts like its namesake is that file, not a log with its banner."""
        if self.shared[mark] < _HEAD_RECORDS or mark in self.matches:
            return False
        if self.shared[mark] >= _MORE_THAN_A_BANNER or not mark.tail:  # older ones tell no more
            return True
        cursor = Cursor(self.source, None if self.source.is_file else iter(()))
        cursor.sought = [mark]
        cursor.skip_to(2**62)
        return bool(cursor.found)

    def _differing(self, mark: Bookmark) -> InputError:
        return InputError(
            f"{self.source.label} starts like the {mark.records:,} records counted from "
            f"{mark.name} but then differs. Restore it or start a new count. If it is new data, "
            "give the rotated file with it, or give it another name"
        )

    def _cursor(self, records: int) -> Cursor:
        """A cursor that has passed no more than this many records."""
        cursor, self._pipe = self._pipe or Cursor(self.source), None
        earlier = cursor if cursor.mark.records <= records else cursor.restart()
        if earlier is None:
            raise self._differing(max(self.shared, key=self.shared.__getitem__))
        cursor.held = None
        return earlier

    def sought(self, marks: list[Bookmark]) -> list[Bookmark]:
        """The bookmarks whose records could turn up further on. Like lines would prove nothing."""
        marks = [mark for mark in marks if mark is self.mark or mark not in self.matches]
        return [mark for mark in marks if 2 * len(set(mark.ending)) > len(mark.ending) > 1]

    def resume(self, ledger: Ledger) -> Cursor:
        """A cursor at the first new record, whose bookmark has taken the place of the old one."""
        mark, source = self.mark, self.source
        if mark is None:
            return self._cursor(0)
        _log.warning(f"{source.label}: skipped {mark.records:,} records that were already counted")
        last = record = None
        if self._whole and self._whole.digest == mark.digest:  # so it need not be read again
            cursor = Cursor(source, iter(()))
            cursor.mark = self._whole
        else:
            cursor = self._cursor(mark.records - 1)
            last = cursor.last_of(mark) if cursor.skip_to(mark.records - 1) else None
            if last is None or (record := cursor.peek()) is None:  # it has only just changed
                raise self._differing(mark)
        stuck = 0
        with ledger.changing() as stream, uninterrupted():
            if mark not in ledger.bookmarks:
                raise ValueError(f"another thread is counting {mark.name} into this counter")
            if last and record and _differ(last, record):
                batches = (source.batch(columns, mark.records - 1) for columns in (last, record))
                (half, _), (whole, _) = Feed(stream, source.pairing).encoded(batches)
                stuck = stream.amend(half, whole)
            cursor.skip_to(mark.records)
            ledger.bookmarks[ledger.bookmarks.index(mark)] = cursor.mark
        if stuck:
            warn(
                f"{source.label}: record {mark.records:,} was half written when it was counted. It "
                f"now counts in full, but {counted(stuck, 'pair')} of the cut word cannot be taken "
                "back from an approximate count"
            )
        return cursor


def shared_starts(sources: list[Input], marks: list[Bookmark]) -> Iterator[SharedStart]:
    """Each input with the bookmark that it goes on from. A pipe is read only in its turn."""
    files = {at: SharedStart(source, marks) for at, source in enumerate(sources) if source.is_file}
    free = _assign(list(files.values()), marks)
    for at, source in enumerate(sources):
        if at not in files:
            files[at] = SharedStart(source, free)
            free = _assign([files[at]], free)
        yield files.pop(at)


def _assign(inputs: list[SharedStart], marks: list[Bookmark]) -> list[Bookmark]:
    """Hand out the bookmarks, check the inputs, and give the bookmarks that are left."""

    def order(option: tuple[SharedStart, Bookmark]) -> tuple[int, ...]:
        """The longest go first: a short one, such as a banner alone, may fit several inputs."""
        one, mark = option
        return -mark.records, one.matches[mark], one.folder != mark.folder, one.name != mark.name

    free, given = dict.fromkeys(marks), {Path(one.folder, one.name) for one in inputs}
    options = [(one, mark) for one in inputs for mark in one.matches]
    for one, mark in sorted(options, key=order):
        if one.mark is None and mark in free and one.continues(mark, given):
            one.mark = mark
            del free[mark]
    for one in inputs:
        one.check(list(free))
    return list(free)


def count_from(cursor: Cursor, ledger: Ledger, progress: Callable[[int], Any]) -> list[str]:
    """Count from a cursor on, and give the warnings. Its bookmark moves with the counts."""
    source, mark = cursor.source, cursor.mark
    feed = Feed(ledger.stream, source.pairing, mark.records)

    def advance(size: int) -> None:
        ledger.bookmarks += [mark] * (not mark.records)
        cursor.advance(columns)
        progress(size)

    # A pipe is not read ahead, since its reads may never end.
    for columns in ahead(iter(cursor)) if source.is_file else cursor:
        try:
            with ledger.changing():
                feed.add([source.batch(columns, mark.records)], advance)
        except ValueError as error:
            raise InputError(f"{source.path}: {error}") from None
        cursor.warn_of_copies()
    return feed.warnings(f"{source.path}: ")
