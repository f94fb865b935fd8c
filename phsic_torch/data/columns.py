"""One side of a batch of pairs: texts, vectors or contexts, made from whatever users hold."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.encoders.base import composed
from phsic_kernels.features import Values
from phsic_kernels.scaling import Fields
from phsic_torch.data import memory
from phsic_torch.io import TextFile, spoken_turns

Positions = NDArray[np.integer[Any]]
Fingerprints = NDArray[np.uint64]
Turns = tuple[str, ...]

_CHAT_FIELDS = ("messages", "conversations", "conversation", "dialog", "dialogue", "turns")
_MIXED = "a column must hold only texts, or only vectors of one width"


class Column(ABC):
    """Rows of one kind. A column never changes once it is made."""

    values: Values  # what kernels read
    names: tuple[str, ...] = ()  # of its columns, if it was a data frame

    def __len__(self) -> int:
        return len(self.values)

    @abstractmethod
    def __getitem__(self, rows: slice | Positions) -> Self: ...

    @abstractmethod
    def listed(self) -> list[Any]:
        """The rows as plain Python values, for showing to people."""

    @abstractmethod
    def distinct(self) -> tuple[Self, Tensor]:
        """The distinct rows, and each row's place among them.

        Scoring each once gives equal rows equal scores, which rounding might otherwise spoil.
        """

    @classmethod
    @abstractmethod
    def _joined(cls, columns: Sequence[Self]) -> Self: ...

    @abstractmethod
    def _contents(self) -> Iterable[Any]:
        """The bytes of each row."""

    def fingerprints(self, seeds: int | Fingerprints = 0) -> Fingerprints:
        """A 64-bit hash of each row. Seeded with the other side's, it is a hash of the pair."""
        each = np.broadcast_to(seeds, len(self)).tolist()
        hashes = map(xxhash.xxh3_64_intdigest, self._contents(), each)
        return np.fromiter(hashes, dtype=np.uint64, count=len(self))

    def portable(self) -> Self:
        """This column, fit to be sent to another machine."""
        return self


@dataclass(frozen=True, eq=False)
class Texts(Column):
    values: list[str]

    def __getitem__(self, rows: slice | Positions) -> Self:
        if isinstance(rows, slice):
            return type(self)(self.values[rows])
        return type(self)([self.values[row] for row in rows.tolist()])

    def listed(self) -> list[Any]:
        return self.values

    def distinct(self) -> tuple[Self, Tensor]:
        unique, places = _distinct(self.values)
        return type(self)(unique), places

    @classmethod
    def _joined(cls, columns: Sequence[Self]) -> Self:
        return cls([text for column in columns for text in column.values])

    def _contents(self) -> Iterable[Any]:
        return (text.encode(errors="surrogatepass") for text in composed(self.values))


@dataclass(frozen=True, eq=False)
class Vectors(Column):
    values: Tensor  # (n, d)
    names: tuple[str, ...] = ()

    def __getitem__(self, rows: slice | Positions) -> Self:
        at = rows if isinstance(rows, slice) else torch.from_numpy(rows)
        return replace(self, values=self.values[at])

    def listed(self) -> list[Any]:
        return self.values.squeeze(1).tolist()

    def distinct(self) -> tuple[Self, Tensor]:
        if not self.values.isfinite().all():  # left as it is, so that the error names the right row
            return self, torch.arange(len(self), dtype=torch.long, device="cpu")
        unique, places = torch.unique(self.values.detach(), dim=0, return_inverse=True)
        return replace(self, values=unique), places.cpu()

    def portable(self) -> Self:
        # A slice of a tensor would travel with all of its storage.
        return replace(self, values=self.values.detach().cpu().clone())

    @classmethod
    def _joined(cls, columns: Sequence[Self]) -> Self:
        if len({column.values.shape[1] for column in columns}) > 1:
            raise ValueError(_MIXED)
        return cls(torch.cat([column.values for column in columns]), columns[0].names)

    def _contents(self) -> Iterable[Any]:
        return self.values.detach().double().cpu().contiguous().numpy()


@dataclass(frozen=True, eq=False)
class Records(Column):
    """The rows of a table that has strings or gaps."""

    values: Fields

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.values.columns))

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> Self:
        """From lists or arrays, each of strings or of numbers."""
        kinds = {name: object if isinstance(c[0], str) else float for name, c in columns.items()}
        return cls(Fields({name: np.array(c, kinds[name]) for name, c in columns.items()}))

    def __getitem__(self, rows: slice | Positions) -> Self:
        return type(self)(Fields({name: each[rows] for name, each in self.values.columns.items()}))

    def listed(self) -> list[Any]:
        columns = self.values.columns
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def distinct(self) -> tuple[Self, Tensor]:
        _, firsts, places = np.unique(self.fingerprints(), return_index=True, return_inverse=True)
        return self[firsts], torch.from_numpy(places)

    @classmethod
    def _joined(cls, columns: Sequence[Self]) -> Self:
        tables = [column.values.columns for column in columns]
        return cls(Fields({name: np.concatenate([t[name] for t in tables]) for name in tables[0]}))

    def _contents(self) -> Iterable[Any]:
        return (ascii(row).encode() for row in self.listed())


def from_frame(source: Any) -> Any:
    """A data frame as a column: vectors if it is all numbers, or else records. Others stay."""
    if not hasattr(source, "columns") or len(shape := getattr(source, "shape", ())) != 2:
        return source
    columns = _frame_columns(source) if all(shape) else {}
    if columns and all(c.dtype != object and np.isfinite(c).all() for c in columns.values()):
        names = () if all(map(str.isdigit, columns)) else tuple(columns)  # or else mere places
        return Vectors(as_vectors(np.column_stack(list(columns.values()))), names)
    if len(columns) < 2 and all(c.dtype == object for c in columns.values()):
        return source  # of texts, or of whole vectors
    return Records.of(columns)


def in_order(column: Column, names: tuple[str, ...]) -> Column:
    """A frame's columns of these names. Where either has no names, places count."""
    if column.names == names or not (names and column.names):
        return column
    if absent := [name for name in names if name not in column.names]:
        raise ValueError(
            f"the data frame lacks columns that the model was fitted on: {absent}. Add or rename "
            "them, or pass `to_numpy()` to go by place"
        )
    if isinstance(column, Records):
        return Records(Fields({name: column.values.columns[name] for name in names}))
    assert isinstance(column, Vectors)
    return Vectors(column.values[:, list(map(column.names.index, names))], names)


def _frame_columns(frame: Any) -> dict[str, NDArray[Any]]:
    import pyarrow as pa

    columns = {}
    for at, name in enumerate(getattr(frame, "column_names", frame.columns)):
        try:
            given = pa.array(frame.iloc[:, at]) if hasattr(frame, "iloc") else frame[name]
            column = pa.chunked_array(given if hasattr(given, "__arrow_c_stream__") else [given])
            if pa.types.is_temporal(kind := column.type):
                times = column.to_numpy()
                values = (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
            elif pa.types.is_floating(kind) or pa.types.is_integer(kind):
                values = column.to_numpy()
            elif pa.types.is_boolean(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
                values = column.cast(pa.float64()).to_numpy()
            else:
                values = column.cast(pa.large_string()).fill_null("").to_numpy()
        except (pa.ArrowException, TypeError) as error:
            if frame.shape[1] == 1:
                return {}
            raise ValueError(
                f"column {name!r} must hold only numbers, only strings or only dates ({error})"
            ) from None
        if values.dtype != object and np.isinf(values).any():
            raise ValueError(f"row {np.isinf(values).argmax()} of column {name!r} is infinite")
        columns[f"{name} ({at})" if str(name) in columns else str(name)] = values
    return columns


@dataclass(frozen=True, eq=False)
class Contexts(Column):
    """Each row's turns, oldest first, and any replies that are known to be wrong for it.

    Kernels read the last turn alone.
    """

    turns: list[Turns]
    negatives: list[Turns]

    @classmethod
    def of(cls, turns: Iterable[Sequence[str]]) -> "Contexts":
        rows = [tuple(row) for row in turns]
        return cls(rows, [()] * len(rows))

    @cached_property
    def values(self) -> list[str]:  # type: ignore[override]
        return [row[-1] if row else "" for row in self.turns]

    def __len__(self) -> int:
        return len(self.turns)

    def __getitem__(self, rows: slice | Positions) -> Self:
        places = range(len(self))[rows] if isinstance(rows, slice) else rows.tolist()
        return type(self)([self.turns[at] for at in places], [self.negatives[at] for at in places])

    def listed(self) -> list[Any]:
        return [list(row) for row in self.turns]

    def distinct(self) -> tuple[Self, Tensor]:
        unique, places = _distinct(self.turns)
        return type(self)(unique, [()] * len(unique)), places

    @classmethod
    def _joined(cls, columns: Sequence[Self]) -> Self:
        turns = [row for column in columns for row in column.turns]
        return cls(turns, [row for column in columns for row in column.negatives])

    def _contents(self) -> Iterable[Any]:
        return Texts(["\0".join(row) for row in self.turns])._contents()


def _distinct(rows: list[Any]) -> tuple[list[Any], Tensor]:
    seen: dict[Any, int] = {}
    places = [seen.setdefault(row, len(seen)) for row in rows]
    return list(seen), torch.tensor(places, dtype=torch.long, device="cpu")


def joined(columns: Sequence[Column]) -> Column:
    """The columns end to end."""
    if len(columns) < 2:
        return columns[0] if columns else Texts([])
    columns = [in_order(column, columns[0].names) for column in columns]
    if any(isinstance(column, Records) for column in columns):  # where only some batches have gaps
        columns = [
            Records.of(dict(zip(c.names, c.values.T.tolist(), strict=True)))
            if isinstance(c, Vectors) and c.names
            else c
            for c in columns
            if len(c)
        ] or columns[:1]
    if len(set(map(type, columns))) > 1:
        raise ValueError(_MIXED)
    return columns[0]._joined(columns)


def texts_in(columns: Iterable[Column]) -> list[str]:
    """Those of the columns that hold texts. A context gives its last turn."""
    return [text for one in columns if isinstance(one.values, list) for text in one.values]


def column_batches(source: Any, size: int) -> Iterator[Column]:
    """A user's column of whatever type, `size` rows at a time."""
    if isinstance(source := from_frame(source), Column):
        return (source[at : at + size] for at in range(0, len(source), size))
    batches = source.batches(size) if isinstance(source, TextFile) else memory.batches(source, size)
    return map(as_column, batches)


def whole_column(source: Any) -> Column:
    return joined(list(column_batches(source, 2**20)))


def as_column(batch: Any) -> Column:
    """A list or an array. Numbers in one dimension are one number for each row."""
    if isinstance(batch, list):
        kinds = set(map(type, batch))
        if all(issubclass(kind, str) for kind in kinds):
            return Texts(batch)
        if not all(issubclass(kind, Number) for kind in kinds):
            odd = next(value for value in batch if not isinstance(value, str))
            raise TypeError(
                f"a column must hold only texts or only vectors, got {str(odd)[:40]} of type "
                f"{type(odd).__name__}: convert it, for instance with str()"
            )
        batch = np.asarray(batch)
    return Vectors(as_vectors(batch))


def as_vectors(batch: Any) -> Tensor:
    if isinstance(batch, np.ndarray):
        if batch.dtype.kind not in "fiub":
            raise TypeError(f"vectors must hold real numbers, got dtype {batch.dtype}")
        floats = np.float64 if batch.itemsize > 4 else np.float32
        dtype = floats if batch.dtype.kind == "f" else np.int64
        batch = torch.from_numpy(np.require(batch, dtype, ["C", "W"]))
    vectors: Tensor = batch[:, None] if batch.ndim == 1 else batch
    if vectors.ndim != 2 or vectors.shape[1] == 0 or vectors.is_complex():
        raise ValueError(f"vectors must be real and of shape (n, d), got {tuple(batch.shape)}")
    return vectors


def as_one_row_if_flat(column: Any, width: int) -> Any:
    """Where a model reads vectors of several numbers, a flat list of numbers is one of them."""
    if width > 1 and isinstance(column, list | tuple) and column and isinstance(column[0], Number):
        return [column]
    if width > 1 and isinstance(column, np.ndarray | Tensor) and column.ndim == 1 and len(column):
        is_numeric = isinstance(column, Tensor) or column.dtype.kind in "fiub"
        return column[None] if is_numeric else column
    return column


def as_turns(context: Any) -> Turns:
    """One context as users give it: a text, or a list of texts or of messages."""
    if isinstance(context, str):
        return (context,)
    if isinstance(context, Mapping):
        context = _messages_in(context) or [context]
    if isinstance(context, np.ndarray) and context.dtype.kind in "OUT":
        context = context.tolist()
    if context is None or (isinstance(context, float) and np.isnan(context)):
        return ()
    turns: Any = context if isinstance(context, list | tuple) else [None]
    is_plain = all(issubclass(kind, str) for kind in set(map(type, turns)))
    if not is_plain and not all(isinstance(turn, str | Mapping) for turn in turns):
        raise TypeError(
            "a context must be a text, or a list of texts or of messages with a role and content, "
            f"got {str(context)[:40]}... Only KernelPMI and PHSIC take vectors"
        )
    return tuple(filter(str.strip, turns if is_plain else spoken_turns(turns)))


def _messages_in(record: Mapping[str, Any]) -> list[Any]:
    """The conversation that a row of a data set holds, or nothing if it is itself a message."""
    lists = map(record.get, _CHAT_FIELDS)
    return next((list(one) for one in lists if isinstance(one, list | tuple | np.ndarray)), [])


def as_contexts(source: Any) -> Contexts:
    """A user's column of contexts. A bare text, or a flat list of messages, is one context."""
    if isinstance(source, Contexts):
        return source
    rows = _rows_of(source)
    is_one = any(isinstance(row, Mapping) and not _messages_in(row) for row in rows)
    return Contexts.of(map(as_turns, [rows] if is_one else rows))


def _rows_of(source: Any) -> list[Any]:
    if isinstance(source, str | Mapping):
        return [source]
    if isinstance(source, Column):
        return source.listed()
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(source, method):
            return list(getattr(source, method)())
    if isinstance(source, Set) or not isinstance(source, Iterable):
        raise TypeError(f"expected contexts in order, such as a list, got {type(source).__name__}")
    return list(source)


def as_replies(source: Any) -> Texts:
    if isinstance(source, list | tuple) and any(isinstance(row, Mapping) for row in source):
        source = [_text_of(row) if isinstance(row, Mapping) else row for row in source]
    if not isinstance(column := whole_column(source), Texts):
        raise TypeError("a Reranker's responses must be texts: KernelPMI and PHSIC take vectors")
    return column


def _text_of(reply: Mapping[str, Any]) -> Any:
    return reply["text"] if "text" in reply else "\n".join(spoken_turns([reply]))


def as_negatives(source: Any, count: int) -> list[Turns]:
    """For each of `count` pairs, its wrong replies. A bare text is one, and None is none."""
    if source is None:
        return [()] * count
    if isinstance(source, str) or len(rows := _rows_of(source)) != count:
        got = "one text" if isinstance(source, str) else f"{len(rows):,}"
        raise ValueError(f"negatives must hold a list for each of the {count:,} pairs, got {got}")
    try:
        return list(map(as_turns, rows))
    except TypeError:
        raise TypeError("negatives must hold a list of texts for each pair") from None
