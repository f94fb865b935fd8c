"""CSV and TSV.

A line without quoted cells is split at every separator. One with well-formed quotes goes to
`pyarrow.csv`. Both happen in bulk. The few other records are read one by one, by `csv.reader`.
"""

import csv
import importlib.util
import io
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import (
    Cells,
    Chunk,
    FileTable,
    Indices,
    Mask,
    Position,
    Preview,
    concatenated,
    is_utf8,
    joined,
    places_of,
    spans,
    strings,
    take,
)
from phsic_torch.io.lines import LineRun, Lines, undecodable_lines
from phsic_torch.io.options import BadRows, RowError, counted

MAX_QUOTED_TSV_BYTES = 2**20  # a quote in TSV that is still open after this much is text
LONG_LINE_BYTES = 2**20
_LINE_FEED, _RETURN, _SPACE, _QUOTE = b'\n\r "'
_WHOLLY_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')


def _own_csv() -> Any:
    """Our own instance of the module behind `csv.reader`, whose limit on cells is shared."""
    spec: Any = importlib.util.find_spec("_csv")
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)  # `max_record_mb` is the limit
    return module


_CSV = _own_csv()


class OpenQuote(Exception):
    """The data ends inside a quoted cell, so more of it is needed."""


@dataclass(frozen=True)
class Dialect:
    """How a file spells its records."""

    separator: str
    width: int
    least_width: int  # the columns after these are empty, and a row may leave them out
    bare_quotes: bool = False  # the writer did not quote, so `"Hi"` keeps its marks
    padded: bool = False  # a space follows each separator

    @property
    def quotes_can_be_text(self) -> bool:
        return self.separator in "\t |"

    def fits(self, cells: list[str]) -> bool:
        extra = cells[self.width :]
        return len(cells) >= self.least_width and (not extra or _is_blank(extra))


class Cutter:
    """Cuts the record at any offset of some lines.

    Cells hold one character a byte (Latin-1), so that offsets are the file's; see `decoded`.
    """

    def __init__(self, data: bytes, dialect: Dialect) -> None:
        self._dialect = dialect
        self._text = data.decode("latin-1")
        self._tap = io.BytesIO(data)
        lines = map(operator.methodcaller("decode", "latin-1"), self._tap)
        self._quotes_rule = not dialect.quotes_can_be_text
        mark = re.escape(dialect.separator)
        self._spaced = re.compile(rf'(?:(?:(?:"[^"]*+")++|(?!")[^{mark}\n]*+){mark})*? +"')
        self._may_be_spaced = self._quotes_rule and ' "' in self._text
        self._readers = [
            _CSV.reader(
                lines,
                delimiter=dialect.separator,
                quotechar='"',
                doublequote=True,
                strict=True,
                skipinitialspace=skip,
            )
            for skip in (False, True)
        ]

    def line(self, start: int) -> tuple[list[str], int]:
        """The line split at every separator, and its end."""
        end = self._text.index("\n", start)
        return self._text[start:end].removesuffix("\r").split(self._dialect.separator), end + 1

    def quoted(self, start: int) -> tuple[list[str], int] | None:
        """The record as a spreadsheet reads it, and its end. None where its quoting is broken."""
        end = self._text.find("\n", start)
        if end - start > LONG_LINE_BYTES and self._text.find('"', start, end) < 0:
            return self.line(start)  # `csv` would take many times its size
        if self._may_be_spaced and self._is_spaced(start):
            return self._read(start, self._readers[True])
        return self._read(start, self._readers[False])

    def _read(self, start: int, reader: Iterator[list[str]]) -> tuple[list[str], int] | None:
        self._tap.seek(start)
        try:
            return next(reader), self._tap.tell()
        except _CSV.Error as error:
            if "end of data" in str(error):
                raise OpenQuote from None
            return None

    def record(self, start: int, final: bool = True) -> tuple[list[str], int]:
        """The record by the file's rule for quotes, and its end. `final`: no data follows."""
        dialect = self._dialect
        try:
            quoted = self.quoted(start)
            if quoted and self._quotes_rule and (dialect.width > 1 or len(quoted[0]) == 1):
                return quoted
            unclosed = False
        except OpenQuote:
            if not final:
                raise
            quoted, unclosed = None, True
        cells, end = self.line(start)
        if self._quotes_rule and not quoted and (unclosed or self._tap.tell() > end):
            raise RowError("a quoted cell is never closed")
        # The TSV rule: quotes join lines or cells only where the plain reading does not fit.
        if quoted and dialect.fits(quoted[0]) and not self._lines_fit(start, quoted[1]):
            return quoted
        if dialect.width == 1:  # a lone column has nothing to separate
            cells = [dialect.separator.join(cells)]
        return [self._unquoted(cell) for cell in cells], end

    def _is_spaced(self, start: int) -> bool:
        """Whether a space precedes a quoted cell, as in a typed `a, "b, c"`."""
        return self._spaced.match(self._text, start) is not None

    def _lines_fit(self, start: int, end: int) -> bool:
        rows = (line.split(self._dialect.separator) for line in self._text[start:end].split("\n"))
        return all(len(row) == self._dialect.width or _is_blank(row) for row in rows)

    def _unquoted(self, cell: str) -> str:
        found = _WHOLLY_QUOTED.fullmatch(cell.strip(" ") if self._quotes_rule else cell)
        if found is None or (self._dialect.bare_quotes and '""' not in found[1]):
            return cell
        return found[1].replace('""', '"')


def decoded(cells: list[str]) -> list[str]:
    """A `Cutter`'s cells as text."""
    return [cell.encode("latin-1").decode("utf-8", "replace") for cell in cells]


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(" \t\n\r\v\f")


class Grid:
    """The lines that are cut in bulk, which `bulk` marks. The others need a `Cutter`."""

    def __init__(self, data: bytes, dialect: Dialect, fields: list[int]) -> None:
        self._data, self._dialect, self._fields = data, dialect, fields
        self._raw = raw = np.frombuffer(data, np.uint8)
        self._marks = places_of(data, ord(dialect.separator), _LINE_FEED)
        self._feeds = np.flatnonzero(raw[self._marks] == _LINE_FEED)  # as indices of marks
        self.bounds = np.append(0, self._marks[self._feeds] + 1)
        self.undecodable = undecodable_lines(data)
        whole = np.diff(self._feeds, prepend=-1) == dialect.width
        sound = ~self._may_be_blank()
        sound[self.undecodable] = False
        self.bulk: Mask = whole & sound
        self._quoted = self._feeds[:0]
        self._parsed: Any = None
        self._wrapped = b'"' in data and bool(whole.all()) and self._is_simply_quoted()
        if b'"' in data and not self._wrapped:
            opened = self._with_opening_quote(bool(whole.all()))
            self.bulk &= ~opened
            if not dialect.bare_quotes and not dialect.padded:
                self._parse(np.flatnonzero(opened & sound))

    def cut(self) -> list[tuple[Indices, list[Cells]]]:
        """The lines that are still marked `bulk`, in groups, each with its columns."""
        plain = self.bulk.copy()
        plain[self._quoted] = False
        lines = np.flatnonzero(plain)
        groups = []
        if len(left := np.flatnonzero(self.bulk[self._quoted])):
            cells = [self._parsed[str(index)].combine_chunks() for index in self._fields]
            if len(left) < len(self._quoted):
                cells = [take(column, left) for column in cells]
            groups.append((self._quoted[left], cells))
        if len(lines) or not groups:
            groups.append((lines, [self._column(lines, index) for index in self._fields]))
        return groups

    def _column(self, lines: Indices, index: int) -> Cells:
        raw, last = self._raw, self._dialect.width - 1
        after = self._feeds[lines] - (last - index)
        starts = self._marks[after - 1] + 1 if index else self.bounds[lines]
        ends = self._marks[after]
        if index == last and b"\r" in self._data:
            ends -= (raw[ends - 1] == _RETURN) & (ends > starts)
        if index and self._dialect.padded:
            starts += (raw[starts] == _SPACE) & (ends > starts)
        if self._wrapped:
            starts, ends = starts + 1, ends - 1
        return spans(self._data, starts, ends)

    def _is_simply_quoted(self) -> bool:
        """Whether each cell is in quotes and holds none, so that they can just be cut off."""
        raw, dialect = self._raw, self._dialect
        if raw[0] != _QUOTE or dialect.bare_quotes or dialect.padded:
            return False
        firsts, lasts = np.append(0, self._marks[:-1] + 1), self._marks - 1
        lasts[self._feeds] -= raw[lasts[self._feeds]] == _RETURN
        wrapped = (raw[firsts] == _QUOTE) & (raw[lasts] == _QUOTE) & (firsts < lasts)
        return bool(wrapped.all()) and np.count_nonzero(raw == _QUOTE) == 2 * len(firsts)

    def _may_be_blank(self) -> Mask:
        first = self._raw[self.bounds[:-1]]
        if not self._dialect.bare_quotes and b'"' in self._data:
            first = self._raw[self.bounds[:-1] + (first == _QUOTE)]
            first[first == _QUOTE] = _SPACE
        blank: Mask = (first <= _SPACE) | (first == ord(self._dialect.separator))
        return blank

    def _with_opening_quote(self, all_whole: bool) -> Mask:
        quotes = places_of(self._data, _QUOTE)
        before = self._raw[quotes - 1]
        opens = (before == ord(self._dialect.separator)) | (before == _LINE_FEED)
        if not self._dialect.quotes_can_be_text:
            opens |= before == _SPACE
        if self._dialect.bare_quotes and all_whole and b'""' not in self._data:
            opens[:-1] = False  # they are text, unless the last runs into the next block
        lines = np.zeros(len(self._feeds), dtype=bool)
        lines[np.searchsorted(self.bounds, quotes[opens], side="right") - 1] = True
        return lines

    def _parse(self, lines: Indices) -> None:
        """Hand Arrow those of these lines that it is sure to read as a `Cutter` would."""
        import pyarrow.compute as pc
        from pyarrow import csv as arrow_csv

        dialect, mark = self._dialect, f"\\x{ord(self._dialect.separator):02x}"
        inner = mark if dialect.quotes_can_be_text else ""
        cell = rf'(?:"(?:[^"\r\n{inner}]|"")*"|[^"\r\n{mark}]*)'
        texts = spans(self._data, self.bounds[lines], self.bounds[lines + 1])
        formed = pc.match_substring_regex(
            texts.view(pa.large_binary()), rf"^{cell}(?:{mark}{cell})*\r?\n$"
        )
        data = b"\n" + joined(texts.filter(formed))  # or Arrow would drop a leading U+FEFF
        names = [str(index) for index in range(dialect.width)]
        try:
            self._parsed = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(column_names=names, use_threads=False),
                arrow_csv.ParseOptions(delimiter=dialect.separator),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid:  # a row of another width, which a Cutter will name
            return
        self._quoted = lines[np.from_dlpack(pc.indices_nonzero(formed)).astype(np.intp)]
        self.bulk[self._quoted] = True


class Delimited(FileTable):
    """A table whose dialect, header and first record `layout` has found."""

    def __init__(self, lines: Lines, dialect: Dialect, preview: Preview, preamble: LineRun) -> None:
        self.lines = lines
        self.source = lines.source
        self.guesses = lines.guesses
        self.dialect = dialect
        self.preview = preview
        self.format = "tsv" if dialect.separator == "\t" else "csv"
        self.preamble = preamble.data
        self._body = preamble.position.after(preamble.data)
        self._quote_reach = (
            MAX_QUOTED_TSV_BYTES if dialect.quotes_can_be_text else lines.choices.max_record_bytes
        )

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        position = start or self._body
        held: list[bytes] = []
        for data, _ in self.lines.blocks(bad, position):
            held.append(data)
            size = sum(map(len, held))
            # An open cell is tried again only at twice its size, which keeps the time linear.
            too_soon = size < 2 * len(held[0]) and size <= self._quote_reach
            if len(held) > 1 and too_soon and not self.source.stalled:
                continue
            run = LineRun(b"".join(held), position)
            chunk, used = self._cut(run, fields, bad, records, final=False)
            yield chunk
            held = [run.data[used:]] if used < len(run.data) else []
            position = position.after(run.data[:used])
        if held:
            yield self._cut(LineRun(b"".join(held), position), fields, bad, records, final=True)[0]

    def values(self, records: Any) -> list[Any]:
        rows = list(map(self.cells, records.to_pylist()))
        if self.dialect.padded:
            rows = [[row[0], *(cell.removeprefix(" ") for cell in row[1:])] for row in rows]
        return rows

    def cells(self, record: str) -> list[str]:
        dialect = self.dialect
        cells = decoded(Cutter(record.encode(), dialect).record(0)[0])
        return (cells + [""] * dialect.width)[: dialect.width]

    def composed(self, record: Any) -> str:
        row = io.StringIO()
        csv.writer(row, delimiter=self.dialect.separator).writerow(record.values())
        return row.getvalue()

    def _cut(
        self, run: LineRun, fields: list[int], bad: BadRows, records: bool, final: bool
    ) -> tuple[Chunk, int]:
        """The records of these lines, and how many of their bytes they take."""
        grid = Grid(run.data, self.dialect, fields)
        odd, used = self._read_odd(run, grid, bad, final)
        groups, ends = grid.cut(), grid.bounds[1:]
        if odd:
            odd_lines, odd_ends, rows = zip(*odd, strict=True)
            ends = ends.copy()
            ends[list(odd_lines)] = odd_ends
            cells = ([r[i].encode("latin-1") if i < len(r) else b"" for r in rows] for i in fields)
            groups.append((np.array(odd_lines), [strings(column) for column in cells]))
        lines, columns = groups[0]
        if len(groups) > 1:
            lines = np.concatenate([lines for lines, _ in groups])
            order = np.argsort(lines, kind="stable")
            by_field = zip(*(columns for _, columns in groups), strict=True)
            lines, columns = lines[order], [take(concatenated(parts), order) for parts in by_field]
        kept = [spans(run.data, grid.bounds[lines], ends[lines])] if records else []
        return Chunk(columns, lines + run.position.line, kept, run.position), used

    def _read_odd(
        self, run: LineRun, grid: Grid, bad: BadRows, final: bool
    ) -> tuple[list[tuple[int, int, list[str]]], int]:
        """The line, end and cells of each record not cut in bulk, and the bytes used.

        Lines that such a record runs into lose their mark.
        """
        data, dialect, end = run.data, self.dialect, 0
        odd: list[tuple[int, int, list[str]]] = []
        lines = np.flatnonzero(~grid.bulk)
        if not len(lines):
            return odd, len(data)
        cutter = Cutter(data, dialect)
        # A quote that opens before here and is still open is an error, or in TSV is text.
        too_early = len(data) - self._quote_reach
        text_before = too_early if dialect.quotes_can_be_text else 0
        places = (lines, grid.bounds[lines], grid.bounds[lines + 1])
        for line, start, line_end in zip(*(values.tolist() for values in places), strict=True):
            if start < end:
                continue
            end = line_end
            try:
                cells, end = cutter.record(start, final or start < text_before)
                if end > line_end:
                    grid.bulk[line : np.searchsorted(grid.bounds, end)] = False
                if _is_blank(cells):
                    continue
                if grid.undecodable and not is_utf8(data[start:end]):
                    raise RowError(self.lines.undecodable)
                if len(cells) != dialect.width and not dialect.fits(cells):
                    found = counted(len(cells), "cell")
                    raise RowError(f"the row has {found} where {dialect.width} are expected")
            except OpenQuote:
                if start < too_early:
                    raise InputError(
                        f"{self.place(run.position.line + line)}: a quote is never closed, "
                        f"or {self.lines.choices.too_long}"
                    ) from None
                grid.bulk[line:] = False
                return odd, start
            except RowError as error:
                bad.report(self.place(run.position.line + line), error)
                continue
            if dialect.padded:
                cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
            odd.append((line, end, cells))
        return odd, len(data)
