"""Numbered words in a few flat arrays, at a third of the memory of a list and a dict."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_FREE = -1
_STEP = 2**16


class WordTable(Sequence[str | int]):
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

    @overload
    def __getitem__(self, index: int) -> str | int: ...
    @overload
    def __getitem__(self, index: slice) -> list[str | int]: ...
    def __getitem__(self, index: int | slice) -> str | int | list[str | int]:
        chosen = range(self._size)[index]
        if isinstance(chosen, range):
            return self.at(chosen)
        return _from_bytes(self._bytes[self._bounds.item(chosen) : self._bounds.item(chosen + 1)])

    def __iter__(self) -> Iterator[str | int]:
        for start in range(0, self._size, _STEP):
            yield from self[start : start + _STEP]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def at(self, numbers: Any) -> list[str | int]:
        """The words of many numbers. A word that comes twice is one object."""
        distinct, places = np.unique(np.asarray(numbers, np.int64), return_inverse=True)
        words = list(map(_from_bytes, self.encoded(distinct)))
        return list(map(words.__getitem__, places.tolist()))

    def encoded(self, numbers: Ints) -> list[bytearray]:
        """The bytes of these words."""
        starts, stops = self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist()
        return list(map(self._bytes.__getitem__, map(slice, starts, stops)))

    def find(self, word: str | int) -> int:
        """The number of a word, or -1."""
        return int(self._numbers(_hashed([_to_bytes(word)]))[0])

    def add(self, words: Sequence[str | int]) -> Ints:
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
            self._make_slots()
        else:
            self._place(self._slots, start)

    def _make_slots(self) -> None:
        table = np.full(2 << self._size.bit_length(), _FREE, np.int32)
        self._place(table, 0)
        self._slots = table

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
        self._size = size
        self._make_slots()

    @property
    def nbytes(self) -> int:
        """The memory taken, spare room included."""
        return self._slots.nbytes + sum(
            map(sys.getsizeof, (self._bytes, self._bound_bytes, self._hash_bytes))
        )

    def packed(self) -> tuple[NDArray[np.uint8], Ints]:
        """A copy of the words' bytes, and their lengths."""
        bounds = self._bounds[: self._size + 1].copy()
        return np.frombuffer(self._bytes[: bounds[-1]], np.uint8), np.diff(bounds)


def unpacked(data: bytes, lengths: Ints) -> Iterator[list[str | int]]:
    """The words that `WordTable.packed` gave, some thousands at a time."""
    bounds = np.append(0, lengths.cumsum())
    for at in range(0, len(lengths), _STEP):
        spans = itertools.pairwise(bounds[at : at + _STEP + 1].tolist())
        yield [_from_bytes(data[start:stop]) for start, stop in spans]


def _hashed(encoded: list[bytes]) -> Ints:
    digests = b"".join(map(xxhash.xxh3_128_digest, encoded))
    return np.frombuffer(digests, np.int64).reshape(-1, 2)


def _to_bytes(word: str | int) -> bytes:
    # No UTF-8 text holds the byte 0xFF, so it marks an integer.
    return word.encode("utf-8", "surrogatepass") if isinstance(word, str) else b"\xff%d" % word


def _from_bytes(data: bytes | bytearray) -> str | int:
    return int(data[1:]) if data[0] == 0xFF else data.decode()
