"""Opening an input: each file's format and fields, two aligned files as one, and shards."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import Cells, Chunk, FileTable, Position
from phsic_torch.io.examples import RecordShape, Sample
from phsic_torch.io.fields import choose_pair, choose_text
from phsic_torch.io.json_files import JsonTable, json_kind
from phsic_torch.io.layout import open_delimited
from phsic_torch.io.lines import Blank, Lines, MarkedDialogues, PlainText
from phsic_torch.io.npy_files import NpyTable
from phsic_torch.io.options import BadRows, Notices, ReadChoices, counted, excerpt
from phsic_torch.io.shapes import find_shape
from phsic_torch.io.sources import Pipe, Source
from phsic_torch.io.split_lines import SplitLines, long_separator
from phsic_torch.io.workbooks import WORKBOOK_MAGIC, Sheet

Use = Literal["pairs", "texts", "side"]  # a side is one of two aligned files

SUFFIX_FORMATS = {
    ".tsv": "tsv",
    ".tab": "tsv",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npy": "npy",
}
_TRANSLATION_XML = re.compile(rb"\W{0,4}(?:\s*<[?!][^>]*>)*\s*<(tmx|xliff)\b")
_SEPARATORS = {"tsv": b"\t", "csv": b","}


def open_table(source: Source, choices: ReadChoices, use: Use) -> FileTable:
    """The file in its format, which is told from its contents and its name."""
    head = source.head()
    pairs = use == "pairs"
    named = choices.format or SUFFIX_FORMATS.get(source.suffix)
    if head.startswith(b"\x93NUMPY") or (head and named == "npy"):
        return NpyTable(source)
    is_parquet = head.startswith(b"PAR1\x15") or (bool(head) and named == "parquet")
    is_workbook = head.startswith(WORKBOOK_MAGIC)
    if use == "side" and (is_parquet or is_workbook or named not in (None, "text", "npy")):
        raise InputError(
            f"{source.name} is a table, but each of two aligned files holds one text a line, or "
            "is a .npy file. Pass `format='text'` to read its lines whole, or give several tables "
            "by a quoted glob"
        )
    if is_parquet:
        from phsic_torch.io.parquet import Parquet

        return Parquet(source)
    if is_workbook:
        return _open_sheet(Sheet(source), choices, pairs)
    markup = _TRANSLATION_XML.match(head[:4096].replace(b"\0", b""))
    if markup and choices.format != "text":
        raise InputError(
            f"{source.name} is {markup[1].decode().upper()}, which is not read. Export it as TSV "
            "or as two aligned files"
        )

    lines = Lines(source, choices, head)
    if use == "side" or (named == "text" and not pairs):
        return PlainText(lines)
    if kind := json_kind(lines, named):
        return JsonTable(lines, kind)
    if named in (None, "text") and choices.separator is None and _is_marked_dialogue(lines, head):
        return MarkedDialogues(lines)
    if not pairs and not named and choices.field is None and choices.separator is None:
        return PlainText(lines)
    first = lines.head()
    if not first.data:
        return Blank(lines)
    if separator := long_separator(lines, first):
        return SplitLines(lines, first, separator)
    return open_delimited(lines, first, _SEPARATORS.get(named or ""), pairs)


def _open_sheet(sheet: Sheet, choices: ReadChoices, pairs: bool) -> FileTable:
    lines = Lines(
        sheet, dataclasses.replace(choices, separator=",", encoding="utf-8"), sheet.head()
    )
    lines.guesses += sheet.guesses
    first = lines.head()
    return open_delimited(lines, first, b",", pairs) if first.data else Blank(lines)


def _is_marked_dialogue(lines: Lines, head: bytes) -> bool:
    first = head.replace(b"\0", b"").lstrip().partition(b"\n")[0]
    return b"__eou__" in first and b"\t" not in first and lines.choices.field is None


@dataclass
class OpenedFile:
    """One file, opened on first use."""

    source: Source
    choices: ReadChoices
    use: Use
    notices: Notices

    @cached_property
    def table(self) -> FileTable:
        return open_table(self.source, self.choices, self.use)

    @cached_property
    def fields(self) -> list[int]:
        table = self.table
        if table.preview is None:
            return []
        choose = choose_pair if self.use == "pairs" else choose_text
        fields, guesses = choose(self.source.name, table.preview, self.choices)
        table.guesses += guesses
        return fields

    @cached_property
    def shape(self) -> RecordShape | None:
        table = self.table
        if self.use == "side" or table.preview is None:
            return None
        sample = Sample(self.source.name, table.preview, self.choices, table.guesses)
        return find_shape(sample, self.use == "pairs")

    def chunks(self, bad: BadRows, start: Position | None, records: bool) -> Iterator[Chunk]:
        """The file's chunks, with unusable vectors and weights marked as skipped."""
        if self.shape:
            chunks = self.shape.chunks(self.table, bad, start, records, self.use == "pairs")
        else:
            chunks = self.table.chunks(self.fields, bad, start, records)
        self.notices.say(self.source.name, self.table.guesses)
        for chunk in chunks:
            self.notices.say(self.source.name, self.table.guesses)
            for column in chunk.columns[:2]:
                if isinstance(column, np.ndarray) and not np.isfinite(column).all():
                    for row in np.flatnonzero(~np.isfinite(column).all(axis=1)).tolist():
                        self._skip(chunk, row, "a vector holds NaN or infinity", bad)
            if len(chunk.columns) == 3:
                self._parse_weights(chunk, bad)
            yield chunk

    def _parse_weights(self, chunk: Chunk, bad: BadRows) -> None:
        written = chunk.columns[2]
        if isinstance(written, np.ndarray):
            raise InputError(f"{self.source.name}: `weight=` names a field of vectors")
        weights = chunk.columns[2] = _numbers(written)
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))).tolist():
            problem = f"the weight {excerpt(written[row].as_py())} is not a number of at least 0"
            self._skip(chunk, row, problem, bad)

    def _skip(self, chunk: Chunk, row: int, problem: str, bad: BadRows) -> None:
        if chunk.skipped is None:
            chunk.skipped = np.zeros(len(chunk), dtype=bool)
        if not chunk.skipped[row]:
            bad.report(self.table.place(int(chunk.numbers[row])), problem)
            chunk.skipped[row] = True


def _numbers(texts: Cells) -> Cells:
    try:
        return np.array(texts.cast("float64").to_numpy())
    except ValueError:
        return np.array([_number(text) for text in texts.to_pylist()], dtype=np.float64)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


@dataclass
class Stretch:
    """Some of a file's rows: `count` of them, after the first `skip` from `start`."""

    side: OpenedFile
    start: Position | None = None
    skip: int = 0
    count: int | None = None

    def chunks(self, bad: BadRows, records: bool) -> Iterator[Chunk]:
        skip, left = self.skip, self.count
        for chunk in self.side.chunks(bad, self.start, records):
            if skip:
                chunk, skip = chunk[skip:], max(skip - len(chunk), 0)
            if left is not None:
                chunk, left = chunk[:left], max(left - len(chunk), 0)
            yield chunk
            if left == 0:
                return


@dataclass
class Part:
    """One file, or two that are read side by side."""

    stretches: list[Stretch]
    _lengths_checked: bool = False

    @property
    def sides(self) -> list[OpenedFile]:
        return [stretch.side for stretch in self.stretches]

    def chunks(self, bad: BadRows, records: bool) -> Iterator[Chunk]:
        streams = [stretch.chunks(bad, records) for stretch in self.stretches]
        for chunk in streams[0] if len(streams) == 1 else self._zipped(*streams):
            yield chunk.without(chunk.skipped)

    def split(self, count: int) -> list["Part"]:
        """Up to `count` parts of near equal length. This reads the files once."""
        if self.stretches[0].count is not None:
            return [self]
        surveys = [_survey(side) for side in self.sides]
        self._check_lengths([total for total, _ in surveys])
        total = surveys[0][0]
        cuts = sorted({total * index // count for index in range(count + 1)})
        parts = []
        for first, end in itertools.pairwise(cuts):
            stretches = []
            for side, (_, starts) in zip(self.sides, surveys, strict=True):
                row, start = next(entry for entry in reversed(starts) if entry[0] <= first)
                stretches.append(Stretch(side, start, first - row, end - first))
            parts.append(Part(stretches, _lengths_checked=True))
        return parts

    def _zipped(self, lefts: Iterator[Chunk], rights: Iterator[Chunk]) -> Iterator[Chunk]:
        if not self._lengths_checked and not any(isinstance(s.source, Pipe) for s in self.sides):
            # A quick pass now, so that a mismatch is not found after hours of encoding.
            self._check_lengths([_length(side) for side in self.sides])
            self._lengths_checked = True
        lefts, rights = filter(None, lefts), filter(None, rights)
        left, right, done = next(lefts, None), next(rights, None), 0
        while left and right:
            size = min(len(left), len(right))
            x, y = left[:size], right[:size]
            masks = [chunk.skipped for chunk in (x, y) if chunk.skipped is not None]
            skipped = np.logical_or.reduce(masks) if masks else None
            yield Chunk(x.columns + y.columns, x.numbers, x.records + y.records, None, skipped)
            done += size
            left, right = left[size:] or next(lefts, None), right[size:] or next(rights, None)
        rests = ((left, lefts), (right, rights))
        self._check_lengths([done + len(held or ()) + sum(map(len, rest)) for held, rest in rests])

    def _check_lengths(self, lengths: list[int]) -> None:
        if len(set(lengths)) > 1:
            x, y = (
                f"{side.source.name} has {counted(n, side.table.unit)}"
                for side, n in zip(self.sides, lengths, strict=True)
            )
            raise InputError(f"{x} but {y}. Aligned files need one line for each pair")


def _length(side: OpenedFile) -> int:
    return side.table.shape[0] if isinstance(side.table, NpyTable) else _survey(side)[0]


def _survey(side: OpenedFile) -> tuple[int, list[tuple[int, Position | None]]]:
    """A file's number of rows, and the rows at which reading can start."""
    total = 0
    starts: list[tuple[int, Position | None]] = [(0, None)]
    for chunk in side.chunks(BadRows(side.choices.skip_bad_rows), None, records=False):
        if chunk.position is not None:
            starts.append((total, chunk.position))
        total += len(chunk)
    return total, starts


def make_parts(sides: list[list[Source]], choices: ReadChoices, use: Use) -> list[Part]:
    notices = Notices()
    return [
        Part([Stretch(OpenedFile(source, choices, use, notices)) for source in sources])
        for sources in zip(*sides, strict=True)
    ]
