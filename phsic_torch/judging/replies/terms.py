"""Texts as bags of hashed terms, and how many rare terms a reply shares with a context.

The kinds of term and their hashes are part of the saved format.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import positive_number, saved_floats
from phsic_kernels.devices import add_rows
from phsic_kernels.encoders.base import composed
from phsic_kernels.encoders.hashed import HashedNgrams, mixed_bits

KINDS = ("spelling", "words", "style")  # runs of four characters; words; capitals and punctuation
WORDS = KINDS.index("words")
LEAST_TEXTS = 5  # a fitted model keeps nothing of a word or a vector that fewer texts share

_SPLITTER = HashedNgrams(words=(1,), chars=(4,), style=True)
_LONGEST_TEXT, _CHUNK_CHARACTERS = 2**16, 2**17
_TERM_BITS, _BUCKET_BITS = 32, 18  # a term is its kind, in two bits, and a hash
_LEAST_FREQUENCY = 2  # a term in one training pair is no commoner than one never seen
_SATURATION, _LENGTH_SHARE = 1.2, 0.75  # BM25's k1 and b


def spans(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Every position in the given runs, and the run that each belongs to."""
    owners = torch.repeat_interleave(sizes)
    shifts = starts - sizes.cumsum(0) + sizes
    return torch.arange(len(owners), device=sizes.device) + shifts[owners], owners


def joined(parts: Sequence[Any]) -> Any:
    """Batches of texts as one: tensors, or dataclasses of them."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    columns = ([getattr(part, field.name) for part in parts] for field in fields(parts[0]))
    return type(parts[0])(*map(joined, columns))


def kind_of(terms: Tensor) -> Tensor:
    return terms >> (_TERM_BITS - 2)


@dataclass(frozen=True)
class Bags:
    """Each text's distinct terms with their counts, text after text."""

    sizes: Tensor
    terms: Tensor
    counts: Tensor

    @classmethod
    def of(cls, texts: Sequence[str], device: torch.device) -> "Bags":
        keys = [torch.zeros(0, dtype=torch.long, device=device)]
        for first, chunk in text_chunks(texts):
            for place, (hashes, rows) in enumerate(_SPLITTER.ngrams(chunk, device)):
                kind = min(place, len(KINDS) - 1) << (_TERM_BITS - 2)
                terms = (mixed_bits(hashes) >> 34) & (2 ** (_TERM_BITS - 2) - 1) | kind
                keys.append((rows + first) << _TERM_BITS | terms)
        distinct, counts = torch.unique(torch.cat(keys), return_counts=True)
        sizes = torch.bincount(distinct >> _TERM_BITS, minlength=len(texts))
        return cls(sizes, distinct & (2**_TERM_BITS - 1), counts.float())

    @property
    def owners(self) -> Tensor:
        """For each term, its text."""
        return torch.repeat_interleave(self.sizes, output_size=len(self.terms))

    def entries(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Where the terms of these texts stand, and for each its text's place in `rows`."""
        return spans((self.sizes.cumsum(0) - self.sizes)[rows], self.sizes[rows])

    def __getitem__(self, rows: Tensor) -> "Bags":
        entries = self.entries(rows)[0]
        return Bags(self.sizes[rows], self.terms[entries], self.counts[entries])


def text_chunks(texts: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    cut = [text.strip() for text in composed(text[:_LONGEST_TEXT] for text in texts)]
    chunk_of_text = np.cumsum([len(text) + 2 for text in cut]) // _CHUNK_CHARACTERS
    starts = np.flatnonzero(np.diff(chunk_of_text, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(cut)], strict=False):
        yield start, cut[start:stop]


def _buckets(terms: Tensor) -> Tensor:
    return terms >> (_TERM_BITS - 2 - _BUCKET_BITS)


@dataclass(frozen=True)
class Rarity:
    """In how many training responses each term occurs. Two of these add."""

    frequencies: Tensor
    texts: float
    words: float

    @classmethod
    def of(cls, bags: Bags) -> "Rarity":
        frequencies = torch.bincount(_buckets(bags.terms), minlength=len(KINDS) << _BUCKET_BITS)
        words = (bags.counts * (kind_of(bags.terms) == WORDS)).sum()
        return cls(frequencies.float(), len(bags.sizes), float(words))

    def __add__(self, other: "Rarity") -> "Rarity":
        frequencies = self.frequencies + other.frequencies.to(self.frequencies.device)
        return Rarity(frequencies, self.texts + other.texts, self.words + other.words)

    def of_common_terms(self) -> "Rarity":
        """Without the terms of so few texts that they could give one away."""
        kept = self.frequencies * (self.frequencies >= LEAST_TEXTS)
        return Rarity(kept, self.texts, self.words)

    def idf(self, terms: Tensor) -> Tensor:
        found = self.frequencies[_buckets(terms)].clamp(_LEAST_FREQUENCY, self.texts)
        return ((self.texts - found + 0.5) / (found + 0.5)).log1p()

    def saturated(self, counts: Tensor, lengths: Tensor) -> Tensor:
        """BM25's weight, from 0 to 1, of a word's count in a text of so many words."""
        relative = lengths * (self.texts / max(self.words, 1))
        return counts / (counts + _SATURATION * (1 - _LENGTH_SHARE + _LENGTH_SHARE * relative))

    def to_state(self) -> dict[str, Any]:
        seen = self.frequencies.nonzero()[:, 0]
        counts = {"buckets": seen.int(), "frequencies": self.frequencies[seen]}
        return counts | {"texts": self.texts, "words": self.words}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Rarity":
        seen = saved_floats("the term counts", state["frequencies"], len(state["buckets"])).float()
        frequencies = seen.new_zeros(len(KINDS) << _BUCKET_BITS)
        frequencies[state["buckets"].long()] = seen
        words = positive_number("words", state["words"], or_zero=True)
        return cls(frequencies, positive_number("texts", state["texts"]), words)


class Totals(NamedTuple):
    """For each text, sums over its distinct terms of each kind."""

    idf: Tensor  # (n, kinds)
    norms: Tensor  # (n, kinds), the lengths of the idf vectors
    words: Tensor  # (n,), with repeats

    @classmethod
    def of(cls, bags: Bags, rarity: Rarity) -> "Totals":
        idf = rarity.idf(bags.terms)
        sums = idf.new_zeros(len(bags.sizes) * len(KINDS), 3)
        places = bags.owners * len(KINDS) + kind_of(bags.terms)
        add_rows(sums, places, torch.stack([idf, idf.square(), bags.counts], dim=1))
        sums = sums.view(-1, len(KINDS), 3).clamp(min=1e-6)
        return cls(sums[..., 0], sums[..., 1].sqrt(), sums[:, WORDS, 2])


class SharedTerms(NamedTuple):
    """What each of n contexts shares with each of its m replies."""

    cosines: Tensor  # (n, m, kinds, turns): of idf vectors, with each turn
    shared: Tensor  # (n, m, kinds): the idf of the reply's terms that any turn has
    new: Tensor  # the idf of its other terms
    covered: Tensor  # `shared`, as a share of the reply's idf
    rarest: Tensor  # (n, m, kinds): the highest idf among them
    bm25: Tensor  # (n, m): with the last turn as the query, as a share of the most that it can be


def overlap(turns: Bags, slots: Tensor, replies: Bags, rows: Tensor, rarity: Rarity) -> SharedTerms:
    """`slots` (n, turns) picks from `turns`, with -1 for none, and `rows` (n, m) from `replies`."""
    (count, depth), width = slots.shape, rows.shape[1]
    filled = (slots.flatten() >= 0).nonzero()[:, 0]
    entries, owners = turns.entries(slots.flatten()[filled])
    places = filled[owners]
    # A table of each context's terms, with the turns that hold them. A last key ends every search.
    keys = (places // depth) << _TERM_BITS | turns.terms[entries]
    keys, at = torch.unique(torch.cat([keys, keys.new_full((1,), 2**62)]), return_inverse=True)
    held = torch.zeros(len(keys), depth, dtype=torch.float32, device=keys.device)
    held[at[:-1], places % depth] = 1

    entries, pairs = replies.entries(rows.flatten())
    wanted = (pairs // width) << _TERM_BITS | replies.terms[entries]
    at = torch.searchsorted(keys, wanted)
    hits = (keys[at] == wanted).nonzero()[:, 0]
    entries, pairs, held = entries[hits], pairs[hits], held[at[hits]]
    idf, kinds = rarity.idf(replies.terms[entries]), kind_of(replies.terms[entries])
    places, shape = pairs * len(KINDS) + kinds, (count, width, len(KINDS))

    of_turns, of_replies = Totals.of(turns, rarity), Totals.of(replies, rarity)
    weights = rarity.saturated(replies.counts[entries], of_replies.words[rows.flatten()[pairs]])
    # For each pair and kind: the shared idf, its part in BM25, and the product with each turn.
    parts = torch.column_stack([idf, idf * weights * held[:, 0], held * idf.square()[:, None]])
    sums = idf.new_zeros(*shape, 2 + depth)
    add_rows(sums.view(-1, 2 + depth), places, parts)
    shared, norms = sums[..., 0], of_turns.norms[slots].mT[:, None]
    return SharedTerms(
        sums[..., 2:] / (of_replies.norms[rows][..., None] * norms),
        shared,
        (of_replies.idf[rows] - shared).clamp(min=0),
        shared / of_replies.idf[rows],
        idf.new_zeros(shared.numel()).scatter_reduce(0, places, idf, "amax").view(shape),
        sums[..., WORDS, 1] / of_turns.idf[slots[:, :1], WORDS],
    )


class Postings:
    """For each word, the texts that hold it: an inverted index."""

    def __init__(self, bags: Bags, rarity: Rarity) -> None:
        is_word = kind_of(bags.terms) == WORDS
        self.words, order = bags.terms[is_word].sort(stable=True)
        self.rows, self.count = bags.owners[is_word][order], len(bags.sizes)
        counts, lengths = bags.counts[is_word][order], Totals.of(bags, rarity).words[self.rows]
        self.weights = rarity.idf(self.words) * rarity.saturated(counts, lengths)

    def find(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Where each term's texts start in `rows`, and how many they are."""
        starts = torch.searchsorted(self.words, terms)
        return starts, torch.searchsorted(self.words, terms, right=True) - starts

    def bm25(self, queries: Bags) -> Tensor:
        """The (queries, texts) scores."""
        entries, terms = spans(*self.find(queries.terms))
        scores = self.weights.new_zeros(len(queries.sizes), self.count)
        places = queries.owners[terms] * self.count + self.rows[entries]
        add_rows(scores.view(-1), places, self.weights[entries])
        return scores
