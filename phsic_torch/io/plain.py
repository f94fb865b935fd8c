"""Plain text: every line is a record, blank or not."""

from collections.abc import Iterator

import numpy as np

from phsic_torch.io.chunks import Chunk, spans
from phsic_torch.io.lines import START, Lines, Position, undecodable_lines
from phsic_torch.io.reports import BadRows
from phsic_torch.io.table import FileTable, Preview


class PlainText(FileTable):
    format = "text"

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.source = lines.source
        self.preview = Preview(None, ["text"])
        self.guesses = lines.guesses
        self.preamble = b""
        self._body = START
        if lines.settings.header:
            first = next(lines.blocks(BadRows(lines.settings.skip_bad_rows)), None)
            self.preamble = first.data[: first.data.index(b"\n") + 1] if first else b""
            self._body = START.after(self.preamble)

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for data, position in self.lines.blocks(bad, start or self._body):
            raw = np.frombuffer(data, np.uint8)
            feeds = np.flatnonzero(raw == ord("\n"))
            starts = np.concatenate([[0], feeds[:-1] + 1])
            ends = feeds - (raw[feeds - 1] == ord("\r"))
            skipped = np.zeros(len(feeds), dtype=bool)
            for index in undecodable_lines(data):
                bad.report(self.place(position.line + index), self.lines.undecodable)
                skipped[index] = True
            numbers = np.arange(len(feeds)) + position.line
            kept = [spans(data, starts, feeds + 1)] if records else []
            yield Chunk([spans(data, starts, ends)], numbers, kept, position, skipped)


class Blank(PlainText):
    """A file that should hold a table and holds only white space, if anything."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        self.preview = None

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for _ in self.lines.blocks(bad):  # a cut-off archive looks blank too
            pass
        yield from ()
