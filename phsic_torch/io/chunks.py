"""Runs of records, the unit that every format hands over."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from phsic_torch.io.lines import Position

Column = Any  # an Arrow array of large strings, or a numpy array with one row a record
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

MAX_BATCH_TEXT_BYTES = 2**26


@dataclass
class Chunk:
    """The chosen fields of some records, and on request the records as the file has them."""

    columns: list[Column]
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
        columns = [take(column, rows) for column in self.columns]
        records = [take(records, rows) for records in self.records]
        return Chunk(columns, self.numbers[rows], records, self.position)


def take(values: Any, rows: Indices) -> Any:
    if isinstance(values, np.ndarray):
        return values[rows]
    # Built from the buffer because `pyarrow.array` would import pandas.
    buffer = pa.py_buffer(np.ascontiguousarray(rows, dtype=np.int64))
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer]))


def spans(data: bytes, starts: Indices, ends: Indices) -> Column:
    """The ascending stretches `data[start:end]` as strings. The caller has checked their UTF-8."""
    offsets = np.zeros(2 * len(starts) + 1, dtype=np.int64)
    offsets[1::2] = starts
    offsets[2::2] = ends
    return take(_strings(data, offsets), np.arange(1, len(offsets) - 1, 2))


def strings(values: Sequence[bytes]) -> Column:
    offsets = np.zeros(len(values) + 1, dtype=np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=offsets[1:])
    return _strings(b"".join(values), offsets)


def _strings(data: bytes, offsets: NDArray[np.int64]) -> Column:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def joined(texts: Column) -> bytes:
    """The bytes of all the strings, end to end."""
    if not len(texts):
        return b""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[[texts.offset, texts.offset + len(texts)]]
    return bytes(memoryview(data)[bounds[0] : bounds[1]])


def concatenated(parts: Sequence[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def rebatched(chunks: Iterable[Chunk | None], size: int) -> Iterator[list[Column]]:
    """The columns in batches of `size` rows. None, or a great deal of text, ends a batch early."""
    held: list[list[Column]] = []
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


def _merged(parts: list[list[Column]]) -> list[Column]:
    return [concatenated(column) for column in zip(*parts, strict=True)]
