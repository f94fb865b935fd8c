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

from phsic_streaming.utf8 import as_texts, joined_bytes
from phsic_torch.errors import InputError
from phsic_torch.io import turns
from phsic_torch.io.names import has_role, rank, usual_pair
from phsic_torch.io.options import BadRows, ReadChoices, RowError, counted, log
from phsic_torch.io.sources import BrokenStream, LineReader, Pipe, Source, Text
from phsic_torch.io.turns import JSON, TOO_DEEP, Number, is_message, parse, utf8

Cells = Any  # one entry a record: an Arrow array, or NumPy rows
Keys = list[str] | None  # the fields that are needed, or None for all
Start = tuple[Any, int]  # a chunk's position, and the place of its first record

SAMPLE_RECORDS = 200
_CHUNK_BYTES = 2**22
_JSON_START = re.compile(rb'\{\s*["}]|\[\s*(\{\s*"|\[\s*["\[\d-]|"[^"\t\n]*"\s*[,\]])')
_VALUE = re.compile(r"[^\s,]")


@dataclass
class Chunk:
    """Some records of a file."""

    numbers: Any  # of each one's line or row, for messages
    raw: Any  # as the file has them: Arrow strings of UTF-8, Arrow rows or NumPy rows
    content: list[Any] | dict[str, Cells]  # as Python values, or by column
    position: Any = None  # where reading can start, to get this chunk first
    is_bad: Any = None  # marks bad lines, which stay so that aligned files keep in step
    first: int = 0  # the place of its first record in the file, from 0

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, key: Any) -> Cells:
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
    columns: object = None  # what files of this format must share, beside their names
    unit = "line"  # what record numbers count
    names: list[str] | None = None  # of the columns, if the file has a header
    text: Text | None = None
    preamble = b""  # what stands before the first record

    def __init__(self, source: Source, choices: ReadChoices) -> None:
        self.source, self.choices, self.name = source, choices, source.name
        self.sides: list[Any] = [self]  # the files that hold the records

    @abstractmethod
    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        """From a chunk's position, or from the start."""

    def chunks(self, bad: BadRows, start: Start = (None, 0), keys: Keys = None) -> Iterator[Chunk]:
        position, first = start
        for chunk in self._read(bad, position, keys):
            chunk.first, first = first, first + len(chunk)
            yield chunk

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

    def tell_guesses(self) -> None:
        """Each is logged once, however many files of a set it holds for."""
        for source in (side.source for side in self.sides):
            if new := [g for g in dict.fromkeys(source.guesses) if g not in self.choices.told]:
                self.choices.told.update(new)
                log.warning("%s: %s", source.name, "; ".join(new))

    @property
    def is_named(self) -> bool:
        return self.names is not None

    @property
    def layout(self) -> object:
        """What files must share for their records to go into one."""
        return self.format, self.names, self.columns, self.text and (self.text.encoding or "utf-8")

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def place_of(self, record: int, chunk: Chunk | None) -> str:
        """That of a record counted from 0, by its line if its chunk is at hand."""
        if chunk is None:
            return f"{self.name}, record {record + 1}"
        return self.place(chunk.numbers[record - chunk.first])


class TextTable(RecordTable):
    text: Text

    def __init__(self, text: Text, format: str) -> None:
        super().__init__(text.source, text.choices)
        self.text, self.format = text, format

    def _lines(self, bad: BadRows, position: Any) -> LineReader:
        first = len(self.preamble), self.preamble.count(b"\n") + 1
        return LineReader(self.text, bad, position or first)


class PlainText(TextTable):
    """Each line is a record of one field, which is `name`d if the lines are more than texts."""

    def __init__(self, text: Text, name: str | None = None) -> None:
        super().__init__(text, "text")
        self.names = [name] if name else None
        if text.head and not name:  # any text will do, and the first may be very long
            self.sample = [{"1": ""}]
        if text.choices.header:
            self.preamble = io.BytesIO(LineReader(text, BadRows(skip=True)).read()).readline()

    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        for (offset, first), data in self._lines(bad, position):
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
            yield Chunk(np.arange(len(raw)) + first, raw, content, (offset, first), is_bad)


class JsonTable(TextTable):
    """`jsonl` or `json`. A list is streamed; an object that wraps the records is read whole."""

    @property
    def is_named(self) -> bool:
        return bool(self.sample) and isinstance(self.sample[0], dict)

    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        if self.format == "json":
            yield from self._document(bad)
            return
        for start, data in self._lines(bad, position):
            yield _json_chunk(list(self.lines(data, start[1], bad, JSON)), start)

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
        """The elements of a list, or whole values. `json` cuts each off the front of the text."""
        pieces = codecs.iterdecode(self.text.pieces(), "utf-8", "surrogateescape")
        text, line, in_list, piece = "", 1, False, " "
        while piece:
            if len(text) > self.choices.max_record_bytes:
                raise InputError(f"{self.place(line)}: {self.choices.too_long}")
            # Doubled, so that a long value is parsed only a few times.
            wanted = min(2 * len(text), self.choices.max_record_bytes)
            try:
                while len(text) <= wanted and (piece := next(pieces, "")):
                    text += piece
            except BrokenStream as error:
                return bad.report(self.place(line), error)
            at, found = 0, []
            while start := _VALUE.search(text, at):
                line, at = line + text.count("\n", at, start.start()), start.start()
                if text[at] == ("]" if in_list else "["):
                    at, in_list = at + 1, not in_list
                    continue
                try:
                    value, end = JSON.raw_decode(text, at)
                    if piece and end == len(text) and isinstance(value, Number):
                        break
                    turns.checked_depth(value, written := text[at:end])
                    raw, rows = written.encode(), None if in_list else _unwrapped(value)
                    found += [(line, compose(row).encode(), row) for row in rows or ()]
                    found += [(line, raw, value)] if rows is None else []
                except UnicodeEncodeError:
                    bad.report(self.place(line), self.text.undecodable)
                except (RecursionError, RowError):
                    raise InputError(f"{self.place(line)}: {TOO_DEEP}") from None
                except json.JSONDecodeError as error:
                    if piece and ("Unterminated" in error.msg or error.pos + 16 > len(text)):
                        break  # the rest has yet to be read
                    line += text.count("\n", at, error.pos)  # the next record cannot be found
                    raise InputError(f"{self.place(line)}: {turns.broken(error)}") from None
                line, at = line + text.count("\n", at, end), end
            text = text[at:]
            yield _json_chunk(found, None)
        if in_list:
            raise InputError(f"{self.place(line)}: the JSON is cut off (expecting ']')")


def _json_chunk(found: list[tuple[int, bytes, Any]], position: Any) -> Chunk:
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
    is_lone = any(has_role(k, "children", "candidates", "nested", "text", "y") for k in document)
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
    is_line = rest or (named == "jsonl" and '"data"' not in line) or _unwrapped(value) is None
    return "jsonl" if is_line else "json"


def compose(value: Any) -> str:
    """The JSON text of a record, with its numbers as they were written."""
    if isinstance(value, Number | float) and str(value) in ("nan", "inf", "-inf"):
        return "null"
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{compose(k)}: {compose(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(compose, value)) + "]"
    text = json.dumps(value, ensure_ascii=False, default=str)
    # Half of a surrogate pair has no UTF-8 form, so it goes back to being an escape.
    return text.encode("utf-8", "backslashreplace").decode()


def cell_text(value: Any) -> str | None:
    """A value as a table's cell holds it. None is a gap."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return utf8(compose(value) if isinstance(value, list | dict | bool) else str(value)).decode()


def by_name(record: Any) -> dict[str, Any]:
    """A record's fields. Those of a list are numbered from 1."""
    cells = record if isinstance(record, list) else [record]
    return record if isinstance(record, dict) else {str(n): v for n, v in enumerate(cells, 1)}


class ParquetTable(RecordTable):
    """A position is a row group, and the number of its first row."""

    format = "parquet"
    unit = "row"

    def __init__(self, source: Source, choices: ReadChoices) -> None:
        super().__init__(source, choices)
        with self._open() as file:
            self.schema = file.schema_arrow
        self.names, self.columns = self.schema.names, self.schema.remove_metadata()

    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        first_group, number = position or (0, 1)
        with self._open() as file:
            for group in range(first_group, file.num_row_groups):
                position = group, number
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
        self.columns = self.dtype, self.shape[1:]
        if self.dtype.kind not in "fiub" or not 1 <= array.ndim <= 3:
            found = f"{self.dtype} of shape {self.shape}"
            raise InputError(f"{source.name} holds {found}. Save numbers of shape (n, d)")

    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        if not math.prod(self.shape):
            return
        is_wide = self.dtype.itemsize > (4 if self.dtype.kind == "f" else 2)
        step = max(_CHUNK_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize), 1)
        for first in range(position[0] if position else 0, self.shape[0], step):
            # Mapped afresh, or the whole file would end up resident.
            rows = np.array(self._mapped()[first : first + step], order="C")
            sides = rows.reshape(len(rows), rows.shape[1] if rows.ndim == 3 else 1, -1)
            content = {
                str(side + 1): np.ascontiguousarray(sides[:, side], "f8" if is_wide else "f4")
                for side in range(sides.shape[1])
            }
            numbers, is_bad = np.arange(len(rows)) + first + 1, np.zeros(len(rows), dtype=bool)
            yield Chunk(numbers, rows, content, (first, first + 1), is_bad)

    def _mapped(self) -> Any:
        path = self.source.plain_file()
        try:
            with warnings.catch_warnings(action="ignore"):
                return np.lib.format.open_memmap(path, mode="r")
        except (ValueError, TypeError, SyntaxError, LookupError, tokenize.TokenError):
            problem = "is cut off, holds objects or is not a .npy file"
            raise InputError(f"{self.source.name} {problem}. Save numbers with np.save") from None


class Aligned(RecordTable):
    """Two files of lines or vectors, side by side."""

    def __init__(self, sides: list[RecordTable]) -> None:
        super().__init__(sides[0].source, sides[0].choices)
        self.sides, self.format, self.unit = sides, sides[0].format, sides[0].unit
        self.name = " and ".join(side.name for side in sides)
        self.sample = [{"1": "", "2": ""}] * any(side.sample for side in sides)
        if odd := [side.name for side in sides if side.sample and len(side.sample[0]) > 1]:
            raise InputError(f"{odd[0]} holds several vectors a row. Save it in shape (n, d)")
        if not any(isinstance(side.source, Pipe) for side in sides):
            # A quick pass now, so that a mismatch is not found after hours of encoding.
            bad = BadRows(self.choices.skip_bad_rows)
            self._check_lengths([sum(map(len, side.chunks(bad))) for side in sides])

    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        starts = zip(self.sides, position or (None, None), strict=True)
        lefts, rights = (side.chunks(bad, (start, 0)) for side, start in starts)
        left, right, done = next(lefts, None), next(rights, None), 0
        while left and right:
            size = min(len(left), len(right))
            content = {"1": left.content["1"][:size], "2": right.content["1"][:size]}
            is_bad = left.is_bad[:size] | right.is_bad[:size]
            yield Chunk(left.numbers[:size], None, content, (left.position, right.position), is_bad)
            done += size
            left = _after(left, size) or next(lefts, None)
            right = _after(right, size) or next(rights, None)
        rests = ((left, lefts), (right, rights))
        self._check_lengths([done + len(held or ()) + sum(map(len, rest)) for held, rest in rests])

    def _check_lengths(self, lengths: list[int]) -> None:
        if lengths[0] != lengths[1]:
            both = zip(self.sides, lengths, strict=True)
            x, y = (f"{side.name} has {counted(length, side.unit)}" for side, length in both)
            raise InputError(f"{x} but {y}. Aligned files need one line for each pair")


def _after(chunk: Any, count: int) -> Chunk:
    """What follows the first lines or vectors of a chunk."""
    passed = count if isinstance(chunk.raw, np.ndarray) else len(joined_bytes(chunk.raw[:count]))
    position = chunk.position[0] + passed, chunk.position[1] + count
    content = {"1": chunk.content["1"][count:]}
    return Chunk(chunk.numbers[count:], chunk.raw[count:], content, position, chunk.is_bad[count:])


# Arrow's own constructors would import pandas, so these work on buffers.


def cut_at(data: bytes, ends: Any) -> Cells:
    """The stretches of `data` up to each of `ends`, as Arrow strings."""
    return as_texts(data, np.append(0, ends).astype(np.int64))


def strings(values: Sequence[bytes]) -> Cells:
    return cut_at(b"".join(values), np.fromiter(map(len, values), np.int64, len(values)).cumsum())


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
