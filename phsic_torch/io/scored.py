"""Each record with its score, in the input's format."""

import itertools
import math
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from phsic_torch.io import PairBatch, PairFile, json_values, sinks
from phsic_torch.io.atomic import PathLike, atomic_write, check_outputs, is_stream
from phsic_torch.io.chunks import Chunk
from phsic_torch.io.fields import name_key
from phsic_torch.io.sources import Pipe
from phsic_torch.io.text import csv_cell, tsv_cell

Scored = Iterator[tuple[Any, Chunk, list[float]]]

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
        if score_only or aligned or sides[0].table.format == "npy":
            _write_cells(stream, scored, with_texts=not score_only)
            return
        table = sinks.common_table(sides)
        sinks.warn_of_other_suffix(os.fspath(output), table.format)
        _WRITERS.get(table.format, _write_delimited)(stream, scored, table, label)


def _scored(
    pairs: PairFile, score_batch: Callable[[PairBatch], Any], records: bool, once: bool
) -> Scored:
    for part, whole in pairs._chunks(records, once):
        for start in range(0, len(whole), _BATCH_ROWS):
            chunk = whole[start : start + _BATCH_ROWS]
            sides = (c if isinstance(c, np.ndarray) else c.to_pylist() for c in chunk.columns)
            result = score_batch(PairBatch(*sides))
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
    sinks.write_text(stream, text)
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
    cells = [cell.decode() for cell in dialect.record(record.encode(), 0, final=True)[0]]
    cells += [""] * (dialect.width - len(cells))
    return _composed_row(table, [*cells[: dialect.width], score_text(score)])


def _composed_row(table: Any, cells: list[str]) -> str:
    if table.format == "tsv":
        return "\t".join(map(tsv_cell, cells)) + "\n"
    separator: str = table.dialect.separator.decode()
    return separator.join(csv_cell(cell, separator) for cell in cells) + "\n"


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
        name = _score_name(name, [*json_values.parse(text)])
    return f'{text[:-1].rstrip()}, "{name}": {number}}}'


def _write_parquet(stream: BinaryIO, scored: Scored, first: Any, label: str) -> None:
    field = pa.field(_score_name(label, first.schema.names), pa.float64())
    with sinks.closing(sinks.ParquetSink(stream, first.schema.append(field))) as sink:
        for table, chunk, scores in scored:
            sink.write(table, chunk.records[0].append_column(field, pa.array(scores, field.type)))


_WRITERS = {"json": _write_json, "jsonl": _write_json, "parquet": _write_parquet}
