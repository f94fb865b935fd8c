"""What every format offers: a preview of its fields, and its records in chunks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from phsic_torch.io.options import BadRows
from phsic_torch.io.sources import Source

Cells = Any  # one entry a record: Arrow large strings, numpy rows, or a list of Python values
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
FieldPath = tuple[str | int, ...]
Changes = dict[str | None, Any] | None  # new values of a record's fields; under None, of all of it

MAX_BATCH_TEXT_BYTES = 2**26
PREVIEW_ROWS = 200
_SCAN_BYTES = 2**20


class Position(NamedTuple):
    """The start of a line: its offset in the UTF-8 text, and its number."""

    offset: int = 0
    line: int = 1

    def after(self, data: bytes) -> "Position":
        feeds = sum(np.count_nonzero(part == ord("\n")) for _, part in _scanned(data))
        return Position(self.offset + len(data), self.line + int(feeds))  # beats bytes.count


START = Position()


@dataclass(frozen=True)
class Preview:
    """What fields are chosen by."""

    names: list[str] | None
    kinds: list[str]  # of each field in the first rows: "text", "number", "vector" or "empty"
    paths: list[FieldPath] = field(default_factory=list)  # where each field lies in a record
    rows: list[Any] = field(default_factory=list)  # the first records, as `objects` gives them

    @classmethod
    def flat(cls, names: list[str] | None, kinds: list[str], rows: list[list[str]]) -> "Preview":
        """Of a table of cells, whose records are keyed by name or else by number."""
        keys = list(names or [""] * len(kinds))
        seen = {""}
        for index, key in enumerate(keys):
            keys[index] = f"{key} {index + 1}".lstrip() if key in seen else key
            seen.add(key)
        records = [dict(zip(keys, row, strict=False)) for row in rows]
        return cls(names, kinds, [(key,) for key in keys], records)

    @functools.cached_property
    def top_names(self) -> list[str]:
        """The names of the fields that lie directly in a record."""
        return list(dict.fromkeys(str(path[0]) for path in self.paths if path))

    def top_name(self, index: int) -> str:
        return str(self.paths[index][0]) if self.paths and self.paths[index] else ""

    def top_values(self, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows if isinstance(row, dict)]

    def values(self, index: int) -> list[Any]:
        """A field in the first records. None where one lacks it."""
        values = self.rows
        for step in self.paths[index] if self.paths else ():
            values = [_child(value, step) for value in values]
        return values

    def holds_numbers(self, name: str) -> bool:
        return (name,) in self.paths and self.kinds[self.paths.index((name,))] in (
            "number",
            "vector",
        )


def _child(value: Any, step: str | int) -> Any:
    if isinstance(value, list):
        return value[step] if isinstance(step, int) and step < len(value) else None
    return value.get(step) if isinstance(value, dict) else None


@dataclass
class Chunk:
    """The chosen fields of some records, and on request the records as the file has them."""

    columns: list[Cells]
    numbers: Indices  # of each record's line or row, for messages
    records: list[Any]  # one entry a file: Arrow bytes, Arrow rows or numpy rows
    position: Position | None = None  # where reading can start, to get this chunk first
    skipped: Mask | None = None  # bad rows, left in place until both sides can drop them
    is_true: Mask | None = None  # where the pairs are labelled
    examples: NDArray[np.object_] | None = None  # the pairs that a record shape made

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Chunk":
        return Chunk(
            [column[rows] for column in self.columns],
            self.numbers[rows],
            [records[rows] for records in self.records],
            skipped=None if self.skipped is None else self.skipped[rows],
            is_true=None if self.is_true is None else self.is_true[rows],
            examples=None if self.examples is None else self.examples[rows],
        )

    def without(self, dropped: Mask | None) -> "Chunk":
        if dropped is None or not dropped.any():
            return self
        rows = np.flatnonzero(~dropped)
        chunk = self.derived([take(column, rows) for column in self.columns], rows)
        chunk.is_true = None if self.is_true is None else self.is_true[rows]
        chunk.examples = None if self.examples is None else self.examples[rows]
        return chunk

    def derived(self, columns: list[Cells], origins: Sequence[int] | Indices) -> "Chunk":
        """A chunk of these columns, whose rows come from the rows `origins` of this one."""
        rows = np.asarray(origins, dtype=np.intp)
        records = [take(records, rows) for records in self.records]
        return Chunk(columns, self.numbers[rows], records, self.position)


class FileTable(ABC):
    """One file as numbered records with fields."""

    format: str
    unit = "line"  # what record numbers count
    source: Source
    preview: Preview | None  # None where the file holds no record
    guesses: list[str]  # may grow while the file is read

    @abstractmethod
    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        """The fields at these indices of the preview, from a chunk's position or the start."""

    def place(self, number: int) -> str:
        return f"{self.source.name}, {self.unit} {number}"

    def objects(
        self, needed: list[str] | None, bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        """Chunks whose one column lists the records as Python values.

        A format may leave out the fields that are not `needed`.
        """
        if self.preview is None:
            return
        fields = list(range(len(self.preview.kinds)))
        names = self.preview.top_names or [str(field + 1) for field in fields]
        for chunk in self.chunks(fields, bad, start, records):
            chunk = chunk.without(chunk.skipped)
            rows = zip(*(column.tolist() for column in chunk.columns), strict=True)
            chunk.columns = [[dict(zip(names, row, strict=True)) for row in rows]]
            yield chunk

    def rewritten(self, objects: Chunk, origins: Indices, changes: list[Changes]) -> Any:
        """The records at `origins` of a chunk from `objects`, each with its changes made."""
        if not any(changes):
            return take(objects.records[0], origins)
        values, written = objects.columns[0], objects.records[0].to_pylist()
        both = zip(origins.tolist(), changes, strict=True)
        texts = (
            self.composed(changed(values[at], new)) if new else written[at] for at, new in both
        )
        return strings([text.encode("utf-8", "backslashreplace") for text in texts])

    def values(self, records: Any) -> list[Any]:
        """A chunk's `records` as lists or dicts of Python values, to write in another format."""
        raise NotImplementedError(f"the records of {self.format} have no other format")

    def composed(self, record: Any) -> str:
        """A record from `objects` as the file would have it."""
        raise NotImplementedError(f"the records of {self.format} cannot be rewritten")


def changed(record: Any, changes: Changes) -> Any:
    if not changes:
        return record
    if None in changes:
        return changes[None]
    return {**record, **{key: new for key, new in changes.items() if new or key in record}}


def take(values: Any, rows: Indices) -> Any:
    if isinstance(values, np.ndarray):
        return values[rows]
    # Built from the buffer because `pyarrow.array` would import pandas.
    buffer = pa.py_buffer(np.ascontiguousarray(rows, dtype=np.int64))
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer]))


def _scanned(data: bytes) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The bytes in stretches, so that comparing a very long line takes no memory of its size."""
    raw = np.frombuffer(data, np.uint8)
    return ((at, raw[at : at + _SCAN_BYTES]) for at in range(0, len(raw) or 1, _SCAN_BYTES))


def places_of(data: bytes, *marks: int) -> Indices:
    """The offsets of these bytes."""
    found = []
    for at, part in _scanned(data):
        hits = functools.reduce(np.logical_or, (part == mark for mark in marks))
        found.append(np.flatnonzero(hits) + at if at else np.flatnonzero(hits))
    return found[0] if len(found) == 1 else np.concatenate(found)


def is_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    try:
        _strings(data, np.array([0, len(data)], np.int64)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def spans(data: bytes, starts: Indices, ends: Indices) -> Cells:
    """The ascending stretches `data[start:end]` as strings. The caller has checked their UTF-8."""
    if len(starts) == 1:  # perhaps a very long one, which need not be copied
        return _strings(data, np.array([starts[0], ends[0]], np.int64))
    offsets = np.zeros(2 * len(starts) + 1, dtype=np.int64)
    offsets[1::2] = starts
    offsets[2::2] = ends
    return take(_strings(data, offsets), np.arange(1, len(offsets) - 1, 2))


def strings(values: Sequence[bytes]) -> Cells:
    offsets = np.zeros(len(values) + 1, dtype=np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=offsets[1:])
    return _strings(b"".join(values), offsets)


def _strings(data: bytes, offsets: NDArray[np.int64]) -> Cells:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def joined(texts: Cells) -> bytes:
    """The bytes of all the strings, end to end."""
    if not len(texts):
        return b""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[[texts.offset, texts.offset + len(texts)]]
    return bytes(memoryview(data)[bounds[0] : bounds[1]])


def concatenated(parts: Sequence[Cells]) -> Cells:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def rebatched(chunks: Iterable[list[Cells] | None], size: int) -> Iterator[list[Cells]]:
    """The columns in batches of `size` rows. None, or a great deal of text, ends a batch early."""
    held: list[list[Cells]] = []
    rows = text_bytes = 0
    for chunk in chunks:
        start = 0
        while chunk is not None and start < len(chunk[0]):
            part = [column[start : start + size - rows] for column in chunk]
            held.append(part)
            start += len(part[0])
            rows += len(part[0])
            if rows == size:
                yield _merged(held)
                held, rows, text_bytes = [], 0, 0
            else:
                text_bytes += sum(c.nbytes for c in part if not isinstance(c, np.ndarray))
        if held and (chunk is None or text_bytes > MAX_BATCH_TEXT_BYTES):
            yield _merged(held)
            held, rows, text_bytes = [], 0, 0
    if held:
        yield _merged(held)


def _merged(parts: list[list[Cells]]) -> list[Cells]:
    return [concatenated(column) for column in zip(*parts, strict=True)]
