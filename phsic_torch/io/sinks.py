"""Writing records in the format of the file that they came from."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import joined
from phsic_torch.io.formats import SUFFIX_FORMATS
from phsic_torch.io.parts import Side
from phsic_torch.io.sources import format_suffix
from phsic_torch.io.text import for_terminal

_ROW_GROUP_BYTES = 2**25


def common_table(sides: list[Side]) -> Any:
    """The first file that has records, checked to have the layout of all the others."""
    tables = [side.table for side in sides if side.table.preview] or [sides[0].table]
    for table in tables[1:]:
        if _layout(table) != _layout(tables[0]):
            raise InputError(
                f"{tables[0].source.name} and {table.source.name} differ in format, columns or "
                "encoding, so their records cannot go into one file. Run them one by one"
            )
    return tables[0]


def _layout(table: Any) -> object:
    match table.format:
        case "npy":
            return table.dtype, table.shape[1:]
        case "parquet":
            return table.schema.remove_metadata()
        case "tsv" | "csv":
            columns = (table.dialect.separator, table.dialect.width, table.preview.names)
            return columns, table.lines.encoding or "utf-8"
        case _:
            return table.format, table.lines.encoding or "utf-8"


def warn_of_other_suffix(output: str, written: str) -> None:
    suggested = SUFFIX_FORMATS.get(format_suffix(output), written)
    if suggested != written and {suggested, written} != {"json", "jsonl"}:
        message = f"{output} is written as {written}, like the input, whatever its name says"
        warnings.warn(message, stacklevel=3)


def write_text(stream: BinaryIO, text: str) -> None:
    stream.write((for_terminal(text) if _is_terminal(stream) else text).encode())


def _is_terminal(stream: Any) -> bool:
    return bool(stream.isatty())


def _refuse_terminal(stream: BinaryIO, kind: str) -> None:
    if _is_terminal(stream):
        raise ValueError(f"{kind} is binary and is not written to a terminal. Name an output file")


class Sink:
    """Takes the records of one or more like files. `close` makes the output complete."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def write(self, table: Any, records: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        pass


@contextlib.contextmanager
def closing(sink: Sink) -> Iterator[Sink]:
    try:
        yield sink
        sink.close()
    finally:
        sink.abandon()


def verbatim_sink(stream: BinaryIO, table: Any, count: int) -> Sink:
    match table.format:
        case "npy":
            return _VectorSink(stream, table, count)
        case "parquet":
            return ParquetSink(stream, table.schema)
        case "json":
            return _JsonListSink(stream, table)
        case _:
            return _LineSink(stream, table)


class _LineSink(Sink):
    def __init__(self, stream: BinaryIO, table: Any) -> None:
        super().__init__(stream)
        self._first = table
        if not _is_terminal(stream):
            stream.write(table.lines.mark)
        self._put(table, getattr(table, "preamble", b""))

    def write(self, table: Any, records: Any) -> None:
        self._put(table, joined(records))

    def _put(self, table: Any, data: bytes) -> None:
        if _is_terminal(self._stream):
            write_text(self._stream, data.decode("utf-8", "replace"))
        else:
            self._stream.write(table.lines.original(data))


class _JsonListSink(_LineSink):
    _before = b"[\n"

    def write(self, table: Any, records: Any) -> None:
        if len(records):
            self._put(table, self._before + ",\n".join(records.to_pylist()).encode())
            self._before = b",\n"

    def close(self) -> None:
        self._put(self._first, b"\n]\n" if self._before == b",\n" else b"[]\n")


class _VectorSink(Sink):
    def __init__(self, stream: BinaryIO, table: Any, count: int) -> None:
        super().__init__(stream)
        _refuse_terminal(stream, ".npy")
        shape = (count, *table.shape[1:])
        header = {"descr": npy.dtype_to_descr(table.dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(stream, header)

    def write(self, table: Any, records: Any) -> None:
        self._stream.write(np.ascontiguousarray(records).tobytes())


class ParquetSink(Sink):
    def __init__(self, stream: BinaryIO, schema: Any) -> None:
        import pyarrow.parquet as pq

        super().__init__(stream)
        _refuse_terminal(stream, "Parquet")
        # Through a gate, because the writer adds its footer even when it is merely dropped.
        self._gate = _Gate(stream)
        self._writer = pq.ParquetWriter(self._gate, schema)
        self._held: list[Any] = []
        self._held_bytes = 0

    def write(self, table: Any, records: Any) -> None:
        self._held.append(records)
        self._held_bytes += records.nbytes
        if self._held_bytes > _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def abandon(self) -> None:
        self._gate.stream = None
        with contextlib.suppress(OSError, pa.ArrowException):
            self._writer.close()

    def _flush(self) -> None:
        if self._held:
            self._writer.write_table(pa.Table.from_batches(self._held))
        self._held, self._held_bytes = [], 0


class _Gate:
    closed = False

    def __init__(self, stream: BinaryIO) -> None:
        self.stream: BinaryIO | None = stream

    def write(self, data: bytes) -> None:
        if self.stream is not None:
            self.stream.write(data)
