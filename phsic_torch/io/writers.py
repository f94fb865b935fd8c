"""Writing records in the format that they came in: with a score added, or only the chosen ones."""

import contextlib
import itertools
import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from phsic_torch.errors import InputError
from phsic_torch.io.atomic import atomic_write, atomic_writes, check_outputs, is_stream
from phsic_torch.io.chunks import Chunk, joined, take
from phsic_torch.io.delimited import Cutter, decoded
from phsic_torch.io.fields import name_key
from phsic_torch.io.json_files import parse
from phsic_torch.io.opener import SUFFIX_FORMATS, OpenedFile
from phsic_torch.io.options import PathLike
from phsic_torch.io.readers import PairBatch, PairFile
from phsic_torch.io.sources import Pipe, format_suffix
from phsic_torch.results import visible

Scored = Iterator[tuple[Any, Chunk, list[float]]]
Sink = Callable[[Any, Any], object]  # takes a file's table and some of its records

_BATCH_ROWS = 8192
_ROW_GROUP_BYTES = 2**25
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_STEERING = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def write_scored(
    pairs: PairFile,
    score_batch: Callable[[PairBatch], Any],
    output: PathLike = "-",
    *,
    score_only: bool = False,
    label: str = "score",
) -> None:
    """Write each record with a field named `label` added, or with `score_only` one number a line.

    Aligned files come out as TSV, less any side that holds vectors. Text is written in UTF-8.
    """
    check_outputs([output], pairs.paths)
    sides = [side for part in pairs._parts for side in part.sides]
    aligned = len(sides) > len(pairs._parts)
    piped = not aligned and any(isinstance(side.source, Pipe) for side in sides)
    if is_stream(output) and not piped:
        for _ in pairs._chunks():  # what is printed cannot be taken back, so find bad rows first
            pass
    scored = _scored(pairs, score_batch, records=not (score_only or aligned), once=piped)
    with atomic_write(output) as stream:
        if score_only or aligned or sides[0].table.format in ("npy", "text"):
            _write_cells(stream, scored, with_texts=not score_only)
            return
        table = _common_table(sides)
        _warn_of_other_suffix(os.fspath(output), table.format)
        _WRITERS.get(table.format, _write_delimited)(stream, scored, table, label)


def write_selected(
    pairs: PairFile,
    keep: Any,
    outputs: Sequence[PathLike],
    rejected: Sequence[PathLike] = (),
) -> None:
    """Write the records whose flag in `keep` is true, in order and in the input's format.

    `outputs` has one path for a table and two for aligned files. The other records go to
    `rejected`, if given. No file is replaced until all are complete.
    """
    keep = np.asarray(keep)
    if keep.dtype != bool or keep.ndim != 1:
        raise TypeError(f"keep must hold one bool a pair, got {keep.dtype} of shape {keep.shape}")
    groups = [_as_list(outputs), *([_as_list(rejected)] if rejected else [])]
    side_count = len(pairs._parts[0].sides)
    if any(len(group) != side_count for group in groups):
        raise ValueError(
            "two aligned files need two outputs, one for each side"
            if side_count == 2
            else "one table needs one output"
        )
    paths = [path for group in groups for path in group]
    check_outputs(paths, pairs.paths)
    with atomic_writes(paths) as streams:
        _copy(pairs, [keep, ~keep][: len(groups)], paths, streams)


def _as_list(paths: Sequence[PathLike] | PathLike) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _copy(
    pairs: PairFile, masks: list[Any], paths: list[PathLike], streams: list[BinaryIO]
) -> None:
    by_side = zip(*(part.sides for part in pairs._parts), strict=True)
    tables = [_common_table(list(sides)) for sides in by_side]
    targets = [(mask, side) for mask in masks for side in range(len(tables))]
    total = len(masks[0])
    with contextlib.ExitStack() as stack:
        opened = []
        for (mask, side), path, stream in zip(targets, paths, streams, strict=True):
            _warn_of_other_suffix(os.fspath(path), tables[side].format)
            opened.append(
                stack.enter_context(_verbatim_sink(stream, tables[side], int(mask.sum())))
            )
        done = 0
        for part, chunk in pairs._chunks(records=True):
            for (mask, side), sink in zip(targets, opened, strict=True):
                rows = np.flatnonzero(mask[done : done + len(chunk)])
                sink(part.sides[side].table, take(chunk.records[side], rows))
            done += len(chunk)
        if done != total:
            raise InputError(
                f"{pairs.paths[0]} holds {done:,} pairs, but {total:,} were judged. "
                "Did it change while it was being read?"
            )


def _scored(
    pairs: PairFile, score_batch: Callable[[PairBatch], Any], records: bool, once: bool
) -> Scored:
    for part, whole in pairs._chunks(records, once):
        for start in range(0, len(whole), _BATCH_ROWS):
            chunk = whole[start : start + _BATCH_ROWS]
            result = score_batch(pairs._batch_of(chunk))
            scores = result.tolist() if hasattr(result, "tolist") else list(result)
            if len(scores) != len(chunk):
                raise ValueError(f"got {len(scores)} scores for a batch of {len(chunk)} pairs")
            yield part.sides[0].table, chunk, scores


def score_text(score: float) -> str:
    """Seven digits, which is what float32 holds. An unscorable pair is `nan`."""
    return f"{score:.7g}"


def _score_name(label: str, taken: Collection[str]) -> str:
    keys = {name_key(name) for name in taken}
    names = itertools.chain([label], (f"{label}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name_key(name) not in keys)


def _emit(stream: BinaryIO, text: str) -> None:
    _write_text(stream, text)
    if hasattr(stream, "raw"):  # flushing a compressor would only make the file larger
        stream.flush()


def _write_cells(stream: BinaryIO, scored: Scored, with_texts: bool) -> None:
    for _, chunk, scores in scored:
        texts = [c for c in chunk.columns[:2] if with_texts and not isinstance(c, np.ndarray)]
        columns = [*(map(tsv_cell, c.to_pylist()) for c in texts), map(score_text, scores)]
        _emit(stream, "".join("\t".join(row) + "\n" for row in zip(*columns, strict=True)))


def _write_delimited(stream: BinaryIO, scored: Scored, first: Any, label: str) -> None:
    header = ""
    if first.preview and first.preview.names:
        names = first.preview.names
        header = _composed_row(first, [*names, _score_name(label, names)])
    if first.format == "csv" and first.lines.mark:
        header = "\ufeff" + header  # without it, Excel does not read UTF-8
    for table, chunk, scores in scored:
        rows = map(_delimited_row, itertools.repeat(table), chunk.records[0].to_pylist(), scores)
        _emit(stream, header + "".join(rows))
        header = ""


def _delimited_row(table: Any, record: str, score: float) -> str:
    dialect = table.dialect
    line = record.removesuffix("\n").removesuffix("\r")
    whole = table.format == "tsv" and line.count("\t") == dialect.width - 1
    if whole and line.replace("\t", "").isprintable():
        return f"{line}\t{score_text(score)}\n"
    cells = decoded(Cutter(record.encode(), dialect).record(0)[0])
    cells += [""] * (dialect.width - len(cells))
    return _composed_row(table, [*cells[: dialect.width], score_text(score)])


def _composed_row(table: Any, cells: list[str]) -> str:
    if table.format == "tsv":
        return "\t".join(map(tsv_cell, cells)) + "\n"
    separator: str = table.dialect.separator
    return separator.join(_csv_cell(cell, separator) for cell in cells) + "\n"


def _write_json(stream: BinaryIO, scored: Scored, first: Any, label: str) -> None:
    name = _score_name(label, first.keys)
    opening, between, closing = ("[\n", ",\n", "\n]\n") if first.format == "json" else ("", "", "")
    for _, chunk, scores in scored:
        records = map(_json_record, chunk.records[0].to_pylist(), itertools.repeat(name), scores)
        text = between.join(records) if between else "".join(record + "\n" for record in records)
        _emit(stream, opening + text)
        opening = between
    _emit(stream, closing)


def _json_record(record: str, name: str, score: float) -> str:
    text = record.strip()
    number = score_text(score) if math.isfinite(score) else "null"
    if text.startswith("["):
        return f"{text[:-1].rstrip()}, {number}]"
    if f'"{name}"' in text:
        name = _score_name(name, [*parse(text)])
    return f'{text[:-1].rstrip()}, "{name}": {number}}}'


def _write_parquet(stream: BinaryIO, scored: Scored, first: Any, label: str) -> None:
    field = pa.field(_score_name(label, first.schema.names), pa.float64())
    with _parquet_sink(stream, first.schema.append(field)) as sink:
        for table, chunk, scores in scored:
            sink(table, chunk.records[0].append_column(field, pa.array(scores, field.type)))


_WRITERS = {"json": _write_json, "jsonl": _write_json, "parquet": _write_parquet}


def tsv_cell(text: str) -> str:
    """Tabs, line breaks and terminal escapes spelled out, as `\\t`, `\\n` and `\\x1b`."""
    return text if text.isprintable() else visible(text)


def _csv_cell(text: str, separator: str = ",") -> str:
    """Quoted where needed, with an apostrophe before what a spreadsheet would run as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text):
        text = "'" + text
    # A spreadsheet may split at any of these, whichever one the file uses.
    if any(character in text for character in f'{separator},;\t"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


def _common_table(sides: list[OpenedFile]) -> Any:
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


def _warn_of_other_suffix(output: str, written: str) -> None:
    suggested = SUFFIX_FORMATS.get(format_suffix(output), written)
    if suggested != written and {suggested, written} != {"json", "jsonl"}:
        message = f"{output} is written as {written}, like the input, whatever its name says"
        warnings.warn(message, stacklevel=3)


def _write_text(stream: BinaryIO, text: str) -> None:
    if stream.isatty():  # users' text must not steer a terminal
        text = _STEERING.sub(lambda found: visible(found[0]), text)
    stream.write(text.encode())


def _verbatim_sink(
    stream: BinaryIO, first: Any, count: int
) -> contextlib.AbstractContextManager[Sink]:
    """Takes `count` records of files like `first`. Leaving it makes the output complete."""
    if first.format == "parquet":
        return _parquet_sink(stream, first.schema)
    return _npy_sink(stream, first, count) if first.format == "npy" else _text_sink(stream, first)


@contextlib.contextmanager
def _text_sink(stream: BinaryIO, first: Any) -> Iterator[Sink]:
    before = b"[\n"

    def put(table: Any, data: bytes) -> None:
        if stream.isatty():
            _write_text(stream, data.decode("utf-8", "replace"))
        else:
            stream.write(table.lines.original(data))

    def put_elements(table: Any, records: Any) -> None:
        nonlocal before
        if len(records):
            put(table, before + ",\n".join(records.to_pylist()).encode())
            before = b",\n"

    if not stream.isatty():
        stream.write(first.lines.mark)
    if first.format == "json":
        yield put_elements
        put(first, b"\n]\n" if before == b",\n" else b"[]\n")
    else:
        put(first, getattr(first, "preamble", b""))
        yield lambda table, records: put(table, joined(records))


@contextlib.contextmanager
def _npy_sink(stream: BinaryIO, first: Any, count: int) -> Iterator[Sink]:
    _refuse_terminal(stream, ".npy")
    shape = (count, *first.shape[1:])
    header = {"descr": npy.dtype_to_descr(first.dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream, header)
    yield lambda _, records: stream.write(np.ascontiguousarray(records).tobytes())


@contextlib.contextmanager
def _parquet_sink(stream: BinaryIO, schema: Any) -> Iterator[Sink]:
    import pyarrow.parquet as pq

    _refuse_terminal(stream, "Parquet")
    # Through a gate, because the writer adds its footer even after an error.
    gate = _Gate(stream)
    held: list[Any] = []
    size = 0

    def put(_: Any, records: Any) -> None:
        nonlocal size
        held.append(records)
        size += records.nbytes
        if size > _ROW_GROUP_BYTES:
            writer.write_table(pa.Table.from_batches(held))
            held.clear()
            size = 0

    writer = pq.ParquetWriter(gate, schema)
    try:
        yield put
        if held:
            writer.write_table(pa.Table.from_batches(held))
        writer.close()
    finally:
        gate.stream = None
        with contextlib.suppress(OSError, pa.ArrowException):
            writer.close()


def _refuse_terminal(stream: BinaryIO, kind: str) -> None:
    if stream.isatty():
        raise ValueError(f"{kind} is binary and is not written to a terminal. Name an output file")


class _Gate:
    closed = False

    def __init__(self, stream: BinaryIO) -> None:
        self.stream: BinaryIO | None = stream

    def write(self, data: bytes) -> None:
        if self.stream is not None:
            self.stream.write(data)
