"""A pair of word ids as one int64 key: sums of counts by key, and hashes of keys.

The hashes are seeded, and the same in every process and on every device.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from phsic_streaming.backends import Backend, on_arrays

# Distinct keys in ascending order, and their positive counts.
KeyChunk = tuple[Tensor, Tensor]


def join(xs: Tensor, ys: Tensor, unordered: bool = False) -> Tensor:
    """Keys that order by x and then y. A negative id on either side gives a negative key.

    If `unordered`, the later word leads, so that rows are dense near the frequent words.
    """
    return xs.maximum(ys) << 32 | xs.minimum(ys) if unordered else xs << 32 | ys


def split(keys: Tensor) -> tuple[Tensor, Tensor]:
    return keys >> 32, keys & 0xFFFFFFFF


def both_orders(keys: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The ordered pairs that unordered keys stand for, unsorted."""
    xs, ys = split(keys)
    apart = (xs != ys).nonzero()[:, 0]
    return torch.cat([keys, join(ys, xs)[apart]]), torch.cat([counts, counts[apart]])


def sort_keys(keys: Tensor) -> Tensor:
    if keys.is_cpu:  # NumPy's SIMD sort is several times faster than torch's
        return torch.from_numpy(np.sort(keys.numpy()))
    return keys.sort().values


def count_keys(keys: Tensor) -> KeyChunk:
    """How often each key occurs. Negative keys are left out."""
    keys = sort_keys(keys)
    present = keys[int(torch.searchsorted(keys, 0)) :]
    return tuple(torch.unique_consecutive(present, return_counts=True))


def sum_by_key(keys: Tensor, counts: Tensor) -> KeyChunk:
    keys, counts = sort_together(keys, counts)
    distinct, sizes = torch.unique_consecutive(keys, return_counts=True)
    if len(distinct) == len(keys):
        return keys, counts
    sums = counts.cumsum(0).index_select(0, sizes.cumsum(0) - 1)
    return distinct, sums.diff(prepend=sums.new_zeros(1))


def sort_together(keys: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Sorting values is far faster than sorting indices, so counts ride in the keys' spare bits."""
    if not len(keys):
        return keys, counts
    xs, ys = split(keys)
    largest = torch.stack([xs.max(), ys.max(), counts.max()]).tolist()
    x_bits, y_bits, count_bits = (value.bit_length() for value in largest)
    if x_bits + y_bits + count_bits > 63:
        keys, order = keys.sort()
        return keys, counts[order]
    both = sort_keys(ys.add_(xs, alpha=1 << y_bits).mul_(1 << count_bits).add_(counts))
    return widen(both >> count_bits, y_bits), both & (1 << count_bits) - 1


def widen(narrow: Tensor, y_bits: int) -> Tensor:
    """Turn numbers whose y takes only `y_bits` bits into keys, in place."""
    return narrow.add_(narrow >> y_bits, alpha=2**32 - 2**y_bits)


def add_sorted(backend: Backend, first: KeyChunk, second: KeyChunk) -> KeyChunk:
    """The sum of two chunks."""
    if loops := backend.loops(len(first[0])):
        return on_arrays(loops.add_sorted, *first, *second)
    return sum_by_key(*concatenate([first, second]))


def concatenate(chunks: list[KeyChunk]) -> KeyChunk:
    keys, counts = zip(*chunks, strict=True)
    return chunks[0] if len(chunks) == 1 else (torch.cat(keys), torch.cat(counts))


def gathered(chunks: Iterable[KeyChunk], size: int) -> Iterator[KeyChunk]:
    """The same items in the same order, joined into pieces of at least `size` but for the last."""
    waiting: list[KeyChunk] = []
    held = 0
    for chunk in chunks:
        waiting.append(chunk)
        held += len(chunk[0])
        if held >= size:
            yield concatenate(waiting)
            waiting, held = [], 0
    if held:
        yield concatenate(waiting)


def select(chunk: KeyChunk, keep: Tensor) -> KeyChunk:
    kept = keep.nonzero()[:, 0]
    return chunk[0].index_select(0, kept), chunk[1].index_select(0, kept)


_GOLDEN = 0x9E3779B97F4A7C15


def mix(values: Tensor, salt: int = 0) -> Tensor:
    """The SplitMix64 finaliser. Each salt gives an unrelated function."""
    values = values + _signed((salt + 1) * _GOLDEN)
    values ^= _shift_right(values, 30)
    values *= _signed(0xBF58476D1CE4E5B9)
    values ^= _shift_right(values, 27)
    values *= _signed(0x94D049BB133111EB)
    values ^= _shift_right(values, 31)
    return values


def hash_pairs(x_hashes: Tensor, y_hashes: Tensor) -> Tensor:
    return mix(x_hashes * _signed(_GOLDEN) + y_hashes)


def cell_indices(keys: Tensor, width: int, salt: int) -> Tensor:
    """For each key, one of `width` cells."""
    return _shift_right(mix(keys, salt), 1) % width


def uniform(keys: Tensor, salt: int) -> Tensor:
    """For each key, a float64 strictly between 0 and 1."""
    return (_shift_right(mix(keys, salt), 12).double() + 0.5) / 2**52


def _shift_right(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & ((1 << 64 - bits) - 1)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
