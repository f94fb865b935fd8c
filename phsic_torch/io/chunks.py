"""What every format offers: a preview of its fields, and its records in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from phsic_torch.io.options import BadRows
from phsic_torch.io.sources import Source

Cells = Any  # one entry a record: Arrow large strings, numpy rows, or a list of Python values
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

MAX_BATCH_TEXT_BYTES = 2**26
PREVIEW_ROWS = 200


class Position(NamedTuple):
    """The start of a line: its offset in the UTF-8 text, and its number."""

    offset: int = 0
    line: int = 1

    def after(self, data: bytes) -> "Position":
        feeds = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))  # beats bytes.count
        return Position(self.offset + len(data), self.line + int(feeds))


START = Position()


@dataclass(frozen=True)
class Preview:
    """What fields are chosen by."""

    names: list[str] | None
    kinds: list[str]  # of each field in the first rows: "text", "number", "vector" or "empty"
    lists: tuple[str, ...] = ()  # the names of the fields that hold lists


@dataclass
class Chunk:
    """The chosen fields of some records, and on request the records as the file has them."""

    columns: list[Cells]
    numbers: Indices  # of each record's line or row, for messages
    records: list[Any]  # one entry a file: Arrow bytes, Arrow rows or numpy rows
    position: Position | None = None  # where reading can start, to get this chunk first
    skipped: Mask | None = None  # bad rows, left in place until both sides can drop them

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Chunk":
        return Chunk(
            [column[rows] for column in self.columns],
            self.numbers[rows],
            [records[rows] for records in self.records],
            skipped=None if self.skipped is None else self.skipped[rows],
        )

    def without(self, dropped: Mask | None) -> "Chunk":
        if dropped is None or not dropped.any():
            return self
        rows = np.flatnonzero(~dropped)
        return self.derived([take(column, rows) for column in self.columns], rows)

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
        names = self.preview.names or [str(field + 1) for field in fields]
        for chunk in self.chunks(fields, bad, start, records):
            rows = zip(*(column.tolist() for column in chunk.columns), strict=True)
            chunk.columns = [[dict(zip(names, row, strict=True)) for row in rows]]
            yield chunk

    def replaced(self, records: Any, values: list[Any]) -> Any:
        """A chunk's `records`, with each value that is not None written in place of its own."""
        raise NotImplementedError(f"the records of {self.format} cannot be rewritten")


def take(values: Any, rows: Indices) -> Any:
    if isinstance(values, np.ndarray):
        return values[rows]
    # Built from the buffer because `pyarrow.array` would import pandas.
    buffer = pa.py_buffer(np.ascontiguousarray(rows, dtype=np.int64))
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer]))


def spans(data: bytes, starts: Indices, ends: Indices) -> Cells:
    """The ascending stretches `data[start:end]` as strings. The caller has checked their UTF-8."""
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


def rebatched(chunks: Iterable[Chunk | None], size: int) -> Iterator[list[Cells]]:
    """The columns in batches of `size` rows. None, or a great deal of text, ends a batch early."""
    held: list[list[Cells]] = []
    rows = text_bytes = 0
    for chunk in chunks:
        start = 0
        while chunk is not None and start < len(chunk):
            part = [column[start : start + size - rows] for column in chunk.columns]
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
