"""Guessing a CSV or TSV file's separator, quoting and header from its first lines."""

import contextlib
import dataclasses
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from phsic_torch.errors import InputError
from phsic_torch.io import fields
from phsic_torch.io.cells import Dialect, OpenQuote, split_line, split_quoted
from phsic_torch.io.reports import RowError, counted
from phsic_torch.io.settings import Settings
from phsic_torch.io.table import PREVIEW_ROWS, Preview

MAX_TITLE_ROWS = 20
MAX_COLUMNS = 100_000
_SEPARATORS = (b"\t", b";", b",", b"|")  # on a tie, the one that is rarer in prose
_SEPARATOR_LINE = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?[,;\t]*\r?\n', re.I)
_OTHER_NAMES = """id index label score weight count text sentence word title translation original
    left right first second user assistant human bot message summary article english german french
    spanish italian portuguese russian chinese japanese korean arabic dutch
    frage antwort kontext contexte réponse pregunta respuesta pergunta resposta
    вопрос ответ 问题 回答
    en de fr es it pt ru zh ja ko ar nl cs pl tr sv fi eng deu fra spa"""
_NAME_KEYS = {*map(fields.name_key, _OTHER_NAMES.split()), *fields.X_NAMES, *fields.TEXT_NAMES}
_NUMBER_NAMES = ("", "id", "index", "label", "score", "count", "weight")
_IDENTIFIER = re.compile(r"[^\W\d]\w*_\w+|(col|column|field|text|sent|sentence) ?[\dab]", re.I)


class Row(NamedTuple):
    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    preview: Preview
    body_start: int  # the offset in the sample of the first record
    guesses: list[str]


def guess_layout(
    name: str, sample: bytes, expected: bytes | None, settings: Settings, pairs: bool
) -> Layout:
    """`expected` is the separator that the file's name or the caller's format suggests."""
    guesses: list[str] = []
    declared = _SEPARATOR_LINE.match(sample)
    start = declared.end() if declared else 0
    if settings.separator:
        separator = settings.separator.encode()
    elif declared:
        separator = declared[1]
    elif settings.format == "tsv":
        separator = b"\t"
    else:
        separator = _guess_separator(name, sample, expected, settings, pairs)
        if separator != (expected or b"\t"):
            guesses.append(f"cells are separated by {separator.decode()!r} (--separator overrides)")

    _, width, rows = _plain_reading(sample, start, separator)
    if width > MAX_COLUMNS:
        raise InputError(
            f"{name} has over {MAX_COLUMNS:,} columns. Name the right --separator or --format"
        )
    if not pairs and rows and _is_text_name(rows[0].cells) and settings.header is not False:
        width = 1  # and any commas below are prose
    header = _find_header(rows, width, settings)
    if header is not None:
        width = len(rows[header].cells)
        titles = sum(1 for row in rows[:header] if row.filled)
        start = rows[header].end
        if titles:
            guesses.append(f"skipped {counted(titles, 'title line')} above the header")
        if settings.header is None and not settings.field_names:
            guesses.append("the first row is a header (--no-header overrides)")
    else:
        start = _after_comments(rows, width, start)
        first = next((row.cells for row in rows if row.start >= start and row.filled), [])
        if settings.header is None and all(map(_could_be_name, first)):
            guesses.append("there is no header (--header overrides)")

    dialect = Dialect(separator, width, width)
    dialect = dataclasses.replace(dialect, bare_quotes=_has_bare_quotes(sample, dialect))
    body = [row.cells for row in _rows(sample, start, dialect) if row.filled]
    names = None if header is None else [cell.strip() for cell in rows[header].cells]
    kinds = [fields.kind_of(row[i] for row in body if i < len(row)) for i in range(width)]
    least = width
    while least > 2 and kinds[least - 1] == "empty" and not (names and names[least - 1]):
        least -= 1
    padded = separator != b"\t" and _is_padded(sample, rows[header or 0 :], separator)
    dialect = dataclasses.replace(dialect, least_width=least, padded=padded)
    return Layout(dialect, Preview(names, kinds), start, guesses)


def _guess_separator(
    name: str, sample: bytes, expected: bytes | None, settings: Settings, pairs: bool
) -> bytes:
    readings = {s: _plain_reading(sample, 0, s) for s in _SEPARATORS if s in sample}
    for separator, (_, _, rows) in readings.items():
        header = _named_header(rows, settings)
        if header is not None and len(rows[header].cells) > 1:
            return separator
    shares = {s: share for s, (share, width, _) in readings.items() if width > 1}
    if not pairs:  # one column of prose must not be cut at its commas
        shares = {s: share for s, share in shares.items() if s == expected or share == 1}
        if expected == b"\t":
            return expected
    best = max(shares, key=shares.__getitem__, default=None)
    if b"\t" in shares and (expected == b"\t" or shares[b"\t"] > 0.5):
        return b"\t"
    if best is not None and (shares[best] > 0.5 or best in (expected, b"\t")):
        return best
    if expected and (expected in sample or not pairs):
        return expected
    spaces = {line.strip().count(b" ") for line in sample.split(b"\n") if line.strip()}
    if spaces == {1 if settings.weight is None else 2}:
        return b" "
    if not pairs or b"\t" in sample:
        return b"\t"
    raise InputError(
        f"{name}: no tab, comma or semicolon divides its lines into pairs. "
        "Name the --separator or the --format, or give a second, aligned file"
    )


def _plain_reading(sample: bytes, start: int, separator: bytes) -> tuple[float, int, list[Row]]:
    """The share of rows that have the commonest width, that width, and the rows."""
    rows = _split(sample, start, separator, quoting=True)
    reading = (*_commonest_width(rows), rows)
    if Dialect(separator, 0, 0).quotes_can_be_text:
        lines = _split(sample, start, separator, quoting=False)
        share, width = _commonest_width(lines)
        joined = len(rows) < len(lines)
        if 1 < width <= MAX_COLUMNS and (
            reading[1] < 2 or share > reading[0] or (share == reading[0] and joined)
        ):
            return share, width, _rows(sample, start, Dialect(separator, width, width))
    return reading


def _commonest_width(rows: list[Row]) -> tuple[float, int]:
    widths = [len(row.cells) for row in rows if row.filled]
    if not widths:
        return 0.0, 1
    divided = [width for width in widths if width > 1]
    width, count = Counter(divided if 2 * len(divided) >= len(widths) else widths).most_common(1)[0]
    return count / len(widths), width


def _split(sample: bytes, start: int, separator: bytes, quoting: bool) -> list[Row]:
    rows: list[Row] = []
    while start < len(sample) and len(rows) < PREVIEW_ROWS:
        record = None
        if quoting:
            with contextlib.suppress(OpenQuote):
                record = split_quoted(sample, start, separator, most=MAX_COLUMNS)
        cells, end = record or split_line(sample, start, separator)
        rows.append(_row(cells[: MAX_COLUMNS + 1], start, end))
        start = end
    return rows


def _rows(sample: bytes, start: int, dialect: Dialect) -> list[Row]:
    rows: list[Row] = []
    while start < len(sample) and len(rows) < PREVIEW_ROWS:
        try:
            cells, end = dialect.record(sample, start, final=True)
        except RowError:
            cells, end = split_line(sample, start, dialect.separator)
        rows.append(_row(cells, start, end))
        start = end
    return rows


def _row(cells: list[bytes], start: int, end: int) -> Row:
    return Row([cell.decode("utf-8", "replace") for cell in cells], start, end)


def _find_header(rows: list[Row], width: int, settings: Settings) -> int | None:
    if settings.header is False:
        return None
    named = _named_header(rows, settings)
    if named is not None:
        return named
    full = (
        i for i, row in enumerate(rows) if len(row.cells) == width and row.filled >= min(width, 2)
    )
    first = next(full, None)
    if first is None or first > MAX_TITLE_ROWS:
        return 0 if settings.header and rows else None
    if settings.header or settings.field_names or _is_text_name(rows[first].cells):
        return first
    below = [row.cells for row in rows[first + 1 :] if len(row.cells) == width]
    return first if _looks_like_header(rows[first].cells, below) else None


def _named_header(rows: list[Row], settings: Settings) -> int | None:
    """The row that holds usual or requested names, unless what lies above it is data."""
    wanted = {fields.name_key(name) for name in settings.field_names}
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if wanted:
            found = wanted <= {fields.name_key(cell) for cell in row.cells}
        else:
            found = _has_usual_names(row.cells, rows[index + 1 :])
        if found:
            titles = index == 0 or any(above.filled < row.filled for above in rows[:index])
            return index if titles or wanted or _is_prose(rows[index + 1 :]) else None
    return None


def _has_usual_names(cells: list[str], below: list[Row]) -> bool:
    pair = fields.usual_pair(cells)
    if pair is None or any(re.search(r"[.?!]", cells[index]) for index in pair):
        return False
    names = {cells[index] for index in pair}
    # Among pairs of letters, `x` and `y` are data.
    data = {cell for row in below for cell in row.cells[:2]}
    letters = bool(names & data) or all(len(cell) <= 1 for cell in data)
    return not (names == {"x", "y"} and len(cells) == 2 and letters)


def _is_text_name(cells: list[str]) -> bool:
    return len(cells) == 1 and fields.name_key(cells[0]) in fields.TEXT_NAMES + fields.X_NAMES


def _is_prose(rows: list[Row]) -> bool:
    return 2 * sum(any(" " in cell.strip() for cell in row.cells) for row in rows) > len(rows)


def _looks_like_header(cells: list[str], below: list[list[str]]) -> bool:
    names = [cell.strip() for cell in cells]
    if not below or not all(map(_could_be_name, names)):
        return False
    columns = list(zip(*below, strict=True))
    if any(name and name in column for name, column in zip(names, columns, strict=True)):
        return False
    telling = len(below) >= (2 if len(names) > 2 else 10)  # a few numbers may be chance
    for name, column in zip(names, columns, strict=True):
        if fields.kind_of(column) == "number" and (telling or name.lower() in _NUMBER_NAMES):
            return True
    keys = [fields.name_key(name) for name in names if name]
    known = [key in _NAME_KEYS for key in keys]
    coded = [bool(_IDENTIFIER.fullmatch(name)) for name in names if name]
    if not _is_prose([Row(row, 0, 0) for row in below]):
        return all(known) and any(len(key) > 1 for key in keys)
    return all(a or b for a, b in zip(known, coded, strict=True)) or sum(known) >= 2


def _could_be_name(cell: str) -> bool:
    name = cell.strip()
    short = len(name) <= 40 and len(name.split()) <= 3
    value = fields.is_number(name) or name.lower() in ("na", "nan", "null", "true", "false")
    return short and not value and not name.endswith((".", "?", "!"))


def _after_comments(rows: list[Row], width: int, start: int) -> int:
    for row in rows:
        if row.filled and not (row.cells[0].startswith("#") and len(row.cells) != width):
            break
        start = row.end
    return start


def _has_bare_quotes(sample: bytes, dialect: Dialect) -> bool:
    """Whether quotes are text: no cell is wrapped in them, or some quote stands unwrapped."""
    if not dialect.quotes_can_be_text:
        return False
    mark = re.escape(dialect.separator)
    wrapped = rb'(?<![^%s\n])"[^"]*(?:""[^"]*)*(?:"(?=%s|\r?\n)|\Z)' % (mark, mark)
    rest, count = re.subn(wrapped, b"", sample)
    return count == 0 or b'"' in rest


def _is_padded(sample: bytes, rows: list[Row], separator: bytes) -> bool:
    lines = (sample[row.start : row.end].rstrip() for row in rows if row.filled > 1)
    later = [cell for line in lines if b'"' not in line for cell in line.split(separator)[1:]]
    return any(later) and all(cell.startswith(b" ") for cell in later if cell)
