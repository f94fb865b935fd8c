"""What every format offers the reader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from phsic_torch.io.chunks import Chunk
from phsic_torch.io.lines import Position
from phsic_torch.io.reports import BadRows
from phsic_torch.io.sources import Source

PREVIEW_ROWS = 200


@dataclass(frozen=True)
class Preview:
    """What fields are chosen by."""

    names: list[str] | None
    kinds: list[str]  # of each field in the first rows: "text", "number", "vector" or "empty"


class FileTable(ABC):
    """One file as numbered records with fields."""

    format: str
    unit = "line"  # what record numbers count
    source: Source
    preview: Preview | None  # None where the file holds no record
    guesses: list[str]  # may grow while the file is read

    @abstractmethod
    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        """The fields at these indices of the preview, from a chunk's position or the start."""

    def place(self, number: int) -> str:
        return f"{self.source.name}, {self.unit} {number}"

    def objects(self, bad: BadRows) -> Iterator[tuple[int, Any]]:
        """Each record's number, and the record as Python values."""
        if self.preview is None:
            return
        fields = list(range(len(self.preview.kinds)))
        names = self.preview.names or [str(field + 1) for field in fields]
        for chunk in self.chunks(fields, bad, None, records=False):
            rows = zip(*(column.tolist() for column in chunk.columns), strict=True)
            for number, row in zip(chunk.numbers.tolist(), rows, strict=True):
                yield number, dict(zip(names, row, strict=True))
