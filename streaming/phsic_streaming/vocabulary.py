"""Words, which are strings or the user's integer ids, numbered in order of first appearance."""

import itertools
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from phsic_streaming.distinct import Ints
from phsic_streaming.saved_state import State, require, saved_vector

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
