"""Telling a file's format from its contents and its name."""

import contextlib
import re
from typing import Literal

from phsic_torch.errors import InputError
from phsic_torch.io import json_files, json_values
from phsic_torch.io.compression import BrokenStream
from phsic_torch.io.delimited import Delimited
from phsic_torch.io.lines import HEAD_BYTES, Lines
from phsic_torch.io.plain import Blank, PlainText
from phsic_torch.io.reports import RowError
from phsic_torch.io.settings import Settings
from phsic_torch.io.sources import Source
from phsic_torch.io.table import FileTable
from phsic_torch.io.vectors import Vectors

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
_SEPARATORS = {"tsv": b"\t", "csv": b","}
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"%PDF-\d": "a PDF document. Save its text",
    rb"SQLite format 3\0": "a database. Export the table as CSV",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    rb"\x80[\x02-\x05]": "a pickle, which is never opened. Save the data as Parquet",
    rb'(?s).{8}\{"__metadata__"': (
        "a saved model, not data. Check the order of the arguments, or give a count to --resume"
    ),
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*(\{\s*"|\[\s*["\[\d-]|"[^"\t\n]*"\s*[,\]]))')


def open_table(source: Source, settings: Settings, use: Use) -> FileTable:
    head = source.head()
    pairs = use == "pairs"
    named = settings.format or SUFFIX_FORMATS.get(source.suffix)
    if head.startswith(b"\x93NUMPY") or (head and named == "npy"):
        return Vectors(source)
    is_parquet = head.startswith(b"PAR1\x15") or (bool(head) and named == "parquet")
    if use == "side" and (is_parquet or named not in (None, "text", "npy")):
        raise InputError(
            f"{source.name} is a table, but each of two aligned files holds one text a line, or "
            "is a .npy file. Pass --format text to read its lines whole, or give several tables "
            "by a quoted glob"
        )
    if is_parquet:
        from phsic_torch.io.parquet import Parquet

        return Parquet(source, settings, pairs)

    lines = open_lines(source, settings, head)
    if use == "side" or (named == "text" and not pairs):
        return PlainText(lines)
    if kind := _json_kind(lines, named):
        reader = json_files.JsonLines if kind == "jsonl" else json_files.JsonDocument
        return reader(lines, pairs)
    if not pairs and not named and settings.field is None and settings.separator is None:
        return PlainText(lines)
    first = lines.head()
    if not first.data:
        return Blank(lines)
    return Delimited(lines, first, _SEPARATORS.get(named or ""), pairs)


def open_lines(source: Source, settings: Settings, head: bytes) -> Lines:
    for magic, description in _FOREIGN.items():
        if re.match(magic, head):
            raise InputError(f"{source.name} is {description}")
    return Lines(source, settings, head)


def _json_kind(lines: Lines, named: str | None) -> str | None:
    if lines.settings.format or named in _SEPARATORS:
        return named if named in ("json", "jsonl") else None
    text = b""
    with contextlib.suppress(BrokenStream):
        text = next(lines.pieces(), b"").strip()
    if not named and not _JSON_START.match(text):
        return None
    first, _, rest = text.partition(b"\n")
    if not named and lines.source.suffix and json_files.is_prose(first):
        return None
    if not rest:
        if len(first) < HEAD_BYTES and json_files.is_one_record(first):
            return "jsonl"
        if named == "jsonl" and first.startswith(b"{"):
            return "jsonl"
        return "json" if named or b"\t" not in first else None
    if _parses(first):
        return "jsonl"
    if not named and b"\t" in first.strip():
        return None
    # A broken first line of JSON Lines, or the opening of a document?
    opens_document = first.strip() == b"{" or first.startswith(b"[")
    if not opens_document and (named == "jsonl" or _parses(rest.partition(b"\n")[0])):
        return "jsonl"
    return "json"


def _parses(line: bytes) -> bool:
    try:
        json_values.parse(line.decode("utf-8", "replace"))
    except RowError:
        return False
    return True
