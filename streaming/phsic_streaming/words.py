"""Words: finding the distinct ones in Arrow arrays, numbering them, and cutting texts into them.

Python sees each distinct word once a batch. Texts are first split at ASCII white space, and only
the distinct pieces go through the Unicode rules and the vocabulary. So the work done in Python
grows with the vocabulary and not with the text.
"""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from phsic_streaming.backends import host_loops
from phsic_streaming.saved_state import State, require, saved_vector

Ints = NDArray[np.int64]


class Distinct(NamedTuple):
    values: pa.Array  # in order of first appearance
    places: Ints  # for each item, its place among the values
    firsts: Ints  # for each value, the item at which it first appears


def distinct_values(array: pa.Array) -> Distinct:
    is_text = array.type in (pa.string(), pa.large_string())
    if is_text and not array.null_count and (loops := host_loops(len(array))):
        data, offsets = _text_buffers(array)
        places, firsts = _number_spans(loops, data, offsets[:-1], offsets[1:])
        return Distinct(array.take(firsts), places, firsts)
    encoded = array.dictionary_encode(null_encoding="encode")
    places = encoded.indices.to_numpy()
    highest = np.maximum.accumulate(places)
    firsts = np.flatnonzero(np.diff(highest, prepend=np.int32(-1)) != 0)
    return Distinct(encoded.dictionary, places, firsts)


def distinct_pieces(texts: pa.Array) -> tuple[pa.Array, Ints, Ints]:
    """Split at ASCII white space: the distinct pieces, each piece's place, each text's bounds."""
    texts = texts.fill_null("")
    if loops := host_loops(texts.nbytes // 4):
        data, offsets = _text_buffers(texts)
        edges, bounds = loops.find_pieces(data, offsets)
        places, firsts = _number_spans(loops, data, edges[::2], edges[1::2])
        buffers = pa.py_buffer(edges), pa.py_buffer(data)
        pieces_and_gaps = pa.LargeStringArray.from_buffers(max(len(edges) - 1, 0), *buffers)
        return pieces_and_gaps.take(2 * firsts), places, bounds
    pieces = pc.ascii_split_whitespace(texts)
    values, places, _ = distinct_values(pieces.flatten())
    return values, places, pieces.offsets.to_numpy().astype(np.int64)


def _text_buffers(array: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """The UTF-8 bytes followed by 16 zeros, and the bounds of each string in them."""
    _, offset_buffer, data_buffer = array.buffers()
    dtype = np.int64 if array.type == pa.large_string() else np.int32
    offsets = np.frombuffer(offset_buffer, dtype, array.offset + len(array) + 1)[array.offset :]
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    return np.append(data, np.zeros(16, np.uint8)), np.subtract(offsets, offsets[0], dtype=np.int64)


def _number_spans(loops: Any, data: Any, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    eights = np.ndarray(len(data) - 7, np.int64, data, strides=(1,))
    # Try a table that suits a vocabulary first, then one with room for every span.
    ample = len(starts).bit_length() + 1
    places, firsts = loops.number_spans(eights, starts, stops, min(ample, 18))
    if len(places) < len(starts):
        places, firsts = loops.number_spans(eights, starts, stops, ample)
    return places, firsts


Word = str | int
LEFT_OUT = -1
_UNSEEN = -2
_CPU = torch.device("cpu")


class Vocabulary:
    """Missing words, empty strings and stop words get the id `LEFT_OUT`."""

    def __init__(self, lowercase: bool, stop_words: Iterable[str], seed: int) -> None:
        self.lowercase, self.seed = lowercase, seed
        self._stop_words = {unicodedata.normalize("NFC", word).lower() for word in stop_words}
        self.words: list[Word] = []
        # Holds each word, and every other spelling that has been met for it.
        self._ids: dict[Word | None, int] = {None: LEFT_OUT, "": LEFT_OUT}
        self._hashes = torch.zeros(0, dtype=torch.int64, device=_CPU)

    def __len__(self) -> int:
        return len(self.words)

    def normalize(self, word: Word) -> Word:
        if isinstance(word, str):
            return unicodedata.normalize("NFC", word.lower() if self.lowercase else word)
        return word

    def find(self, word: Word) -> int:
        """The id of a word, or `LEFT_OUT` if it has none."""
        return self._ids.get(self.normalize(word), LEFT_OUT)

    def add(self, spellings: Sequence[Word | None]) -> Ints:
        """The id of each spelling, numbering the new words."""
        known = map(self._ids.get, spellings, itertools.repeat(_UNSEEN))
        ids = np.fromiter(known, np.int64, len(spellings))
        unseen = np.flatnonzero(ids == _UNSEEN)
        ids[unseen] = self._add_unseen([spellings[at] for at in unseen.tolist()])
        return ids

    def _add_unseen(self, spellings: list[Any]) -> list[int]:
        ids, words, stop_words = self._ids, self.words, self._stop_words
        numbers = []
        for spelling in spellings:
            number = ids.get(spelling)
            if number is None:
                word = self.normalize(spelling)
                if stop_words and isinstance(word, str) and word.lower() in stop_words:
                    number = LEFT_OUT
                elif (number := ids.get(word)) is None:
                    words.append(word)
                    number = ids[word] = len(words) - 1
                ids[spelling] = number
            numbers.append(number)
        return numbers

    def truncate(self, size: int) -> None:
        """Forget the words after the first `size`, as if a failed call had never added them."""
        if size < len(self):
            del self.words[size:]
            self._ids = {word: number for word, number in self._ids.items() if number < size}
            self._hashes = self._hashes[:size]

    def hashes(self, device: torch.device) -> Tensor:
        """A hash of each word's content, so the same in every shard and process."""
        if fresh := self.words[len(self._hashes) :]:
            digests = [xxhash.xxh3_64_intdigest(_to_bytes(word), self.seed) for word in fresh]
            more = torch.from_numpy(np.array(digests, np.uint64).view(np.int64))
            self._hashes = torch.cat([self._hashes.to(device), more.to(device)])
        return self._hashes.to(device)

    @property
    def nbytes(self) -> int:
        containers = sys.getsizeof(self.words) + sys.getsizeof(self._ids) + self._hashes.nbytes
        return containers + sum(map(sys.getsizeof, self._ids)) + sys.getsizeof(1) * len(self)

    def to_state(self) -> State:
        texts = [_to_bytes(word) for word in self.words]
        return {
            "bytes": torch.from_numpy(np.frombuffer(b"".join(texts), np.uint8).copy()),
            "lengths": torch.tensor(list(map(len, texts)), dtype=torch.int32, device=_CPU),
        }

    def restore(self, state: State) -> None:
        data = saved_vector(state, "bytes", _CPU, torch.uint8).numpy().tobytes()
        lengths = saved_vector(state, "lengths", _CPU, torch.int32, within=(1, len(data))).tolist()
        require(sum(lengths) == len(data), "vocabulary")
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        self.words = [_from_bytes(data[start:stop]) for start, stop in bounds]
        self._ids.update(zip(self.words, itertools.count()))
        require(len(self._ids) == len(self) + 2, "vocabulary")


def _to_bytes(word: Word) -> bytes:
    # No UTF-8 text holds the byte 0xFF, so it marks an integer.
    return word.encode() if isinstance(word, str) else b"\xff%d" % word


def _from_bytes(data: bytes) -> Word:
    return int(data[1:]) if data[0] == 0xFF else data.decode()


# Chinese and Japanese put no spaces between words, so each of these characters stands alone.
_ALONE = r"[\p{Han}\p{Hiragana}]"
_LETTER = rf"[[\p{{L}}\p{{N}}_]--{_ALONE}]"
_RUN = rf"{_LETTER}[{_LETTER}\p{{M}}\u200c\u200d]*"
_WORD = rf"{_ALONE}\p{{M}}*|{_RUN}(?:(?:['-]|(?<=\d)[.,](?=\d)){_RUN})*"
_UNPRINTED = r"\xad|\x1b\[[0-9;]*m"  # soft hyphens and terminal colours


class _Tokenizer(NamedTuple):
    token: str  # a regular expression
    is_one_token: Callable[[pa.Array], pa.Array]  # a quick test that most pieces pass
    replacements: dict[str, str]  # by regular expression


TOKENIZERS = {
    # Letters, digits and marks, joined across an apostrophe, a hyphen or a decimal point.
    "words": _Tokenizer(_WORD, pc.ascii_is_alnum, {"’": "'", _UNPRINTED: ""}),
    "whitespace": _Tokenizer(r"\S+", pc.ascii_is_printable, {}),
}


def tokenize(texts: pa.Array, tokenizer: str, vocabulary: Vocabulary) -> tuple[Ints, Ints]:
    """The ids of all tokens end to end, and the number of tokens in each text."""
    pieces, places, bounds = distinct_pieces(texts)
    tokens, sizes = _split_pieces(pieces, TOKENIZERS[tokenizer])
    ids = vocabulary.add(tokens)
    if (sizes == 1).all():
        return ids.take(places), np.diff(bounds)
    # Arrow's gather of lists expands each piece into its tokens.
    expanded = pa.LargeListArray.from_arrays(np.append(0, sizes.cumsum()), ids).take(places)
    return expanded.values.to_numpy().copy(), np.diff(expanded.offsets.to_numpy()[bounds])


def _split_pieces(pieces: pa.Array, tokenizer: _Tokenizer) -> tuple[list[str], Ints]:
    whole = pc.and_(tokenizer.is_one_token(pieces), pc.not_equal(pieces, ""))
    is_whole = whole.to_numpy(zero_copy_only=False)
    # One search serves all the other pieces, with a line end to close each.
    rest = "\n".join([*pieces.filter(pc.invert(whole)).to_pylist(), ""])
    for old, new in tokenizer.replacements.items():
        rest = re.sub(old, new, rest)
    found = np.array(_pattern(tokenizer.token).findall(rest), dtype=object)
    is_end = found == "\n"
    sizes = np.ones(len(pieces), np.int64)
    sizes[~is_whole] = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
    tokens, from_whole = np.empty(sizes.sum(), object), is_whole.repeat(sizes)
    tokens[from_whole] = pieces.filter(whole).to_numpy(zero_copy_only=False)
    tokens[~from_whole] = found[~is_end]
    return tokens.tolist(), sizes


@functools.cache
def _pattern(token: str) -> Any:
    import regex

    return regex.compile(rf"\n|{token}", regex.VERSION1)
