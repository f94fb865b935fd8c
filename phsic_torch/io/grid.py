"""Finding the rows and cells of a block of CSV or TSV in bulk."""

import numpy as np

from phsic_torch.io.cells import Dialect
from phsic_torch.io.chunks import Column, Indices, Mask, spans
from phsic_torch.io.lines import undecodable_lines

_LINE_FEED, _RETURN, _SPACE, _QUOTE = b'\n\r "'


class Grid:
    """The block's rows. Those that are not `plain` need `Dialect.record` to read them."""

    def __init__(self, data: bytes, dialect: Dialect) -> None:
        self._data, self._dialect = data, dialect
        self._raw = raw = np.frombuffer(data, np.uint8)
        self._separator = dialect.separator[0]
        marks = np.flatnonzero((raw == self._separator) | (raw == _LINE_FEED))
        is_feed = raw[marks] == _LINE_FEED
        quotes = np.flatnonzero(raw == _QUOTE) if b'"' in data else marks[:0]
        inside = self._inside_quotes(quotes, marks, is_feed)
        self._unquote = inside is not None
        if inside is None:
            self._last_marks = np.flatnonzero(is_feed)
            self.lines = np.arange(len(self._last_marks))  # the line on which each row starts
        else:
            # After the last finished record, every line is a row of its own.
            finished = marks[is_feed & ~inside].max(initial=-1) + 1
            inside &= marks < finished
            self.lines = np.append(0, np.flatnonzero(~inside[is_feed])[:-1] + 1)
            marks = marks[~inside]
            self._last_marks = np.flatnonzero(is_feed[~inside])
        self._marks = marks
        self.bounds = np.append(0, marks[self._last_marks] + 1)

        whole = np.diff(self._last_marks, prepend=-1) == dialect.width
        self.plain: Mask = whole & ~self._may_be_blank()
        if self._unquote:
            self.plain &= self.bounds[1:] <= finished
        elif len(quotes):
            self.plain[self._quoted_rows(quotes, all_whole=bool(whole.all()))] = False
        self.plain[np.searchsorted(self.lines, undecodable_lines(data), side="right") - 1] = False

    def column(self, rows: Indices, index: int) -> Column:
        """One cell of each of these plain rows."""
        raw, last = self._raw, self._dialect.width - 1
        after = self._last_marks[rows] - (last - index)
        starts = self._marks[after - 1] + 1 if index else self.bounds[rows]
        ends = self._marks[after]
        if index == last and b"\r" in self._data:
            ends -= (raw[ends - 1] == _RETURN) & (ends > starts)
        if index and self._dialect.padded:
            starts += (raw[starts] == _SPACE) & (ends > starts)
        if not self._unquote:
            return spans(self._data, starts, ends)

        import pyarrow.compute as pc

        quoted = raw[starts] == _QUOTE
        cells = spans(self._data, starts + quoted, ends - quoted)
        return pc.replace_substring(cells, '""', '"') if b'""' in self._data else cells

    def _inside_quotes(self, quotes: Indices, marks: Indices, is_feed: Mask) -> Mask | None:
        """Which marks are within quoted cells. None unless every quote is as a spreadsheet's."""
        dialect = self._dialect
        if not len(quotes) or dialect.bare_quotes or dialect.padded or dialect.width == 1:
            return None
        raw, opening, closing = self._raw, quotes[::2], quotes[1::2]
        neighbours = np.append(raw[opening - 1], raw[closing + 1 + self._ends_line(closing + 1)])
        if not np.isin(neighbours, [self._separator, _LINE_FEED, _QUOTE]).all():
            return None
        inside: Mask = np.searchsorted(quotes, marks) % 2 == 1
        return None if dialect.quotes_can_be_text and inside.any() else inside

    def _ends_line(self, places: Indices) -> Mask:
        following = self._raw.take(places + 1, mode="clip")
        crlf: Mask = (self._raw[places] == _RETURN) & (following == _LINE_FEED)
        return crlf

    def _may_be_blank(self) -> Mask:
        first = self._raw[self.bounds[:-1]]
        if self._unquote:
            first = self._raw[self.bounds[:-1] + (first == _QUOTE)]
            first[first == _QUOTE] = _SPACE
        blank: Mask = (first <= _SPACE) | (first == self._separator)
        return blank

    def _quoted_rows(self, quotes: Indices, all_whole: bool) -> Indices:
        before = self._raw[quotes - 1]
        opening = (before == self._separator) | (before == _LINE_FEED)
        if not self._dialect.quotes_can_be_text:
            opening |= before == _SPACE
        rows: Indices = np.searchsorted(self.bounds, quotes, side="right") - 1
        if self._dialect.bare_quotes and all_whole:
            # Only a doubled quote, or one that may run into the next block, can be more than text.
            opening &= np.isin(rows, np.append(rows[before == _QUOTE], rows[-1]))
        return np.extract(opening, rows)
