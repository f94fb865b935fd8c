"""Opening an input: each file's format and shape, and the line that says how it is read."""

import copy
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from phsic_torch.errors import InputError
from phsic_torch.io import tables, workbook
from phsic_torch.io.delimited import Delimited, Ragged
from phsic_torch.io.options import BadRows, ReadChoices, counted, excerpt
from phsic_torch.io.pairing import Items, read_items
from phsic_torch.io.shapes import Shape, find_shape
from phsic_torch.io.sources import Pipe, Source, Text, first_piece, open_sources, temporary_file
from phsic_torch.io.tables import SAMPLE_RECORDS, PlainText, RecordTable, Start

Use = Literal["pairs", "test", "texts", "baskets", "side"]  # a side is one of two aligned files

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


def open_table(source: Source, choices: ReadChoices, use: Use) -> RecordTable:
    """The file in its format, which is told from its contents and its name."""
    head, pairs = first_piece(source.pieces()), use in ("pairs", "test")
    named = choices.format or SUFFIX_FORMATS.get(source.suffix)
    if head.startswith(b"\x93NUMPY") or (head and named == "npy"):
        return tables.NpyTable(source, choices)
    is_parquet = head.startswith(b"PAR1\x15") or (head and named == "parquet")
    is_workbook = head.startswith(_WORKBOOK_MAGIC)
    if use == "side" and (is_parquet or is_workbook or named not in (None, "text", "npy")):
        raise InputError(
            f"{source.name} is a table, but each of two aligned files holds one text a line, or "
            "is a .npy file. Pass `format='text'` to read its lines whole, or give several tables "
            "by a quoted glob"
        )
    if is_parquet:
        return tables.ParquetTable(source, choices)
    if is_workbook:
        as_csv = copy.copy(choices)
        as_csv.separator, as_csv.encoding = ",", "utf-8"
        text = Text(Sheet(source, choices), as_csv)
        return Ragged(text, ",") if use == "baskets" else Delimited(text, ",", pairs)
    text = Text(source, choices)
    if choices.format != "text":
        _refuse_markup(text, use)
    if use == "side" or (named == "text" and not pairs):
        return PlainText(text)
    if kind := tables.json_kind(text, named):
        table = tables.JsonTable(text, kind)
        table.unit = "row" if isinstance(source, HeldRecords) else table.unit
        return table
    expected = {"tsv": "\t", "csv": ","}.get(named or "")
    if use == "baskets":
        return Ragged(text, expected)
    is_open = named in (None, "text") and not (choices.separator or choices.field or choices.text)
    first = text.head.lstrip().partition(b"\n")[0]
    if is_open and b"__eou__" in first and b"\t" not in first:
        return PlainText(text, "dialogue")
    if is_open and not pairs:
        return PlainText(text)
    return Delimited(text, expected, pairs)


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
        self.guesses = book.guesses

    def _open(self) -> Any:
        if self._copy is None:
            saved, limit = temporary_file(self), str(self._megabytes * 2**20)
            command = [sys.executable, "-P", workbook.__file__, self._book.plain_file(), saved]
            run = subprocess.run([*command, limit], capture_output=True, stdin=subprocess.DEVNULL)
            if re.search(b"MemoryError|memory allocation|limit exceeded", run.stderr):
                raise InputError(
                    f"{self.name} unfolds to over {self._megabytes:,} MB. Save it as CSV, or "
                    "raise `max_record_mb=`"
                )
            if run.returncode:
                problem = "is an office document but no workbook, or is damaged or has a password"
                raise InputError(f"{self.name} {problem}. Save it as CSV")
            count, _, name = run.stdout.decode().partition(" ")
            if int(count) > 1:
                guess = f"of {count} sheets only {excerpt(name)} is read (save another as CSV)"
                self.guesses.append(guess)
            self._copy = saved
        return open(self._copy, "rb")  # noqa: PTH123


class HeldRecords(Pipe):
    """A data frame, a data set or some dicts, as the JSON Lines that they would be saved as."""

    def __init__(self, table: Any) -> None:
        super().__init__("", _json_lines(_records_of(table)))
        self.name, self.suffix = "the table", ".jsonl"


def sources_of(given: Any) -> list[Source]:
    """Files by their paths, or a table in memory."""
    first = given[0] if isinstance(given, list | tuple) and given else None
    is_table = hasattr(given, "columns") or hasattr(given, "column_names")
    return [HeldRecords(given)] if is_table or isinstance(first, Mapping) else open_sources(given)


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


@dataclass(eq=False)
class Part:
    """One file or two aligned ones, opened on first use. A piece has only `count` of its items."""

    sources: Sequence[Source]
    choices: ReadChoices
    use: Use
    start: Start = (None, 0)
    skip: int = 0
    count: int | None = None

    @cached_property
    def table(self) -> RecordTable:
        sides = [open_table(source, self.choices, self.use) for source in self.sources]
        return tables.Aligned(sides) if sides[1:] else sides[0]

    @cached_property
    def shape(self) -> Shape | None:
        return find_shape(self.table, self.use)

    def items(self, bad: BadRows, once: bool, whole: bool) -> Iterator[Items]:
        """`once` promises that no pass follows. With `whole`, chunks hold unused fields too."""
        if self.shape is None:
            for _ in self.table.chunks(bad):  # a cut-off archive looks empty too
                pass
            return
        for source in self.sources:
            source.is_last_pass = once
        skip, left = self.skip, sys.maxsize if self.count is None else self.count
        for items in read_items(self.table, self.shape, bad, self.start, whole):
            self.table.tell_guesses()
            items, skip = items[skip : skip + left], max(skip - len(items), 0)
            if items:
                yield items
            if not (left := left - len(items)):
                return

    def pieces(self, count: int, total: int, starts: dict[int, Start]) -> Iterator["Part"]:
        """Up to `count` of near equal length. `starts` has the items where reading can start."""
        cuts = sorted({total * index // count for index in range(count + 1)})
        for first, end in itertools.pairwise(cuts):
            piece, row = copy.copy(self), max(row for row in starts if row <= first)
            piece.start, piece.skip, piece.count = starts[row], first - row, end - first
            yield piece

    def describe(self, conversations: int | None = None) -> str:
        """How it is read, in a few words."""
        how, shape = describe_format(self.table), self.shape
        is_lines = shape and shape.kind == "text" and how == "lines"
        if shape is None or is_lines or self.use in ("side", "baskets"):
            return how
        rows = shape.messages or shape
        named = {role: [one] for role, one in (shape.roles | rows.roles).items()}
        named |= {"groups": rows.groups, "wrong": shape.wrong}
        named |= {"order": []} if "parent" in named else {}
        if shape.kind == "text":
            return f"{how}; the text is {shape.roles['text'].name}"
        opening = counted(conversations, "conversation") if conversations else "conversations"
        return f"{how}; {'' if 'x' in named else opening}" + "".join(
            phrase + " and ".join(one.name for one in named[role])
            for role, phrase in _PHRASES.items()
            if named.get(role)
        )


def describe_format(table: RecordTable) -> str:
    how = {"text": "lines", "split": "text", "parquet": "Parquet"}.get(table.format)
    how = "a workbook" if isinstance(table.source, Sheet) else how or table.format.upper()
    if isinstance(table, Delimited):
        separator = table.dialect.separator
        how += "" if separator in ",\t" else f" split at {separator!r}"
        how += " with a header" if table.names else " with no header"
    return how


_PHRASES = {
    "x": "x is ",
    "input": " then ",
    "history": " after ",
    "y": ", y is ",
    "candidates": ", y is one of ",
    **dict.fromkeys(("chat", "tree", "mapping"), " in "),
    "reply": " then ",
    **dict.fromkeys(("answer", "groups"), " by "),
    "parent": ", linked by ",
    "order": ", in order of ",
    "clock": " and ",
    "text": ", a turn in each ",
    "weight": ", weighed by ",
    "wrong": ", wrong replies in ",
    "label": ", true or false by ",
}


def make_parts(sides: list[list[Source]], choices: ReadChoices, use: Use) -> list[Part]:
    return [Part(sources, choices, use) for sources in zip(*sides, strict=True)]
