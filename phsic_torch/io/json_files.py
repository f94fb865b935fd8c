"""JSON Lines, and JSON documents that hold a list of records.

Numbers stay as they were written, and nesting is bounded.
"""

import codecs
import contextlib
import io
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import PREVIEW_ROWS, START, Chunk, FileTable, Position, strings
from phsic_torch.io.fields import usual_pair
from phsic_torch.io.lines import HEAD_BYTES, LineRun, Lines
from phsic_torch.io.nested import TOO_DEEP, NestedFields, Number, check_depth
from phsic_torch.io.options import BadRows, RowError
from phsic_torch.io.sources import BrokenStream
from phsic_torch.io.turns import is_conversation, is_message

_RUN_RECORDS = 2048
_RUN_CHARACTERS = 2**20
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*(\{\s*"|\[\s*["\[\d-]|"[^"\t\n]*"\s*[,\]]))')

VERBATIM = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=Number, strict=False
)
NATIVE = json.JSONDecoder(strict=False)


def parse(text: str, decoder: json.JSONDecoder = VERBATIM) -> Any:
    check_depth(text)
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        column = min(error.pos, len(text.removesuffix("\n"))) + 1
        raise RowError(broken(error, column)) from None
    except ValueError:
        raise RowError("a JSON number has too many digits") from None


def broken(error: json.JSONDecodeError, column: int | None = None) -> str:
    where = f", column {column}" if column else ""
    return f"the JSON is broken ({error.msg.removesuffix(' at')}{where})"


def compose(value: Any) -> str:
    """The JSON text of what `parse` returned."""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{compose(k)}: {compose(v)}" for k, v in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(compose, value)) + "]"
    text = json.dumps(value, ensure_ascii=False, default=str)
    # Half of a surrogate pair has no UTF-8 form, so it goes back to being an escape.
    return text.encode("utf-8", "backslashreplace").decode()


class Record(NamedTuple):
    line: int
    value: Any
    text: str  # as the file has it


Run = tuple[list[Record], Position | None]


def parsed_lines(
    lines: Lines, block: LineRun, bad: BadRows, decoder: json.JSONDecoder
) -> Iterator[Record]:
    for number, line in enumerate(io.BytesIO(block.data), block.position.line):
        if line.isspace():
            continue
        try:
            text = line.decode()
            yield Record(number, parse(text, decoder), text)
        except UnicodeDecodeError:
            bad.report(lines.place(number), lines.undecodable)
        except RowError as error:
            bad.report(lines.place(number), error)


class JsonTable(FileTable):
    """`jsonl` or `json`. A list is streamed; an object that wraps the records is read whole."""

    def __init__(self, lines: Lines, format: str) -> None:
        self.lines = lines
        self.format = format
        self.source = lines.source
        self.guesses = lines.guesses
        chunks = self.objects(None, BadRows(lines.choices.skip_bad_rows), None, records=False)
        sample: list[Any] = next((c.columns[0][:PREVIEW_ROWS] for c in chunks if len(c)), [])
        self._fields = NestedFields(sample) if sample else None
        self.preview = self._fields.preview if self._fields else None
        self.keys = list(dict.fromkeys(k for row in sample if isinstance(row, dict) for k in row))

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for objects in self.objects(None, bad, start, records):
            if self._fields:
                yield self._fields.extract(objects, fields, bad, self.place)

    def objects(
        self, needed: list[str] | None, bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        runs = self._line_runs(bad, start) if self.format == "jsonl" else self._document_runs(bad)
        for run, position in runs:
            numbers = np.array([record.line for record in run], dtype=np.intp)
            kept = [strings([record.text.encode() for record in run])] if records else []
            values = [record.value for record in run]
            run.clear()  # or a long record's text would be held beside its value
            yield Chunk([values], numbers, kept, position)

    def values(self, records: Any) -> list[Any]:
        return list(map(parse, records.to_pylist()))

    def composed(self, record: Any) -> str:
        return compose(record) + ("\n" if self.format == "jsonl" else "")

    def _line_runs(self, bad: BadRows, start: Position | None) -> Iterator[Run]:
        for block in self.lines.blocks(bad, start or START):
            yield list(parsed_lines(self.lines, block, bad, VERBATIM)), block.position

    def _document_runs(self, bad: BadRows) -> Iterator[Run]:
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
        self._choices = lines.choices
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
                yield from (Record(record.line, row, compose(row)) for row in rows)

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
                value, end = VERBATIM.raw_decode(self._text, self._at)
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                unfinished = "Unterminated" in error.msg or error.pos + 16 > len(self._text)
                if unfinished and self._extend():
                    continue
                self._advance(error.pos)
                raise RowError(broken(error)) from None
            if end < len(self._text) or not self._extend():  # a number may go on
                break
        record = Record(self.line, value, self._text[self._at : end])
        check_depth(record.text)
        self._advance(end)
        return record

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times."""
        unread = len(self._text) - self._at
        limit = self._choices.max_record_bytes
        if unread > limit:
            raise RowError(self._choices.too_long)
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
    replies = [v for key, v in document.items() if key != "data"]
    if any(is_message(v) or (isinstance(v, list) and is_conversation(v)) for v in replies):
        return None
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
        if not all(isinstance(cell, Number) for cell in itertools.chain(*values)):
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


def _is_one_record(line: bytes) -> bool:
    """Whether a file's only line is a record of JSON Lines rather than a whole document."""
    try:
        value = parse(line.decode("utf-8", "replace"))
    except RowError:
        return False
    if isinstance(value, list):
        return len(value) == 2 and all(isinstance(cell, str) for cell in value)
    return _unwrapped(value) is None


def _is_prose(line: bytes) -> bool:
    """Whether a line that starts like JSON stops being JSON before its end."""
    text = line[:4096].decode("utf-8", "replace").rstrip()
    try:
        VERBATIM.decode(text)
    except json.JSONDecodeError as error:
        return "Unterminated" not in error.msg and error.pos < min(len(text), 2048)
    except RecursionError:
        pass
    return False


def json_kind(lines: Lines, named: str | None) -> str | None:
    """`json`, `jsonl` or None, for a file whose name or caller suggests the format `named`."""
    if lines.choices.format or named in ("tsv", "csv"):
        return named if named in ("json", "jsonl") else None
    text = b""
    with contextlib.suppress(BrokenStream):
        text = next(lines.pieces(), b"").strip()
    if not named and not _JSON_START.match(text):
        return None
    first, _, rest = text.partition(b"\n")
    if not named and lines.source.suffix and _is_prose(first):
        return None
    if not rest:
        if len(first) < HEAD_BYTES and _is_one_record(first):
            return "jsonl"
        if named == "jsonl" and first.startswith(b"{"):
            return "jsonl"
        return "json" if named or b"\t" not in first else None
    if _parses(first):
        return "jsonl"
    if not named and b"\t" in first.strip():
        return None
    # A broken first line of JSON Lines, or the opening of a document?
    opens_document = first.strip() == b"{" or first.startswith(b"[")
    if not opens_document and (named == "jsonl" or _parses(rest.partition(b"\n")[0])):
        return "jsonl"
    return "json"


def _parses(line: bytes) -> bool:
    try:
        parse(line.decode("utf-8", "replace"))
    except RowError:
        return False
    return True
