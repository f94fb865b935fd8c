"""Composing rows of values in a format other than the one that they came in."""

import contextlib
import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from phsic_torch.errors import InputError
from phsic_torch.io.json_files import compose
from phsic_torch.io.nested import utf8
from phsic_torch.io.options import excerpt
from phsic_torch.results import visible

RowSink = Callable[[list[Any]], None]  # takes rows, each a list of values or a dict of them

_ROW_GROUP_BYTES = 2**25
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_STEERING = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


class Score(float):
    """A score among a record's values."""

    __slots__ = ()


def score_text(score: float) -> str:
    """Seven digits, which is what float32 holds. An unscorable pair is `nan`."""
    return f"{score:.7g}"


def tsv_cell(text: str) -> str:
    """Tabs, line breaks and terminal escapes spelled out, as `\\t`, `\\n` and `\\x1b`."""
    return text if text.isprintable() else visible(text)


def csv_cell(text: str, separator: str = ",") -> str:
    """Quoted where needed, with an apostrophe before what a spreadsheet would run as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text):
        text = "'" + text
    # A spreadsheet may split at any of these, whichever one the file uses.
    if any(character in text for character in f'{separator},;\t"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


def write_text(stream: BinaryIO, text: str) -> None:
    if stream.isatty():  # users' text must not steer a terminal
        text = _STEERING.sub(lambda found: visible(found[0]), text)
    stream.write(utf8(text))


def emit(stream: BinaryIO, text: str) -> None:
    """Write the text now, for whoever reads the other end of a pipe."""
    write_text(stream, text)
    if hasattr(stream, "raw"):  # flushing a compressor would only make the file larger
        stream.flush()


def row_sink(
    stream: BinaryIO, format: str, names: list[str], has_header: bool, score: str | None = None
) -> contextlib.AbstractContextManager[RowSink]:
    """Writes rows whose fields have these names, of which `score` holds scores."""
    if format in ("json", "jsonl"):
        return _json_sink(stream, names if has_header else None, format == "json")
    if format == "parquet":
        return _parquet_row_sink(stream, names, score)
    return _delimited_sink(stream, format, names, has_header, score is None)


@contextlib.contextmanager
def _delimited_sink(
    stream: BinaryIO, format: str, names: list[str], has_header: bool, is_exact: bool
) -> Iterator[RowSink]:
    def line(cells: list[str]) -> str:
        if format == "csv":
            return ",".join(map(csv_cell, cells)) + "\n"
        if not is_exact:
            return "\t".join(map(tsv_cell, cells)) + "\n"
        quoted = io.StringIO()
        csv.writer(quoted, "excel-tab").writerow(cells)
        return quoted.getvalue().removesuffix("\r\n") + "\n"

    def put(rows: list[Any]) -> None:
        emit(stream, "".join(line([_text(v) or "" for v in _in_order(r, names)]) for r in rows))

    if has_header:
        write_text(stream, line(names))
    yield put


@contextlib.contextmanager
def _json_sink(stream: BinaryIO, names: list[str] | None, as_list: bool) -> Iterator[RowSink]:
    before = "[\n"

    def put(rows: list[Any]) -> None:
        nonlocal before
        for row in rows:
            named = dict(zip(names, row, strict=False)) if names and isinstance(row, list) else row
            write_text(stream, before + compose(named) if as_list else compose(named) + "\n")
            before = ",\n"
        emit(stream, "")

    yield put
    if as_list:
        write_text(stream, "\n]\n" if before == ",\n" else "[]\n")


@contextlib.contextmanager
def _parquet_row_sink(stream: BinaryIO, names: list[str], score: str | None) -> Iterator[RowSink]:
    schema = pa.schema([(name, pa.float64() if name == score else pa.string()) for name in names])

    def cell(value: Any) -> Any:
        if isinstance(value, Score):
            return float(value)
        return None if value is None else utf8(_text(value) or "")

    def put(rows: list[Any]) -> None:
        ordered = (dict(zip(names, map(cell, _in_order(row, names)), strict=True)) for row in rows)
        sink(pa.RecordBatch.from_pylist(list(ordered), schema=schema))

    with parquet_sink(stream, schema) as sink:
        yield put


def _in_order(row: Any, names: list[str]) -> list[Any]:
    if isinstance(row, list) and len(row) == len(names):
        return row
    unknown = [key for key in row if key not in names] if isinstance(row, dict) else [row]
    if unknown:
        raise InputError(
            f"a later record has {excerpt(unknown[0])}, which the first ones lack, so the records "
            "make no table. Name an output that ends in .jsonl"
        )
    return [row.get(name) for name in names]


def _text(value: Any) -> str | None:
    if isinstance(value, Score):
        return score_text(value)
    if isinstance(value, list | dict | bool):
        return compose(value)
    return None if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


@contextlib.contextmanager
def parquet_sink(stream: BinaryIO, schema: Any) -> Iterator[Callable[[Any], None]]:
    """Takes Arrow batches, which are cast to `schema`."""
    import pyarrow.parquet as pq

    refuse_terminal(stream, "Parquet")
    # Through a gate, because the writer adds its footer even after an error.
    gate = _Gate(stream)
    held: list[Any] = []
    size = 0

    def write_held() -> None:
        nonlocal size
        table = pa.Table.from_batches(held)
        writer.write_table(table if table.schema == schema else table.cast(schema))
        held.clear()
        size = 0

    def put(records: Any) -> None:
        nonlocal size
        held.append(records)
        size += records.nbytes
        if size > _ROW_GROUP_BYTES:
            write_held()

    writer = pq.ParquetWriter(gate, schema)
    try:
        yield put
        if held:
            write_held()
        writer.close()
    finally:
        gate.stream = None
        with contextlib.suppress(OSError, pa.ArrowException):
            writer.close()


def refuse_terminal(stream: BinaryIO, kind: str) -> None:
    if stream.isatty():
        raise ValueError(f"{kind} is binary and is not written to a terminal. Name an output file")


class _Gate:
    closed = False

    def __init__(self, stream: BinaryIO) -> None:
        self.stream: BinaryIO | None = stream

    def write(self, data: bytes) -> None:
        if self.stream is not None:
            self.stream.write(data)
