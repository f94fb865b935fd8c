"""Writing records with a score added, or only the chosen ones.

They keep their format, unless the name of the output asks for another.
"""

import contextlib
import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from phsic_kernels.checks import warn
from phsic_streaming.utf8 import joined_bytes
from phsic_torch.errors import InputError
from phsic_torch.io.atomic import atomic_write, atomic_writes, check_outputs, is_stream
from phsic_torch.io.conversations import conversations_of
from phsic_torch.io.delimited import Delimited
from phsic_torch.io.names import same_name
from phsic_torch.io.opening import SUFFIX_FORMATS, Part, Sheet
from phsic_torch.io.options import BadRows, PathLike, excerpt
from phsic_torch.io.pairing import Items, Pair
from phsic_torch.io.readers import PairBatch, PairFile
from phsic_torch.io.shapes import Shape
from phsic_torch.io.sources import Pipe, format_suffix
from phsic_torch.io.tables import Chunk, by_name, cell_text, compose, take
from phsic_torch.io.turns import Number, as_list, utf8
from phsic_torch.results import on_one_line, plain_text, visible

Sink = Callable[[Any], object]  # takes some records
Scored = Iterator[tuple[Part, Items, list[float]]]

_BATCH_ROWS = 8192
_ROW_GROUP_BYTES = 2**25
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_STEERING = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def score_text(score: float) -> str:
    """Seven digits, which is what float32 holds. An unscorable pair is `nan`."""
    return f"{score:.7g}"


def csv_cell(text: str, separator: str = ",") -> str:
    """Quoted where needed, with an apostrophe before what a spreadsheet would run as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text):
        text = "'" + text
    # A spreadsheet may split at any of these, whichever one the file uses.
    if any(character in text for character in f'{separator},;\t"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


def write_scored(
    pairs: PairFile,
    score_batch: Callable[[PairBatch], Any],
    output: PathLike = "-",
    *,
    score_only: bool = False,
    label: str = "score",
) -> None:
    """Write each record with a field named `label` added, or with `score_only` one number a line.

    The output's suffix may name another format. Pairs that no record can hold alone, such as those
    of aligned files or of a tree, come out as x, y and the score. Text is written in UTF-8.
    """
    check_outputs([output], pairs.paths)
    is_aligned = pairs._first.use == "side"
    is_piped = not is_aligned and any(isinstance(part.sources[0], Pipe) for part in pairs._parts)
    for _ in pairs._items() if is_stream(output) and not is_piped else ():
        pass  # what is printed cannot be taken back, so find bad rows first
    shapes = [part.shape for part in pairs._parts if part.shape]
    is_once = is_piped and all(shape.kind != "turns" for shape in shapes)
    scored = _scored(pairs, score_batch, is_once)
    scored = itertools.chain([first := next(scored)], scored)
    is_bare = is_aligned or pairs.format in ("npy", "text") or any(map(_is_bare, shapes))
    with atomic_write(output) as stream:
        if not (score_only or is_bare):
            table = _common_table([part.table for part in pairs._parts])
            _write_records(stream, scored, table, output, label)
            return
        cells = [] if score_only else first[1].cells
        shown = [at for at, column in enumerate(cells[:2]) if not isinstance(column, np.ndarray)]
        own = pairs.format if pairs.format in ("csv", "json", "jsonl", "parquet") else "tsv"
        named = SUFFIX_FORMATS.get(format_suffix(os.fspath(output)), own)
        format = "tsv" if score_only or named == "npy" else named
        names = [*("xy"[at] for at in shown), label]
        with _row_sink(stream, format, names, format.startswith("json"), label) as put:
            for _, items, scores in scored:
                columns = [*(items.cells[at].to_pylist() for at in shown), _as_numbers(scores)]
                put([dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)])


def write_table(output: PathLike, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write results as CSV, JSON, JSON Lines or Parquet by the suffix, and otherwise as TSV."""
    format = SUFFIX_FORMATS.get(format_suffix(os.fspath(output)), "tsv")
    with atomic_write(output) as stream:
        if format == "parquet":
            columns = list(zip(*rows, strict=True)) or [()] * len(names)
            typed = [c if len(set(map(type, c))) < 2 else list(map(str, c)) for c in columns]
            with _parquet_sink(
                stream, (batch := pa.record_batch(typed, list(names))).schema
            ) as put:
                put(batch)
            return
        spelt = (lambda value: value) if format.startswith("json") else plain_text
        records = (dict(zip(names, map(spelt, row), strict=True)) for row in rows)
        with _row_sink(stream, format, list(names), True, score=names[-1]) as put:
            while some := list(itertools.islice(records, _BATCH_ROWS)):
                put(some)


def write_lines(output: PathLike, texts: Iterable[str]) -> None:
    """Write each text as one line, with spaces for its own line ends."""
    with atomic_write(output) as stream:
        for text in texts:
            _emit(stream, text.replace("\r", " ").replace("\n", " ") + "\n")


def _as_numbers(scores: list[float]) -> list[Number]:
    return [Number(score_text(score)) for score in scores]


def _is_bare(shape: Shape) -> bool:
    return shape.kind in ("tree", "mapping") or shape.is_nested or shape.has_many_ys


def _scored(pairs: PairFile, score_batch: Callable[[PairBatch], Any], once: bool) -> Scored:
    for part, whole in pairs._items(once, whole=True):
        for items in (whole[at : at + _BATCH_ROWS] for at in range(0, len(whole), _BATCH_ROWS)):
            result = score_batch(pairs._batch(items.cells, items.pairs))
            scores = result.tolist() if hasattr(result, "tolist") else list(result)
            yield part, items, scores


def _write_records(
    stream: BinaryIO, scored: Scored, table: Any, output: PathLike, label: str
) -> None:
    names, format = _field_names(table), _other_format(output, table) or table.format
    free = itertools.chain([label], (f"{label}_{number}" for number in itertools.count(2)))
    label = next(name for name in free if not any(same_name(name, taken) for taken in names))
    if format == table.format == "parquet":
        field = pa.field(label, pa.float64())
        with _parquet_sink(stream, table.schema.append(field)) as put:
            for chunk, rows, changes, scores in _by_record(scored):
                batch = _rows_of(chunk.raw, rows)
                for name in {name for change in changes for name in change}:
                    both = zip(changes, batch[name].to_pylist(), strict=True)
                    at = batch.schema.get_field_index(name)
                    cells = pa.array([new.get(name, old) for new, old in both], batch[name].type)
                    batch = batch.set_column(at, batch.schema.field(at), cells)
                put(batch.append_column(field, pa.array(scores, field.type)))
        return
    dialect = table.dialect if isinstance(table, Delimited) and format == table.format else None
    if dialect and format == "csv" and table.text.mark:
        _emit(stream, "\ufeff")  # without it, Excel does not read UTF-8
    header = [*table.names, label] if table.names else table.is_named
    with _row_sink(stream, format, [*names, label], header, label, dialect) as put:
        for chunk, rows, changes, scores in _by_record(scored):
            records = chunk.records()
            written: list[Any] = []
            for row, change, score in zip(rows, changes, _as_numbers(scores), strict=True):
                if isinstance(record := change.get(None, records[row]), list):
                    written.append([*record, score])
                elif label in record:
                    raise InputError(f"a later record has {label!r}, which the first ones lack")
                else:
                    change = {k: v for k, v in change.items() if v is not None or k in record}
                    written.append({**record, **change, label: score})
            put(written)


def _by_record(scored: Scored) -> Iterator[tuple[Chunk, Any, list[dict[Any, Any]], list[float]]]:
    """Chunks, with the row of each reply, the changes that leave its pair alone, and its score."""
    for part, batches in itertools.groupby(scored, lambda batch: batch[0]):
        waiting: dict[int, float] = {}
        for _, items, scores in batches:
            if items.chunk and part.shape:
                rows = items.records - items.chunk.first
                chats = items.chunk.records() if part.shape.kind == "chat" else None
                changes = [
                    _cut(part.shape, chats[row], pair) if chats else {}
                    for row, pair in zip(rows.tolist(), items.pairs, strict=True)
                ]
                yield items.chunk, rows, changes, scores
            else:  # a row's pair may come long before or after it
                waiting.update(zip(items.records.tolist(), scores, strict=True))
        for chunk in part.table.chunks(BadRows(skip=True)) if waiting else ():
            rows = [row for row in range(len(chunk)) if chunk.first + row in waiting]
            yield chunk, rows, [{}] * len(rows), [waiting[chunk.first + row] for row in rows]


def _cut(shape: Shape, record: Any, pair: Pair) -> dict[Any, Any]:
    """New values for a chat's fields, so that it holds just this pair. None names the record."""
    chat, turns = shape.roles["chat"], [turn for turn in (pair.context, pair.reply) if turn]
    value, messages = chat.of(record), [turn.message for turn in turns if turn.message is not None]
    if chat.path[1:] or (len(as_list(value)) <= len(messages) and "reply" not in shape.roles):
        return {}
    cleared = [shape.roles.get("reply")] if turns[-1].message is not None else []
    cleared += [] if pair.is_last else [*shape.wrong, shape.roles.get("label")]
    if not isinstance(value, str):
        cut: Any = messages
    elif isinstance(as_list(value), list):
        cut = compose(messages)
    else:
        cut = "".join(messages).strip(" ")
    return {field.path[0]: None for field in cleared if field} | {(*chat.path, None)[0]: cut}


def write_selected(
    pairs: PairFile,
    keep: Any,
    outputs: Sequence[PathLike] | PathLike,
    rejected: Sequence[PathLike] | PathLike = (),
) -> None:
    """Write the records whose flag in `keep` is true, unchanged and in order.

    There is a flag for each pair or, where the file has them, for each of its `conversations_of`.
    `outputs` has one path for a table and two for aligned files. The others go to `rejected`, if
    given. No file is replaced until all are complete.
    """
    keep = np.asarray(keep)
    if keep.dtype != bool or keep.ndim != 1:
        raise TypeError(f"keep must hold one bool a pair, got {keep.dtype} of shape {keep.shape}")
    if chats := conversations_of(pairs):
        places, owners = [np.arange(len(some)) for some in chats.of_records], chats.of_records
    else:
        found: dict[Part, list[Any]] = {part: [np.zeros(0, np.intp)] for part in pairs._parts}
        for part, items in pairs._items():
            found[part].append(items.records)
        places = [np.concatenate(some) for some in found.values()]
        ends = np.cumsum([len(some) for some in places])
        owners = [slice(end - len(some), end) for end, some in zip(ends, places, strict=True)]
    if (count := chats.size if chats else sum(map(len, places))) != len(keep):
        raise InputError(
            f"{pairs._first.table.name} holds {count:,} {chats.noun if chats else 'pair'}s, but "
            f"{len(keep):,} were judged. Did it change while it was being read?"
        )
    flags = [keep[some] for some in owners]
    kept, others = ([p[f == flag] for p, f in zip(places, flags, strict=True)] for flag in (1, 0))
    _write_places(pairs, [(outputs, kept), *([(rejected, others)] if rejected else [])])


def _write_places(pairs: PairFile, outputs: list[tuple[Any, list[Any]]]) -> None:
    """Each output is a path for each side, and for each file its records' places, ascending."""
    by_side = list(zip(*(part.table.sides for part in pairs._parts), strict=True))
    groups = [[p] if isinstance(p, str | os.PathLike) else list(p) for p, _ in outputs]
    if any(len(group) != len(by_side) for group in groups):
        problem = "two aligned files need two outputs, one for each side"
        raise ValueError(problem if by_side[1:] else "one table needs one output")
    paths = [path for sides in zip(*groups, strict=True) for path in sides]
    check_outputs(paths, pairs.paths)
    with atomic_writes(paths) as streams, contextlib.ExitStack() as stack:
        targets = zip(paths, streams, strict=True)
        for sides in by_side:
            table, sinks = _common_table(sides), []
            for (_, places), (path, stream) in zip(outputs, targets, strict=False):
                sink = _selection_sink(stream, path, table, sum(map(len, places)))
                sinks.append((stack.enter_context(sink), places))
            for file, side in enumerate(sides):
                for chunk in side.chunks(BadRows(skip=True)):  # an earlier pass told of those
                    for put, places in sinks:
                        bounds = [chunk.first, chunk.first + len(chunk)]
                        start, end = np.searchsorted(places[file], bounds)
                        if start < end:
                            put((side, chunk, places[file][start:end] - chunk.first))


def _common_table(files: Sequence[Any]) -> Any:
    """The first file that has records, checked to have the layout of all the others."""
    tables = [table for table in files if table.sample] or files[:1]
    for table in tables[1:]:
        if table.layout != tables[0].layout:
            raise InputError(
                f"{tables[0].name} and {table.name} differ in format, columns or "
                "encoding, so their records cannot go into one file. Run them one by one"
            )
    return tables[0]


def _field_names(table: Any) -> list[str]:
    """Those of the first records, or the numbers of their places in a list."""
    return list(dict.fromkeys(name for record in table.sample for name in by_name(record)))


def _other_format(output: PathLike, table: Any) -> str | None:
    """The format that the output's name asks for, if the records are not in it."""
    named = SUFFIX_FORMATS.get(format_suffix(os.fspath(output)), table.format)
    if named == table.format or {named, table.format} == {"json", "jsonl"}:
        return None
    if "npy" in (named, table.format) or table.format == "text":
        warn(f"{output} is written as {table.format}, like the input, whatever its name says")
        return None
    return named


def _rows_of(batch: Any, rows: Any) -> Any:
    """Arrow cannot pick rows from columns of string views, but can join slices of them."""
    if "_view" not in str(batch.schema.types):
        return take(batch, rows)
    return pa.concat_batches([batch.slice(0, 0), *(batch.slice(row, 1) for row in rows)])


@contextlib.contextmanager
def _selection_sink(stream: BinaryIO, path: PathLike, first: Any, count: int) -> Iterator[Sink]:
    """Takes `count` records of files like `first`, each time as a table, a chunk and its rows."""
    # Records that keep their file's suffix keep their bytes, even if that suffix was wrong.
    is_alike = format_suffix(os.fspath(path)) == first.source.suffix
    other = None if is_alike else _other_format(path, first)
    if other or isinstance(first.source, Sheet):
        names = _field_names(first)
        with _row_sink(stream, other or "csv", names, first.names or first.is_named) as put:
            yield lambda some: put(list(map(some[1].records().__getitem__, some[2])))
    elif first.format == "parquet":
        with _parquet_sink(stream, first.schema) as put:
            yield lambda some: put(_rows_of(some[1].raw, some[2]))
    elif first.format == "npy":
        _refuse_terminal(stream, ".npy")
        header = np.lib.format.header_data_from_array_1_0(np.empty(0, first.dtype))
        np.lib.format.write_array_header_1_0(stream, header | {"shape": (count, *first.shape[1:])})
        yield lambda some: stream.write(some[1].raw[some[2]].tobytes())
    else:
        gaps = itertools.chain([b"\n"], itertools.repeat(b",\n"))

        def write(data: bytes, table: Any = first) -> None:
            if stream.isatty():
                _emit(stream, data.decode("utf-8", "replace"))
            else:
                stream.write(table.text.original(data))

        def copy(some: Any) -> None:
            records = take(some[1].raw, some[2])
            if first.format == "json":
                write(next(gaps) + ",\n".join(records.to_pylist()).encode(), some[0])
            else:
                write(bytes(joined_bytes(records)), some[0])

        stream.write(b"" if stream.isatty() else first.text.mark)
        write(b"[" if first.format == "json" else first.preamble)
        yield copy
        write(b"\n]\n" * (first.format == "json"))


def _emit(stream: BinaryIO, text: str) -> None:
    """Write the text now, for whoever reads the other end of a pipe."""
    if stream.isatty():  # users' text must not steer a terminal
        text = _STEERING.sub(lambda found: visible(found[0]), text)
    stream.write(utf8(text))
    if hasattr(stream, "raw"):  # flushing a compressor would only make the file larger
        stream.flush()


@contextlib.contextmanager
def _row_sink(
    stream: BinaryIO,
    format: str,
    names: list[str],
    header: list[str] | bool,
    score: str | None = None,
    dialect: Any = None,
) -> Iterator[Sink]:
    """Takes records whose fields have these names. `header` says if they show, or as what."""

    def cells(record: Any) -> list[str | None]:
        values = record if isinstance(record, list) else [record.get(name) for name in names]
        unknown = [key for key in record if key not in names] if isinstance(record, dict) else []
        if unknown or len(values) != len(names):
            raise InputError(
                f"a later record has {excerpt((unknown or [record])[0])}, which the first ones "
                "lack, so the records make no table. Name an output that ends in .jsonl"
            )
        return list(map(cell_text, values))

    def line(texts: Sequence[str | None]) -> str:
        row, separator = [text or "" for text in texts], dialect.separator if dialect else ","
        if format == "csv":
            return separator.join(csv_cell(text, separator) for text in row) + "\n"
        if score:
            gap = f" {separator.strip()} " if format == "split" and separator.strip() else "\t"
            return gap.join(map(on_one_line, row)) + "\n"
        csv.writer(quoted := io.StringIO(), "excel-tab").writerow(row)
        return quoted.getvalue().removesuffix("\r\n") + "\n"

    def as_json(record: Any) -> str:
        return compose(record if header or isinstance(record, list) else list(record.values()))

    if format == "jsonl":
        yield lambda records: _emit(stream, "".join(as_json(r) + "\n" for r in records))
    elif format == "json":
        gaps = itertools.chain(["\n"], itertools.repeat(",\n"))
        _emit(stream, "[")
        yield lambda records: _emit(stream, "".join(next(gaps) + as_json(r) for r in records))
        _emit(stream, "\n]\n")
    elif format == "parquet":
        schema = pa.schema([(n, pa.float64() if n == score else pa.string()) for n in names])
        with _parquet_sink(stream, schema) as put:

            def as_batch(records: Any) -> Any:
                columns = zip(*map(cells, records), strict=True)
                return pa.record_batch([pa.array(one, pa.string()) for one in columns], names)

            yield lambda records: put(as_batch(records)) if records else None
    else:
        _emit(stream, line(names if header is True else header) if header else "")
        yield lambda records: _emit(stream, "".join(line(cells(r)) for r in records))


@contextlib.contextmanager
def _parquet_sink(stream: BinaryIO, schema: Any) -> Iterator[Sink]:
    """Takes Arrow batches, which are cast to `schema`."""
    import pyarrow.parquet as pq

    _refuse_terminal(stream, "Parquet")
    # Through a buffer, because the writer adds its footer even after an error.
    buffer, held = io.BytesIO(), []

    def put(batch: Any) -> None:
        held.extend([] if batch is None else [batch])
        size = sum(one.get_total_buffer_size() for one in held)
        if held and (batch is None or size > _ROW_GROUP_BYTES):
            writer.write_table(pa.Table.from_batches(held).cast(schema))
            held.clear()
            stream.write(buffer.getvalue())
            buffer.truncate(buffer.seek(0))

    with pq.ParquetWriter(buffer, schema) as writer:
        yield put
        put(None)
    stream.write(buffer.getvalue())


def _refuse_terminal(stream: BinaryIO, kind: str) -> None:
    if stream.isatty():
        raise ValueError(f"{kind} is binary and is not written to a terminal. Name an output file")
