"""Compiled twins of the hottest torch and Arrow code, which documents them.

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
_ODD = 0x2545F4914F6CDD1D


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
    position = 0
    for index in range(len(orders)):
        order = np.int64(orders[index])
        members = values[index * group : (index + 1) * group]
        for member in range(len(members)):
            width = members[member] + order
            members[member] = _tail(tails, position, width, order)
            position += width
    return values


@_compile
def _open(words: Ints, group: int) -> tuple[NDArray[np.uint8], Ints, Ints]:
    """The orders, stops and tails of packed words."""
    stops_at = 2 + ((words[0] + group - 1) // group + 7) // 8
    tails_at = stops_at + words[1]
    return words[2:stops_at].view(np.uint8), words[stops_at:tails_at], words[tails_at:]


@_compile
def _tail(tails: Ints, position: int, width: int, order: int) -> int:
    """The value whose tail is the `width` bits at `position`."""
    at, shift, last = position >> 6, position & 63, len(tails) - 1
    low = np.int64(np.uint64(tails[np.uint64(min(at, last))]) >> np.uint64(shift))
    high = (tails[np.uint64(min(at + 1, last))] << 1) << (63 - shift)
    return ((low | high) & ((1 << width) - 1)) + (1 << width) - (1 << order)  # type: ignore[no-any-return]


@_compile
def unpack_row(
    gaps: Ints, counts: Ints, first: int, y_bits: int, x: int, group: int
) -> tuple[Ints, Ints]:
    """Decode a block's keys as far as the end of row x, and the counts of that row alone."""
    size, low, high = gaps[0], x << y_bits, x + 1 << y_bits
    keys, values = np.empty(size, np.int64), np.empty(size, np.int64)
    narrow = (first >> 32 << y_bits) + (first & 0xFFFFFFFF) - 1
    start = stop = 0
    for words, of_keys in ((gaps, True), (counts, False)):
        orders, stops, tails = _open(words, group)
        word, at, previous, position = stops[0], 0, -1, 0
        for index in range(size if of_keys else stop):
            if index & (group - 1) == 0:
                order = np.int64(orders[index // group])
            while not word:
                at += 1
                word = stops[at]
            mark = at * 64 + trailing_zeros(word)
            width, previous, word = mark - previous - 1 + order, mark, word & (word - 1)
            if of_keys:
                narrow += _tail(tails, position, width, order) + 1 if index else 1
                if narrow >= high:
                    break
                keys[index] = (x << 32) + narrow - low
                start, stop = start + (narrow < low), index + 1
            elif index >= start:
                values[index] = _tail(tails, position, width, order) + 1
            position += width
    return keys[start:stop], values[start:stop]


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


@_compile
def find_pieces(data: NDArray[np.uint8], offsets: Ints) -> tuple[Ints, Ints]:
    """The starts and stops, in turn, of what lies between ASCII white space; and text bounds."""
    edges, bounds = np.empty(len(data) + len(offsets), np.int64), np.zeros(len(offsets), np.int64)
    out = np.uint64(0)
    for text in range(len(offsets) - 1):
        inside = False
        for at in range(np.uint64(offsets[text]), np.uint64(offsets[text + 1])):
            solid = (data[at] != 32) & (np.uint8(data[at] - 9) > 4)
            edges[out] = at
            out += np.uint64(solid != inside)
            inside = solid
        edges[out] = offsets[text + 1]
        out += np.uint64(inside)
        bounds[text + 1] = np.int64(out) // 2
    return edges[:out], bounds


@_compile
def _masked(eight: int, size: int) -> int:
    """The first `size` of eight bytes."""
    half = 4 * min(max(size, 0), 8)
    return eight & ~((-1 << half) << half)


@_compile
def number_spans(eights: Ints, starts: Ints, stops: Ints, bits: int) -> tuple[Any, Ints]:
    """Dictionary-encode byte spans, or as many as half fill a table of 2^bits slots.

    `eights[i]` is the eight bytes from byte i on. Two words hold a span of up to 15 bytes with its
    length, so that nearly every word of a text is hashed and compared without a loop.
    """
    places, firsts = np.empty(len(starts), np.int32), np.empty(1 << bits - 1, np.int64)
    table, heads = np.full(1 << bits, -1, np.int32), np.empty((1 << bits - 1, 2), np.int64)
    distinct = 0
    for at in range(len(starts)):
        start, size = starts[at], stops[at] - starts[at]
        low = _masked(eights[np.uint64(start)], size)
        high = _masked(eights[np.uint64(start + 8)], min(size - 8, 7)) | min(size, 16) << 56
        mixed = low * _ODD
        if size > 15:
            for step in range(15, size, 8):
                mixed = (mixed ^ mixed >> 29 ^ _masked(eights[start + step], size - step)) * _ODD
        home = ((mixed ^ mixed >> 29 ^ high) * _ODD) >> (64 - bits)
        for probe in range(1 << bits):
            slot = np.uint64((home + probe) & ((1 << bits) - 1))
            if table[slot] < 0:
                table[slot] = places[at] = distinct
                heads[distinct, 0], heads[distinct, 1], firsts[distinct] = low, high, at
                distinct += 1
                break
            place = np.uint64(table[slot])
            same = (heads[place, 0] == low) & (heads[place, 1] == high)
            if same and size > 15:
                other = starts[firsts[place]]
                same = stops[firsts[place]] - other == size
                for step in range(15, size * same, 8):
                    same &= _masked(eights[start + step] ^ eights[other + step], size - step) == 0
            if same:
                places[at] = place
                break
        if distinct == len(firsts):
            return places[: at + 1], firsts
    return places, firsts[:distinct]
