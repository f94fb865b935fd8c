"""Parquet, a few thousand rows at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import Chunk, Column, take
from phsic_torch.io.lines import START, Position
from phsic_torch.io.objects import Shape
from phsic_torch.io.reports import BadRows
from phsic_torch.io.settings import Settings
from phsic_torch.io.sources import Source
from phsic_torch.io.table import PREVIEW_ROWS, FileTable

_BATCH_ROWS = 8192


class Parquet(FileTable):
    format = "parquet"
    unit = "row"

    def __init__(self, source: Source, settings: Settings, pairs: bool) -> None:
        self.source = source
        self.guesses = []
        with self._open() as file:
            self.schema = file.schema_arrow
            first = next(file.iter_batches(PREVIEW_ROWS), None)
            sample = [] if first is None else first.to_pylist()
        self._shape = Shape(sample, settings, pairs) if sample else None
        self.preview = self._shape.preview if self._shape else None

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        shape = self._shape
        if shape is None:
            return
        paths = [(shape.chat_key,)] if shape.chat_key else [shape.paths[f] for f in fields]
        needed = list(dict.fromkeys(path[0] for path in paths))
        flat = shape.chat_key is None and all(len(path) == 1 for path in paths)
        for batch, first, position in self._batches(None if records else needed, start or START):
            numbers = np.arange(len(batch)) + first
            with self._refusing():
                if flat:
                    columns = [
                        _in_bulk(batch.column(path[0]), shape.vector_width(field))
                        for path, field in zip(paths, fields, strict=True)
                    ]
                    if all(column is not None for column in columns):
                        yield Chunk(columns, numbers, [batch] if records else [], position)
                        continue
                rows = batch.to_pylist()
                columns, origins = shape.extract(enumerate(rows, first), fields, bad, self.place)
                indices = np.array([index for index, _ in origins], dtype=np.intp)
                kept = []
                if records and shape.chat_key:
                    split = [new or rows[index] for index, new in origins]
                    kept.append(pa.RecordBatch.from_pylist(split, schema=batch.schema))
                elif records:
                    kept.append(take(batch, indices))
            yield Chunk(columns, numbers[indices], kept, position)

    def objects(self, bad: BadRows) -> Iterator[tuple[int, Any]]:
        for batch, first, _ in self._batches(None, START):
            with self._refusing():
                rows = batch.to_pylist()
            yield from enumerate(rows, first)

    def _batches(
        self, columns: list[Any] | None, start: Position
    ) -> Iterator[tuple[Any, int, Position | None]]:
        """Batches with their first row's number. A position is a row group and its first row."""
        number = start.line
        with self._open() as file:
            for group in range(start.offset, file.num_row_groups):
                position: Position | None = Position(group, number)
                for batch in file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
                    batch.validate(full=True)
                    yield batch, number, position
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


def _in_bulk(column: Any, width: int | None) -> Column | None:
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
