"""The public readers of pairs and texts."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import Chunk, Column, rebatched
from phsic_torch.io.formats import Use
from phsic_torch.io.parts import Part, Side, Stretch
from phsic_torch.io.reports import BadRows, Notices
from phsic_torch.io.settings import Field, FileOptions, Paths, Settings
from phsic_torch.io.sources import Source, open_sources

_ITERATION_ROWS = 4096


class PairBatch(NamedTuple):
    """Each side is a list of texts or a float array (n, d). Weights are float64, if asked for."""

    xs: Any
    ys: Any
    weights: Any = None


class RecordFile:
    """What files of pairs and of texts share."""

    def __init__(self, parts: list[Part], is_shard: bool = False) -> None:
        self._parts = parts
        self._is_shard = is_shard
        self._warned = False

    @property
    def paths(self) -> list[str]:
        """The input files, with globs expanded. Standard input is `-`."""
        return [side.source.path for part in self._parts for side in part.sides]

    def shards(self, count: int) -> list[Self]:
        """Up to `count` picklable readers that together cover the records once, in order."""
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        parts = self._parts
        if count >= 2 * len(parts):
            parts = [piece for part in parts for piece in part.split(count // len(parts))]
            if not parts:
                raise self._empty("")
        count = min(count, len(parts))
        cuts = [len(parts) * index // count for index in range(count + 1)]
        return [type(self)(parts[cuts[i] : cuts[i + 1]], is_shard=True) for i in range(count)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.paths!r})"

    def _chunks(self, records: bool = False, once: bool = False) -> Iterator[tuple[Part, Chunk]]:
        bad = BadRows(self._parts[0].sides[0].settings.skip_bad_rows)
        shapes = None
        for part in self._parts:
            if once:
                for side in part.sides:
                    side.table.source.forget_as_read()
            for chunk in part.chunks(bad, records):
                if not len(chunk):
                    continue
                found = [getattr(column, "shape", ())[1:] for column in chunk.columns]
                if found != (shapes := shapes or found):
                    raise InputError(
                        f"{part.sides[0].source.name} does not match the files before it: they "
                        "must all hold texts, or all vectors of one width"
                    )
                yield part, chunk
        if shapes is None and not self._is_shard:
            raise self._empty(bad.summary)
        if not self._warned:
            self._warned = True
            bad.warn()

    def _batches(self, size: int, once: bool, arrow: bool) -> Iterator[list[Any]]:
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}")
        for columns in rebatched(self._chunks_and_pauses(once), size):
            yield columns if arrow else [_as_python(column) for column in columns]

    def _chunks_and_pauses(self, once: bool) -> Iterator[Chunk | None]:
        for part, chunk in self._chunks(once=once):
            yield chunk
            if once and any(side.source.stalled for side in part.sides):
                yield None

    def _empty(self, skipped: str) -> InputError:
        name = self._parts[0].sides[0].source.name
        subject = f"{name} holds" if len(self._parts) == 1 else f"{name} and the others hold"
        return InputError(f"{subject} no records" + (f": {skipped}" if skipped else ""))


def _as_python(column: Column) -> Any:
    return column if isinstance(column, np.ndarray) else column.to_pylist()


class PairFile(RecordFile):
    """Pairs in files, read afresh on each pass. Iterating gives `(x, y)`."""

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for batch in self.batches(_ITERATION_ROWS):
            yield from zip(batch.xs, batch.ys, strict=True)

    def batches(self, size: int, *, once: bool = False, arrow: bool = False) -> Iterator[PairBatch]:
        """Batches of `size` pairs. The last is shorter, as is one that passes 64 MB of text.

        `once` promises that this is the last pass: a pipe is then not copied to disk, and a slow
        one yields what has arrived. `arrow` gives texts as Arrow `large_string` arrays.
        """
        return (PairBatch(*columns) for columns in self._batches(size, once, arrow))


class TextFile(RecordFile):
    """Texts in files, read afresh on each pass. A blank line is the empty text."""

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches(_ITERATION_ROWS):
            yield from batch

    def batches(self, size: int, *, once: bool = False, arrow: bool = False) -> Iterator[Any]:
        """Lists of texts, or arrays of vectors. The options are those of `PairFile.batches`."""
        return (columns[0] for columns in self._batches(size, once, arrow))


def read_pairs(
    path: Paths,
    y_path: Paths | None = None,
    *,
    x: Field = None,
    y: Field = None,
    weight: Field = None,
    **options: Unpack[FileOptions],
) -> PairFile:
    """Open pairs in a table, or in two aligned files of lines or `.npy` vectors.

    A path may be a glob, a list, or `-` for standard input. `x`, `y` and `weight` choose fields
    by name or by number from 1. The other options are `format`, `header`, `separator`,
    `encoding`, `skip_bad_rows` and `max_record_mb`; what is not given is guessed, and logged.
    """
    settings = Settings(x=x, y=y, weight=weight, **options)
    sources = open_sources(path)
    if y_path is None:
        return PairFile(make_parts([sources], settings, "pairs"))
    if any(field is not None for field in (x, y, weight)):
        raise ValueError("--x, --y and --weight choose fields of one table, not of aligned files")
    y_sources = open_sources(y_path)
    if len(sources) != len(y_sources):
        raise InputError(f"there are {len(sources)} files for x but {len(y_sources)} for y")
    if [source.path for source in sources + y_sources].count("-") > 1:
        raise ValueError("standard input (-) can stand for one file only")
    return PairFile(make_parts([sources, y_sources], settings, "side"))


def read_texts(paths: Paths, *, field: Field = None, **options: Unpack[FileOptions]) -> TextFile:
    """Open one text a line, or one field of a table. The options are those of `read_pairs`."""
    return TextFile(make_parts([open_sources(paths)], Settings(field=field, **options), "texts"))


def make_parts(sides: list[list[Source]], settings: Settings, use: Use) -> list[Part]:
    notices = Notices()
    return [
        Part([Stretch(Side(source, settings, use, notices)) for source in sources])
        for sources in zip(*sides, strict=True)
    ]
