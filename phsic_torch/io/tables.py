"""A file as numbered records, in chunks: lines of text, JSON, Parquet and `.npy`."""

import codecs
import contextlib
import functools
import io
import json
import math
import re
import tokenize
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from phsic_torch.errors import InputError
from phsic_torch.io.names import rank, usual_pair
from phsic_torch.io.options import BadRows, ReadChoices, RowError
from phsic_torch.io.sources import (
    START,
    BrokenStream,
    LineReader,
    Position,
    Source,
    Text,
    first_piece,
)
from phsic_torch.io.turns import JSON, TOO_DEEP, Number, broken, checked_depth, is_message, parse

Cells = Any  # one entry a record: an Arrow array, or NumPy rows

SAMPLE_RECORDS = 200
_CHUNK_BYTES = 2**22
_FOREIGN = {
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"%PDF-\d": "a PDF document. Save its text",
    rb"SQLite format 3\0": "a database. Export the table as CSV",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    rb"\x80[\x02-\x05]": "a pickle, which is never opened. Save the data as Parquet",
    rb'(?s).{8}\{"__metadata__"': (
        "a saved model, not data. Check the order of the arguments, or give a count to `resume=`"
    ),
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_JSON_START = re.compile(rb'\{\s*["}]|\[\s*(\{\s*"|\[\s*["\[\d-]|"[^"\t\n]*"\s*[,\]])')
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def refuse_foreign(source: Source) -> None:
    head = first_piece(source.pieces())
    for magic, description in _FOREIGN.items():
        if re.match(magic, head):
            raise InputError(f"{source.name} is {description}")


@dataclass
class Chunk:
    """Some records of a file."""

    numbers: Any  # of each one's line or row, for messages
    raw: Any  # as the file has them: Arrow strings of UTF-8, Arrow rows or NumPy rows
    content: list[Any] | dict[str, Cells]  # as Python values, or by column
    position: Position | None = None  # where reading can start, to get this chunk first
    is_bad: Any = None  # marks bad lines, which stay until an aligned file can drop them too

    def column(self, key: Any) -> Cells | None:
        """None unless every record has the field, as a cell or as a sound text."""
        if isinstance(self.content, dict):
            return self.content[key]
        with contextlib.suppress(LookupError, TypeError, UnicodeError):
            return strings([str.encode(dict.__getitem__(record, key)) for record in self.content])
        return None

    def records(self) -> list[Any]:
        if isinstance(self.content, list):
            return self.content
        rows = zip(*(column.tolist() for column in self.content.values()), strict=True)
        return [dict(zip(self.content, row, strict=True)) for row in rows]


class RecordTable(ABC):
    """One file in one format."""

    format: str
    unit = "line"  # what record numbers count
    names: list[str] | None = None  # of the columns, if the file has a header
    text: Text | None = None
    preamble = b""  # what stands before the first record

    def __init__(self, source: Source, choices: ReadChoices) -> None:
        self.source, self.choices = source, choices
        self.guesses: list[str] = []  # may grow while the file is read

    @abstractmethod
    def chunks(
        self, bad: BadRows, start: Position | None = None, keys: list[str] | None = None
    ) -> Iterator[Chunk]:
        """The records from a chunk's position on. Fields other than `keys` may be left out."""

    @functools.cached_property
    def sample(self) -> list[Any]:
        """The first records, by which the shape is told."""
        records: list[Any] = []
        for count, chunk in enumerate(self.chunks(BadRows(self.choices.skip_bad_rows))):
            if isinstance(chunk.content, dict):
                chunk.content = {k: cells[:SAMPLE_RECORDS] for k, cells in chunk.content.items()}
            records += chunk.records()
            if records and (len(records) >= SAMPLE_RECORDS or self.source.stalled or count > 2):
                break
        return records[:SAMPLE_RECORDS]

    @property
    def is_named(self) -> bool:
        return self.names is not None

    @property
    def layout(self) -> object:
        """What files must share for their records to go into one."""
        return self.format, self.names, self.text and (self.text.encoding or "utf-8")

    def place(self, number: int) -> str:
        return f"{self.source.name}, {self.unit} {number}"


class TextTable(RecordTable):
    text: Text

    def __init__(self, text: Text, format: str) -> None:
        super().__init__(text.source, text.choices)
        self.text, self.format, self.guesses = text, format, text.guesses


class PlainText(TextTable):
    """Each line is a record of one field, which is `name`d if the lines are more than texts."""

    def __init__(self, text: Text, name: str | None = None) -> None:
        super().__init__(text, "text")
        self.names = [name] if name else None
        if text.head and not name:  # any text will do, and the first may be very long
            self.sample = [{"1": ""}]
        if text.choices.header:
            self.preamble = io.BytesIO(LineReader(text, BadRows(skip=True)).read()).readline()

    def chunks(
        self, bad: BadRows, start: Position | None = None, keys: list[str] | None = None
    ) -> Iterator[Chunk]:
        lines = LineReader(self.text, bad, start or START)
        if self.preamble and start is None:
            lines.unread(lines.read()[len(self.preamble) :])
        for data, first, position in lines:
            raw = cut_at(data, ends := line_ends(data))
            is_bad = np.zeros(len(raw), dtype=bool)
            if not is_utf8(data):
                is_bad = np.array([not is_utf8(line) for line in io.BytesIO(data)])
                for row in np.flatnonzero(is_bad).tolist():
                    bad.report(self.place(first + row), self.text.undecodable)
            if b"\r" in data or is_bad.any():
                data = data.decode("utf-8", "replace").encode().replace(b"\r\n", b"\n")
                ends = line_ends(data)
            texts = cut_at(data.replace(b"\n", b""), ends - np.arange(1, len(raw) + 1))
            content = {(self.names or ["1"])[0]: texts}
            yield Chunk(np.arange(len(raw)) + first, raw, content, position, is_bad)


class JsonTable(TextTable):
    """`jsonl` or `json`. A list is streamed; an object that wraps the records is read whole."""

    @property
    def is_named(self) -> bool:
        return bool(self.sample) and isinstance(self.sample[0], dict)

    def chunks(
        self, bad: BadRows, start: Position | None = None, keys: list[str] | None = None
    ) -> Iterator[Chunk]:
        if self.format == "json":
            yield from self._document(bad)
            return
        for data, first, position in LineReader(self.text, bad, start or START):
            yield _json_chunk(list(self.lines(data, first, bad, JSON)), position)

    def lines(
        self, data: bytes, first: int, bad: BadRows, decoder: json.JSONDecoder
    ) -> Iterator[tuple[int, bytes, Any]]:
        for number, line in enumerate(io.BytesIO(data), first):
            try:
                if not line.isspace():
                    yield number, line, parse(line.decode(), decoder)
            except UnicodeDecodeError:
                bad.report(self.place(number), self.text.undecodable)
            except RowError as error:
                bad.report(self.place(number), error)

    def _document(self, bad: BadRows) -> Iterator[Chunk]:
        """The elements of a list, or whole values. Each is cut off the front of the text."""
        pieces = codecs.iterdecode(self.text.pieces(), "utf-8", "surrogateescape")
        text, line, in_list, has_ended = "", 1, False, False
        while not has_ended:
            if len(text) > self.choices.max_record_bytes:
                raise InputError(f"{self.place(line)}: {self.choices.too_long}")
            # Doubled, so that a long value is parsed only a few times.
            wanted = min(2 * len(text), self.choices.max_record_bytes)
            try:
                while not has_ended and len(text) <= wanted:
                    text += (piece := next(pieces, ""))
                    has_ended = not piece
            except BrokenStream as error:
                return bad.report(self.place(line), error)
            at, found = 0, []
            while (start := _after_gap(text, at)) < len(text):
                line, at = line + text.count("\n", at, start), start
                if text[at] == ("]" if in_list else "["):
                    at, in_list = at + 1, not in_list
                    continue
                try:
                    value, end = JSON.raw_decode(text, at)
                    if end == len(text) and isinstance(value, Number) and not has_ended:
                        break
                    checked_depth(value, written := text[at:end])
                    rows = None if in_list else _unwrapped(value)
                    raw = written.encode()
                    if rows is None:
                        found.append((line, raw, value))
                    found += [(line, compose(row).encode(), row) for row in rows or ()]
                except UnicodeEncodeError:
                    bad.report(self.place(line), self.text.undecodable)
                except (RecursionError, RowError):
                    raise InputError(f"{self.place(line)}: {TOO_DEEP}") from None
                except json.JSONDecodeError as error:
                    is_cut = "Unterminated" in error.msg or error.pos + 16 > len(text)
                    if is_cut and not has_ended:
                        break
                    line += text.count("\n", at, error.pos)  # the next record cannot be found
                    raise InputError(f"{self.place(line)}: {broken(error)}") from None
                line, at = line + text.count("\n", at, end), end
            text = text[at:]
            yield _json_chunk(found, None)
        if in_list:
            raise InputError(f"{self.place(line)}: the JSON is cut off (expecting ']')")


def _after_gap(text: str, at: int) -> int:
    return gap.end() if (gap := _BETWEEN_VALUES.match(text, at)) else at


def _json_chunk(found: list[tuple[int, bytes, Any]], position: Position | None) -> Chunk:
    numbers, raw, values = zip(*found, strict=True) if found else ((), (), ())
    return Chunk(numbers, strings(raw), list(values), position)


def _unwrapped(document: Any) -> list[Any] | None:
    """The records in `{"data": [...]}` or in a table stored by column. None for a lone record."""
    if not isinstance(document, dict) or not document:
        return None
    values = list(document.values())
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and _holds_records(rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in document["data"]]
    firsts = (v[0] if isinstance(v, list) and v else v for k, v in document.items() if k != "data")
    chats = [value for key, value in document.items() if rank("chat", key)]
    if len(chats) == 1 and _holds_records(chats[0]) and isinstance(chats[0][0], dict):
        is_set = any(rank("chat", k) and isinstance(v, list) for k, v in chats[0][0].items())
        return chats[0] if is_set else None  # such as conversations, each with its messages
    if any(map(is_message, firsts)) or (chats and not usual_pair(list(document))):
        return None
    are_alike = all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values)
    if len(values) > 1 and are_alike:
        if not all(key.isdecimal() for key in values[0]):
            return values
        values = [[column[key] for key in values[0]] for column in values]
    if len(values) > 1 and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        are_vectors = all(isinstance(cell, Number) for column in values for cell in column)
        rows = [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
        return None if are_vectors else rows
    roles = ("children", "candidates", "nested", "text", "y")
    is_lone = any(rank(role, key) for role in roles for key in document)
    lists = list(filter(_holds_records, values))
    return lists[0] if len(lists) == 1 and not is_lone else None


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(v) in (list, dict) for v in value)


def json_kind(text: Text, named: str | None) -> str | None:
    """`json`, `jsonl` or None, for a file whose name or caller suggests the format `named`."""
    if text.choices.format or named in ("tsv", "csv"):
        return named if named in ("json", "jsonl") else None
    first, _, rest = text.head.strip().partition(b"\n")
    if not named and not _JSON_START.match(text.head.lstrip()):
        return None
    line = first.decode("utf-8", "replace").strip()
    try:
        value = JSON.decode(line)
    except RecursionError:
        return named or "jsonl"
    except json.JSONDecodeError as error:
        is_unfinished = "Unterminated" in error.msg or error.pos >= min(len(line), 2048)
        if not named and ("\t" in line or (text.source.suffix and not is_unfinished)):
            return None  # prose that starts like JSON
        is_record = not line.startswith("[") and line != "{"
        return "jsonl" if is_record and (named == "jsonl" or rest.startswith(b'{"')) else "json"
    if isinstance(value, list) and not rest:
        return "jsonl" if list(map(type, value)) == [str, str] else "json"
    is_record = (
        bool(rest) or (named == "jsonl" and '"data"' not in line) or _unwrapped(value) is None
    )
    return "jsonl" if is_record else "json"


def compose(value: Any) -> str:
    """The JSON text of a record, with its numbers as they were written."""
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


class ParquetTable(RecordTable):
    """A position is a row group, and the number of its first row."""

    format = "parquet"
    unit = "row"

    def __init__(self, source: Source, choices: ReadChoices) -> None:
        super().__init__(source, choices)
        with self._open() as file:
            self.schema = file.schema_arrow
        self.names = self.schema.names

    @property
    def layout(self) -> object:
        return self.schema.remove_metadata()

    def chunks(
        self, bad: BadRows, start: Position | None = None, keys: list[str] | None = None
    ) -> Iterator[Chunk]:
        first_group, number = start or START
        with self._open() as file:
            for group in range(first_group, file.num_row_groups):
                position: Position | None = (group, number)
                for batch in file.iter_batches(4096, [group], keys, use_threads=False):
                    batch.validate(full=True)
                    # Python has no value for some times, such as nanoseconds.
                    columns = {
                        name: cells.cast(pa.string()) if pa.types.is_temporal(cells.type) else cells
                        for name, cells in zip(batch.schema.names, batch.columns, strict=True)
                    }
                    yield Chunk(np.arange(len(batch)) + number, batch, columns, position)
                    number, position = number + len(batch), None

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow.parquet as pq

        path = self.source.plain_file()
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            problem = " ".join(str(error).split())[:200]
            name = self.source.name
            raise InputError(f"{name} is cut off, damaged or not Parquet ({problem})") from None


class NpyTable(RecordTable):
    """Shape (n,) or (n, d) is one side. Shape (n, 2, d) is both."""

    format = "npy"
    unit = "row"

    def __init__(self, source: Source, choices: ReadChoices) -> None:
        super().__init__(source, choices)
        array = self._mapped()
        self.dtype, self.shape = array.dtype, array.shape
        if self.dtype.kind not in "fiub" or not 1 <= array.ndim <= 3:
            found = f"{self.dtype} of shape {self.shape}"
            raise InputError(f"{source.name} holds {found}. Save numbers of shape (n, d)")

    @property
    def layout(self) -> object:
        return self.dtype, self.shape[1:]

    def chunks(
        self, bad: BadRows, start: Position | None = None, keys: list[str] | None = None
    ) -> Iterator[Chunk]:
        if not math.prod(self.shape):
            return
        is_wide = self.dtype.itemsize > (4 if self.dtype.kind == "f" else 2)
        step = max(_CHUNK_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize), 1)
        for first in range((start or START)[0], self.shape[0], step):
            # Mapped afresh, or the whole file would end up resident.
            rows = np.array(self._mapped()[first : first + step], order="C")
            sides = rows.reshape(len(rows), rows.shape[1] if rows.ndim == 3 else 1, -1)
            content = {
                str(side + 1): np.ascontiguousarray(sides[:, side], "f8" if is_wide else "f4")
                for side in range(sides.shape[1])
            }
            yield Chunk(np.arange(len(rows)) + first + 1, rows, content, (first, first + 1))

    def _mapped(self) -> Any:
        path = self.source.plain_file()
        try:
            with warnings.catch_warnings(action="ignore"):
                return np.lib.format.open_memmap(path, mode="r")
        except (ValueError, TypeError, SyntaxError, LookupError, tokenize.TokenError):
            problem = "is cut off, holds objects or is not a .npy file"
            raise InputError(f"{self.source.name} {problem}. Save numbers with np.save") from None


# Arrow's own constructors would import pandas, so these work on buffers.


def cut_at(data: bytes, ends: Any) -> Cells:
    """The stretches of `data` up to each of `ends`, as Arrow strings."""
    offsets = np.concatenate([np.zeros(1, np.int64), ends], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(ends), buffers)


def strings(values: Sequence[bytes]) -> Cells:
    return cut_at(b"".join(values), np.fromiter(map(len, values), np.int64, len(values)).cumsum())


def joined(texts: Cells) -> bytes:
    """The bytes of all the strings, end to end."""
    if not len(texts):
        return b""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[[texts.offset, texts.offset + len(texts)]]
    return bytes(memoryview(data)[bounds[0] : bounds[1]])


def take(values: Any, rows: Any) -> Any:
    """The rows in a slice or at some indices."""
    if isinstance(values, np.ndarray) or isinstance(rows, slice):
        return values[rows]
    buffer = pa.py_buffer(np.ascontiguousarray(rows, dtype=np.int64))
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer]))


def line_ends(data: bytes) -> Any:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1


def is_utf8(data: bytes) -> bool:
    try:
        if not data.isascii():
            cut_at(data, [len(data)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
