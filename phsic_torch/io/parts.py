"""The parts of an input: one file with its fields chosen, or two aligned files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import Chunk, Column
from phsic_torch.io.fields import choose_pair, choose_text
from phsic_torch.io.formats import Use, open_table
from phsic_torch.io.lines import Position
from phsic_torch.io.reports import BadRows, Notices, counted, excerpt
from phsic_torch.io.settings import Settings
from phsic_torch.io.sources import Pipe, Source
from phsic_torch.io.table import FileTable
from phsic_torch.io.vectors import Vectors


@dataclass
class Side:
    """One file, opened on first use."""

    source: Source
    settings: Settings
    use: Use
    notices: Notices

    @cached_property
    def table(self) -> FileTable:
        return open_table(self.source, self.settings, self.use)

    @cached_property
    def fields(self) -> list[int]:
        table = self.table
        if table.preview is None:
            return []
        choose = choose_pair if self.use == "pairs" else choose_text
        fields, guesses = choose(self.source.name, table.preview, self.settings)
        table.guesses += guesses
        return fields

    def chunks(self, bad: BadRows, start: Position | None, records: bool) -> Iterator[Chunk]:
        """The file's chunks, with unusable vectors and weights marked as skipped."""
        fields = self.fields
        self.notices.say(self.source.name, self.table.guesses)
        for chunk in self.table.chunks(fields, bad, start, records):
            self.notices.say(self.source.name, self.table.guesses)
            for column in chunk.columns[:2]:
                if isinstance(column, np.ndarray) and not np.isfinite(column).all():
                    for row in np.flatnonzero(~np.isfinite(column).all(axis=1)).tolist():
                        self._skip(chunk, row, "a vector holds NaN or infinity", bad)
            if len(chunk.columns) == 3:
                self._parse_weights(chunk, bad)
            yield chunk

    def _parse_weights(self, chunk: Chunk, bad: BadRows) -> None:
        written = chunk.columns[2]
        if isinstance(written, np.ndarray):
            raise InputError(f"{self.source.name}: --weight names a field of vectors")
        weights = chunk.columns[2] = _numbers(written)
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))).tolist():
            problem = f"the weight {excerpt(written[row].as_py())} is not a number of at least 0"
            self._skip(chunk, row, problem, bad)

    def _skip(self, chunk: Chunk, row: int, problem: str, bad: BadRows) -> None:
        if chunk.skipped is None:
            chunk.skipped = np.zeros(len(chunk), dtype=bool)
        if not chunk.skipped[row]:
            bad.report(self.table.place(int(chunk.numbers[row])), problem)
            chunk.skipped[row] = True


def _numbers(texts: Column) -> Column:
    try:
        return np.array(texts.cast("float64").to_numpy())
    except ValueError:
        return np.array([_number(text) for text in texts.to_pylist()], dtype=np.float64)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


@dataclass
class Stretch:
    """Some of a file's rows: `count` of them, after the first `skip` from `start`."""

    side: Side
    start: Position | None = None
    skip: int = 0
    count: int | None = None

    def chunks(self, bad: BadRows, records: bool) -> Iterator[Chunk]:
        skip, left = self.skip, self.count
        for chunk in self.side.chunks(bad, self.start, records):
            if skip:
                chunk, skip = chunk[skip:], max(skip - len(chunk), 0)
            if left is not None:
                chunk, left = chunk[:left], max(left - len(chunk), 0)
            yield chunk
            if left == 0:
                return


@dataclass
class Part:
    """One file, or two that are read side by side."""

    stretches: list[Stretch]
    _lengths_checked: bool = field(default=False, repr=False)

    @property
    def sides(self) -> list[Side]:
        return [stretch.side for stretch in self.stretches]

    def chunks(self, bad: BadRows, records: bool) -> Iterator[Chunk]:
        streams = [stretch.chunks(bad, records) for stretch in self.stretches]
        for chunk in streams[0] if len(streams) == 1 else self._zipped(*streams):
            yield chunk.without(chunk.skipped)

    def split(self, count: int) -> list["Part"]:
        """Up to `count` parts of near equal length. This reads the files once."""
        if self.stretches[0].count is not None:
            return [self]
        surveys = [_survey(side) for side in self.sides]
        self._check_lengths([total for total, _ in surveys])
        total = surveys[0][0]
        cuts = sorted({total * index // count for index in range(count + 1)})
        parts = []
        for first, end in pairwise(cuts):
            stretches = []
            for side, (_, starts) in zip(self.sides, surveys, strict=True):
                row, start = next(entry for entry in reversed(starts) if entry[0] <= first)
                stretches.append(Stretch(side, start, first - row, end - first))
            parts.append(Part(stretches, _lengths_checked=True))
        return parts

    def _zipped(self, lefts: Iterator[Chunk], rights: Iterator[Chunk]) -> Iterator[Chunk]:
        if not self._lengths_checked and not any(isinstance(s.source, Pipe) for s in self.sides):
            # A quick pass now, so that a mismatch is not found after hours of encoding.
            self._check_lengths([_length(side) for side in self.sides])
            self._lengths_checked = True
        lefts, rights = filter(None, lefts), filter(None, rights)
        left, right, done = next(lefts, None), next(rights, None), 0
        while left and right:
            size = min(len(left), len(right))
            x, y = left[:size], right[:size]
            masks = [chunk.skipped for chunk in (x, y) if chunk.skipped is not None]
            skipped = np.logical_or.reduce(masks) if masks else None
            yield Chunk(x.columns + y.columns, x.numbers, x.records + y.records, None, skipped)
            done += size
            left, right = left[size:] or next(lefts, None), right[size:] or next(rights, None)
        rests = ((left, lefts), (right, rights))
        self._check_lengths([done + len(held or ()) + sum(map(len, rest)) for held, rest in rests])

    def _check_lengths(self, lengths: list[int]) -> None:
        if len(set(lengths)) > 1:
            x, y = (
                f"{side.source.name} has {counted(n, side.table.unit)}"
                for side, n in zip(self.sides, lengths, strict=True)
            )
            raise InputError(f"{x} but {y}. Aligned files need one line for each pair")


def _length(side: Side) -> int:
    return side.table.shape[0] if isinstance(side.table, Vectors) else _survey(side)[0]


def _survey(side: Side) -> tuple[int, list[tuple[int, Position | None]]]:
    """A file's number of rows, and the rows at which reading can start."""
    total = 0
    starts: list[tuple[int, Position | None]] = [(0, None)]
    for chunk in side.chunks(BadRows(side.settings.skip_bad_rows), None, records=False):
        if chunk.position is not None:
            starts.append((total, chunk.position))
        total += len(chunk)
    return total, starts
