"""Cutting one CSV or TSV record into cells."""

import functools
import re
from dataclasses import dataclass

from phsic_torch.io.reports import RowError, counted

_BODY = rb'[^"]*(?:""[^"]*)*'
_WHOLLY_QUOTED = re.compile(b'"(' + _BODY + b')"')


class OpenQuote(Exception):
    """The data ends inside a quoted cell, so more of it is needed."""


@dataclass(frozen=True)
class Dialect:
    """How a file spells its records."""

    separator: bytes
    width: int
    least_width: int  # the columns after these are empty, and a row may leave them out
    bare_quotes: bool = False  # the writer did not quote, so `"Hi"` keeps its marks
    padded: bool = False  # a space follows each separator

    @property
    def quotes_can_be_text(self) -> bool:
        return self.separator in b"\t |"

    def fits(self, cells: list[bytes]) -> bool:
        return len(cells) >= self.least_width and is_blank(cells[self.width :])

    def record(self, data: bytes, start: int, final: bool) -> tuple[list[bytes], int]:
        """The cells of the record at `start`, and its end. `final` says that no data follows."""
        cells, end = split_line(data, start, self.separator)
        if self.width == 1:  # a lone column has nothing to separate
            cells = [self.separator.join(cells)]
        if data.find(b'"', start, end) < 0:
            return cells, end
        try:
            quoted = split_quoted(data, start, self.separator, most=self.width + end - start)
        except OpenQuote:
            if not final:
                raise
            quoted = None
        if not self.quotes_can_be_text:
            if quoted is None:
                raise RowError("a quoted cell is never closed")
            return (cells, end) if self.width == 1 and len(quoted[0]) > 1 else quoted
        # Quotes join lines or cells only where the plain reading does not fit the table.
        if quoted and self.fits(quoted[0]) and not self._lines_fit(data[start : quoted[1]]):
            return quoted
        return [self._unquoted(cell) for cell in cells], end

    def misfit(self, cells: list[bytes]) -> str:
        return f"the row has {counted(len(cells), 'cell')} where {self.width} are expected"

    def _lines_fit(self, lines: bytes) -> bool:
        rows = (line.split(self.separator) for line in lines.split(b"\n"))
        return all(len(row) == self.width or is_blank(row) for row in rows)

    def _unquoted(self, cell: bytes) -> bytes:
        found = _WHOLLY_QUOTED.fullmatch(cell)
        if found is None or (self.bare_quotes and b'""' not in found[1]):
            return cell
        return found[1].replace(b'""', b'"')


def is_blank(cells: list[bytes]) -> bool:
    return not b"".join(cells).strip()


def split_line(data: bytes, start: int, separator: bytes) -> tuple[list[bytes], int]:
    end = data.index(b"\n", start)
    return data[start:end].removesuffix(b"\r").split(separator), end + 1


def split_quoted(
    data: bytes, start: int, separator: bytes, most: int
) -> tuple[list[bytes], int] | None:
    """As a spreadsheet reads the record. None where its quoting is broken."""
    quoted, plain = _cell_patterns(separator)
    cells: list[bytes] = []
    while len(cells) <= most:
        found = quoted.match(data, start)
        if found and not found[2]:
            raise OpenQuote
        if found and found[3]:
            cells.append(found[1].replace(b'""', b'"'))
            ending = found[3]
        elif found and b"\n" in found[1]:
            return None
        else:  # includes `"Hi," she said`, where the quotes are part of the text
            found = plain.match(data, start)
            if found is None:
                return None
            ending = found[2]
            cells.append(found[1] if ending == separator else found[1].removesuffix(b"\r"))
        start = found.end()
        if ending != separator:
            return cells, start
    return None


@functools.cache
def _cell_patterns(separator: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    mark = re.escape(separator)
    padding = b"" if separator in b"\t " else b" *"
    quoted = b'%s"(%s)("?)%s(%s|\r?\n)?' % (padding, _BODY, padding, mark)
    return re.compile(quoted), re.compile(b"([^%s\n]*)(%s|\n)" % (mark, mark))
