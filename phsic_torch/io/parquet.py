"""Parquet, a few thousand rows at a time."""

import contextlib
from collections.abc import Callable, Iterator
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
            sample = [] if first is None else _rows(_without_views(first))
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
                    chunk.columns = [_rows(batch)]
                    chunk = self._fields.extract(chunk, fields, bad, self.place)
            yield chunk

    def objects(
        self, needed: list[str] | None, bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for batch, chunk in self._batches(needed, start, records):
            with self._refusing():
                chunk.columns = [_rows(batch)]
            yield chunk

    def rewritten(self, objects: Chunk, origins: Indices, changes: list[Changes]) -> Any:
        if not any(changes):
            return take(objects.records[0], origins)
        batch = take(objects.records[0], origins)
        both = zip(origins.tolist(), changes, strict=True)
        rows = [changed(objects.columns[0][at], new) for at, new in both]
        with self._refusing():
            for name in {name for new in changes for name in new or ()}:
                field = batch.schema.field(name)
                column = pa.array([row[name] for row in rows], field.type)
                batch = batch.set_column(batch.schema.get_field_index(name), field, column)
        return batch

    def values(self, records: Any) -> list[Any]:
        with self._refusing():
            return _rows(records)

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
                    batch = _without_views(batch)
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


def _without_views(batch: Any) -> Any:
    """Arrow cannot pick rows from columns of string views."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    fields = [
        f.with_type(_mapped(f.type, lambda kind: plain.get(kind, kind))) for f in batch.schema
    ]
    return batch if fields == list(batch.schema) else batch.cast(pa.schema(fields))


def _rows(batch: Any) -> list[dict[str, Any]]:
    """Python has no value for some times, such as nanoseconds. They are text, or inside, ticks."""

    def ticks(kind: Any) -> Any:
        return pa.int64() if getattr(kind, "unit", None) == "ns" else kind

    columns = []
    for column in batch.columns:
        is_time = pa.types.is_temporal(column.type)
        if is_time and ticks(column.type) != column.type:
            column = column.cast(pa.string())
        elif (kind := _mapped(column.type, ticks)) != column.type:
            column = column.cast(kind)
        try:
            columns.append(column.to_pylist())
        except (OverflowError, ValueError):
            if not is_time:
                raise
            columns.append(column.cast(pa.string()).to_pylist())
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _mapped(kind: Any, change: Callable[[Any], Any]) -> Any:
    """A type with each of its innermost types changed."""

    def inner(field: Any) -> Any:
        return field.with_type(_mapped(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_list(kind):
        return pa.list_(inner(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field))
    return kind if isinstance(kind, pa.BaseExtensionType) else change(kind)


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
