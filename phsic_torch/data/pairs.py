"""Columns, files and streams of pairs behind one interface."""

import io
import itertools
import json
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Literal

import numpy as np
from torch import Tensor

from phsic_kernels.checks import warn
from phsic_torch.data.columns import (
    Column,
    Texts,
    as_column,
    column_batches,
    whole_column,
)
from phsic_torch.data.contexts import (
    Contexts,
    as_contexts,
    as_negatives,
    as_replies,
    exchanges_in,
)
from phsic_torch.io import ConversationFile, LabelledBatch, PairFile

Batch = tuple[Column, Column]

_STREAM_ROWS = 4096


class Pairs(ABC):
    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]: ...

    def known_count(self) -> int | None:
        """The number of pairs, where it takes no pass to find."""
        return None

    def first(self) -> Batch:
        """The first pair, which tells texts from vectors."""
        return _refuse_none(next(self.batches(1), None))

    def rereadable(self) -> "Pairs":
        return self

    def true_ones(self) -> "Pairs":
        """These pairs, less any that their file labels false."""
        return self

    def with_negatives(self) -> "Pairs":
        """The true pairs, each x as `Contexts` that hold any wrong replies known for it."""
        return _OfContexts(self)

    def shards(self, count: int) -> list["Pairs"]:
        """Consecutive pieces that can be sent to other machines."""
        batches = list(self.batches(_STREAM_ROWS))
        step = max(1, -(-len(batches) // count))
        return [_Held(batches[at : at + step]) for at in range(0, len(batches), step)]


def as_pairs(xs: Any, ys: Any = None) -> Pairs:
    """Two columns; or, with no `ys`, a pair file, a table, or an iterable of pairs or batches."""
    if isinstance(xs, Pairs):
        return xs
    if isinstance(xs, PairFile) and ys is None:
        return _File(xs)
    if any(
        hasattr(side, "toarray") or getattr(side, "is_sparse", False) is True for side in (xs, ys)
    ):
        raise TypeError("vectors must be dense: convert them with toarray() or to_dense()")
    if ys is None and hasattr(xs, "shape"):
        xs, ys = _two_columns(xs)
    if ys is None:
        return _Stream(_unzipped(xs))
    xs, ys = ([side] if isinstance(side, str) else side for side in (xs, ys))
    if isinstance(xs, Sized) and isinstance(ys, Sized):
        return _InMemory(xs, ys)
    return _Stream(_zipped(xs, ys, _STREAM_ROWS))


def as_conversations(contexts: Any, replies: Any = None, negatives: Any = None) -> Pairs:
    """As `as_pairs`, where each x is a context of one or more turns and each y is a text."""
    if replies is None and negatives is not None:
        raise ValueError(
            "negatives go with contexts and responses given apart; a file brings its own"
        )
    if replies is None and isinstance(contexts, Pairs | PairFile):
        return as_pairs(contexts)
    if replies is None and hasattr(contexts, "shape"):
        contexts, replies = _two_columns(contexts)
    if replies is None:
        return _Stream(_exchanges(contexts))
    turns = as_contexts(contexts).turns
    return _InMemory(Contexts(turns, as_negatives(negatives, len(turns))), as_replies(replies))


def _exchanges(items: Any) -> Iterator[Batch]:
    pairs = itertools.chain.from_iterable(map(exchanges_in, _checked_items(items, "conversations")))
    while rows := list(itertools.islice(pairs, _STREAM_ROWS)):
        yield Contexts.of(turns for turns, _ in rows), as_replies([reply for _, reply in rows])


def _two_columns(table: Any) -> tuple[Any, Any]:
    """The sides of a data frame or array whose rows are pairs; any other column stays as it is."""
    if len(table.shape) == 1:
        return table, None
    if table.shape[1] != 2:
        raise ValueError(
            f"a table of pairs needs two columns, x then y, got shape {tuple(table.shape)}: "
            "pass the two sides apart"
        )
    names = getattr(table, "column_names", getattr(table, "columns", None))
    return (table[:, 0], table[:, 1]) if names is None else (table[names[0]], table[names[1]])


class _InMemory(Pairs):
    def __init__(self, xs: Sized, ys: Sized) -> None:
        if len(xs) != len(ys):
            raise ValueError(f"xs has {len(xs):,} rows but ys has {len(ys):,}: they must pair up")
        self._xs, self._ys = xs, ys

    def batches(self, size: int) -> Iterator[Batch]:
        return _zipped(self._xs, self._ys, size)

    def known_count(self) -> int:
        return len(self._xs)

    def first(self) -> Batch:
        # From a batch, since one missing cell cannot tell texts from numbers.
        xs, ys = _refuse_none(next(self.batches(256), None))
        return xs[:1], ys[:1]


class _File(Pairs):
    def __init__(
        self, file: PairFile, false_rows: Literal["keep", "drop", "attach"] = "keep"
    ) -> None:
        self._file, self._false_rows, self._has_warned = file, false_rows, False

    def batches(self, size: int) -> Iterator[Batch]:
        if self._false_rows == "attach":
            # In steps of one size, so that every pass attaches alike and numbers the rows alike.
            return _cut(map(_attached, self._file._labelled_batches(_STREAM_ROWS)), size)
        return self._plain_batches(size)

    def _plain_batches(self, size: int) -> Iterator[Batch]:
        dropped, has_turns = 0, isinstance(self._file, ConversationFile)
        for batch in self._file._labelled_batches(size):
            xs, ys = (Contexts.of if has_turns else as_column)(batch.xs), as_column(batch.ys)
            if self._false_rows == "drop" and batch.is_true is not None:
                rows = np.flatnonzero(batch.is_true)
                dropped, xs, ys = dropped + len(ys) - len(rows), xs[rows], ys[rows]
            if len(ys):
                yield xs, ys
        if dropped and not self._has_warned:
            self._has_warned = True
            warn(f"{dropped:,} pairs labelled false were left out (`label='none'` keeps them)")

    def true_ones(self) -> Pairs:
        return self if self._false_rows == "drop" else _File(self._file, "drop")

    def with_negatives(self) -> Pairs:
        return _File(self._file, "attach")

    def shards(self, count: int) -> list[Pairs]:
        return [_File(shard, self._false_rows) for shard in self._file.shards(count)]


def _attached(batch: LabelledBatch) -> Batch:
    """A false row's reply becomes a negative of its context, which may then have no true reply."""
    turns, replies = as_contexts(batch.xs).turns, as_replies(batch.ys).values
    is_true = [True] * len(turns) if batch.is_true is None else batch.is_true.tolist()
    wrong: dict[tuple[str, ...], list[str]] = {}
    rows = []
    for context, reply, flag, given in zip(
        turns, replies, is_true, batch.negatives or itertools.repeat([]), strict=False
    ):
        if flag:
            rows.append((context, reply, given))
        else:
            wrong.setdefault(context, []).append(reply)
    answered = {context for context, _, _ in rows}
    rows += [(context, "", []) for context in wrong if context not in answered]
    negatives = [(*given, *wrong.get(context, ())) for context, _, given in rows]
    return Contexts([row[0] for row in rows], negatives), Texts([row[1] for row in rows])


class _OfContexts(Pairs):
    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs.rereadable()

    def batches(self, size: int) -> Iterator[Batch]:
        return ((as_contexts(xs), as_replies(ys)) for xs, ys in self._pairs.batches(size))

    def known_count(self) -> int | None:
        return self._pairs.known_count()


class _Held(Pairs):
    def __init__(self, batches: list[Batch]) -> None:
        self._batches = [(xs.portable(), ys.portable()) for xs, ys in batches]

    def batches(self, size: int) -> Iterator[Batch]:
        return _cut(self._batches, size)


class _Stream(Pairs):
    """Pairs that go by once."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches

    def batches(self, size: int) -> Iterator[Batch]:
        return _cut(self._batches, size)

    def first(self) -> Batch:
        xs, ys = _refuse_none(next(self._batches, None))
        self._batches = itertools.chain([(xs, ys)], self._batches)
        return xs[:1], ys[:1]

    def rereadable(self) -> Pairs:
        return _Spooled(self._batches)


class _Spooled(Pairs):
    """A stream copied to a temporary file, for work that needs a second look at it."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with this object
        weakref.finalize(self, self._file.close)
        self._spans = [(self._write(xs), self._write(ys)) for xs, ys in batches]

    def batches(self, size: int) -> Iterator[Batch]:
        return _cut(((self._read(*x), self._read(*y)) for x, y in self._spans), size)

    def _write(self, column: Column) -> tuple[int, int]:
        start, values = self._file.tell(), column.values
        if isinstance(values, Tensor):
            exact = values.float() if values.element_size() == 2 else values
            np.save(self._file, exact.numpy(force=True), allow_pickle=False)
        elif isinstance(column, Contexts):
            self._file.write(json.dumps({"turns": column.turns}).encode())
        else:
            self._file.write(json.dumps(column.listed()).encode())
        return start, self._file.tell() - start

    def _read(self, start: int, size: int) -> Column:
        self._file.seek(start)
        data = self._file.read(size)
        if data.startswith(b"{"):
            return Contexts.of(json.loads(data)["turns"])
        return as_column(json.loads(data) if data.startswith(b"[") else np.load(io.BytesIO(data)))


def _zipped(xs: Any, ys: Any, size: int) -> Iterator[Batch]:
    empty = Texts([])
    sides = column_batches(xs, size), column_batches(ys, size)
    done = 0
    for x, y in itertools.zip_longest(*sides, fillvalue=empty):
        if len(x) != len(y):
            short, long = ("xs", "ys") if len(x) < len(y) else ("ys", "xs")
            rows = done + min(len(x), len(y))
            raise ValueError(f"{short} ends after {rows:,} rows but {long} goes on")
        done += len(x)
        yield x, y


def _checked_items(items: Any, kind: str = "pairs") -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(
            f"give xs and ys, or pairs alone, got one {type(items).__name__}. "
            f"For a file, pass read_{kind}(path)"
        )
    return items


def _unzipped(items: Any) -> Iterator[Batch]:
    for is_batch, run in itertools.groupby(map(_sides, _checked_items(items)), key=_is_batch):
        if is_batch:
            for xs, ys in run:
                yield from as_pairs(xs, ys).batches(_STREAM_ROWS)
            continue
        while rows := list(itertools.islice(run, _STREAM_ROWS)):
            yield whole_column([x for x, _ in rows]), whole_column([y for _, y in rows])


def _sides(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"with no ys, each item must be a pair (x, y), got {str(item)[:40]!r}")
    return item[0], item[1]


def _is_batch(pair: tuple[Any, Any]) -> bool:
    x = pair[0]
    if isinstance(x, list | tuple):
        return not x or isinstance(x[0], str | list | tuple) or np.ndim(x[0]) > 0
    is_text_array = getattr(getattr(x, "dtype", None), "kind", "f") in "OUT"
    return getattr(x, "ndim", 0) > (0 if is_text_array else 1)


def _cut(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    for xs, ys in batches:
        for start in range(0, len(xs), size):
            yield xs[start : start + size], ys[start : start + size]


def _refuse_none(batch: Batch | None) -> Batch:
    if batch is None:
        raise ValueError("there are no pairs: xs and ys are empty")
    return batch
