"""Sorted keys and their counts, packed in blocks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from phsic_streaming.keys import Chunk, add_sorted, gathered, split, widen
from phsic_streaming.packing import pack, unpack

# Up to this size torch works in the calling thread. Waking its pool for each small step gains
# nothing, and is ten times slower when other programs keep the cores busy.
BLOCK_KEYS = 2**15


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


class Run:
    """Blocks in ascending order."""

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        self.blocks: list[Block] = []
        self.nbytes = 0
        self.extend(chunks)

    def append(self, block: Block) -> None:
        self.blocks.append(block)
        self.nbytes += block.nbytes

    def extend(self, chunks: Iterable[Chunk]) -> None:
        for keys, counts in gathered(chunks, BLOCK_KEYS // 2):
            pieces = -(-len(keys) // BLOCK_KEYS)
            for piece in zip(keys.tensor_split(pieces), counts.tensor_split(pieces), strict=True):
                self.append(_encode(*piece))

    def drain(self) -> Iterator[Chunk]:
        """Decode the run while destroying it, so that rewriting a table never holds two copies."""
        self.blocks.reverse()
        while self.blocks:
            yield decode(self.blocks.pop())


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
    return widen(gaps.cumsum(0), block.y_bits), unpack(block.counts).add_(1)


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
