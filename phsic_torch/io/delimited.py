"""CSV and TSV. Plain rows are cut in bulk; only quoted or odd ones are looked at one by one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.cells import OpenQuote, is_blank, split_line
from phsic_torch.io.chunks import Chunk, concatenated, spans, strings, take
from phsic_torch.io.grid import Grid
from phsic_torch.io.layout import guess_layout
from phsic_torch.io.lines import Block, Lines, Position, is_utf8
from phsic_torch.io.reports import BadRows, RowError
from phsic_torch.io.table import FileTable

MAX_QUOTED_TSV_BYTES = 2**20  # a quote in TSV that is still open after this much is text


@dataclass
class _OddRecords:
    """The records that were read one by one."""

    rows: list[int] = field(default_factory=list)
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
            size = sum(map(len, held))
            # An open cell is tried again only at twice its size, which keeps the time linear.
            too_soon = size < 2 * len(held[0]) and size <= self._quote_reach
            if len(held) > 1 and too_soon and not self.source.stalled:
                continue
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
        grid = Grid(block.data, self.dialect)
        odd, used = self._read_odd(block, grid, bad, final)
        rows = np.flatnonzero(grid.plain)
        columns = [grid.column(rows, index) for index in fields]
        ends = grid.bounds[rows + 1]
        if odd.cells:
            rows = np.concatenate([rows, odd.rows])
            order = np.argsort(rows, kind="stable")
            rows, ends = rows[order], np.concatenate([ends, odd.ends])[order]
            for at, index in enumerate(fields):
                others = strings([row[index] if index < len(row) else b"" for row in odd.cells])
                columns[at] = take(concatenated([columns[at], others]), order)
        kept = [spans(block.data, grid.bounds[rows], ends)] if records else []
        return Chunk(columns, grid.lines[rows] + block.position.line, kept, block.position), used

    def _read_odd(
        self, block: Block, grid: Grid, bad: BadRows, final: bool
    ) -> tuple[_OddRecords, int]:
        """Read the rows that are not plain, and unmark the rows that their records run into."""
        data, odd, end = block.data, _OddRecords(), 0
        rows = np.flatnonzero(~grid.plain)
        places = (rows, grid.bounds[rows], grid.bounds[rows + 1], grid.lines[rows])
        for row, start, row_end, line in zip(*(values.tolist() for values in places), strict=True):
            if start < end:
                continue
            number, end = block.position.line + line, row_end
            try:
                cells, end = self._record(data, start, number, final)
                if end > row_end:
                    grid.plain[row : np.searchsorted(grid.bounds, end)] = False
                if is_blank(cells):
                    continue
                if not is_utf8(data[start:end]):
                    raise RowError(self.lines.undecodable)
                if not self.dialect.fits(cells):
                    raise RowError(self.dialect.misfit(cells))
            except OpenQuote:
                grid.plain[row:] = False
                return odd, start
            except RowError as error:
                bad.report(self.place(number), error)
                continue
            if self.dialect.padded:
                cells[1:] = [cell.removeprefix(b" ") for cell in cells[1:]]
            odd.rows.append(row)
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
