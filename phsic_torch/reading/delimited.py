"""CSV and TSV. Plain rows are cut in bulk; only quoted or odd ones are looked at one by one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.reading.cells import OpenQuote, is_blank, split_line
from phsic_torch.reading.chunks import Chunk, Indices, Mask, concatenated, spans, strings, take
from phsic_torch.reading.layout import guess_layout
from phsic_torch.reading.lines import Block, Lines, Position, is_utf8, undecodable_lines
from phsic_torch.reading.reports import BadRows, RowError
from phsic_torch.reading.table import FileTable

MAX_QUOTED_TSV_BYTES = 2**20  # a quote in TSV that is still open after this much is text
_LINE_FEED, _RETURN, _SPACE, _QUOTE = b'\n\r "'


@dataclass
class _OddRecords:
    """The records that were read one by one."""

    first_lines: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    cells: list[list[bytes]] = field(default_factory=list)


class Delimited(FileTable):
    def __init__(self, lines: Lines, head: Block, expected: bytes | None, pairs: bool) -> None:
        layout = guess_layout(lines.source.name, head.data, expected, lines.settings, pairs)
        self.lines = lines
        self.source = lines.source
        self.dialect = layout.dialect
        self.preview = layout.preview
        self.format = "tsv" if self.dialect.separator == b"\t" else "csv"
        self.guesses = lines.guesses
        self.guesses += layout.guesses
        self.preamble = head.data[: layout.body_start]
        self._body = head.position.after(self.preamble)

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        position = start or self._body
        held: list[bytes] = []
        for data, _ in self.lines.blocks(bad, position):
            held.append(data)
            if len(held) > 1 and b'"' not in data and sum(map(len, held)) <= self._quote_reach:
                continue  # the cell is still open
            block = Block(b"".join(held), position)
            chunk, used = self._cut(block, fields, bad, records, final=False)
            yield chunk
            held = [block.data[used:]] if used < len(block.data) else []
            position = position.after(block.data[:used])
        if held:
            yield self._cut(Block(b"".join(held), position), fields, bad, records, final=True)[0]

    @property
    def _quote_reach(self) -> int:
        if self.dialect.quotes_can_be_text:
            return MAX_QUOTED_TSV_BYTES
        return self.lines.settings.max_record_bytes

    def _cut(
        self, block: Block, fields: list[int], bad: BadRows, records: bool, final: bool
    ) -> tuple[Chunk, int]:
        """The block's records, and how many of its bytes they take."""
        data, width = block.data, self.dialect.width
        raw = np.frombuffer(data, np.uint8)
        marks = np.flatnonzero((raw == self.dialect.separator[0]) | (raw == _LINE_FEED))
        last_marks = np.flatnonzero(raw[marks] == _LINE_FEED)
        bounds = np.concatenate([[0], marks[last_marks] + 1])
        plain = (np.diff(last_marks, prepend=-1) == width) & ~self._suspect(data, bounds)
        odd, used = self._read_odd(block, bounds, plain, bad, final)

        rows = np.flatnonzero(plain)
        columns = []
        for index in fields:
            after = last_marks[rows] - (width - 1 - index)
            starts = marks[after - 1] + 1 if index else bounds[rows]
            ends = marks[after]
            if index == width - 1 and b"\r" in data:
                ends -= (raw[ends - 1] == _RETURN) & (ends > starts)
            if index and self.dialect.padded:
                starts += (raw[starts] == _SPACE) & (ends > starts)
            columns.append(spans(data, starts, ends))
        ends = bounds[rows + 1]
        if odd.cells:
            rows = np.concatenate([rows, odd.first_lines])
            order = np.argsort(rows, kind="stable")
            rows, ends = rows[order], np.concatenate([ends, odd.ends])[order]
            for at, index in enumerate(fields):
                others = strings(
                    [cells[index] if index < len(cells) else b"" for cells in odd.cells]
                )
                columns[at] = take(concatenated([columns[at], others]), order)
        kept = [spans(data, bounds[rows], ends)] if records else []
        return Chunk(columns, rows + block.position.line, kept, block.position), used

    def _suspect(self, data: bytes, bounds: Indices) -> Mask:
        """The lines that may be blank, quoted or undecodable."""
        raw = np.frombuffer(data, np.uint8)
        separator = self.dialect.separator[0]
        first = raw[bounds[:-1]]
        suspect: Mask = (first <= _SPACE) | (first == separator)
        if b'"' in data:
            quotes = np.flatnonzero(raw == _QUOTE)
            before = raw[quotes - 1]
            opening = (before == separator) | (before == _LINE_FEED)
            if self.format == "csv":
                opening |= before == _SPACE
            suspect[np.searchsorted(bounds, quotes[opening], side="right") - 1] = True
        suspect[undecodable_lines(data)] = True
        return suspect

    def _read_odd(
        self, block: Block, bounds: Indices, plain: Mask, bad: BadRows, final: bool
    ) -> tuple[_OddRecords, int]:
        """Read the lines that are not plain, and unmark the lines that their records run into."""
        data, odd, end = block.data, _OddRecords(), 0
        lines = np.flatnonzero(~plain)
        for line, start in zip(lines.tolist(), bounds[lines].tolist(), strict=True):
            if start < end:
                continue
            number = block.position.line + line
            end = data.index(b"\n", start) + 1
            try:
                cells, end = self._record(data, start, number, final)
                if (count := data.count(b"\n", start, end)) > 1:
                    plain[line : line + count] = False
                if is_blank(cells):
                    continue
                if not is_utf8(data[start:end]):
                    raise RowError(self.lines.undecodable)
                if not self.dialect.fits(cells):
                    raise RowError(self.dialect.misfit(cells))
            except OpenQuote:
                plain[line:] = False
                return odd, start
            except RowError as error:
                bad.report(self.place(number), error)
                continue
            if self.dialect.padded:
                cells[1:] = [cell.removeprefix(b" ") for cell in cells[1:]]
            odd.first_lines.append(line)
            odd.ends.append(end)
            odd.cells.append(cells)
        return odd, len(data)

    def _record(self, data: bytes, start: int, number: int, final: bool) -> tuple[list[bytes], int]:
        try:
            return self.dialect.record(data, start, final)
        except OpenQuote:
            if len(data) - start <= self._quote_reach:
                raise
        if self.dialect.quotes_can_be_text:
            return split_line(data, start, self.dialect.separator)
        raise InputError(
            f"{self.place(number)}: a quote is never closed, or {self.lines.settings.too_long}"
        )
