"""Counting each input from where its bookmark stands.

An input is known by its records, since logs are renamed and compressed. All the files of a call
are compared with the bookmarks before any is counted, and each bookmark serves one of them.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from phsic_kernels.checks import warn
from phsic_streaming.backends import ahead
from phsic_torch.counting.bookmarks import (
    HEAD_RECORDS,
    Bookmark,
    Cursor,
    holds_tail,
    next_milestone,
)
from phsic_torch.counting.feed import Feed
from phsic_torch.counting.ingest import Columns, Input
from phsic_torch.counting.ledger import Ledger, uninterrupted
from phsic_torch.errors import InputError
from phsic_torch.io import counted

_RECORDS_THAT_IDENTIFY = 1000  # with this many, a copy is known even beside its original
_MORE_THAN_A_BANNER = 64  # records
_PIPE_BYTES_HELD = 2**26

_log = logging.getLogger("phsic_torch")


class Survey:
    """What the start of one input has in common with some bookmarks."""

    def __init__(self, source: Input, marks: list[Bookmark]) -> None:
        self.source, self.name = source, Path(source.path).name
        self.matches: dict[Bookmark, bool] = {}  # it holds all of these; True if the last has grown
        self.shared: dict[Bookmark, int] = {}  # it starts with at least so many records of these
        self.mark: Bookmark | None = None  # the match that it goes on from
        self.whole: Bookmark | None = None  # of all its records, if the survey came to the end
        self._pipe: tuple[Cursor, Iterator[Columns]] | None = None
        self._held: list[Columns] | None = []
        batches = source.columns()
        cursor = Cursor(source, batches if source.is_file else self._holding(batches))
        self._compare(cursor, marks)
        if not source.is_file:
            self._pipe = cursor, batches
        elif self.matches and cursor.skip_to(cursor.mark.records + 1) and not cursor.peek():
            self.whole = cursor.mark

    def _holding(self, batches: Iterator[Columns]) -> Iterator[Columns]:
        size = 0
        for columns in batches:
            if self._held is not None:
                self._held.append(columns)
                self._held = self._held if size <= _PIPE_BYTES_HELD else None
                size += sum(column.nbytes for column in columns)
            yield columns

    def _compare(self, cursor: Cursor, marks: list[Bookmark]) -> None:
        while marks:
            at = cursor.mark.records
            for mark in (mark for mark in marks if mark.records == at + 1):
                if last := cursor.last_of(mark):
                    grown = not _are_equal(last, cursor.peek() or [])
                    # A pipe's first line may start like the one line of the pipe before.
                    if at or self.source.is_file or not grown:
                        self.matches[mark] = grown
            if not (marks := [mark for mark in marks if mark.records > at + 1]):
                return
            step = at + 1 if at == 0 or not self.source.is_file else HEAD_RECORDS
            stop = step if at < HEAD_RECORDS else next_milestone(at)
            if not cursor.skip_to(min(stop, *(mark.records - 1 for mark in marks))):
                return
            marks = [mark for mark in marks if cursor.mark.may_start(mark)]
            for mark in marks:
                passed = len(cursor.mark.milestones) if mark.last else 0
                self.shared[mark] = len(cursor.mark.head) << passed

    def cursor(self, records: int) -> Cursor:
        """A cursor that has passed no more than this many records."""
        if self._pipe is None:
            return Cursor(self.source)
        (cursor, rest), held, self._held = self._pipe, self._held, None
        if cursor.mark.records <= records:
            return cursor
        if held is None:
            raise self.differing(max(self.shared, key=self.shared.__getitem__))
        return Cursor(self.source, itertools.chain(held, rest))

    def differing(self, mark: Bookmark) -> InputError:
        """The error for an input that was changed after it was counted."""
        return InputError(
            f"{self.source.label} starts like the {mark.records:,} records counted from "
            f"{mark.name} but then differs. Restore it or start a new count. If it is new data, "
            "give the rotated file with it, or give it another name"
        )


def _are_equal(first: Columns, second: Columns) -> bool:
    return all(a[0] == b[0] for a, b in zip(first, second, strict=True))


def surveyed(sources: list[Input], marks: list[Bookmark]) -> Iterator[Survey]:
    """Each input with the bookmark that it goes on from. A pipe is read only in its turn."""
    files = {at: Survey(source, marks) for at, source in enumerate(sources) if source.is_file}
    free = _assign(list(files.values()), marks)
    for survey in files.values():
        _check(survey, free)
    for at, source in enumerate(sources):
        if at not in files:
            survey = Survey(source, free)
            free = _assign([survey], free)
            _check(survey, free)
        yield files.pop(at) if at in files else survey


def _assign(surveys: list[Survey], marks: list[Bookmark]) -> list[Bookmark]:
    """Hand out the bookmarks, and give those that are left.

    The longest go first: a short one, such as a banner alone, may fit several inputs.
    """
    options = [(survey, mark) for survey in surveys for mark in survey.matches]
    options.sort(key=lambda o: (-o[1].records, o[0].matches[o[1]], o[0].name != o[1].name))
    free = dict.fromkeys(marks)
    given = {Path(survey.source.path) for survey in surveys}
    for survey, mark in options:
        if survey.mark is None and mark in free and _continues(survey, mark, given):
            survey.mark = mark
            del free[mark]
    return list(free)


def _continues(survey: Survey, mark: Bookmark, given: set[Path]) -> bool:
    """Whether an input that holds a bookmark's records is that input, and not a like one."""
    if survey.name == mark.name or mark.records >= _RECORDS_THAT_IDENTIFY:
        return True
    if mark.pairing != str(survey.source.reading):
        return False
    if mark.records < HEAD_RECORDS and not survey.name.startswith(mark.name.split(".")[0]):
        return False
    original = Path(survey.source.path).parent / mark.name
    if original in given or not original.is_file():
        return True
    try:
        return not Survey(survey.source.reading.open(str(original), True), [mark]).matches
    except InputError:  # so it is no longer what was counted
        return True


def _check(survey: Survey, free: list[Bookmark]) -> None:
    """Refuse an input that cannot be resumed, and tell of any doubt about one that is new."""
    source, pairing = survey.source, str(survey.source.reading)
    namesakes = [mark for mark in free if mark.name == survey.name]
    for mark in [survey.mark] if survey.mark else namesakes:
        if mark.pairing != pairing:
            raise ValueError(
                f"{source.label} was counted as {mark.pairing}, not {pairing}: "
                "use the same options, or start a new count"
            )
    behind = survey.mark.records if survey.mark else 0
    for mark in namesakes:
        if survey.shared.get(mark, 0) > behind and _was_edited(survey, mark):
            raise survey.differing(mark)
    repeated = {mark: size for mark, size in survey.shared.items() if size >= 2 * HEAD_RECORDS}
    if not source.is_file or any(not mark.last for mark in namesakes):
        repeated = {mark: size for mark, size in survey.shared.items() if size >= HEAD_RECORDS}
    repeated |= {mark: mark.records for mark, grown in survey.matches.items() if not grown}
    repeated |= {mark: mark.records for mark in survey.matches if mark.records > 1}
    if survey.mark is None and repeated:
        mark = max(repeated, key=repeated.__getitem__)
        warn(
            f"{source.label} starts with {counted(repeated[mark], 'record')} or more that came "
            f"before in {mark.name}. It is taken as new, so they count again"
        )
    elif namesakes and source.is_file and not (survey.mark and _is_sure(survey, survey.mark)):
        warn(
            f"{source.label} is not the {survey.name} counted before, so it is counted as new. "
            "If that one was rotated, give it too, and what it has gained is counted"
        )


def _is_sure(survey: Survey, mark: Bookmark) -> bool:
    """Whether a match is more than the banner of some other log."""
    return mark.name == survey.name or mark.records >= _MORE_THAN_A_BANNER


def _was_edited(survey: Survey, mark: Bookmark) -> bool:
    """Whether a file that starts like its namesake is that file, not a new log with its banner."""
    shared = survey.shared[mark]
    if shared < HEAD_RECORDS or mark in survey.matches:
        return False
    if shared >= _MORE_THAN_A_BANNER or len(mark.tail) < 2:  # an older bookmark tells no more
        return True
    return survey.source.is_file and holds_tail(survey.source, mark)


def count_rest(ledger: Ledger, survey: Survey, progress: Callable[[int], Any]) -> list[str]:
    """Count what is new in a surveyed input, and give the warnings."""
    mark, source = survey.mark, survey.source
    if mark is None:
        return count_input(ledger, survey.cursor(0), progress)
    _log.warning(
        "%s: skipped %s records that were already counted", source.label, f"{mark.records:,}"
    )
    if survey.whole and survey.whole.digest == mark.digest:
        with ledger.changing():
            ledger.move(mark, survey.whole)
        return []
    cursor = survey.cursor(mark.records - 1)
    last = cursor.last_of(mark) if cursor.skip_to(mark.records - 1) else None
    if last is None or (record := cursor.peek()) is None:  # it has changed since the survey
        raise survey.differing(mark)
    stuck = 0
    with ledger.changing(), uninterrupted():
        if not _are_equal(last, record):
            feed = Feed.of(ledger.stream, source.reading)
            stuck = feed.amend(*(source.batch(r, mark.records - 1) for r in (last, record)))
        cursor.skip_to(mark.records)
        ledger.move(mark, cursor.mark)
    if stuck:
        warn(
            f"{source.label}: record {mark.records:,} was half written when it was counted. It "
            f"now counts in full, but {counted(stuck, 'pair')} of the cut word cannot be taken "
            "back from an approximate count"
        )
    return count_input(ledger, cursor, progress)


def count_input(ledger: Ledger, cursor: Cursor, progress: Callable[[int], Any]) -> list[str]:
    """Count from a cursor on, and give the warnings. Its bookmark moves with the counts."""
    source = cursor.source
    feed = Feed.of(ledger.stream, source.reading)
    feed.records = cursor.mark.records

    def advance(size: int) -> None:
        if not cursor.mark.records:
            ledger.bookmarks.append(cursor.mark)
        cursor.advance(columns)
        progress(size)

    # A pipe is not read ahead, since its reads may never end.
    for columns in ahead(iter(cursor)) if source.is_file else cursor:
        try:
            with ledger.changing():
                feed.add([source.batch(columns, cursor.mark.records)], advance)
        except ValueError as error:
            raise InputError(f"{source.path}: {error}") from None
    return feed.warnings(f"{source.path}: ")
