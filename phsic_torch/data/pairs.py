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
from phsic_torch.data import columns, memory
from phsic_torch.data.columns import Column, Contexts, Texts, as_column, as_contexts, as_replies
from phsic_torch.io import MAX_HISTORY, ConversationFile, LabelledBatch, PairFile

Batch = tuple[Column, Column]

_FIRST_ROWS, _STREAM_ROWS = 1024, 4096


class Pairs(ABC):
    file: PairFile | None = None  # where they are a file's, or a table's that is read as one

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]: ...

    def known_count(self) -> int | None:
        """The number of pairs, where it takes no pass to find."""
        return None

    def first(self) -> Batch:
        """The first pairs, which tell texts from vectors, and which encoder reads them."""
        return _refuse_none(next(self.batches(_FIRST_ROWS), None))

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
        held = [(xs.portable(), ys.portable()) for xs, ys in self.batches(_STREAM_ROWS)]
        step = max(1, -(-len(held) // count))
        return [_Batches(held[at : at + step]) for at in range(0, len(held), step)]


def as_pairs(xs: Any, ys: Any = None) -> Pairs:
    """Two columns; or, with no `ys`, a pair file, a table, or an iterable of pairs or batches."""
    if any(hasattr(s, "toarray") or getattr(s, "is_sparse", False) is True for s in (xs, ys)):
        raise TypeError("vectors must be dense: convert them with toarray() or to_dense()")
    xs, ys = _opened(xs, "pairs") if ys is None or isinstance(xs, Pairs) else (xs, ys)
    if ys is None:
        return xs if isinstance(xs, Pairs) else _Batches(_unzipped(xs))
    xs, ys = ([side] if isinstance(side, str) else side for side in (xs, ys))
    if isinstance(xs, Sized) and isinstance(ys, Sized):
        return _InMemory(xs, ys)
    return _Batches(_zipped(xs, ys, _STREAM_ROWS))


def as_conversations(contexts: Any, replies: Any = None, negatives: Any = None) -> Pairs:
    """As `as_pairs`, where each x is a context of one or more turns and each y is a text."""
    if replies is None and negatives is not None:
        raise ValueError("negatives go with contexts and responses given apart: a file has its own")
    if replies is None:
        contexts, replies = _opened(contexts, "conversations")
    if replies is None:
        return contexts if isinstance(contexts, Pairs) else _Batches(_exchanges(contexts))
    turns = as_contexts(contexts).turns
    wrong = columns.as_negatives(negatives, len(turns))
    return _InMemory(Contexts(turns, wrong), as_replies(replies))


def _opened(data: Any, kind: str) -> tuple[Any, Any]:
    """Pairs that come as one thing: as two columns, or else as `Pairs` or items, and None."""
    if isinstance(data, Pairs | PairFile):
        return _File(data) if isinstance(data, PairFile) else data, None
    if len(getattr(data, "shape", ())) < 2:
        if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
            given = f"give xs and ys, or pairs alone, got one {type(data).__name__}"
            raise TypeError(f"{given}. For a file, pass read_{kind}(path)")
        first = list(itertools.islice(items := iter(data), 1))
        data = itertools.chain(first, items)
        if not (first and isinstance(first[0], Mapping)):
            return data, None
    sides = memory.sides_of(data, conversations=kind == "conversations")
    return (_File(sides), None) if isinstance(sides, PairFile) else sides


def _exchanges(items: Iterable[Any]) -> Iterator[Batch]:
    pairs = itertools.chain.from_iterable(map(_exchanges_in, items))
    while rows := list(itertools.islice(pairs, _STREAM_ROWS)):
        yield Contexts.of(turns for turns, _ in rows), as_replies([reply for _, reply in rows])


def _exchanges_in(item: Any) -> list[tuple[columns.Turns, Any]]:
    """A pair of a context and its reply, or every turn of a conversation with those before it."""
    is_chat = isinstance(item, list) and all(isinstance(turn, str | Mapping) for turn in item)
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    if is_pair and not (is_chat and isinstance(item[1], Mapping)):
        return [(columns.as_turns(item[0]), item[1])]
    if not (is_chat or isinstance(item, Mapping)):
        raise TypeError(
            "with no responses, each item must be a pair (context, reply) or a conversation: a "
            f"list of turns, or a dict with its `messages`. Got {str(item)[:40]}..."
        )
    turns = columns.as_turns(item)
    return [(turns[max(0, at - MAX_HISTORY) : at], turns[at]) for at in range(1, len(turns))]


class _InMemory(Pairs):
    def __init__(self, xs: Sized, ys: Sized) -> None:
        if len(xs) != len(ys):
            raise ValueError(f"xs has {len(xs):,} rows but ys has {len(ys):,}: they must pair up")
        self._xs, self._ys = columns.from_frame(xs), columns.from_frame(ys)

    def batches(self, size: int) -> Iterator[Batch]:
        return _zipped(self._xs, self._ys, size)

    def known_count(self) -> int:
        return len(self._xs)


class _File(Pairs):
    file: PairFile

    def __init__(
        self, file: PairFile, false_rows: Literal["keep", "drop", "attach"] = "keep"
    ) -> None:
        self.file, self._false_rows, self._has_warned = file, false_rows, False

    def batches(self, size: int) -> Iterator[Batch]:
        if self._false_rows == "attach":
            # In steps of one size, so that every pass attaches alike and numbers the rows alike.
            yield from _cut(map(_attached, self.file.labelled_batches(_STREAM_ROWS)), size)
            return
        dropped, has_turns = 0, isinstance(self.file, ConversationFile)
        for batch in self.file.labelled_batches(size):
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
        return self if self._false_rows == "drop" else _File(self.file, "drop")

    def with_negatives(self) -> Pairs:
        return _File(self.file, "attach")

    def shards(self, count: int) -> list[Pairs]:
        if not self.file.paths:  # a table in this process's memory
            return super().shards(count)
        return [_File(shard, self._false_rows) for shard in self.file.shards(count)]


def _attached(batch: LabelledBatch) -> Batch:
    """A false row's reply becomes a negative of its context, which may then have no true reply."""
    turns, replies = as_contexts(batch.xs).turns, as_replies(as_column(batch.ys)).values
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


class _Batches(Pairs):
    """A list of batches, or an iterator of them, which goes by once."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches = batches

    def batches(self, size: int) -> Iterator[Batch]:
        return _cut(self._batches, size)

    def first(self) -> Batch:
        xs, ys = _refuse_none(next(iter(self._batches), None))
        if isinstance(self._batches, Iterator):
            self._batches = itertools.chain([(xs, ys)], self._batches)
        return xs[:_FIRST_ROWS], ys[:_FIRST_ROWS]

    def rereadable(self) -> Pairs:
        return _Spooled(self._batches) if isinstance(self._batches, Iterator) else self


class _Spooled(Pairs):
    """A stream copied to a temporary file, for work that needs a second look at it."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with this object
        weakref.finalize(self, self._file.close)
        self._spans = [(self._write(xs), self._write(ys)) for xs, ys in batches]

    def batches(self, size: int) -> Iterator[Batch]:
        return _cut(((self._read(*x), self._read(*y)) for x, y in self._spans), size)

    def _write(self, column: Column) -> tuple[int, int, tuple[str, ...]]:
        start, values = self._file.tell(), column.values
        if isinstance(values, Tensor):
            exact = values.float() if values.element_size() == 2 else values
            np.save(self._file, exact.numpy(force=True), allow_pickle=False)
        else:
            self._file.write(json.dumps({type(column).__name__: column.listed()}).encode())
        return start, self._file.tell() - start, column.names

    def _read(self, start: int, size: int, names: tuple[str, ...]) -> Column:
        self._file.seek(start)
        if not (data := self._file.read(size)).startswith(b"{"):
            return columns.Vectors(columns.as_vectors(np.load(io.BytesIO(data))), names)
        ((kind, rows),) = json.loads(data).items()
        if kind == "Records":
            return columns.Records.of({name: [row[name] for row in rows] for name in names})
        return Contexts.of(rows) if kind == "Contexts" else Texts(rows)


def _zipped(xs: Any, ys: Any, size: int) -> Iterator[Batch]:
    empty = Texts([])
    sides = columns.column_batches(xs, size), columns.column_batches(ys, size)
    done = 0
    for x, y in itertools.zip_longest(*sides, fillvalue=empty):
        if len(x) != len(y):
            short, long = ("xs", "ys") if len(x) < len(y) else ("ys", "xs")
            rows = done + min(len(x), len(y))
            raise ValueError(f"{short} ends after {rows:,} rows but {long} goes on")
        done += len(x)
        yield x, y


def _unzipped(items: Any) -> Iterator[Batch]:
    for is_batch, run in itertools.groupby(map(memory.sides_of_item, items), key=_is_batch):
        if is_batch:
            for xs, ys in run:
                yield from as_pairs(xs, ys).batches(_STREAM_ROWS)
            continue
        while rows := list(itertools.islice(run, _STREAM_ROWS)):
            yield (
                columns.whole_column([x for x, _ in rows]),
                columns.whole_column([y for _, y in rows]),
            )


def _is_batch(pair: tuple[Any, Any]) -> bool:
    x = pair[0]
    if isinstance(x, list | tuple):
        return not x or isinstance(x[0], str | list | tuple) or np.ndim(x[0]) > 0
    is_text_array = getattr(getattr(x, "dtype", None), "kind", "f") in "OUT"
    return len(getattr(x, "shape", ())) > (0 if is_text_array else 1)


def _cut(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    for xs, ys in batches:
        for start in range(0, len(xs), size):
            yield xs[start : start + size], ys[start : start + size]


def _refuse_none(batch: Batch | None) -> Batch:
    if batch is None:
        raise ValueError("there are no pairs: xs and ys are empty")
    return batch
