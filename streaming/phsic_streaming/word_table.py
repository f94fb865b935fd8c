"""Numbered words in a few flat arrays, at a third of the memory of a list and a dict."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Word = str | int
_FREE = -1
_STEP = 2**16


class WordTable:
    """Words by number, and numbers by word. Adding a word takes constant time on average.

    The words' bytes lie end to end. A word is known by its 128-bit hash, through an open-addressed
    table that is at most half full.
    """

    def __init__(self) -> None:
        self._size = 0
        # A bytearray grows in place, where copies of an array would leave holes in the heap.
        self._bytes, self._bound_bytes, self._hash_bytes = bytearray(), bytearray(8), bytearray()
        self._slots = np.full(16, _FREE, np.int32)

    # No view may be kept: a bytearray cannot grow while there is one.
    @property
    def _bounds(self) -> Ints:
        return np.frombuffer(self._bound_bytes, np.int64)

    @property
    def _hashes(self) -> Ints:
        return np.frombuffer(self._hash_bytes, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, numbers: slice) -> list[Word]:
        return list(map(from_bytes, self.encoded(np.arange(*numbers.indices(self._size)))))

    def at(self, numbers: Any) -> list[Word]:
        """The words of many numbers. A word that comes twice is one object."""
        distinct, places = np.unique(np.asarray(numbers, np.int64), return_inverse=True)
        words = list(map(from_bytes, self.encoded(distinct)))
        return list(map(words.__getitem__, places.tolist()))

    def encoded(self, numbers: Ints) -> list[bytearray]:
        """The bytes of these words."""
        starts, stops = self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist()
        return list(map(self._bytes.__getitem__, map(slice, starts, stops)))

    def find(self, word: Word) -> int:
        """The number of a word, or -1."""
        return int(self._numbers(_hashed([_to_bytes(word)]))[0])

    def add(self, words: Sequence[Word]) -> Ints:
        """The numbers of distinct words, the new ones taking the next numbers in order."""
        encoded = list(map(_to_bytes, words))
        hashes = _hashed(encoded)
        numbers = self._numbers(hashes)
        new = np.flatnonzero(numbers == _FREE)
        if len(new):
            numbers[new] = np.arange(self._size, self._size + len(new))
            self._append(list(map(encoded.__getitem__, new.tolist())), hashes[new])
        return numbers

    def _numbers(self, hashes: Ints) -> Ints:
        numbers = np.full(len(hashes), _FREE, np.int64)
        sought, slots = np.arange(len(hashes)), hashes[:, 0]
        while len(sought):
            held = self._slots.take(slots & len(self._slots) - 1)
            taken = np.flatnonzero(held != _FREE)
            sought, slots, held = sought[taken], slots[taken], held[taken]
            differences = self._hashes.take(held, 0) ^ hashes.take(sought, 0)
            other = (differences[:, 0] | differences[:, 1]) != 0
            numbers[sought] = np.where(other, _FREE, held)
            sought, slots = sought[other], slots[other] + 1
        return numbers

    def _append(self, encoded: list[bytes], hashes: Ints) -> None:
        start, stop = self._size, self._size + len(encoded)
        end = self._bounds.item(start)
        bounds = np.fromiter(map(len, encoded), np.int64).cumsum() + end
        self._bytes[end:] = b"".join(encoded)
        self._bound_bytes[8 * (start + 1) :] = bounds.tobytes()
        self._hash_bytes[16 * start :] = hashes.tobytes()
        self._size = stop
        if 2 * stop > len(self._slots):
            self.truncate(stop)  # which makes a larger table
        else:
            self._place(self._slots, start)

    def _place(self, table: NDArray[np.int32], first: int) -> None:
        for start in range(first, self._size, _STEP):
            waiting = np.arange(start, min(start + _STEP, self._size))
            slots = self._hashes[waiting, 0]
            while len(waiting):
                slots &= len(table) - 1
                free = table[slots] == _FREE
                table[slots[free]] = waiting[free]  # of several that want a slot, one gets it
                lost = table[slots] != waiting
                waiting, slots = waiting[lost], slots[lost] + 1

    def truncate(self, size: int) -> None:
        """Forget the words after the first `size`."""
        self._size, table = size, np.full(max(2 << size.bit_length(), 16), _FREE, np.int32)
        self._place(table, 0)
        self._slots = table

    @property
    def nbytes(self) -> int:
        """The memory taken, spare room included."""
        arrays = self._bytes, self._bound_bytes, self._hash_bytes
        return self._slots.nbytes + sum(map(sys.getsizeof, arrays))

    def packed(self) -> tuple[NDArray[np.uint8], Ints]:
        """A copy of the words' bytes, and their lengths."""
        bounds = self._bounds[: self._size + 1].copy()
        return np.frombuffer(self._bytes[: bounds[-1]], np.uint8), np.diff(bounds)


def _hashed(encoded: list[bytes]) -> Ints:
    digests = b"".join(map(xxhash.xxh3_128_digest, encoded))
    return np.frombuffer(digests, np.int64).reshape(-1, 2)


def _to_bytes(word: Word) -> bytes:
    # No UTF-8 text holds the byte 0xFF, so it marks an integer.
    return word.encode("utf-8", "surrogatepass") if isinstance(word, str) else b"\xff%d" % word


def from_bytes(data: bytes | bytearray) -> Word:
    return int(data[1:]) if data[0] == 0xFF else data.decode()
