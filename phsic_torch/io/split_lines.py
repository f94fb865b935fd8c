"""Lines divided by a separator of several characters, such as ` ||| `. Quotes are text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import PREVIEW_ROWS, Chunk, FileTable, Position, Preview, strings
from phsic_torch.io.fields import kind_of, usual_pair
from phsic_torch.io.lines import LineRun, Lines, undecodable_lines
from phsic_torch.io.options import BadRows, counted, excerpt


def long_separator(lines: Lines, head: LineRun) -> str | None:
    """The separator that CSV cannot have, if the caller names one or most lines hold `|||`."""
    if given := lines.choices.separator:
        return given if len(given.encode()) > 1 else None
    if lines.choices.format in ("tsv", "csv") or b"|||" not in head.data:
        return None
    rows = [row for row in head.data.split(b"\n")[:PREVIEW_ROWS] if row.strip()]
    if b"|||" not in rows[0] and (b"," in rows[0] or b";" in rows[0]):
        return None  # a header, above cells that hold the bars
    barred = (b" ||| " in row or row.count(b"|") == 3 * row.count(b"|||") > 0 for row in rows)
    if 2 * sum(barred) <= len(rows) or 2 * sum(b"\t" in row for row in rows) > len(rows):
        return None
    lines.guesses.append("cells are separated by '|||' (`separator=` overrides)")
    return "|||"


class SplitLines(FileTable):
    """White space around a cell belongs to the separator."""

    format = "split"

    def __init__(self, lines: Lines, head: LineRun, separator: str) -> None:
        self.lines = lines
        self.source = lines.source
        self.guesses = lines.guesses
        self.separator = separator
        first = head.data.decode("utf-8", "replace").split("\n")[:PREVIEW_ROWS]
        rows = [self._cells(line) for line in first if line.strip()]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            raise InputError(
                f"{self.source.name} has no {excerpt(separator)} in its first lines. "
                "Check `separator=`"
            )
        self.width = widths.most_common(1)[0][0]
        has_header = lines.choices.header
        if has_header is None:
            has_header = bool(lines.choices.field_names or usual_pair(rows[0]))
            self.guesses += ["the first row is a header (`header=False` overrides)"] * has_header
        names = (rows.pop(0) + [""] * self.width)[: self.width] if has_header else None
        self.preamble = head.data[: head.data.index(b"\n") + 1] if has_header else b""
        self._body = head.position.after(self.preamble)
        rows = [row for row in rows if len(row) == self.width]
        kinds = [kind_of(row[index] for row in rows) for index in range(self.width)]
        self.preview = Preview.flat(names, kinds, rows)

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        separator = self.separator.encode()
        for data, position in self.lines.blocks(bad, start or self._body):
            lines, spoilt = data.split(b"\n")[:-1], set(undecodable_lines(data))
            rows = {}
            for index, line in enumerate(lines):
                cells = line.split(separator)
                if index in spoilt:
                    bad.report(self.place(position.line + index), self.lines.undecodable)
                elif not any(map(bytes.strip, cells)):
                    continue
                elif len(cells) == self.width:
                    rows[index] = cells
                else:
                    problem = (
                        f"the row has {counted(len(cells), 'cell')} where {self.width} are expected"
                    )
                    bad.report(self.place(position.line + index), problem)
            columns = [strings([cells[i].strip() for cells in rows.values()]) for i in fields]
            kept = [strings([lines[index] + b"\n" for index in rows])] if records else []
            yield Chunk(columns, np.array(list(rows), np.intp) + position.line, kept, position)

    def values(self, records: Any) -> list[Any]:
        return list(map(self._cells, records.to_pylist()))

    def _cells(self, line: str) -> list[str]:
        return [cell.strip(" \t\r\n") for cell in line.split(self.separator)]

    def composed(self, record: Any) -> str:
        return f" {self.separator.strip()} ".join(cell or "" for cell in record.values()) + "\n"
