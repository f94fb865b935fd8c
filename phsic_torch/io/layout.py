"""Guessing a CSV or TSV file's separator, quoting and header from its first lines."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import PREVIEW_ROWS, Preview
from phsic_torch.io.delimited import LONG_LINE_BYTES, Cutter, Delimited, Dialect, OpenQuote, decoded
from phsic_torch.io.fields import (
    CONVERSATION_NAME,
    ID_NAME,
    TEXT_NAMES,
    X_NAMES,
    has_shaped_names,
    is_number,
    kind_of,
    name_key,
    usual_pair,
)
from phsic_torch.io.lines import LineRun, Lines
from phsic_torch.io.options import ReadChoices, RowError, counted

MAX_TITLE_ROWS = 20
MAX_COLUMNS = 100_000
_SEPARATORS = (b"\t", b";", b",", b"|")  # on a tie, the one that is rarer in prose
_SEPARATOR_LINE = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?[,;\t]*\r?\n', re.I)
_OTHER_NAMES = """id index label score weight count text sentence word title translation original
    left right first second user assistant human bot message summary article english german french
    spanish italian portuguese russian chinese japanese korean arabic dutch
    frage antwort kontext contexte réponse pregunta respuesta pergunta resposta
    вопрос ответ 问题 回答
    speaker role sender author content turn conversation dialogue rejected timestamp
    en de fr es it pt ru zh ja ko ar nl cs pl tr sv fi eng deu fra spa"""
_NAME_KEYS = {*map(name_key, _OTHER_NAMES.split()), *X_NAMES, *TEXT_NAMES}
_NUMBER_NAMES = ("", "id", "index", "label", "score", "count", "weight")
_IDENTIFIER = re.compile(r"[^\W\d]\w*_\w+|(col|column|field|text|sent|sentence) ?[\dab]", re.I)


class Row(NamedTuple):
    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def open_delimited(lines: Lines, head: LineRun, expected: bytes | None, pairs: bool) -> Delimited:
    """`expected` is the separator that the file's name or the caller's format suggests."""
    name, sample, choices, guesses = lines.source.name, head.data, lines.choices, lines.guesses
    sample = _shortened(sample)
    declared = _SEPARATOR_LINE.match(sample)
    start = declared.end() if declared else 0
    if choices.separator:
        separator = choices.separator.encode()
    elif declared:
        separator = declared[1]
    elif choices.format == "tsv":
        separator = b"\t"
    else:
        separator = _guess_separator(name, sample, expected, choices, pairs)
        if separator != (expected or b"\t"):
            guesses.append(
                f"cells are separated by {separator.decode()!r} (`separator=` overrides)"
            )

    _, width, rows = _plain_reading(sample, start, separator)
    if width > MAX_COLUMNS:
        raise InputError(
            f"{name} has over {MAX_COLUMNS:,} columns. Name the right `separator=` or `format=`"
        )
    if not pairs and rows and _is_text_name(rows[0].cells) and choices.header is not False:
        width = 1  # and any commas below are prose
    header = _find_header(rows, width, choices)
    if header is not None:
        width = len(rows[header].cells)
        titles = sum(1 for row in rows[:header] if row.filled)
        start = rows[header].end
        if titles:
            guesses.append(f"skipped {counted(titles, 'title line')} above the header")
        if choices.header is None and not choices.field_names:
            guesses.append("the first row is a header (`header=False` overrides)")
    else:
        start = _after_comments(rows, width, start)
        first = next((row.cells for row in rows if row.start >= start and row.filled), [])
        if choices.header is None and all(map(_could_be_name, first)):
            guesses.append("there is no header (`header=True` overrides)")

    dialect = Dialect(separator.decode(), width, width)
    dialect = dataclasses.replace(dialect, bare_quotes=_has_bare_quotes(sample, dialect))
    body = [row.cells for row in _rows(sample, start, dialect) if row.filled]
    names = None if header is None else [cell.strip() for cell in rows[header].cells]
    kinds = [kind_of(row[i] for row in body if i < len(row)) for i in range(width)]
    least = width
    while least > 2 and kinds[least - 1] == "empty" and not (names and names[least - 1]):
        least -= 1
    padded = separator != b"\t" and _is_padded(sample, rows[header or 0 :], separator)
    dialect = dataclasses.replace(dialect, least_width=least, padded=padded)
    preview = Preview.flat(names, kinds, body)
    return Delimited(lines, dialect, preview, LineRun(sample[:start], head.position))


def _shortened(sample: bytes) -> bytes:
    """Without the middle of a very long last line of TSV, which each guess would copy."""
    start, end = 2 * LONG_LINE_BYTES, len(sample) - LONG_LINE_BYTES
    if end <= start or b"\t" not in sample or sample.find(b'"', start, end) >= 0:
        return sample
    return sample[:start] + b"\t" * sample.count(b"\t", start, end) + sample[end:]


def _guess_separator(
    name: str, sample: bytes, expected: bytes | None, choices: ReadChoices, pairs: bool
) -> bytes:
    readings = {s: _plain_reading(sample, 0, s) for s in _SEPARATORS if s in sample}
    for separator, (_, _, rows) in readings.items():
        header = _named_header(rows, choices)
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
    if spaces == {1 if choices.weight is None else 2}:
        return b" "
    if not pairs or b"\t" in sample:
        return b"\t"
    raise InputError(
        f"{name}: no tab, comma or semicolon divides its lines into pairs. "
        "Name the `separator=` or the `format=`, or give a second, aligned file"
    )


def _plain_reading(sample: bytes, start: int, separator: bytes) -> tuple[float, int, list[Row]]:
    """The share of rows that have the commonest width, that width, and the rows."""
    unsized = Dialect(separator.decode(), 0, 0)
    rows = _rows(sample, start, unsized, Cutter.quoted)
    reading = (*_commonest_width(rows), rows)
    if unsized.quotes_can_be_text:
        lines = _rows(sample, start, unsized, Cutter.line)
        share, width = _commonest_width(lines)
        joined = len(rows) < len(lines)
        if 1 < width <= MAX_COLUMNS and (
            reading[1] < 2 or share > reading[0] or (share == reading[0] and joined)
        ):
            return share, width, _rows(sample, start, Dialect(separator.decode(), width, width))
    return reading


def _commonest_width(rows: list[Row]) -> tuple[float, int]:
    widths = [len(row.cells) for row in rows if row.filled]
    if not widths:
        return 0.0, 1
    divided = [width for width in widths if width > 1]
    width, count = Counter(divided if 2 * len(divided) >= len(widths) else widths).most_common(1)[0]
    return count / len(widths), width


def _rows(
    sample: bytes,
    start: int,
    dialect: Dialect,
    cut: Callable[[Cutter, int], tuple[list[str], int] | None] = Cutter.record,
) -> list[Row]:
    """The first rows as `cut` reads them. One that it cannot read is split at every separator."""
    cutter = Cutter(sample, dialect)
    rows: list[Row] = []
    while start < len(sample) and len(rows) < PREVIEW_ROWS:
        record = None
        with contextlib.suppress(OpenQuote, RowError):
            record = cut(cutter, start)
        cells, end = record or cutter.line(start)
        cells = [cell[:LONG_LINE_BYTES] for cell in cells[: MAX_COLUMNS + 1]]
        rows.append(Row(decoded(cells) or [""], start, end))
        start = end
    return rows


def _find_header(rows: list[Row], width: int, choices: ReadChoices) -> int | None:
    if choices.header is False:
        return None
    named = _named_header(rows, choices)
    if named is not None:
        return named
    full = (
        i for i, row in enumerate(rows) if len(row.cells) == width and row.filled >= min(width, 2)
    )
    first = next(full, None)
    if first is None or first > MAX_TITLE_ROWS:
        return 0 if choices.header and rows else None
    if choices.header or choices.field_names or _is_text_name(rows[first].cells):
        return first
    below = [row.cells for row in rows[first + 1 :] if len(row.cells) == width]
    return first if _looks_like_header(rows[first].cells, below) else None


def _named_header(rows: list[Row], choices: ReadChoices) -> int | None:
    """The row that holds usual or requested names, unless what lies above it is data."""
    wanted = {name_key(name) for name in choices.field_names}
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if wanted:
            found = wanted <= {name_key(cell) for cell in row.cells}
        else:
            found = _has_usual_names(row.cells, rows[index + 1 :])
        if found:
            titles = index == 0 or any(above.filled < row.filled for above in rows[:index])
            return index if titles or wanted or _is_prose(rows[index + 1 :]) else None
    return None


def _has_usual_names(cells: list[str], below: list[Row]) -> bool:
    if has_shaped_names(cells):
        return True
    pair = usual_pair(cells)
    if pair is None or any(re.search(r"[.?!]", cells[index]) for index in pair):
        return False
    names = {cells[index] for index in pair}
    # Among pairs of letters, `x` and `y` are data.
    data = {cell for row in below for cell in row.cells[:2]}
    letters = bool(names & data) or all(len(cell) <= 1 for cell in data)
    return not (names == {"x", "y"} and len(cells) == 2 and letters)


def _is_text_name(cells: list[str]) -> bool:
    return len(cells) == 1 and name_key(cells[0]) in TEXT_NAMES + X_NAMES


def _is_prose(rows: list[Row]) -> bool:
    return 2 * sum(any(" " in cell.strip() for cell in row.cells) for row in rows) > len(rows)


def _looks_like_header(cells: list[str], below: list[list[str]]) -> bool:
    names = [cell.strip() for cell in cells]
    if not below:
        return False
    columns = list(zip(*below, strict=True))
    for name, column in zip(names, columns, strict=True):
        numbering = ID_NAME.fullmatch(name) and kind_of(column) == "number"  # such as "No."
        if not (_could_be_name(name) or numbering):
            return False
    if any(name and name in column for name, column in zip(names, columns, strict=True)):
        return False
    telling = len(below) >= (2 if len(names) > 2 else 10)  # a few numbers may be chance
    for name, column in zip(names, columns, strict=True):
        if kind_of(column) == "number" and (
            telling or name.lower() in _NUMBER_NAMES or ID_NAME.fullmatch(name)
        ):
            return True
    keys = [name_key(name) for name in names if name]
    known = [key in _NAME_KEYS or bool(CONVERSATION_NAME.fullmatch(key)) for key in keys]
    coded = [bool(_IDENTIFIER.fullmatch(name)) for name in names if name]
    if not _is_prose([Row(row, 0, 0) for row in below]):
        return all(known) and any(len(key) > 1 for key in keys)
    return all(a or b for a, b in zip(known, coded, strict=True)) or sum(known) >= 2


def _could_be_name(cell: str) -> bool:
    name = cell.strip()
    short = len(name) <= 40 and len(name.split()) <= 3
    value = is_number(name) or name.lower() in ("na", "nan", "null", "true", "false")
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
    if b'"' not in sample:
        return True
    mark = re.escape(dialect.separator.encode())
    wrapped = rb'(?<![^%s\n])"[^"]*(?:""[^"]*)*(?:"(?=%s|\r?\n)|\Z)' % (mark, mark)
    rest, count = re.subn(wrapped, b"", sample)
    return count == 0 or b'"' in rest


def _is_padded(sample: bytes, rows: list[Row], separator: bytes) -> bool:
    lines = (sample[row.start : row.end].rstrip() for row in rows if row.filled > 1)
    later = [cell for line in lines if b'"' not in line for cell in line.split(separator)[1:]]
    return any(later) and all(cell.startswith(b" ") for cell in later if cell)
