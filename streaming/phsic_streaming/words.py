"""Words: finding the distinct ones in Arrow arrays, numbering them, and cutting texts into them.

Python sees each distinct word once a batch. Texts are first split at ASCII white space, and only
the distinct pieces go through the Unicode rules and the vocabulary. So the work done in Python
grows with the vocabulary and not with the text.
"""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.backends import Backend
from phsic_streaming.keys import hash_pairs, split
from phsic_streaming.saved_state import State, require, saved_vector
from phsic_streaming.utf8 import as_texts, text_bytes
from phsic_streaming.word_rules import RULES, Tokenizer
from phsic_streaming.word_table import Ints, Word, WordTable, from_bytes

LEFT_OUT = -1
_UNSEEN = -2
_CPU = torch.device("cpu")
_REMEMBERED_SPELLINGS = 2**16
_WORDS_A_STEP = 2**15
_SLICE_BYTES = 2**22


class Vocabulary:
    """Missing words, empty strings and stop words get the id `LEFT_OUT`."""

    def __init__(self, lowercase: bool, stop_words: Iterable[str], seed: int, rules: int) -> None:
        self.lowercase, self.seed = lowercase, seed
        self.words = WordTable()
        self._stop_list = tuple(stop_words)
        self._hashes, self._hashed = torch.zeros(0, dtype=torch.int64, device=_CPU), 0
        self._by_integer = np.zeros(0, np.int32)  # the ids of small integers that have been met
        self.follow(rules)

    def follow(self, word_rules: int) -> None:
        """Treat the words to come by this version of the rules."""
        self.word_rules = word_rules
        spelling = RULES[word_rules].spelling
        self._stop_words = {self._lowered(spelling(word, False)) for word in self._stop_list}
        # The first spellings to recur are mostly the frequent ones, and a dict finds them fastest.
        self._ids: dict[Word | None, int] = {None: LEFT_OUT, "": LEFT_OUT}

    def __len__(self) -> int:
        return len(self.words)

    def _normalized(self, words: Sequence[Any]) -> list[Word]:
        spelling, lowercase = RULES[self.word_rules].spelling, self.lowercase
        return [spelling(word, lowercase) if isinstance(word, str) else word for word in words]

    def find(self, word: Word) -> int:
        """The id of a word, or `LEFT_OUT` if it has none."""
        number = self._ids.get(word)
        return self.words.find(self._normalized([word])[0]) if number is None else number

    def add(self, spellings: Sequence[Word | None]) -> Ints:
        """The id of each spelling, numbering the new words."""
        known = map(self._ids.get, spellings, itertools.repeat(_UNSEEN))
        ids = np.fromiter(known, np.int64, len(spellings))
        unseen = np.flatnonzero(ids == _UNSEEN)
        if len(unseen):
            ids[unseen] = self._add_unseen([spellings[at] for at in unseen.tolist()])
        return ids

    def _add_unseen(self, spellings: list[Any]) -> Ints:
        words = self._normalized(spellings)
        kept = list(dict.fromkeys(words))
        if self._stop_words:
            kept = [word for word in kept if self._lowered(word) not in self._stop_words]
        known = len(self)
        ids = self.words.add(kept)
        if len(kept) < len(words):
            by_word = dict(zip(kept, ids.tolist(), strict=True))
            ids = np.fromiter(map(by_word.get, words, itertools.repeat(LEFT_OUT)), np.int64)
        again = np.flatnonzero(ids < known)[: max(_REMEMBERED_SPELLINGS - len(self._ids), 0)]
        self._ids.update((spellings[at], ids.item(at)) for at in again.tolist())
        return ids

    def add_integers(self, integers: Ints) -> Ints:
        """As `add`, but integers of about the vocabulary's size are looked up in an array."""
        is_small = (integers >= 0) & (integers < 4 * (len(self) + len(integers)))
        places = np.where(is_small, integers + 1, 0)  # the first place stays unseen
        if (size := int(places.max(initial=0)) + 1) > len(self._by_integer):
            spare = 0, size * 5 // 4 - len(self._by_integer)
            self._by_integer = np.pad(self._by_integer, spare, constant_values=_UNSEEN)
        ids = self._by_integer.take(places).astype(np.int64)
        unseen = np.flatnonzero(ids == _UNSEEN)
        ids[unseen] = self.add(integers[unseen].tolist())
        self._by_integer[places[unseen]] = np.where(is_small[unseen], ids[unseen], _UNSEEN)
        return ids

    def _lowered(self, word: Word) -> Word:
        """A word as it is looked for among the stop words."""
        if not isinstance(word, str):
            return word
        return RULES[self.word_rules].spelling(word, True) if self.word_rules > 1 else word.lower()

    def merge(self, other: "Vocabulary") -> Ints:
        """The id here of each of another vocabulary's words, which are taken as they are."""
        steps = range(0, len(other) + 1, _WORDS_A_STEP)
        return np.concatenate([self.words.add(other.words[i : i + _WORDS_A_STEP]) for i in steps])

    def truncate(self, size: int) -> None:
        """Forget the words after the first `size`, as if a failed call had never added them."""
        if size < len(self):
            self.words.truncate(size)
            self._ids = {word: number for word, number in self._ids.items() if number < size}
            self._by_integer[self._by_integer >= size] = _UNSEEN
            self._hashed = min(self._hashed, size)

    def hashes(self, device: torch.device) -> Tensor:
        """A hash of each word's content, so the same in every shard and process."""
        size = len(self)
        self._hashes = self._hashes.to(device)
        if size > len(self._hashes):
            self._hashes = pad(self._hashes, (0, size * 3 // 2 - len(self._hashes)))
        for start in range(self._hashed, size, _WORDS_A_STEP):
            fresh = self.words.encoded(np.arange(start, min(start + _WORDS_A_STEP, size)))
            digests = np.array([xxhash.xxh3_64_intdigest(w, self.seed) for w in fresh], np.uint64)
            self._hashes[start : start + len(fresh)] = torch.from_numpy(digests.view(np.int64))
        self._hashed = size
        return self._hashes[:size]

    def pair_hashes(self, keys: Tensor, unordered: bool) -> Tensor:
        xs, ys = (self.hashes(keys.device).index_select(0, side) for side in split(keys))
        return hash_pairs(xs.maximum(ys), xs.minimum(ys)) if unordered else hash_pairs(xs, ys)

    @property
    def nbytes(self) -> int:
        spellings = sum(map(sys.getsizeof, itertools.chain(self._ids, self._ids.values())))
        arrays = self.words.nbytes + self._hashes.nbytes + self._by_integer.nbytes
        return arrays + sys.getsizeof(self._ids) + spellings

    def to_state(self) -> State:
        data, lengths = self.words.packed()
        return {"bytes": torch.from_numpy(data), "lengths": torch.from_numpy(lengths).int()}

    def restore(self, state: State) -> None:
        data = saved_vector(state, "bytes", _CPU, torch.uint8).numpy().tobytes()
        lengths = saved_vector(state, "lengths", _CPU, torch.int32, within=(1, len(data))).long()
        require(int(lengths.sum()) == len(data), "vocabulary")
        bounds = pad(lengths.cumsum(0), (1, 0))
        for at in range(0, len(lengths), _WORDS_A_STEP):
            spans = itertools.pairwise(bounds[at : at + _WORDS_A_STEP + 1].tolist())
            words = [from_bytes(data[start:stop]) for start, stop in spans]
            require(self._normalized(words) == words, "vocabulary")
            self.words.add(list(dict.fromkeys(words)))
        require(len(self) == len(lengths), "vocabulary")


def distinct_values(array: pa.Array, backend: Backend) -> tuple[pa.Array, Ints, Ints]:
    """The values in order of first appearance, each item's place among them, and their firsts."""
    is_text = array.type in (pa.string(), pa.large_string())
    if is_text and not array.null_count and (loops := backend.host_loops(len(array))):
        data, offsets = _padded_bytes(array)
        places, firsts = _number_spans(loops, data, offsets[:-1], offsets[1:])
        return array.take(firsts), places, firsts
    encoded = array.dictionary_encode(null_encoding="encode")
    places = encoded.indices.to_numpy()
    rises = np.diff(np.maximum.accumulate(places), prepend=np.int32(-1))
    return encoded.dictionary, places, np.flatnonzero(rises != 0)


def _distinct_pieces(texts: pa.Array, backend: Backend) -> tuple[pa.Array, Ints, Ints]:
    """Split at ASCII white space: the distinct pieces, each piece's place, each text's bounds."""
    if loops := backend.host_loops(texts.nbytes // 8):
        data, offsets = _padded_bytes(texts)
        edges, bounds = loops.find_pieces(data, offsets)
        places, firsts = _number_spans(loops, data, edges[::2], edges[1::2])
        return as_texts(data, edges if len(edges) else bounds[:1]).take(2 * firsts), places, bounds
    pieces = pc.ascii_split_whitespace(texts.fill_null(""))
    encoded = pieces.flatten().dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy(), pieces.offsets.to_numpy().astype(int)


def _padded_bytes(texts: pa.Array) -> tuple[Any, Ints]:
    """The UTF-8 bytes followed by 16 zeros, and the bounds of each string in them."""
    data, offsets = text_bytes(texts)
    own = np.frombuffer(data[offsets[0] : offsets[-1]], np.uint8)
    return np.append(own, np.zeros(16, np.uint8)), offsets - offsets[0]


def _number_spans(loops: Any, data: Any, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    eights = np.ndarray(len(data) - 7, np.int64, data, strides=(1,))
    # Try a table that suits a vocabulary first, then one with room for every span.
    ample = len(starts).bit_length() + 1
    places, firsts = loops.number_spans(eights, starts, stops, min(ample, 18))
    if len(places) < len(starts):
        places, firsts = loops.number_spans(eights, starts, stops, ample)
    return places, firsts


Tokens = tuple[Ints, Ints]  # the ids of all tokens end to end, and their number in each text


def tokenize(texts: pa.Array, rules: Tokenizer, vocabulary: Vocabulary, backend: Backend) -> Tokens:
    if texts.nbytes <= 4 * _SLICE_BYTES:
        return _tokenize(texts, rules, vocabulary, backend)
    # Tokenising takes many times a text's size, so a very long one goes a slice at a time.
    data, offsets = text_bytes(texts)
    cuts = [offsets.item(0), *_cuts(data, offsets, rules)]
    parts, lengths = [], np.zeros(len(texts), np.int64)
    for start, stop in itertools.pairwise(cuts):
        first, last = np.searchsorted(offsets, start, "right") - 1, np.searchsorted(offsets, stop)
        bounds = offsets[first : last + 1].clip(start, stop)
        ids, sizes = _tokenize(as_texts(data, bounds), rules, vocabulary, backend)
        parts.append(ids.astype(np.int32))
        lengths[first:last] += sizes
    return np.concatenate([np.zeros(0, np.int64), *parts]), lengths


def _cuts(data: memoryview, offsets: Ints, tokenizer: Tokenizer) -> Iterator[int]:
    """Places between tokens, about a slice apart, and then the end."""
    at = offsets.item(0)
    while at < offsets[-1]:
        at = min(at + _SLICE_BYTES, offsets.item(-1))
        end = offsets.item(np.searchsorted(offsets, at))
        found = re.compile(rb"\s").search(data, at, min(at + _SLICE_BYTES, end))
        found = found or re.compile(rb"\s|" + tokenizer.safe_cut).search(data, at, end)
        yield (at := found.start() if found else end)


def _tokenize(texts: pa.Array, rules: Tokenizer, words: Vocabulary, backend: Backend) -> Tokens:
    pieces, places, bounds = _distinct_pieces(texts, backend)
    tokens, sizes = _split_pieces(pieces, rules)
    ids = words.add(tokens)
    if (sizes == 1).all():
        return ids.take(places), np.diff(bounds)
    # Arrow's gather of lists expands each piece into its tokens.
    expanded = pa.LargeListArray.from_arrays(np.append(0, sizes.cumsum()), ids).take(places)
    return expanded.values.to_numpy().copy(), np.diff(expanded.offsets.to_numpy()[bounds])


def _split_pieces(pieces: pa.Array, tokenizer: Tokenizer) -> tuple[list[str], Ints]:
    bare = pc.ascii_rtrim(pieces, tokenizer.ignored_ending) if tokenizer.ignored_ending else pieces
    whole = pc.and_(tokenizer.is_one_token(bare), pc.not_equal(bare, ""))
    is_whole = whole.to_numpy(zero_copy_only=False)
    # One search serves all the other pieces, with a line end to close each.
    rest = "\n".join([*pieces.filter(pc.invert(whole)).to_pylist(), ""])
    found = np.array(tokenizer.cut(rest), dtype=object)
    is_end = found == "\n"
    sizes = np.ones(len(pieces), np.int64)
    sizes[~is_whole] = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
    tokens, from_whole = np.empty(sizes.sum(), object), is_whole.repeat(sizes)
    tokens[from_whole] = bare.filter(whole).to_numpy(zero_copy_only=False)
    tokens[~from_whole] = found[~is_end]
    return tokens.tolist(), sizes
