"""Writing records with a score added, or only the chosen ones.

They keep their format, unless the name of the output asks for another.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from phsic_torch.errors import InputError
from phsic_torch.io.atomic import atomic_write, atomic_writes, check_outputs, is_stream
from phsic_torch.io.chunks import Chunk, joined, take
from phsic_torch.io.composing import (
    Score,
    csv_cell,
    emit,
    parquet_sink,
    refuse_terminal,
    row_sink,
    score_text,
    tsv_cell,
    write_text,
)
from phsic_torch.io.fields import name_key
from phsic_torch.io.json_files import parse
from phsic_torch.io.opener import SUFFIX_FORMATS, OpenedFile, Part
from phsic_torch.io.options import BadRows, PathLike, warn
from phsic_torch.io.readers import PairBatch, PairFile
from phsic_torch.io.sources import Pipe, format_suffix
from phsic_torch.io.workbooks import Sheet

Scored = Iterator[tuple[Any, Chunk, list[float]]]
Sink = Callable[[Any, Any], object]  # takes a file's table and some of its records
Target = tuple[Sink, Any, int]  # with the mask of the pairs that it takes, and which side's file

_BATCH_ROWS = 8192


def write_scored(
    pairs: PairFile,
    score_batch: Callable[[PairBatch], Any],
    output: PathLike = "-",
    *,
    score_only: bool = False,
    label: str = "score",
) -> None:
    """Write each record with a field named `label` added, or with `score_only` one number a line.

    The output's suffix may name another format. Otherwise aligned files come out as TSV, less any
    side that holds vectors. Text is written in UTF-8.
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
        named = SUFFIX_FORMATS.get(format_suffix(os.fspath(output)))
        if score_only:
            _write_cells(stream, scored, 0, None, label)
        elif aligned or sides[0].table.format in ("npy", "text"):
            _write_cells(stream, scored, 2, named, label)
        elif other := _other_format(output, table := _common_table(sides)):
            _write_converted(stream, scored, table, other, label)
        else:
            _WRITERS.get(table.format, _write_delimited)(stream, scored, table, label)


def write_selected(
    pairs: PairFile,
    keep: Any,
    outputs: Sequence[PathLike],
    rejected: Sequence[PathLike] = (),
) -> None:
    """Write the records whose flag in `keep` is true, in order.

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
            sink = _selection_sink(stream, path, tables[side], int(mask.sum()))
            opened.append((stack.enter_context(sink), mask, side))
        done = 0
        for part, chunks in itertools.groupby(pairs._chunks(records=True), lambda both: both[0]):
            rest = [(sink, mask[done:], side) for sink, mask, side in opened]
            spans = part.sides[0].shape and part.sides[0].shape.spans_records
            done += (_copy_turns if spans else _copy_records)(part, (c for _, c in chunks), rest)
        if done != total:
            raise InputError(
                f"{pairs.paths[0]} holds {done:,} pairs, but {total:,} were judged. "
                "Did it change while it was being read?"
            )


def _copy_records(part: Part, chunks: Iterator[Chunk], targets: list[Target]) -> int:
    done = 0
    for chunk in chunks:
        for sink, mask, side in targets:
            rows = np.flatnonzero(mask[done : done + len(chunk)])
            sink(part.sides[side].table, take(chunk.records[side], rows))
        done += len(chunk)
    return done


def _copy_turns(part: Part, chunks: Iterator[Chunk], targets: list[Target]) -> int:
    """Where each turn has its own record, a pair is written as both of its records."""
    examples = (one for chunk in chunks if chunk.examples is not None for one in chunk.examples)
    rows = np.fromiter((one.rows for one in examples), (np.intp, 2))
    wanted = np.zeros((len(targets), rows.max() + 1), dtype=bool)
    for flags, (_, mask, _) in zip(wanted, targets, strict=True):
        flags[rows[np.flatnonzero(mask[: len(rows)])]] = True
    every = part.sides[0].table.objects([], BadRows(skip=True), None, records=True)
    _copy_records(part, every, [(t[0], w[1:], 0) for t, w in zip(targets, wanted, strict=True)])
    return len(rows)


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


def _score_name(label: str, taken: Collection[str]) -> str:
    keys = {name_key(name) for name in taken}
    names = itertools.chain([label], (f"{label}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name_key(name) not in keys)


def _write_cells(
    stream: BinaryIO, scored: Scored, sides: int, format: str | None, label: str
) -> None:
    """The texts of the first `sides` sides, and the score."""
    first = next(scored, None)
    if first is None:
        return
    shown = [i for i in range(sides) if not isinstance(first[1].columns[i], np.ndarray)]
    names = [*("xy"[index] for index in shown), label]
    format = format if format not in (None, "npy") else "tsv"
    with row_sink(stream, format, names, format.startswith("json"), label) as sink:
        for _, chunk, scores in itertools.chain([first], scored):
            columns = [*(chunk.columns[index].to_pylist() for index in shown), _as_scores(scores)]
            sink(list(map(list, zip(*columns, strict=True))))


def _write_converted(stream: BinaryIO, scored: Scored, first: Any, format: str, label: str) -> None:
    names, has_header = _field_names(first)
    name = _score_name(label, names)
    with row_sink(stream, format, [*names, name], has_header, name) as sink:
        for table, chunk, scores in scored:
            both = zip(table.values(chunk.records[0]), _as_scores(scores), strict=True)
            sink([{**r, name: score} if isinstance(r, dict) else [*r, score] for r, score in both])


def _as_scores(scores: list[float]) -> Iterator[Score]:
    return (Score(score_text(score)) for score in scores)


def _field_names(table: Any) -> tuple[list[str], bool]:
    """The names of a record's top-level fields, and whether they are the file's own."""
    if table.format == "parquet":
        return table.schema.names, True
    if table.preview is None:
        return [], False
    return getattr(table, "keys", None) or table.preview.top_names, table.preview.names is not None


def _write_split(stream: BinaryIO, scored: Scored, first: Any, label: str) -> None:
    gap = f" {first.separator.strip()} " if first.separator.strip() else first.separator
    names = first.preview.names
    header = gap.join([*names, _score_name(label, names)]) + "\n" if names else ""
    for table, chunk, scores in scored:
        both = zip(table.values(chunk.records[0]), scores, strict=True)
        rows = (gap.join([*map(tsv_cell, cells), score_text(score)]) for cells, score in both)
        emit(stream, header + "".join(row + "\n" for row in rows))
        header = ""


def _write_delimited(stream: BinaryIO, scored: Scored, first: Any, label: str) -> None:
    header = ""
    if first.preview and first.preview.names:
        names = first.preview.names
        header = _composed_row(first, [*names, _score_name(label, names)])
    if first.format == "csv" and first.lines.mark:
        header = "\ufeff" + header  # without it, Excel does not read UTF-8
    for table, chunk, scores in scored:
        rows = map(_delimited_row, itertools.repeat(table), chunk.records[0].to_pylist(), scores)
        emit(stream, header + "".join(rows))
        header = ""


def _delimited_row(table: Any, record: str, score: float) -> str:
    dialect = table.dialect
    line = record.removesuffix("\n").removesuffix("\r")
    whole = table.format == "tsv" and line.count("\t") == dialect.width - 1
    if whole and line.replace("\t", "").isprintable():
        return f"{line}\t{score_text(score)}\n"
    return _composed_row(table, [*table.cells(record), score_text(score)])


def _composed_row(table: Any, cells: list[str]) -> str:
    if table.format == "tsv":
        return "\t".join(map(tsv_cell, cells)) + "\n"
    separator: str = table.dialect.separator
    return separator.join(csv_cell(cell, separator) for cell in cells) + "\n"


def _write_json(stream: BinaryIO, scored: Scored, first: Any, label: str) -> None:
    name = _score_name(label, first.keys)
    opening, between, closing = ("[\n", ",\n", "\n]\n") if first.format == "json" else ("", "", "")
    for _, chunk, scores in scored:
        records = map(_json_record, chunk.records[0].to_pylist(), itertools.repeat(name), scores)
        text = between.join(records) if between else "".join(record + "\n" for record in records)
        emit(stream, opening + text)
        opening = between
    emit(stream, closing)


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
    with parquet_sink(stream, first.schema.append(field)) as sink:
        for _, chunk, scores in scored:
            sink(chunk.records[0].append_column(field, pa.array(scores, field.type)))


_WRITERS = {
    "json": _write_json,
    "jsonl": _write_json,
    "parquet": _write_parquet,
    "split": _write_split,
}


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
        case "split":
            return (
                table.separator,
                table.width,
                table.preview.names,
                table.lines.encoding or "utf-8",
            )
        case _:
            return table.format, table.lines.encoding or "utf-8"


def _other_format(output: PathLike, table: Any) -> str | None:
    """The format that the output's name asks for, if the records are not in it."""
    named = SUFFIX_FORMATS.get(format_suffix(os.fspath(output)), table.format)
    if named == table.format or {named, table.format} == {"json", "jsonl"}:
        return None
    if "npy" in (named, table.format) or table.format == "text":
        warn(f"{output} is written as {table.format}, like the input, whatever its name says")
        return None
    return named


@contextlib.contextmanager
def _selection_sink(stream: BinaryIO, path: PathLike, first: Any, count: int) -> Iterator[Sink]:
    """Takes `count` records of files like `first`. Leaving it makes the output complete."""
    # Records that keep their file's suffix keep their bytes, even if that suffix was wrong.
    other = (
        None
        if format_suffix(os.fspath(path)) == first.source.suffix
        else _other_format(path, first)
    )
    if other or isinstance(first.source, Sheet):
        with row_sink(stream, other or "csv", *_field_names(first)) as put:
            yield lambda table, records: put(table.values(records))
    elif first.format == "parquet":
        with parquet_sink(stream, first.schema) as put:
            yield lambda _, records: put(records)
    else:
        is_npy = first.format == "npy"
        with _npy_sink(stream, first, count) if is_npy else _text_sink(stream, first) as sink:
            yield sink


@contextlib.contextmanager
def _text_sink(stream: BinaryIO, first: Any) -> Iterator[Sink]:
    before = b"[\n"

    def put(table: Any, data: bytes) -> None:
        if stream.isatty():
            write_text(stream, data.decode("utf-8", "replace"))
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
    refuse_terminal(stream, ".npy")
    shape = (count, *first.shape[1:])
    header = {"descr": npy.dtype_to_descr(first.dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream, header)
    yield lambda _, records: stream.write(np.ascontiguousarray(records).tobytes())
