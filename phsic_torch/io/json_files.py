"""JSON Lines, and JSON documents that hold a list of records."""

import codecs
import itertools
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io import json_values
from phsic_torch.io.chunks import Chunk, strings
from phsic_torch.io.compression import BrokenStream
from phsic_torch.io.fields import usual_pair
from phsic_torch.io.lines import START, Block, Lines, Position
from phsic_torch.io.objects import Shape
from phsic_torch.io.reports import BadRows, RowError
from phsic_torch.io.table import PREVIEW_ROWS, FileTable

_RUN_RECORDS = 2048
_RUN_CHARACTERS = 2**20
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    line: int
    value: Any
    text: str  # as the file has it


Run = tuple[list[Record], Position | None]


class JsonTable(FileTable):
    def __init__(self, lines: Lines, pairs: bool) -> None:
        self.lines = lines
        self.source = lines.source
        self.guesses = lines.guesses
        runs = self._runs(BadRows(lines.settings.skip_bad_rows), None)
        first = next((run for run, _ in runs if run), [])
        sample = [record.value for record in first[:PREVIEW_ROWS]]
        self._shape = Shape(sample, lines.settings, pairs) if sample else None
        self.preview = self._shape.preview if self._shape else None
        self.keys = {key for value in sample if isinstance(value, dict) for key in value}

    @abstractmethod
    def _runs(self, bad: BadRows, start: Position | None) -> Iterator[Run]: ...

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for run, position in self._runs(bad, start):
            if self._shape is None:
                continue
            values = ((record.line, record.value) for record in run)
            columns, origins = self._shape.extract(values, fields, bad, self.place)
            numbers = np.array([run[index].line for index, _ in origins], dtype=np.intp)
            kept = []
            if records:
                texts = (run[i].text if new is None else self._composed(new) for i, new in origins)
                kept.append(strings([text.encode() for text in texts]))
            yield Chunk(columns, numbers, kept, position)

    def objects(self, bad: BadRows) -> Iterator[tuple[int, Any]]:
        for run, _ in self._runs(bad, None):
            yield from ((record.line, record.value) for record in run)

    def _composed(self, value: Any) -> str:
        return json_values.compose(value) + ("\n" if self.format == "jsonl" else "")


class JsonLines(JsonTable):
    format = "jsonl"

    def _runs(self, bad: BadRows, start: Position | None) -> Iterator[Run]:
        for block in self.lines.blocks(bad, start or START):
            yield list(parsed_lines(self.lines, block, bad, json_values.VERBATIM)), block.position


def parsed_lines(
    lines: Lines, block: Block, bad: BadRows, decoder: json.JSONDecoder
) -> Iterator[Record]:
    for number, line in enumerate(block.data.split(b"\n"), block.position.line):
        if not line.strip():
            continue
        try:
            text = line.decode()
            yield Record(number, json_values.parse(text, decoder), text + "\n")
        except UnicodeDecodeError:
            bad.report(lines.place(number), lines.undecodable)
        except RowError as error:
            bad.report(lines.place(number), error)


class JsonDocument(JsonTable):
    """A list is read record by record. An object that wraps the records is read whole."""

    format = "json"

    def _runs(self, bad: BadRows, start: Position | None) -> Iterator[Run]:
        scanner = _Scanner(self.lines)
        run: list[Record] = []
        size = 0
        try:
            for record in scanner.records():
                if _SURROGATE.search(record.text):
                    bad.report(self.place(record.line), self.lines.undecodable)
                    continue
                run.append(record)
                size += len(record.text)
                if len(run) == _RUN_RECORDS or size > _RUN_CHARACTERS:
                    yield run, None
                    run, size = [], 0
        except BrokenStream as error:
            bad.report(self.place(scanner.line), error)
        except RowError as error:  # there is no telling where the next record starts
            raise InputError(f"{self.place(scanner.line)}: {error}") from None
        yield run, None


class _Scanner:
    """Takes JSON values off the front of a stream."""

    def __init__(self, lines: Lines) -> None:
        self.line = 1
        self._settings = lines.settings
        self._pieces = codecs.iterdecode(lines.pieces(), "utf-8", "surrogateescape")
        self._text = ""
        self._at = 0

    def records(self) -> Iterator[Record]:
        while character := self._peek():
            if character == "[":
                yield from self._elements()
                continue
            record = self._value()
            rows = _unwrapped(record.value)
            if rows is None:
                yield record
            else:
                yield from (Record(record.line, row, json_values.compose(row)) for row in rows)

    def _elements(self) -> Iterator[Record]:
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != "]":
                raise RowError("the JSON is broken or cut off (expecting ',' or ']')")
        self._at += 1

    def _peek(self) -> str:
        """The next character that is not white space. Empty at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Record:
        while True:
            try:
                value, end = json_values.VERBATIM.raw_decode(self._text, self._at)
            except RecursionError:
                raise RowError(json_values.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                unfinished = "Unterminated" in error.msg or error.pos + 16 > len(self._text)
                if unfinished and self._extend():
                    continue
                self._advance(error.pos)
                raise RowError(json_values.broken(error)) from None
            if end < len(self._text) or not self._extend():  # a number may go on
                break
        record = Record(self.line, value, self._text[self._at : end])
        json_values.check_depth(record.text)
        self._advance(end)
        return record

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times."""
        unread = len(self._text) - self._at
        limit = self._settings.max_record_bytes
        if unread > limit:
            raise RowError(self._settings.too_long)
        more: list[str] = []
        for piece in self._pieces:
            more.append(piece)
            if sum(map(len, more)) > min(unread, limit - unread):
                break
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)


def _unwrapped(document: Any) -> list[Any] | None:
    """The records in `{"data": [...]}` or in a table stored by column. None for a lone record."""
    if not isinstance(document, dict):
        return None
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names, rows = list(map(str, document["columns"])), document["data"]
        if all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [dict(zip(names, row, strict=True)) for row in rows]
    if len(values) > 1 and all(
        isinstance(v, dict) and v.keys() == values[0].keys() for v in values
    ):
        if all(key.isdecimal() for key in values[0]):
            values = [[column[key] for key in values[0]] for column in values]
        else:
            return values
    if len(values) > 1 and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        if not all(isinstance(cell, json_values.Number) for cell in itertools.chain(*values)):
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
        return None
    if "candidates" in document or usual_pair(list(document)):
        return None
    lists = [v for key, v in document.items() if key != "messages" and _holds_records(v)]
    return lists[0] if len(lists) == 1 else None


def _holds_records(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    return isinstance(first, list) or (
        isinstance(first, dict) and not {"role", "from"} & set(first)
    )


def is_one_record(line: bytes) -> bool:
    """Whether a file's only line is a record of JSON Lines rather than a whole document."""
    try:
        value = json_values.parse(line.decode("utf-8", "replace"))
    except RowError:
        return False
    if isinstance(value, list):
        return len(value) == 2 and all(isinstance(cell, str) for cell in value)
    return _unwrapped(value) is None


def is_prose(line: bytes) -> bool:
    """Whether a line that starts like JSON stops being JSON before its end."""
    text = line[:4096].decode("utf-8", "replace").rstrip()
    try:
        json_values.VERBATIM.decode(text)
    except json.JSONDecodeError as error:
        return "Unterminated" not in error.msg and error.pos < min(len(text), 2048)
    except RecursionError:
        pass
    return False
