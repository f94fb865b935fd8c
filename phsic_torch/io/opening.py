"""Opening an input: each file's format and shape, two aligned files as one, and shards."""

import dataclasses
import itertools
import json
import logging
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io import workbook
from phsic_torch.io.delimited import Delimited
from phsic_torch.io.options import BadRows, ReadChoices, counted, excerpt
from phsic_torch.io.pairing import Items, read_items
from phsic_torch.io.shapes import Shape, find_shape
from phsic_torch.io.sources import Pipe, Position, Source, Text, first_piece, temporary_file
from phsic_torch.io.tables import (
    SAMPLE_RECORDS,
    JsonTable,
    NpyTable,
    ParquetTable,
    PlainText,
    RecordTable,
    json_kind,
    refuse_foreign,
)

Use = Literal["pairs", "test", "texts", "side"]  # a side is one of two aligned files
Start = tuple[Position | None, int]  # of a chunk, with the place of its first record

SUFFIX_FORMATS = {
    **{f".{name}": name for name in ("tsv", "csv", "jsonl", "json", "parquet", "npy")},
    **{".tab": "tsv", ".ndjson": "jsonl", ".pq": "parquet"},
}
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WORKBOOK_MEMORY = 12  # times the longest record
# Text whose markup would be taken for words or cells, by how it starts.
_MARKED_UP = {
    rb"(\s*<[?!][^>]*>)*\s*<tmx\b": "TMX. Export it as TSV",
    rb"(\s*<[?!][^>]*>)*\s*<xliff\b": "XLIFF. Export it as TSV",
    rb"\s*(WEBVTT\s|\d+\s+[\d:,.]+ --> \d)": "subtitles. Save their text without the times",
    rb"(.*\n){0,2}\W{0,4}[-/.\d]{6,10}, \d\d?[:.]\d\d[^\n\t]{0,9}(\] | - )[^:\n]{1,40}: ": (
        "a chat exported as text. Save it as a table of time, speaker and text"
    ),
}
_TAGGED_WORD = re.compile(rb"(?m)^\S+\t([A-Z][A-Z$\d]{1,6}|[^\w\s]{1,2})(\t\S+)*\r?$|^<.*>\r?$")

_log = logging.getLogger("phsic_torch")


def open_table(source: Source, choices: ReadChoices, use: Use) -> RecordTable:
    """The file in its format, which is told from its contents and its name."""
    head, pairs = first_piece(source.pieces()), use in ("pairs", "test")
    named = choices.format or SUFFIX_FORMATS.get(source.suffix)
    if head.startswith(b"\x93NUMPY") or (head and named == "npy"):
        return NpyTable(source, choices)
    is_parquet = head.startswith(b"PAR1\x15") or (head and named == "parquet")
    is_workbook = head.startswith(_WORKBOOK_MAGIC)
    if use == "side" and (is_parquet or is_workbook or named not in (None, "text", "npy")):
        raise InputError(
            f"{source.name} is a table, but each of two aligned files holds one text a line, or "
            "is a .npy file. Pass `format='text'` to read its lines whole, or give several tables "
            "by a quoted glob"
        )
    if is_parquet:
        return ParquetTable(source, choices)
    if is_workbook:
        sheet = Sheet(source, choices)
        text = Text(sheet, dataclasses.replace(choices, separator=",", encoding="utf-8"))
        text.guesses += sheet.guesses
        return Delimited(text, ",", pairs)
    refuse_foreign(source)
    text = Text(source, choices)
    if choices.format != "text":
        _refuse_markup(text, use)
    if use == "side" or (named == "text" and not pairs):
        return PlainText(text)
    if kind := json_kind(text, named):
        table = JsonTable(text, kind)
        table.unit = "row" if isinstance(source, HeldRecords) else table.unit
        return table
    is_open = named in (None, "text") and not (choices.separator or choices.field or choices.text)
    first = text.head.lstrip().partition(b"\n")[0]
    if is_open and b"__eou__" in first and b"\t" not in first:
        return PlainText(text, "dialogue")
    if is_open and not pairs:
        return PlainText(text)
    return Delimited(text, {"tsv": "\t", "csv": ","}.get(named or ""), pairs)


def _refuse_markup(text: Text, use: Use) -> None:
    name, head, choices = text.source.name, text.head[:4096], text.choices
    for start, description in _MARKED_UP.items():
        if re.match(start, head):
            raise InputError(f"{name} is {description}, or read whole lines with `format='text'`")
    tags = _TAGGED_WORD.findall(head)
    is_tagged = any(tag for tag, _ in tags) and len(tags) > 0.8 * len(re.findall(rb"\S.*", head))
    if is_tagged and use == "texts" and choices.field is None:
        raise InputError(
            f"{name} is a vertical corpus, with a tagged word a line. Convert it to CoNLL-U or "
            "to running text, or read whole lines with `format='text'`"
        )


class Sheet(Source):
    """A workbook, as the CSV that its first table would be saved as."""

    def __init__(self, book: Source, choices: ReadChoices) -> None:
        super().__init__(book.path)
        self._book, self._megabytes = book, _WORKBOOK_MEMORY * max(choices.max_record_mb, 16)
        self.guesses: list[str] = []

    def _open(self) -> Any:
        if self._copy is None:
            copy, limit = temporary_file(self), str(self._megabytes * 2**20)
            command = [
                sys.executable,
                "-P",
                workbook.__file__,
                self._book.plain_file(),
                copy,
                limit,
            ]
            run = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
            if re.search(b"MemoryError|memory allocation|limit exceeded", run.stderr):
                raise InputError(
                    f"{self.name} unfolds to over {self._megabytes:,} MB. Save it as CSV, or "
                    "raise `max_record_mb=`"
                )
            if run.returncode:
                problem = "is an office document but no workbook, or is damaged or has a password"
                raise InputError(f"{self.name} {problem}. Save it as CSV")
            count, _, name = run.stdout.decode().partition(" ")
            guess = f"of {count} sheets only {excerpt(name)} is read (save another as CSV)"
            self._copy, self.guesses = copy, [guess] * (int(count) > 1)
        return open(self._copy, "rb")  # noqa: PTH123


class HeldRecords(Pipe):
    """A data frame, a data set or some dicts, as the JSON Lines that they would be saved as."""

    def __init__(self, table: Any) -> None:
        super().__init__("", _json_lines(_records_of(table)))
        self.name, self.suffix = "the table", ".jsonl"


def is_table(value: Any) -> bool:
    """Whether it holds records, as opposed to paths."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names")


def _records_of(table: Any) -> Iterator[Any]:
    if hasattr(table, "itertuples"):  # pandas, whose columns are numbered if they have no names
        rows, names = table.itertuples(index=False, name=None), list(map(str, table.columns))
        is_named = names != list(map(str, range(len(names))))
        yield from (dict(zip(names, row, strict=True)) for row in rows) if is_named else rows
    elif hasattr(table, "to_pylist"):
        for at in range(0, len(table), SAMPLE_RECORDS):
            yield from table.slice(at, SAMPLE_RECORDS).to_pylist()
    else:
        yield from table.iter_rows(named=True) if hasattr(table, "iter_rows") else table


def _json_lines(records: Iterator[Any]) -> Iterator[bytes]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping) or hasattr(value, "tolist"):
            return dict(value) if isinstance(value, Mapping) else value.tolist()
        return None if str(value) in ("<NA>", "NaT") or isinstance(value, bytes) else str(value)

    encode = json.JSONEncoder(default=plain, skipkeys=True).encode
    while some := list(itertools.islice(records, SAMPLE_RECORDS)):
        yield "".join(encode(record) + "\n" for record in some).encode()


@dataclass
class OpenedFile:
    """One file, opened on first use."""

    source: Source
    choices: ReadChoices
    use: Use
    said: set[str]  # each guess is logged once, however many files of a set it holds for

    @cached_property
    def table(self) -> RecordTable:
        return open_table(self.source, self.choices, self.use)

    @cached_property
    def shape(self) -> Shape | None:
        return find_shape(self.table, self.use)

    def items(
        self, bad: BadRows, start: Start = (None, 0), once: bool = False, whole: bool = False
    ) -> Iterator[Items]:
        if self.shape is None:
            for _ in self.table.chunks(bad):  # a cut-off archive looks empty too
                pass
            return
        self.source.is_last_pass = once
        as_texts = self.use in ("texts", "side")
        for items in read_items(self.table, self.shape, bad, as_texts, start, whole):
            self.tell_guesses()
            yield items

    def tell_guesses(self) -> None:
        if new := [guess for guess in self.table.guesses if guess not in self.said]:
            self.said.update(new)
            _log.warning("%s: %s", self.source.name, "; ".join(dict.fromkeys(new)))

    def describe_format(self) -> str:
        table = self.table
        how = table.format.upper().replace("TEXT", "lines").replace("PARQUET", "Parquet")
        if isinstance(table, Delimited):
            separator = table.dialect.separator
            how = "a workbook" if isinstance(table.source, Sheet) else how.replace("SPLIT", "text")
            how += "" if separator in ",\t" else f" split at {separator!r}"
            how += " with a header" if table.names else " with no header"
        return how

    def describe(self, conversations: int) -> str:
        """How it is read, in a few words."""
        how, shape = self.describe_format(), self.shape
        if shape is None or self.use == "side" or (how == "lines" and shape.kind == "text"):
            return how
        rows = shape.messages or shape
        names = {role: one.name for role, one in (shape.roles | rows.roles).items()}
        names |= {"groups": " and ".join(one.name for one in rows.groups)}
        names |= {"wrong": " and ".join(one.name for one in shape.wrong)}
        if shape.kind in ("pair", "choice", "text"):
            opening, phrases = "", _FIELD_PHRASES
        else:
            opening, phrases = counted(conversations, "conversation"), _TURN_PHRASES
            names["order"] = "" if "parent" in names else names.get("order", "")
        parts = (phrase.format(names[role]) for role, phrase in phrases.items() if names.get(role))
        return f"{how}; {opening}{''.join(parts)}"


_JUDGING_PHRASES = {"wrong": ", wrong replies in {}", "label": ", true or false by {}"}
_FIELD_PHRASES = {
    "text": "the text is {}",
    "x": "x is {}",
    "input": " then {}",
    "history": " after {}",
    "y": ", y is {}",
    "candidates": ", y is one of {}",
    "answer": " by {}",
    "weight": ", weighed by {}",
    **_JUDGING_PHRASES,
}
_TURN_PHRASES = {
    **dict.fromkeys(("chat", "tree", "mapping"), " in {}"),
    "reply": " then {}",
    "groups": " by {}",
    "parent": ", linked by {}",
    "order": ", in order of {}",
    "clock": " and {}",
    "text": ", a turn in each {}",
    **_JUDGING_PHRASES,
}


@dataclass
class Part:
    """One file, or two that are read side by side. A shard has only `count` of their items."""

    sides: list[OpenedFile]
    starts: list[tuple[Start, int]] | None = None  # for each side, and the items to skip there
    count: int | None = None
    _is_checked: bool = False

    def items(self, bad: BadRows, once: bool, whole: bool) -> Iterator[list[Items]]:
        """Equally many items of each side, less the bad ones."""
        starts = self.starts or [((None, 0), 0)] * len(self.sides)
        streams = [
            _between(side.items(bad, start, once, whole), skip, self.count)
            for side, (start, skip) in zip(self.sides, starts, strict=True)
        ]
        for both in self._zipped(*streams) if streams[1:] else ([items] for items in streams[0]):
            is_bad = both[0].is_bad | both[-1].is_bad
            yield [items[np.flatnonzero(~is_bad)] for items in both] if is_bad.any() else both

    def split(self, count: int) -> list["Part"]:
        """Up to `count` parts of near equal length. This reads the files once."""
        if self.count is not None:
            return [self]
        totals, places = zip(*map(_starting_places, self.sides), strict=True)
        self._check_lengths(totals)
        parts = []
        cuts = sorted({totals[0] * index // count for index in range(count + 1)})
        for first, end in itertools.pairwise(cuts):
            rows = [max(row for row in starts if row <= first) for starts in places]
            starts = [(known[row], first - row) for known, row in zip(places, rows, strict=True)]
            parts.append(Part(self.sides, starts, end - first, True))
        return parts

    def _zipped(self, lefts: Iterator[Items], rights: Iterator[Items]) -> Iterator[list[Items]]:
        if not self._is_checked and not any(isinstance(side.source, Pipe) for side in self.sides):
            # A quick pass now, so that a mismatch is not found after hours of encoding.
            self._check_lengths([_starting_places(side)[0] for side in self.sides])
            self._is_checked = True
        left, right, done = next(lefts, None), next(rights, None), 0
        while left and right:
            size = min(len(left), len(right))
            yield [left[:size], right[:size]]
            done += size
            left, right = left[size:] or next(lefts, None), right[size:] or next(rights, None)
        rests = ((left, lefts), (right, rights))
        self._check_lengths([done + len(held or ()) + sum(map(len, rest)) for held, rest in rests])

    def _check_lengths(self, lengths: Iterable[int]) -> None:
        if len(set(lengths)) > 1:
            both = zip(self.sides, lengths, strict=True)
            x, y = (f"{side.source.name} has {counted(n, side.table.unit)}" for side, n in both)
            raise InputError(f"{x} but {y}. Aligned files need one line for each pair")


def _between(stream: Iterator[Items], skip: int, count: int | None) -> Iterator[Items]:
    for items in stream:
        if count is not None:
            items, skip = items[skip : skip + count], max(skip - len(items), 0)
            count -= len(items)
        yield from [items] if items else []
        if count == 0:
            return


def _starting_places(side: OpenedFile) -> tuple[int, dict[int, Start]]:
    """A file's number of items, and the items at which reading can start."""
    total, chunk = 0, None
    starts: dict[int, Start] = {}
    for items in side.items(BadRows(side.choices.skip_bad_rows)):
        if items.chunk and items.chunk is not chunk and items.chunk.position:
            starts[total] = items.chunk.position, items.first
        total, chunk = total + len(items), items.chunk
    return total, starts | {0: (None, 0)}


def make_parts(sides: list[list[Source]], choices: ReadChoices, use: Use) -> list[Part]:
    said: set[str] = set()
    files = ([OpenedFile(source, choices, use, said) for source in side] for side in sides)
    return [Part(list(both)) for both in zip(*files, strict=True)]
