"""Sorted keys and their counts, packed in blocks; and runs, which are blocks in ascending order."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from phsic_streaming.keys import Chunk, add_sorted, gathered, split
from phsic_streaming.packing import pack, unpack

BLOCK_KEYS = 2**16


class Block(NamedTuple):
    """Keys are stored as the gaps between them, with y narrowed to the bits that it needs."""

    first: int
    last: int
    y_bits: int
    gaps: Tensor
    counts: Tensor

    @property
    def nbytes(self) -> int:
        return 8 * (3 + len(self.gaps) + len(self.counts))


Run = list[Block]


def to_blocks(chunks: Iterable[Chunk]) -> Iterator[Block]:
    """Pack chunks that follow each other in ascending order."""
    for keys, counts in gathered(chunks, BLOCK_KEYS // 2):
        pieces = -(-len(keys) // BLOCK_KEYS)
        yield from map(_encode, keys.tensor_split(pieces), counts.tensor_split(pieces))


def _encode(keys: Tensor, counts: Tensor) -> Block:
    first, last = int(keys[0]), int(keys[-1])
    xs, ys = split(keys)
    y_bits = int(ys.max()).bit_length()
    narrow = ys.add_(xs, alpha=1 << y_bits)
    gaps = narrow.diff(prepend=narrow[:1] - 1)
    return Block(first, last, y_bits, pack(gaps.sub_(1)), pack(counts - 1))


def decode(block: Block) -> Chunk:
    gaps = unpack(block.gaps).add_(1)
    gaps[0] = (block.first >> 32 << block.y_bits) + (block.first & 0xFFFFFFFF)
    narrow = gaps.cumsum(0)
    keys = narrow.add_(narrow >> block.y_bits, alpha=2**32 - 2**block.y_bits)
    return keys, unpack(block.counts).add_(1)


def drain(run: Run) -> Iterator[Chunk]:
    """Decode a run while emptying it, so that rewriting a table never holds two copies."""
    run.reverse()
    while run:
        yield decode(run.pop())


def add_streams(first: Iterator[Chunk], second: Iterator[Chunk]) -> Iterator[Chunk]:
    """The sum of two ascending streams of chunks."""
    ahead, behind = next(first, None), next(second, None)
    while ahead and behind:
        if ahead[0][-1] < behind[0][-1]:
            ahead, behind, first, second = behind, ahead, second, first
        keys, counts = ahead
        cut = int(torch.searchsorted(keys, behind[0][-1], right=True))
        yield add_sorted(behind, (keys[:cut], counts[:cut])) if cut else behind
        ahead = (keys[cut:], counts[cut:]) if cut < len(keys) else next(first, None)
        behind = next(second, None)
    for chunk, rest in ((ahead, first), (behind, second)):
        if chunk:
            yield chunk
            yield from rest
