"""Parquet, a few thousand rows at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import (
    PREVIEW_ROWS,
    START,
    Cells,
    Changes,
    Chunk,
    FileTable,
    Indices,
    Position,
    changed,
    take,
)
from phsic_torch.io.nested import NestedFields
from phsic_torch.io.options import BadRows
from phsic_torch.io.sources import Source

_BATCH_ROWS = 8192


class Parquet(FileTable):
    format = "parquet"
    unit = "row"

    def __init__(self, source: Source) -> None:
        self.source = source
        self.guesses = []
        with self._open() as file:
            self.schema = file.schema_arrow
            first = next(file.iter_batches(PREVIEW_ROWS), None)
            sample = [] if first is None else first.to_pylist()
        self._fields = NestedFields(sample) if sample else None
        self.preview = self._fields.preview if self._fields else None

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        if self._fields is None:
            return
        wanted = [(self._fields.paths[field], self._fields.widths[field]) for field in fields]
        needed = list(dict.fromkeys(str(path[0]) for path, _ in wanted))
        for batch, chunk in self._batches(needed, start, records):
            with self._refusing():
                chunk.columns = [
                    _in_bulk(batch.column(path[0]), width) if len(path) == 1 else None
                    for path, width in wanted
                ]
                if any(column is None for column in chunk.columns):
                    chunk.columns = [batch.to_pylist()]
                    chunk = self._fields.extract(chunk, fields, bad, self.place)
            yield chunk

    def objects(
        self, needed: list[str] | None, bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for batch, chunk in self._batches(needed, start, records):
            with self._refusing():
                chunk.columns = [batch.to_pylist()]
            yield chunk

    def rewritten(self, objects: Chunk, origins: Indices, changes: list[Changes]) -> Any:
        if not any(changes):
            return take(objects.records[0], origins)
        both = zip(origins.tolist(), changes, strict=True)
        with self._refusing():
            rows = [changed(objects.columns[0][at], new) for at, new in both]
            return pa.RecordBatch.from_pylist(rows, schema=objects.records[0].schema)

    def _batches(
        self, needed: list[str] | None, start: Position | None, records: bool
    ) -> Iterator[tuple[Any, Chunk]]:
        """Batches, each with a chunk to fill. A position is a row group and its first row."""
        first_group, number = start or START
        columns = None if records else needed
        with self._open() as file:
            for group in range(first_group, file.num_row_groups):
                position: Position | None = Position(group, number)
                for batch in file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
                    batch.validate(full=True)
                    numbers = np.arange(len(batch)) + number
                    yield batch, Chunk([], numbers, [batch] if records else [], position)
                    number, position = number + len(batch), None

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        path = self.source.plain_file()
        with self._refusing(), pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            problem = " ".join(str(error).split())[:200]
            raise InputError(
                f"{self.source.name} is cut off, damaged or not Parquet ({problem})"
            ) from None


def _in_bulk(column: Any, width: int | None) -> Cells | None:
    """Strings, integers or whole vectors without a Python object each. None for anything else."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if width is None:
        if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind):
            texts = column.cast(pa.large_string())
            return texts.fill_null("") if texts.null_count else texts
        return None
    values = column.flatten()
    lengths = pc.list_value_length(column).to_numpy(zero_copy_only=False)
    if values.null_count or (lengths != width).any():
        return None
    vectors = values.to_numpy(zero_copy_only=False).reshape(-1, width)
    return vectors.astype(np.result_type(vectors.dtype, np.float32))
