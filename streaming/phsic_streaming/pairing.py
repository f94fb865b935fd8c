"""Batches of records as word ids, and the pairs they hold: given, in windows or in documents."""

import itertools
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.backends import ahead, compiled_loops, sized
from phsic_streaming.keys import (
    STEP,
    KeyChunk,
    as_chunk,
    count_keys,
    join,
    join_unordered,
    select,
    sort_keys,
    split,
    sum_by_key,
)
from phsic_streaming.saved_state import State
from phsic_streaming.words import Ints

BUFFER_PAIRS = 2**21
MAX_WINDOW = 10_000
MAX_DISTINCT_WORDS = 20_000


def describe_pairing(pairs: bool, window: int | None, two_sided: bool, units: str = "") -> str:
    if pairs or window is None:
        return "pairs" if pairs else "documents" + units
    return f"{'two-sided ' * two_sided}window {window}{units}"


def describe_units(sentences: bool, paragraphs: bool) -> str:
    """The end of a pairing's description, which tells what no pair spans."""
    units = ["sentences"] * sentences + ["paragraphs"] * paragraphs
    return " in " + " of ".join(units) if units else ""


def pairing_keywords(pairing: str) -> dict[str, Any]:
    """The arguments that a pairing's description was made from."""
    window = re.search(r"window (\d+)", pairing)
    flags = {name: name in pairing for name in ("pairs", "sentences", "paragraphs")}
    return flags | {"window": window and int(window[1]), "two_sided": "two-sided" in pairing}


class Records(ABC):
    """Records as tensors of word ids, in which -1 holds the place of a word left out."""

    @property
    @abstractmethod
    def pairing(self) -> str:
        """How pairs are made, in words. Only records of one pairing are joined."""

    @property
    @abstractmethod
    def symmetric(self) -> bool:
        """Whether (x, y) always comes with (y, x), so that chunks hold unordered keys."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def running_costs(self) -> Ints | range:
        """The room in a buffer that the records take, up to and including each."""

    @abstractmethod
    def most_pairs(self) -> float:
        """An upper bound on the sum of the counts."""

    @abstractmethod
    def part(self, start: int, stop: int) -> Self: ...

    def pieces(self, large: bool = False) -> Iterator[Self]:
        """Records that hold the same pairs between them, each small enough to work on at once."""
        yield self

    @abstractmethod
    def followed_by(self, others: list[Self]) -> Self: ...

    @abstractmethod
    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """For the left side and then the right: word ids, and the pairs that each takes part in."""

    @abstractmethod
    def chunks(self, large: bool = False) -> Iterator[KeyChunk]:
        """The pairs with their counts, in pieces of bounded size: a GPU's, if `large`."""

    @abstractmethod
    def to_state(self) -> State: ...


@dataclass
class TokenRecords(Records):
    """Documents laid end to end."""

    ids: Tensor
    lengths: Tensor
    units: str = field(default="", kw_only=True)  # from `describe_units`

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def host_lengths(self) -> Ints:
        """The lengths for planning. Whoever has them on the host already sets them."""
        return self.lengths.numpy(force=True)

    def most_pairs(self) -> float:
        return float(np.square(self.host_lengths, dtype=np.float64).sum())

    def part(self, start: int, stop: int) -> Self:
        first, lengths = int(self.host_lengths[:start].sum()), self.host_lengths[start:stop]
        ids = self.ids[first : first + int(lengths.sum())]
        part = replace(self, ids=ids, lengths=self.lengths[start:stop])
        part.host_lengths = lengths
        return part

    def followed_by(self, others: list[Self]) -> Self:
        parts = [self, *others]
        ids, lengths = torch.cat([p.ids for p in parts]), torch.cat([p.lengths for p in parts])
        return replace(self, ids=ids, lengths=lengths)

    def per_token(self, values: Tensor) -> Tensor:
        """Repeat each document's value for each of its tokens."""
        return values.repeat_interleave(self.lengths, output_size=len(self.ids))

    def to_state(self) -> State:
        return {"ids": self.ids.int(), "lengths": self.lengths, "units": self.units}


@dataclass
class GivenPairs(Records):
    """One key a record, negative where a word is left out. No weights means one each."""

    keys: Tensor
    weights: Tensor | None = None

    @property
    def pairing(self) -> str:
        return "pairs"

    @property
    def symmetric(self) -> bool:
        return False

    def __len__(self) -> int:
        return len(self.keys)

    def running_costs(self) -> range:
        return range(1, len(self) + 1)

    def most_pairs(self) -> float:
        return float(len(self) if self.weights is None else self.weights.double().sum())

    def part(self, start: int, stop: int) -> Self:
        weights = None if self.weights is None else self.weights[start:stop]
        return type(self)(self.keys[start:stop], weights)

    def followed_by(self, others: list[Self]) -> Self:
        parts = [self, *others]
        keys = torch.cat([part.keys for part in parts])
        if all(part.weights is None for part in parts):
            return type(self)(keys)
        return type(self)(keys, torch.cat([part.counts() for part in parts]))

    def counts(self) -> Tensor:
        present = (self.keys >= 0).long()
        return present if self.weights is None else present * self.weights

    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        (xs, ys), counts = split(self.keys.clamp(min=0)), self.counts()
        return (xs, counts), (ys, counts)

    def chunks(self, large: bool = False) -> Iterator[KeyChunk]:
        if self.weights is None:
            yield count_keys(self.keys)
        else:
            yield sum_by_key(*select((self.keys, self.weights), self.counts() > 0))

    def to_state(self) -> State:
        return {"keys": self.keys, "weights": self.weights}


@dataclass
class Windows(TokenRecords):
    """Each word with the words that follow it closely, or that stand close on either side."""

    window: int
    two_sided: bool
    overlap: int = 0  # the last tokens of a piece, which start their own pairs in the next one

    @property
    def pairing(self) -> str:
        return describe_pairing(False, self.window, self.two_sided, self.units)

    @property
    def symmetric(self) -> bool:
        return self.two_sided

    def running_costs(self) -> Ints:
        return (self.host_lengths * self.window + 1).cumsum()

    def most_pairs(self) -> float:
        return 2.0 * self.window * len(self.ids)

    def pieces(self, large: bool = False) -> Iterator[Self]:
        size, room = len(self.ids), sized(BUFFER_PAIRS, large)
        if size <= 2 * room:
            yield self
            return
        bounds = pad(self.lengths.cumsum(0), (1, 0))
        for start in range(0, size, room // 2):
            own_end = min(start + room // 2, size)
            stop = min(own_end + self.window, size)
            lengths = bounds.clamp(start, stop).diff()
            ids = self.ids[start:stop]
            yield replace(self, ids=ids, lengths=lengths[lengths > 0], overlap=stop - own_end)

    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        present = self.ids >= 0
        before = pad(present.cumsum(0), (1, 0))  # how many words stand before each place
        places = torch.arange(len(self.ids), device=self.ids.device)
        ends = self.lengths.cumsum(0)
        first = torch.maximum(places - self.window, self.per_token(ends - self.lengths))
        last = torch.minimum(places + (self.window + 1), self.per_token(ends))
        as_left = (before.index_select(0, last) - before[1:]) * present
        if self.overlap:
            as_left[-self.overlap :] = 0
            before[-self.overlap :] = before[-self.overlap - 1]
        as_right = (before[:-1] - before.index_select(0, first)) * present
        if self.two_sided:
            as_left = as_right = as_left + as_right
        ids = self.ids.clamp(min=0)
        return (ids, as_left), (ids, as_right)

    def chunks(self, large: bool = False) -> Iterator[KeyChunk]:
        window = min(self.window, int(self.host_lengths.max()) - 1)
        if window < 1:
            return
        # Blanks after each document keep every window inside its own.
        size = len(self.ids) + window * len(self)
        gaps = self.per_token(torch.arange(len(self), device=self.ids.device) * window)
        places = gaps.add_(torch.arange(len(self.ids), device=self.ids.device))
        spaced = self.ids.new_full((size,), -1).index_copy_(0, places, self.ids)
        step = 2 * sized(BUFFER_PAIRS, large) // window
        end = int(places[-self.overlap - 1]) + 1 if self.overlap else size - window
        for start in range(0, end, step):
            span = min(step, end - start)
            xs = spaced[start : start + span]
            ys = spaced[start + 1 : start + span + window].unfold(0, span, 1)
            keys, counts = count_keys((join_unordered if self.two_sided else join)(xs, ys).ravel())
            if self.two_sided:  # two places of one word make two ordered pairs with one key
                counts = counts << torch.eq(*split(keys)).long()
            yield keys, counts

    def to_state(self) -> State:
        return super().to_state() | {"window": self.window, "two_sided": self.two_sided}


@dataclass
class Documents(TokenRecords):
    """All ordered pairs of distinct places in a document, without enumerating them.

    With D the document-by-word count matrix, the pair counts are D^T D less the column sums on
    the diagonal. The lower triangle is computed a few rows at a time, to bound the memory.
    """

    @property
    def pairing(self) -> str:
        return describe_pairing(False, None, False, self.units)

    @property
    def symmetric(self) -> bool:
        return True

    def running_costs(self) -> Ints:
        return (2 * self.host_lengths + 1).cumsum()

    def check_widths(self, first_number: int) -> None:
        """Refuse a document whose pairs, quadratic in its distinct words, would swamp the rest."""
        for index in np.flatnonzero(self.host_lengths > MAX_DISTINCT_WORDS).tolist():
            distinct = len(count_keys(self.part(index, index + 1).ids)[0])
            if distinct > MAX_DISTINCT_WORDS:
                name = f"document {first_number + index:,}"
                name = "a sentence" if "sentences" in self.units else name
                raise ValueError(
                    f"{name} has {distinct:,} distinct words, over the "
                    f"limit of {MAX_DISTINCT_WORDS:,} for whole-document pairs. "
                    "Give a `window=`, or split the document into lines"
                )

    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        present = self.ids >= 0
        before = pad(present.cumsum(0), (1, 0))
        sizes = before[pad(self.lengths.cumsum(0), (1, 0))].diff()
        side = self.ids.clamp(min=0), self.per_token(sizes - 1) * present
        return side, side

    def chunks(self, large: bool = False) -> Iterator[KeyChunk]:
        numbers = torch.arange(len(self), device=self.ids.device)
        cells, counts = count_keys(join(self.per_token(numbers), self.ids))
        if not len(cells):
            return
        documents, words = split(cells)
        places = torch.arange(len(cells), device=cells.device)
        starts = torch.searchsorted(documents, numbers).index_select(0, documents)
        entries = split(sort_keys(join(words, places)))[1]  # D's cells, by word

        # A row has no more pairs than it has products, nor than there are columns to its left.
        rows, row_sizes = count_keys(words)
        products = (places - starts + 1).index_select(0, entries).cumsum(0)
        row_ends = row_sizes.cumsum(0)
        bounds = products[row_ends - 1]
        if not large:  # a large step holds all its products at once
            bounds = torch.minimum(pad(bounds, (1, 0)).diff(), rows + 1).cumsum(0)
        groups = count_keys(bounds // sized(STEP, large))[1].cumsum(0) - 1
        loops = None if large else compiled_loops(cells, int(products[-1]))

        def rows_between(first: list[int], last: list[int]) -> KeyChunk:
            part, size = entries[first[0] : last[0]], last[1] - first[1]
            if large:
                return _summed_products(part, starts, words, counts, size)
            if loops:
                arrays = (tensor.numpy() for tensor in (part, starts, words, counts))
                return as_chunk(loops.product_rows(*arrays, size))
            return _product_rows(part, documents, words, counts)

        ends = torch.stack([row_ends[groups], bounds[groups]], dim=1).tolist()
        chunks = itertools.starmap(rows_between, itertools.pairwise([[0, 0], *ends]))
        yield from ahead(chunks) if loops and len(ends) > 1 else chunks


def _summed_products(
    entries: Tensor, starts: Tensor, words: Tensor, counts: Tensor, size: int
) -> KeyChunk:
    """As `_product_rows`, by writing out all `size` products and sorting them."""
    widths = entries - starts[entries] + 1
    owners = torch.repeat_interleave(widths, output_size=size)
    # Each entry meets the cells of its document, from the first up to itself.
    own = entries[owners]
    other = (entries + 1 - widths.cumsum(0))[owners] + torch.arange(size, device=entries.device)
    products = counts[own] * (counts[other] - (own == other).long())
    keys, sums = sum_by_key(join(words[own], words[other]), products)
    return select((keys, sums), sums > 0)


def _product_rows(entries: Tensor, documents: Tensor, words: Tensor, counts: Tensor) -> KeyChunk:
    """The rows of the lower triangle for the words of `entries`, which index the cells of D."""
    shape = int(documents[-1]) + 1, int(words[entries[-1]]) + 1
    left = _sparse(words[entries], documents[entries], counts[entries], shape[::-1])
    near = words < shape[1]
    right = _sparse(documents[near], words[near], counts[near], shape)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        product = torch.sparse.mm(left, right).coalesce()
    xs, ys = product.indices()
    totals = counts.new_zeros(shape[1]).index_add_(0, words[entries], counts[entries])
    sums = product.values().long() - totals[xs] * (xs == ys)
    return select((join(xs, ys), sums), (xs >= ys) & (sums > 0))


def _sparse(rows: Tensor, columns: Tensor, counts: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(
        torch.stack([rows, columns]),
        counts.double(),
        shape,
        device=counts.device,
        check_invariants=False,
        is_coalesced=True,
    )
