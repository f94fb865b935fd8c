"""Seeded 64-bit hashing in int64 tensors, the same in every process and on every device."""

from torch import Tensor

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
