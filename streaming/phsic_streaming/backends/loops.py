"""Compiled twins of the hottest torch code, which documents them.

Each is serial and releases the GIL. None starts numba's thread pool, so they are safe beside
torch's and from any Python thread.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def _compile(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder can be written for the cache
        return numba.njit(nogil=True)(function)


@_compile
def pack(values: Ints, group: int) -> tuple[NDArray[np.uint8], Ints, Ints]:
    size = len(values)
    orders = np.empty((size + group - 1) // group, np.uint8)
    stops, tails = np.empty(size + 1, np.int64), np.empty(size + 1, np.int64)
    stop_word = stop_at = stop_bits = tail_word = tail_at = tail_bits = 0
    for index in range(len(orders)):
        members = values[index * group : (index + 1) * group]
        widths = 0
        for value in members:
            widths += 64 - leading_zeros(value)
        order = max(widths - len(members) // 2, 0) // len(members)
        orders[index] = order
        for value in members:
            value += 1 << order
            width = 63 - leading_zeros(value)
            # Branch-free: always store the word in progress, and step on when it is full.
            stop_bits += width - order
            stops[stop_at] = stop_word
            stop_at += stop_bits >> 6
            stop_word &= (stop_bits >> 6) - 1
            stop_bits &= 63
            stop_word |= 1 << stop_bits
            stop_bits += 1
            value ^= 1 << width
            tail_word |= value << tail_bits
            tails[tail_at] = tail_word
            full = (tail_bits + width) >> 6
            tail_word = (value >> 1) >> (63 - tail_bits) if full else tail_word
            tail_at += full
            tail_bits = (tail_bits + width) & 63
    stops[stop_at], tails[tail_at] = stop_word, tail_word
    return orders, stops[: stop_at + 1], tails[: tail_at + 1]


@_compile
def unpack(orders: NDArray[np.uint8], stops: Ints, tails: Ints, size: int, group: int) -> Ints:
    values = np.empty(size, np.int64)
    found, previous = 0, -1
    for at in range(len(stops)):
        word = stops[at]
        while word and found < size:
            position = at * 64 + trailing_zeros(word)
            values[found] = position - previous - 1
            previous, found, word = position, found + 1, word & (word - 1)
    position, last = 0, len(tails) - 1
    for index in range(len(orders)):
        order = np.int64(orders[index])
        members = values[index * group : (index + 1) * group]
        for member in range(len(members)):
            width = members[member] + order
            at, shift = position >> 6, position & 63
            low = np.int64(np.uint64(tails[np.uint64(min(at, last))]) >> np.uint64(shift))
            high = (tails[np.uint64(min(at + 1, last))] << 1) << (63 - shift)
            members[member] = ((low | high) & ((1 << width) - 1)) + (1 << width) - (1 << order)
            position += width
    return values


@_compile
def add_sorted(keys: Ints, counts: Ints, more_keys: Ints, more_counts: Ints) -> tuple[Ints, Ints]:
    size = len(keys) + len(more_keys)
    all_keys, sums = np.empty(size, np.int64), np.empty(size, np.int64)
    i = j = out = np.uint64(0)
    while i < np.uint64(len(keys)) and j < np.uint64(len(more_keys)):
        first, second = keys[i] <= more_keys[j], more_keys[j] <= keys[i]
        all_keys[out] = min(keys[i], more_keys[j])
        sums[out] = counts[i] * first + more_counts[j] * second
        i, j, out = i + np.uint64(first), j + np.uint64(second), out + np.uint64(1)
    end = np.int64(out)
    for at in range(np.int64(i), len(keys)):
        all_keys[end], sums[end], end = keys[at], counts[at], end + 1
    for at in range(np.int64(j), len(more_keys)):
        all_keys[end], sums[end], end = more_keys[at], more_counts[at], end + 1
    return all_keys[:end], sums[:end]


@_compile
def product_rows(
    entries: Ints, starts: Ints, words: Ints, counts: Ints, size: int
) -> tuple[Ints, Ints]:
    """Gustavson's sparse product; a bitmap of touched columns gives each row in order."""
    keys, sums = np.empty(size, np.int64), np.empty(size, np.int64)
    width = words[entries[-1]] + 1
    row, touched = np.zeros(width, np.int64), np.zeros(width // 64 + 1, np.int64)
    out = 0
    for index in range(len(entries)):
        entry = entries[index]
        x, count = words[entry], counts[entry]
        for other in range(np.uint64(starts[entry]), np.uint64(entry + 1)):
            y = words[other]
            row[np.uint64(y)] += count * counts[other]
            touched[np.uint64(y >> 6)] |= 1 << (y & 63)
        row[x] -= count
        if index + 1 < len(entries) and words[entries[index + 1]] == x:
            continue
        for at in range(x // 64 + 1):
            bits, touched[at] = touched[at], 0
            while bits:
                y = at * 64 + trailing_zeros(bits)
                keys[out], sums[out] = x << 32 | y, row[y]
                out += row[y] > 0
                row[y], bits = 0, bits & (bits - 1)
    return keys[:out], sums[:out]
