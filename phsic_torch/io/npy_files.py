"""NpyTable in a `.npy` file, memory-mapped."""

import math
import mmap
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import START, Chunk, FileTable, Position, Preview
from phsic_torch.io.options import BadRows
from phsic_torch.io.sources import Source

_CHUNK_BYTES = 2**22


class NpyTable(FileTable):
    """Shape (n,) or (n, d) is one side. Shape (n, 2, d) is both."""

    format = "npy"
    unit = "row"

    def __init__(self, source: Source) -> None:
        self.source = source
        self.guesses = []
        path = Path(source.plain_file())
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            try:
                old = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                self.shape, self._by_column, self.dtype = read_header(file)
            except (ValueError, TypeError, SyntaxError, IndexError, tokenize.TokenError):
                raise InputError(f"{source.name} is damaged or not a .npy file") from None
            self._offset = file.tell()
        shape = self.shape
        if self.dtype.kind not in "fiub" or not 1 <= len(shape) <= 3 or min(shape) < 0:
            raise InputError(
                f"{source.name} holds {self.dtype} of shape {shape}. Save numbers of shape (n, d)"
            )
        if path.stat().st_size < self._offset + math.prod(shape) * self.dtype.itemsize:
            raise InputError(f"{source.name} is cut off: it is too short for shape {shape}")
        sides = shape[1] if len(shape) == 3 else 1
        self.preview = Preview(None, ["vector"] * sides) if math.prod(shape) else None

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        if self.preview is None:
            return
        with Path(self.source.plain_file()).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        array = np.ndarray(
            self.shape, self.dtype, mapped, self._offset, order="F" if self._by_column else "C"
        )
        wide = self.dtype.itemsize > (4 if self.dtype.kind == "f" else 2)
        step = max(_CHUNK_BYTES // array[:1].nbytes, 1)
        for first in range((start or START).offset, len(array), step):
            rows = np.array(array[first : first + step], order="C")
            if hasattr(mapped, "madvise"):  # or the whole file would end up resident
                mapped.madvise(mmap.MADV_DONTNEED)
            sides = rows.reshape(len(rows), len(self.preview.kinds), -1)
            columns = [
                np.ascontiguousarray(sides[:, field], np.float64 if wide else np.float32)
                for field in fields
            ]
            numbers = np.arange(len(rows)) + first + 1
            yield Chunk(columns, numbers, [rows] if records else [], Position(first, first + 1))
