"""CSV and TSV: the rules for the separator, the header, a title above it and a stray quote.

Arrow reads each block of lines that is regular. `csv.reader` reads the others, record by record.
"""

import importlib.util
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from phsic_torch.errors import InputError
from phsic_torch.io import names, tables
from phsic_torch.io.names import ID_NAME, has_role, is_sentence, name_key, usual_pair
from phsic_torch.io.options import MAX_COLUMNS, TURN_ROLES, BadRows, ReadChoices, RowError, counted
from phsic_torch.io.sources import LineReader, Text
from phsic_torch.io.tables import SAMPLE_RECORDS, Cells, Chunk, Keys, TextTable, strings

MAX_TITLE_ROWS = 20
MAX_QUOTED_TSV_BYTES = 2**20  # a quote in TSV that is still open after this much is text

_SAMPLE_BYTES = 2**16
_LINE_OVERHEAD_BYTES = 32  # so that a quote left open over short lines cannot fill the memory
_SEPARATORS = "\t;,|"  # on a tie, the one that is rarer in prose
_SEPARATOR_LINE = re.compile(r'"?sep=([\t !#-~])"?[,;\t]*\r?\n', re.I)
_WHOLLY_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_IDENTIFIER = re.compile(r"[^\W\d]\w*_\w+|(col|column|field|text|sent|sentence) ?[\dab]", re.I)

# Our own instance of the module behind `csv.reader`, since its limit on cells is global.
_spec: Any = importlib.util.find_spec("_csv")
_csv: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_csv)
_csv.field_size_limit(2**31 - 1)  # `max_record_mb` is the limit


@dataclass(frozen=True)
class Dialect:
    """How a file spells its records."""

    separator: str
    width: int = 0  # 0 where any will do
    least_width: int = 0  # the columns after these are empty, and a row may leave them out
    bare_quotes: bool = False  # the writer did not quote, so `"Hi"` keeps its marks
    padded: bool = False  # a space follows each separator

    @property
    def is_long(self) -> bool:
        return len(self.separator.encode()) > 1

    @property
    def format(self) -> str:
        return "split" if self.is_long else "tsv" if self.separator == "\t" else "csv"

    @property
    def quotes_can_be_text(self) -> bool:
        return self.separator in "\t |"

    def fits(self, cells: list[str]) -> bool:
        return not self.width or (len(cells) >= self.least_width and _is_blank(cells[self.width :]))

    def split(self, line: str) -> list[str]:
        line = line.removesuffix("\n").removesuffix("\r")
        cells = [line] if self.width == 1 else line.split(self.separator, MAX_COLUMNS)
        return [cell.strip(" \t") for cell in cells] if self.is_long else cells

    def record(self, line: str, later: Iterator[str]) -> tuple[list[str], int]:
        """The cells of the record that starts with `line`, and how many lines it takes."""
        if '"' not in line or self.is_long:
            return self.split(line), 1
        mark = re.escape(self.separator)
        typed = rf'(?:(?:(?:"[^"]*+")++|(?!")[^{mark}\n]*+){mark})*? +"'  # as in `a, "b, c"`
        is_spaced = not self.quotes_can_be_text and ' "' in line and bool(re.match(typed, line))
        lines, tap = itertools.tee(itertools.chain([line], later))
        reader = _csv.reader(
            lines, delimiter=self.separator, strict=True, skipinitialspace=is_spaced
        )
        try:
            cells = next(reader)
        except _csv.Error as error:
            if not self.quotes_can_be_text and (reader.line_num > 1 or "end of" in str(error)):
                raise RowError("a quoted cell is never closed") from None
        else:
            # In TSV, quotes join lines or cells only where the plain reading does not fit.
            rows = map(self.split, itertools.islice(tap, reader.line_num))
            is_plain = self.quotes_can_be_text and self.width
            if self.fits(cells) and is_plain:
                is_plain = all(len(row) == self.width or _is_blank(row) for row in rows)
            if not is_plain and (self.width != 1 or len(cells) == 1):
                return cells, reader.line_num
        return list(map(self.unquoted, self.split(line))), 1

    def unquoted(self, cell: str) -> str:
        found = _WHOLLY_QUOTED.fullmatch(cell if self.quotes_can_be_text else cell.strip(" "))
        if found is None or (self.bare_quotes and '""' not in found[1]):
            return cell
        return found[1].replace('""', '"')


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(" \t\n\r\v\f")


def _decoded(data: bytes) -> list[str]:
    return [line.decode("utf-8", "surrogateescape") for line in io.BytesIO(data)]


def _encoded(lines: list[str]) -> bytes:
    return "".join(lines).encode("utf-8", "surrogateescape")


class Delimited(TextTable):
    """`expected` is the separator that the file's name or the caller's format suggests."""

    def __init__(self, text: Text, expected: str | None, pairs: bool) -> None:
        choices, name, guesses = text.choices, text.source.name, text.source.guesses
        reader, data = LineReader(text, BadRows(choices.skip_bad_rows)), b""
        while len(data) < _SAMPLE_BYTES and not (data.strip() and text.source.stalled):
            if not (block := reader.read()):
                break
            data += block
        lines = _decoded(data[: data.find(b"\n", _SAMPLE_BYTES) + 1 or None])
        declared = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
        separator = choices.separator or (declared[1] if declared else None)
        separator = separator or _guess_separator(name, lines, expected, choices, pairs)
        _, width, rows = _reading(lines, bool(declared), separator)
        if width > MAX_COLUMNS:
            problem = f"{name} has over {MAX_COLUMNS:,} columns"
            raise InputError(f"{problem}. Name the right `separator=` or `format=`")
        if not pairs and rows and _is_text_name(rows[0].cells) and choices.header is not False:
            width = 1  # and any commas below are prose
        dialect = Dialect(separator)
        super().__init__(text, dialect.format)

        header = _find_header(rows, width, choices)
        if header is None:
            is_data = (not r.cells[0].startswith("#") or len(r.cells) == width for r in rows)
            rows = list(itertools.compress(rows, itertools.accumulate(is_data, max)))
            start = rows[0].start if rows else len(lines)
            if choices.header is None and rows and all(map(_could_be_name, rows[0].cells)):
                guesses.append("there is no header (`header=True` overrides)")
        else:
            self.names = [cell.strip() for cell in rows[header].cells]
            width, start, rows = len(self.names), rows[header].end, rows[header:]
            if header:
                guesses.append(f"skipped {counted(header, 'title line')} above the header")
            if choices.header is None and not choices.field_names and not _is_usual(self.names, []):
                guesses.append("the first row is a header (`header=False` overrides)")
        self.preamble = _encoded(lines[:start])
        filled = (at + 1 for row in rows for at, cell in enumerate(row.cells) if cell.strip())
        least = min(max(max(filled, default=0), 2), width)
        plain = [lines[row.start].rstrip() for row in rows if '"' not in lines[row.start]]
        later = [cell for line in plain for cell in line.split(separator)[1:] if cell]
        padded = self.format == "csv" and bool(later) and all(cell[0] == " " for cell in later)
        bare = dialect.quotes_can_be_text and _has_bare_quotes("".join(lines), separator)
        self.dialect = Dialect(separator, width, least, bare, padded)
        self.columns = separator, width
        self._hint = "" if pairs else " (to count rows of items, give `baskets=True`)"
        self.keys: list[str] = []  # the names, with a number for one that is blank or repeated
        counts = Counter(self.names or ())
        for number, key in enumerate(self.names or [""] * width, 1):
            self.keys.append(key if key and counts[key] == 1 else f"{key} {number}".lstrip())

    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        for (offset, first), data in (lines := self._lines(bad, position)):
            if found := self._in_bulk(data, lines):
                numbers, raw, columns = found
            else:
                numbers, raw, rows = self._singly(data, first, lines, bad)
                places = range(len(self.keys))
                columns = [strings([row[at].encode() for row in rows]) for at in places]
            content = dict(zip(self.keys, columns, strict=True))
            yield Chunk(numbers + first, raw, content, (offset, first))

    def _in_bulk(self, data: bytes, reader: LineReader) -> tuple[Any, Cells, list[Cells]] | None:
        """Each record's line from 0, its bytes and the columns, if Arrow is sure to be right."""
        from pyarrow import csv

        dialect, codes, ends = self.dialect, np.frombuffer(data, np.uint8), tables.line_ends(data)
        if dialect.is_long or dialect.padded or data.startswith("\ufeff".encode()):
            return None
        mark, last_lines = ord(dialect.separator), np.arange(len(ends))
        has_quotes = b'"' in data
        quotes = np.flatnonzero(codes == ord('"')) if has_quotes else ends[:0]
        if dialect.quotes_can_be_text:  # a last line with an open quote may go on in the next block
            last = data[data.rfind(b"\n", 0, -1) + 1 :].decode("latin-1")
            if any(c.startswith('"') and c.count('"') % 2 for c in dialect.split(last)):
                return None
        elif has_quotes:
            outside = codes[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
            if not np.isin(outside, [mark, *b'"\r\n']).all():
                return None
            last_lines = np.flatnonzero(np.searchsorted(quotes, ends) % 2 == 0)
        if not len(last_lines):
            return None
        ends = ends[last_lines]
        starts = np.append(0, ends[:-1])
        firsts = codes[starts + (codes[starts] == ord('"'))] if has_quotes else codes[starts]
        may_be_blank = np.flatnonzero((firsts <= ord('"')) | (firsts == mark)).tolist()
        filler = b' \t\n\r\v\f"' + bytes([mark])
        if not all(data[starts[row] : ends[row]].strip(filler) for row in may_be_blank):
            return None
        quote = False if dialect.quotes_can_be_text else '"'
        read = csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self.keys)
        parse = csv.ParseOptions(delimiter=chr(mark), quote_char=quote, ignore_empty_lines=False)
        convert = csv.ConvertOptions(column_types=dict.fromkeys(self.keys, pa.large_string()))
        try:
            table = csv.read_csv(pa.py_buffer(data)[: ends[-1]], read, parse, convert)
        except (pa.ArrowInvalid, UnicodeError):
            return None
        if len(table) != len(ends):  # Arrow ends a line at a lone carriage return too
            return None
        reader.unread(data[ends[-1] :])
        columns = [column.chunk(0) for column in table.combine_chunks().columns]
        if has_quotes and not quote and (not dialect.bare_quotes or 1 in np.diff(quotes)):
            columns = list(map(self._unquoted, columns))
        return np.append(0, last_lines[:-1] + 1), tables.cut_at(data, ends), columns

    def _unquoted(self, column: Cells) -> Cells:
        import pyarrow.compute as pc

        is_quoted = pc.starts_with(column, '"')
        cells = [self.dialect.unquoted(c).encode() for c in column.filter(is_quoted).to_pylist()]
        return pc.replace_with_mask(column, is_quoted, strings(cells))

    def _singly(
        self, data: bytes, first: int, reader: LineReader, bad: BadRows
    ) -> tuple[Any, Cells, list[list[str]]]:
        """Each record's line from 0, its bytes and its cells."""
        dialect, lines = self.dialect, _decoded(data)

        def lines_after(start: int) -> Iterator[str]:
            """A quoted cell may run on into the next blocks."""
            size = 0
            for at in itertools.count(start + 1):
                lines.extend(_decoded(reader.read()) if at == len(lines) else ())
                if at == len(lines) or (dialect.quotes_can_be_text and size > MAX_QUOTED_TSV_BYTES):
                    return
                size += len(lines[at]) + _LINE_OVERHEAD_BYTES * (not dialect.quotes_can_be_text)
                if size > self.choices.max_record_bytes:
                    problem = f"a quote is never closed, or {self.choices.too_long}"
                    raise InputError(f"{self.place(first + start)}: {problem}")
                yield lines[at]

        at, end, numbers, raws, rows = 0, len(lines), [], [], []
        while at < end:
            if lines[at] in ("\n", "\r\n"):
                at += 1
                continue
            count = 1
            try:
                cells, count = dialect.record(lines[at], lines_after(at))
                if not tables.is_utf8(raw := _encoded(lines[at : at + count])):
                    raise RowError(self.text.undecodable)
                if len(cells) != dialect.width and not dialect.fits(cells) and not _is_blank(cells):
                    found = f"{counted(len(cells), 'cell')} where {dialect.width} are expected"
                    raise RowError(f"the row has {found}{self._hint}")
                if dialect.padded:
                    cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
                if not _is_blank(cells):
                    numbers.append(at)
                    raws.append(raw)
                    rows.append(cells + [""] * (dialect.width - len(cells)))
            except RowError as error:
                bad.report(self.place(first + at), error)
            at += count
        reader.unread(_encoded(lines[at:]))
        return np.array(numbers, dtype=np.intp), strings(raws), rows


class Ragged(Delimited):
    """Rows of any length, as lists. Their separator is the one that the most lines hold."""

    is_named = False

    def __init__(self, text: Text, expected: str | None) -> None:
        lines = _decoded(text.head[:_SAMPLE_BYTES])
        declared = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
        counts = {mark: sum(mark in line for line in lines) for mark in _SEPARATORS}
        counts["\t"] *= len(lines) if expected == "\t" else 2  # items hold commas, but seldom tabs
        best = max(counts, key=counts.__getitem__)
        guess = declared[1] if declared else best if counts[best] else expected or " "
        self.dialect = Dialect(text.choices.separator or guess)
        TextTable.__init__(self, text, self.dialect.format)
        start = int(bool(declared))
        for row in _rows(lines, start, self.dialect)[:1] if text.choices.header else ():
            self.names, start = row.cells, row.end
        self.preamble = _encoded(lines[:start])

    def _read(self, bad: BadRows, position: Any, keys: Keys) -> Iterator[Chunk]:
        for (offset, first), data in (lines := self._lines(bad, position)):
            numbers, raw, rows = self._singly(data, first, lines, bad)
            yield Chunk(numbers + first, raw, rows, (offset, first))


class _Row(NamedTuple):
    cells: list[str]
    start: int  # its first line, from 0
    end: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def _guess_separator(
    name: str, lines: list[str], expected: str | None, choices: ReadChoices, pairs: bool
) -> str:
    filled = [line.strip() for line in lines if line.strip()][:SAMPLE_RECORDS]
    if choices.format == "tsv" or not filled:
        return "\t"
    barred = sum(" ||| " in row or row.count("|") == 3 * row.count("|||") > 0 for row in filled)
    tabbed = sum("\t" in row for row in filled)
    has_header = "|||" not in filled[0] and re.search("[,;]", filled[0])
    if 2 * barred > len(filled) >= 2 * tabbed and not has_header and choices.format != "csv":
        return "|||"
    readings = {s: _reading(lines, 0, s) for s in _SEPARATORS if any(s in line for line in lines)}
    for separator, (_, _, rows) in readings.items():
        header = _named_header(rows, choices)
        if header is not None and len(rows[header].cells) > 1:
            return separator
    shares = {s: share for s, (share, width, _) in readings.items() if width > 1}
    if not pairs:  # one column of prose must not be cut at its commas
        shares = {s: share for s, share in shares.items() if s == expected or share == 1}
    if shares.get("\t", 0) > 0.5 or (expected == "\t" and ("\t" in shares or not pairs)):
        return "\t"
    best = max(shares, key=shares.__getitem__, default=None)
    if best is not None and (shares[best] > 0.5 or best in (expected, "\t")):
        return best
    if expected and (expected in readings or not pairs):
        return expected
    if {line.count(" ") for line in filled} == {1 if choices.weight is None else 2}:
        return " "
    if not pairs or "\t" in readings:
        return "\t"
    raise InputError(
        f"{name}: no tab, comma or semicolon divides its lines into pairs. "
        "Name the `separator=` or the `format=`, or give a second, aligned file"
    )


def _reading(lines: list[str], start: int, separator: str) -> tuple[float, int, list[_Row]]:
    """The share of rows that have the commonest width, that width, and the rows."""
    dialect = Dialect(separator)
    rows = _rows(lines, start, dialect)
    share, width = _commonest_width([row.cells for row in rows])
    if dialect.quotes_can_be_text and rows:
        plain = [c for c in map(dialect.split, lines[start : rows[-1].end]) if not _is_blank(c)]
        plain_share, plain_width = _commonest_width(plain)
        if plain_width > 1 and (width < 2 or (plain_share, len(plain)) > (share, len(rows))):
            dialect = replace(dialect, width=plain_width, least_width=plain_width)
            return plain_share, plain_width, _rows(lines, start, dialect)
    return share, width, rows


def _commonest_width(rows: list[list[str]]) -> tuple[float, int]:
    widths = list(map(len, rows)) or [1]
    divided = [width for width in widths if width > 1]
    width, count = Counter(divided if 2 * len(divided) >= len(widths) else widths).most_common(1)[0]
    return count / len(widths), width


def _rows(lines: list[str], start: int, dialect: Dialect) -> list[_Row]:
    """The first rows that are not blank. One that cannot be read is split at every separator."""
    rows: list[_Row] = []
    while start < len(lines) and len(rows) < SAMPLE_RECORDS:
        try:
            cells, count = dialect.record(lines[start], itertools.islice(lines, start + 1, None))
        except RowError:
            cells, count = dialect.split(lines[start]), 1
        rows += [] if _is_blank(cells) else [_Row(cells, start, start + count)]
        start += count
    return rows


def _find_header(rows: list[_Row], width: int, choices: ReadChoices) -> int | None:
    if choices.header is False:
        return None
    if (named := _named_header(rows, choices)) is not None:
        return named
    full = (i for i, r in enumerate(rows) if len(r.cells) == width and r.filled >= min(width, 2))
    first = next(full, None)
    if first is None or first > MAX_TITLE_ROWS:
        return 0 if choices.header and rows else None
    if choices.header or choices.field_names or _is_text_name(rows[first].cells):
        return first
    below = [row for row in rows[first + 1 :] if len(row.cells) == width]
    return first if _looks_like_header(rows[first].cells, below) else None


def _named_header(rows: list[_Row], choices: ReadChoices) -> int | None:
    """The row that holds usual or requested names, unless what lies above it is data."""
    wanted = {name_key(name).removesuffix("s") for name in choices.field_names}
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        keys, below = {name_key(cell).removesuffix("s") for cell in row.cells}, rows[index + 1 :]
        if wanted <= keys if wanted else _is_usual(row.cells, below):
            has_titles = index == 0 or any(above.filled < row.filled for above in rows[:index])
            return index if has_titles or wanted or _is_prose(below) else None
    return None


def _is_usual(cells: list[str], below: list[_Row]) -> bool:
    words = [cell for cell in cells[:1000] if not re.search(r"[.?!]", cell)]

    def has(*roles: str) -> bool:
        return any(has_role(word, *roles) for word in words)

    clues = has("speaker", "author") + has("conversation", "place") + has("order")
    if (has("text") and (clues > 1 or has("parent"))) or (has("chosen") and has("wrong")):
        return True
    if not usual_pair(words):
        return False
    data = {cell for row in below for cell in row.cells[:2]}  # among letters, `x` and `y` are data
    are_letters = bool(data & {"x", "y"}) or all(len(cell) <= 1 for cell in data)
    return not (sorted(cells) == ["x", "y"] and below and are_letters)


def _is_text_name(cells: list[str]) -> bool:
    return len(cells) == 1 and has_role(cells[0], "document", "x")


def _is_prose(rows: list[_Row]) -> bool:
    is_prose = (any(" " in c.strip() or is_sentence(c) for c in row.cells) for row in rows)
    return 2 * sum(is_prose) > len(rows)


def _looks_like_header(cells: list[str], below: list[_Row]) -> bool:
    heads = [cell.strip() for cell in cells]
    columns = [(name, [row.cells[at] for row in below]) for at, name in enumerate(heads)]
    above_numbers = [n for n, held in columns if names.are_numbers(held) or names.are_times(held)]
    numberings = [name for name in above_numbers if ID_NAME.fullmatch(name)]  # such as "No."
    if not all(_could_be_name(name) or name in numberings for name in heads):
        return False
    if any(name and name in column for name, column in columns):
        return False
    is_telling = len(below) >= (2 if len(heads) > 2 else 10)  # a few numbers may be chance
    if numberings or any(is_telling or has_role(name, "number") for name in above_numbers):
        return True
    heads = list(filter(None, heads))
    known = [n for n in heads if has_role(n, "heading", "x", "document", "conversation", "place")]
    if not _is_prose(below):
        return known == heads and any(len(name) > 1 for name in heads)
    known += [name for name in heads if name not in known and has_role(name, *TURN_ROLES)]
    if len(known) >= 2 or "text" in map(name_key, heads):
        return True
    return all(name in known or _IDENTIFIER.fullmatch(name) for name in heads)


def _could_be_name(cell: str) -> bool:
    name = cell.strip()
    if len(name) > 40 or len(name.split()) > 3 or name.endswith((".", "?", "!")):
        return False
    return not names.is_number(name) and name.lower() not in ("na", "nan", "null", "true", "false")


def _has_bare_quotes(sample: str, separator: str) -> bool:
    """Whether quotes are text: no cell is wrapped in them, or some quote stands unwrapped."""
    mark = re.escape(separator)
    wrapped = rf'"(?<![^{mark}\n]")[^"]*+(?:""[^"]*+)*+(?:"(?={mark}|\r?\n)|\Z)'
    rest, count = re.subn(wrapped, "", sample)
    return count == 0 or '"' in rest
