"""Batches of records as word ids, and the pairs they hold: given, in windows or in documents."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.backends import compiled_loops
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
from phsic_streaming.sentences import split_sentences
from phsic_streaming.words import Ints, Vocabulary, distinct_values, tokenize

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
    def costs(self) -> Tensor:
        """The room that each record takes in a buffer, out of `BUFFER_PAIRS`."""

    @abstractmethod
    def most_pairs(self) -> float:
        """An upper bound on the sum of the counts."""

    @abstractmethod
    def part(self, start: int, stop: int) -> Self: ...

    def pieces(self) -> Iterator[Self]:
        """Records that hold the same pairs between them, each small enough to work on at once."""
        yield self

    @abstractmethod
    def followed_by(self, others: list[Self]) -> Self: ...

    @abstractmethod
    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """For the left side and then the right: word ids, and the pairs that each takes part in."""

    @abstractmethod
    def chunks(self) -> Iterator[KeyChunk]:
        """The pairs with their counts, in pieces of bounded size."""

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

    def most_pairs(self) -> float:
        return float(self.lengths.double().square().sum())

    def part(self, start: int, stop: int) -> Self:
        first, lengths = int(self.lengths[:start].sum()), self.lengths[start:stop]
        return replace(self, ids=self.ids[first : first + int(lengths.sum())], lengths=lengths)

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

    def costs(self) -> Tensor:
        return self.keys.new_ones(1).expand(len(self))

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

    def chunks(self) -> Iterator[KeyChunk]:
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

    def costs(self) -> Tensor:
        return self.lengths * self.window + 1

    def most_pairs(self) -> float:
        return 2.0 * self.window * len(self.ids)

    def pieces(self) -> Iterator[Self]:
        size = len(self.ids)
        if size <= 2 * BUFFER_PAIRS:
            yield self
            return
        bounds = pad(self.lengths.cumsum(0), (1, 0))
        for start in range(0, size, BUFFER_PAIRS // 2):
            own_end = min(start + BUFFER_PAIRS // 2, size)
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

    def chunks(self) -> Iterator[KeyChunk]:
        window = min(self.window, int(self.lengths.max()) - 1)
        if window < 1:
            return
        # Blanks after each document keep every window inside its own.
        size = len(self.ids) + window * len(self)
        gaps = self.per_token(torch.arange(len(self), device=self.ids.device) * window)
        places = gaps.add_(torch.arange(len(self.ids), device=self.ids.device))
        spaced = self.ids.new_full((size,), -1).index_copy_(0, places, self.ids)
        step = 2 * BUFFER_PAIRS // window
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

    def costs(self) -> Tensor:
        return 2 * self.lengths + 1

    def check_widths(self, first_number: int) -> None:
        """Refuse a document whose pairs, quadratic in its distinct words, would swamp the rest."""
        for index in (self.lengths > MAX_DISTINCT_WORDS).nonzero()[:, 0].tolist():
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

    def chunks(self) -> Iterator[KeyChunk]:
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
        bounds = torch.minimum(pad(products[row_ends - 1], (1, 0)).diff(), rows + 1).cumsum(0)
        groups = count_keys(bounds // STEP)[1].cumsum(0) - 1
        loops = compiled_loops(cells, int(products[-1]))
        start = done = 0
        for stop, bound in zip(row_ends[groups].tolist(), bounds[groups].tolist(), strict=True):
            if loops:
                arrays = (part.numpy() for part in (entries[start:stop], starts, words, counts))
                yield as_chunk(loops.product_rows(*arrays, bound - done))
            else:
                yield _product_rows(entries[start:stop], documents, words, counts)
            start, done = stop, bound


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


def encode_pairs(
    xs: pa.Array, ys: pa.Array, weights: Ints | None, vocabulary: Vocabulary, device: torch.device
) -> GivenPairs:
    (x_words, x_places, x_firsts), (y_words, y_places, y_firsts) = map(distinct_values, (xs, ys))
    # Number new words in the order x, y, x, y, so that ids do not depend on the batch size.
    order = np.argsort(np.concatenate([2 * x_firsts, 2 * y_firsts + 1]), kind="stable")
    ids = np.empty(len(order), np.int64)
    if all(pa.types.is_signed_integer(w.type) and not w.null_count for w in (x_words, y_words)):
        integers = np.concatenate([x_words.to_numpy(), y_words.to_numpy()], dtype=np.int64)
        ids[order] = vocabulary.add_integers(integers[order])
    else:
        words = np.array(x_words.to_pylist() + y_words.to_pylist(), dtype=object)
        ids[order] = vocabulary.add(words[order].tolist())
    sides = ids.take(x_places), ids[len(x_words) :].take(y_places)
    keys = join(*(torch.from_numpy(side).to(device) for side in sides))
    return GivenPairs(keys, None if weights is None else torch.from_numpy(weights).to(device))


def encode_documents(
    documents: pa.Array,
    window: int | None,
    two_sided: bool,
    tokenizer: str,
    vocabulary: Vocabulary,
    device: torch.device,
    units: str = "",
) -> TokenRecords:
    """`documents` holds texts, or lists of tokens, which are never cut further."""
    if pa.types.is_large_list(documents.type):
        words, places, _ = distinct_values(documents.flatten())
        sizes = pc.list_value_length(documents).fill_null(0).to_numpy().copy()
        arrays = vocabulary.add(words.to_pylist()).take(places), sizes
    else:
        texts = split_sentences(documents) if "sentences" in units else documents
        arrays = tokenize(texts, tokenizer, vocabulary)
    ids, lengths = (torch.from_numpy(array).to(device) for array in arrays)
    if window is None:
        return Documents(ids, lengths, units=units)
    return Windows(ids, lengths, window, two_sided, units=units)
