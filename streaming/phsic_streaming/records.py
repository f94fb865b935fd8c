"""Batches of records as word ids, and the pairs they hold: given, in windows or in documents.

They wait in a `Buffer` until there are enough to count.
The id -1 holds the place of a word that is left out.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.backends import GPU_KEYS, Backend, ahead, on_arrays
from phsic_streaming.keys import KeyChunk, add_sorted, count_keys, join, select, split, sum_by_key
from phsic_streaming.pairing import Pairing
from phsic_streaming.saved_state import State, require, saved_vector
from phsic_streaming.word_table import Ints

MAX_DISTINCT_WORDS = 20_000
_MAX_PARTS = 4096

# For the left side and then the right: word ids, and the pairs that each takes part in.
Sides = tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass
class GivenPairs:
    """One key a record, negative where a word is left out. No weights means one each."""

    keys: Tensor
    weights: Tensor | None = None
    pairing = Pairing(pairs=True)

    def __len__(self) -> int:
        return len(self.keys)

    def running_costs(self) -> Ints | range:
        """The room in a buffer that the records take, up to and including each."""
        return range(1, len(self) + 1)

    def most_pairs(self) -> float:
        """An upper bound on the sum of the counts."""
        return float(len(self) if self.weights is None else self.weights.double().sum())

    def part(self, start: int, stop: int) -> "GivenPairs":
        weights = None if self.weights is None else self.weights[start:stop]
        return GivenPairs(self.keys[start:stop], weights)

    @staticmethod
    def joined(parts: list[Any]) -> "GivenPairs":
        keys = torch.cat([part.keys for part in parts])
        if all(part.weights is None for part in parts):
            return GivenPairs(keys)
        return GivenPairs(keys, torch.cat([part.counts() for part in parts]))

    def counts(self) -> Tensor:
        present = (self.keys >= 0).long()
        return present if self.weights is None else present * self.weights

    def marginals(self) -> Sides:
        (xs, ys), counts = split(self.keys.clamp(min=0)), self.counts()
        return (xs, counts), (ys, counts)

    def chunks(self) -> Iterator[KeyChunk]:
        """The pairs with their counts, in pieces of bounded size."""
        if self.weights is None:
            yield count_keys(self.keys)
        else:
            yield sum_by_key(*select((self.keys, self.weights), self.counts() > 0))

    def to_state(self) -> State:
        return {"keys": self.keys, "weights": self.weights}


@dataclass
class Documents:
    """Documents end to end, and all ordered pairs of distinct places in each, never enumerated.

    With D the document-by-word count matrix, the pair counts are D^T D less the column sums on
    the diagonal. The lower triangle is computed a few rows at a time, to bound the memory.
    The methods are those of `GivenPairs`.
    """

    ids: Tensor
    lengths: Ints  # on the host, so that planning never waits for the device
    pairing: Pairing
    backend: Backend

    def __len__(self) -> int:
        return len(self.lengths)

    def running_costs(self) -> Ints | range:
        return (self.lengths * (self.reach or 2) + 1).cumsum()

    def most_pairs(self) -> float:
        partners = 2 * self.reach or self.lengths
        return float((self.lengths.astype(float) * partners).sum())

    @property
    def reach(self) -> int:
        return self.pairing.window or 0

    def part(self, start: int, stop: int) -> Self:
        ids = self.ids[int(self.lengths[:start].sum()) : int(self.lengths[:stop].sum())]
        return replace(self, ids=ids, lengths=self.lengths[start:stop])

    def joined(self, parts: list[Any]) -> Self:
        lengths = np.concatenate([part.lengths for part in parts])
        return replace(self, ids=torch.cat([part.ids for part in parts]), lengths=lengths)

    def _per_token(self, values: Ints) -> Tensor:
        """Repeat each document's value for each of its tokens."""
        repeated, lengths = map(self.backend.upload, (values, self.lengths))
        return repeated.repeat_interleave(lengths, output_size=len(self.ids))

    def check_widths(self, first_number: int) -> None:
        """Refuse a document whose pairs, quadratic in its distinct words, would swamp the rest."""
        for at in [] if self.reach else np.flatnonzero(self.lengths > MAX_DISTINCT_WORDS).tolist():
            if (words := len(count_keys(self.part(at, at + 1).ids)[0])) > MAX_DISTINCT_WORDS:
                name = "a sentence" if self.pairing.sentences else f"document {first_number + at:,}"
                raise ValueError(
                    f"{name} has {words:,} distinct words, over the limit of {MAX_DISTINCT_WORDS:,}"
                    " for whole-document pairs. Give a `window=`, or split the document into lines"
                )

    def marginals(self) -> Sides:
        present, documents = (self.ids >= 0).long(), self._per_token(np.arange(len(self)))
        sizes = present.new_zeros(len(self)).index_add_(0, documents, present)
        side = self.ids.clamp(min=0), (sizes.index_select(0, documents) - 1) * present
        return side, side

    def chunks(self) -> Iterator[KeyChunk]:
        cells, counts = count_keys(join(self._per_token(np.arange(len(self))), self.ids))
        if not len(cells):
            return
        documents, words = split(cells)
        places = torch.arange(len(cells), device=cells.device)
        numbers = torch.arange(len(self), device=cells.device)
        starts = torch.searchsorted(documents, numbers).index_select(0, documents)
        entries = split(count_keys(join(words, places))[0])[1]  # D's cells, by word

        # A row has no more pairs than it has products, nor than there are columns to its left.
        rows, row_sizes = count_keys(words)
        products = (places - starts + 1).index_select(0, entries).cumsum(0)
        row_ends = row_sizes.cumsum(0)
        bounds = torch.minimum(pad(products[row_ends - 1], (1, 0)).diff(), rows + 1).cumsum(0)
        groups = count_keys(bounds // self.backend.step)[1].cumsum(0) - 1
        loops = self.backend.loops(int(products[-1]))

        def rows_between(first: list[int], last: list[int]) -> KeyChunk:
            part = entries[first[0] : last[0]]
            if loops:
                size = last[1] - first[1]
                return on_arrays(loops.product_rows, part, starts, words, counts, size)
            step = max(self.backend.step, self.backend.block_keys)
            pieces = torch.split(part, count_keys(products[first[0] : last[0]] // step)[1].tolist())
            summed = (_summed_products(piece, starts, words, counts) for piece in pieces)
            return functools.reduce(functools.partial(add_sorted, self.backend), summed)

        ends = torch.stack([row_ends[groups], bounds[groups]], dim=1).tolist()
        chunks = itertools.starmap(rows_between, itertools.pairwise([[0, 0], *ends]))
        yield from ahead(chunks) if loops and len(ends) > 1 else chunks

    def to_state(self) -> State:
        lengths = torch.from_numpy(self.lengths)
        return {"ids": self.ids.int(), "lengths": lengths, "pairing": dict(vars(self.pairing))}


def _summed_products(entries: Tensor, starts: Tensor, words: Tensor, counts: Tensor) -> KeyChunk:
    """What these cells of D add to the lower triangle: each meets its document's, up to itself."""
    widths = entries - starts[entries] + 1
    owners = torch.repeat_interleave(widths)
    own, other = (cells.index_select(0, owners) for cells in (entries, entries - widths.cumsum(0)))
    other += torch.arange(1, len(own) + 1, device=own.device)
    xs, x_counts = words.index_select(0, own), counts.index_select(0, own)
    ys, y_counts = words.index_select(0, other), counts.index_select(0, other)
    summed = sum_by_key(join(xs, ys), x_counts * (y_counts - (own == other).long()))
    return select(summed, summed[1] > 0)


@dataclass
class Windows(Documents):
    """Each word with the words that follow it closely, or that stand close on either side."""

    overlap: int = 0  # the last tokens of a piece, which start their own pairs in the next one

    def marginals(self) -> Sides:
        present, ends = self.ids >= 0, self.lengths.cumsum()
        before = pad(present.cumsum(0), (1, 0))  # how many words stand before each place
        places = torch.arange(len(self.ids), device=self.ids.device)
        first = torch.maximum(places - self.reach, self._per_token(ends - self.lengths))
        last = torch.minimum(places + (self.reach + 1), self._per_token(ends))
        as_left = (before.index_select(0, last) - before[1:]) * present
        if self.overlap:
            as_left[-self.overlap :] = 0
            before[-self.overlap :] = before[-self.overlap - 1]
        as_right = (before[:-1] - before.index_select(0, first)) * present
        if self.pairing.two_sided:
            as_left = as_right = as_left + as_right
        ids = self.ids.clamp(min=0)
        return (ids, as_left), (ids, as_right)

    def chunks(self) -> Iterator[KeyChunk]:
        window, two_sided = min(self.reach, int(self.lengths.max()) - 1), self.pairing.two_sided
        if window < 1:
            return
        # Blanks after each document keep every window inside its own.
        size = len(self.ids) + window * len(self)
        places = self._per_token(np.arange(len(self)) * window)
        places += torch.arange(len(self.ids), device=self.ids.device)
        spaced = self.ids.new_full((size,), -1).index_copy_(0, places, self.ids)
        step = 2 * self.backend.buffer_pairs // window
        end = int(places[-self.overlap - 1]) + 1 if self.overlap else size - window
        for start in range(0, end, step):
            span = min(step, end - start)
            xs = spaced[start : start + span]
            ys = spaced[start + 1 : start + span + window].unfold(0, span, 1)
            keys, counts = count_keys(join(xs, ys, unordered=two_sided).ravel())
            # Where order does not matter, two places of one word make two pairs with one key.
            yield keys, counts << torch.eq(*split(keys)).long() if two_sided else counts


Records = GivenPairs | Documents


def documents_of(ids: Tensor, lengths: Ints, pairing: Pairing, backend: Backend) -> Documents:
    return (Windows if pairing.window else Documents)(ids, lengths, pairing, backend)


def pieces_of(records: Records) -> Iterator[Records]:
    """Records that hold the same pairs between them, each small enough to work on at once."""
    if not isinstance(records, Windows) or len(records.ids) <= 2 * records.backend.buffer_pairs:
        yield records
        return
    size, step = len(records.ids), records.backend.buffer_pairs // 2
    for start in range(0, size, step):
        stop = min(start + step + records.reach, size)
        lengths = np.diff(records.lengths.cumsum().clip(start, stop), prepend=start)
        ids, overlap = records.ids[start:stop], max(stop - start - step, 0)
        yield replace(records, ids=ids, lengths=lengths[lengths > 0], overlap=overlap)


class Buffer:
    """Fills at the same record however the stream is batched, so results do not depend on that."""

    def __init__(self, max_records: int | None, backend: Backend) -> None:
        self.backend, self.room = backend, backend.buffer_pairs
        self.max_records = max_records or GPU_KEYS
        self.parts: list[Records] = []
        self.records = self.cost = self.peak_bytes = 0

    @property
    def full(self) -> bool:
        return self.records >= self.max_records or self.cost >= self.room

    def fill(self, records: Records) -> Iterator[Records]:
        """Take the records part by part. The caller empties a full buffer before the next part."""
        costs = records.running_costs()
        start = spent = 0
        while start < len(records):
            stop = bisect.bisect_left(costs, spent + self.room - self.cost) + 1
            stop = min(stop, start + self.max_records - self.records, len(records))
            part = records.part(start, stop)
            self.records += stop - start
            self.cost += int(costs[stop - 1]) - spent
            start, spent = stop, int(costs[stop - 1])
            self.parts.append(part)
            if len(self.parts) > _MAX_PARTS:
                self.contents()
            yield part

    def contents(self) -> Records | None:
        if len(self.parts) > 1:
            self.parts = [self.parts[0].joined(self.parts)]
        return self.parts[0] if self.parts else None

    def take(self) -> Records | None:
        records = self.contents()
        self.peak_bytes = max(self.peak_bytes, 8 * self.cost)
        self.parts, self.records, self.cost = [], 0, 0
        return records

    def last(self, wanted: int) -> Records:
        """The last records, at a cost that does not grow with those before them."""
        parts: list[Records] = []
        for part in reversed(self.parts):
            parts.insert(0, part.part(max(len(part) - wanted, 0), len(part)))
            if not (wanted := wanted - len(parts[0])):
                break
        return parts[0].joined(parts) if len(parts) > 1 else parts[0]

    def restore(self, state: State, words: int) -> None:
        records = (self._saved_pairs if "keys" in state else self._saved_documents)(state, words)
        require(len(records), "buffer")
        self.parts, self.records = [records], len(records)
        self.cost = int(records.running_costs()[-1])
        # One that a GPU saved may be more than full here.
        require(self.records < self.max_records and self.cost < GPU_KEYS, "buffer")

    def _saved_pairs(self, state: State, words: int) -> Records:
        keys, weights = saved_vector(state, "keys", self.backend.device), state["weights"]
        require(all((side < words).all() for side in split(keys[keys >= 0])), "buffer")
        if weights is not None:
            weights = saved_vector(state, "weights", keys.device, size=len(keys), within=(0, 2**60))
        return GivenPairs(keys, weights)

    def _saved_documents(self, state: State, words: int) -> Records:
        ids = saved_vector(state, "ids", self.backend.device, torch.int32, within=(-1, words - 1))
        lengths = saved_vector(state, "lengths", torch.device("cpu"), within=(0, len(ids))).numpy()
        if "pairing" in state:
            pairing = Pairing.from_state(state["pairing"])
        else:  # an older file
            units = (name in state.get("units", "") for name in ("sentences", "paragraphs"))
            pairing = Pairing(state.get("window"), state.get("two_sided", False), *units)
        require(lengths.sum() == len(ids) and not pairing.pairs, "buffer")
        records = documents_of(ids.long(), lengths, pairing, self.backend)
        records.check_widths(1)
        return records
