"""Sorted keys and their counts, packed in blocks at about log2(value) + 2 bits a number.

This is the exponential Golomb code, with an order k chosen for each group of values. For a value
v, the number v + 2^k has some width w below its leading bit. "Stops" hold w - k in unary, and
"tails" hold those w bits. Keeping the two apart lets tensor operations code all values at once.

Packed int64 words: the number of values, the number of stop words, a byte per order, stops, tails.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.backends import BLOCK_KEYS, GPU_KEYS, Backend, on_arrays
from phsic_streaming.keys import KeyChunk, add_sorted, gathered, select, split, widen
from phsic_streaming.saved_state import State, require, saved_vector

GROUP = 64
_MAX_WIDTH = 62
Chunks = Iterator[KeyChunk]


class Block(NamedTuple):
    """Keys are stored as the gaps between them, with y narrowed to the bits that it needs."""

    first: int
    last: int
    y_bits: int
    size: int
    gaps: Tensor
    counts: Tensor

    @property
    def nbytes(self) -> int:
        return 8 * (3 + len(self.gaps) + len(self.counts))


class BlockRun:
    """Blocks in ascending order."""

    def __init__(self, backend: Backend, chunks: Iterable[KeyChunk] = ()) -> None:
        self.backend, self.nbytes = backend, 0
        self.blocks: list[Block] = []
        self.extend(chunks)

    def append(self, block: Block) -> None:
        self.blocks.append(block)
        self.nbytes += block.nbytes

    def extend(self, chunks: Iterable[KeyChunk]) -> None:
        for keys, counts in gathered(chunks, self.backend.block_keys // 2):
            pieces = -(-len(keys) // self.backend.block_keys)
            for piece in zip(keys.tensor_split(pieces), counts.tensor_split(pieces), strict=True):
                self.append(self._encode(*piece))

    def fork(self) -> "BlockRun":
        fork = copy.copy(self)
        fork.blocks = list(self.blocks)
        return fork

    def drain(self) -> Chunks:
        """Decode the run while destroying it, so that rewriting a table never holds two copies."""
        self.blocks.reverse()
        while self.blocks:
            yield self.decode(self.blocks.pop())

    def _encode(self, keys: Tensor, counts: Tensor) -> Block:
        xs, ys = split(keys)
        first, last, largest_y = torch.stack([keys[0], keys[-1], ys.max()]).tolist()
        narrow = ys.add_(xs, alpha=1 << largest_y.bit_length())
        gaps = narrow.diff(prepend=narrow[:1] - 1).sub_(1)
        packed = pack(gaps, self.backend), pack(counts - 1, self.backend)
        return Block(first, last, largest_y.bit_length(), len(keys), *packed)

    def decode(self, block: Block) -> KeyChunk:
        gaps, counts = (unpack(words, self.backend).add_(1) for words in (block.gaps, block.counts))
        gaps[:1].fill_((block.first >> 32 << block.y_bits) + (block.first & 0xFFFFFFFF))
        return widen(gaps.cumsum(0), block.y_bits), counts

    def decode_row(self, block: Block, x: int) -> KeyChunk:
        """The keys of a block whose left word is x."""
        if loops := self.backend.loops(BLOCK_KEYS):
            place = block.first, block.y_bits, x
            return on_arrays(loops.unpack_row, block.gaps, block.counts, *place, GROUP)
        chunk = self.decode(block)
        return select(chunk, chunk[0] >> 32 == x)

    def to_state(self) -> State:
        words = torch.cat([part for block in self.blocks for part in (block.gaps, block.counts)])
        index = [(b.first, b.last, b.y_bits, len(b.gaps), len(b.counts)) for b in self.blocks]
        return {"index": words.new_tensor(index).view(-1), "words": words}

    def restore(self, state: State) -> "BlockRun":
        index = saved_vector(state, "index", self.backend.device, within=(0, 2**62)).view(-1, 5)
        require(len(index) and index[:, 2].max() <= 31, "block index")
        require(index[:, 3:].max() <= 3 * GPU_KEYS, "block index")
        words = saved_vector(state, "words", index.device)
        packed = torch.split(words, index[:, 3:].flatten().tolist())
        for bounds, gaps, counts in zip(index.tolist(), packed[::2], packed[1::2], strict=True):
            require(checked_size(gaps) == (size := checked_size(counts)), "block sizes")
            block = Block(bounds[0], bounds[1], bounds[2], size, gaps.clone(), counts.clone())
            keys, values = self.decode(block)
            require(keys[0] == block.first and keys[-1] == block.last, "block bounds")
            require(keys.min() >= 0 and (keys.diff() > 0).all() and (values > 0).all(), "blocks")
            require(not self.blocks or self.blocks[-1].last < block.first, "block order")
            if size > self.backend.block_keys:  # it was packed on a GPU
                self.extend([(keys, values)])
            else:
                self.append(block)
        return self


def add_streams(backend: Backend, first: Chunks, second: Chunks) -> Chunks:
    """The sum of two ascending streams of chunks."""
    ahead, behind = next(first, None), next(second, None)
    while ahead and behind:
        if ahead[0][-1] < behind[0][-1]:
            ahead, behind, first, second = behind, ahead, second, first
        keys, counts = ahead
        cut = int(torch.searchsorted(keys, behind[0][-1], right=True))
        yield add_sorted(backend, behind, (keys[:cut], counts[:cut])) if cut else behind
        ahead = (keys[cut:], counts[cut:]) if cut < len(keys) else next(first, None)
        behind = next(second, None)
    yield from itertools.chain(filter(None, (ahead, behind)), first, second)


def pack(values: Tensor, backend: Backend) -> Tensor:
    """Pack at least one int64 value, each below 2^61."""
    loops = backend.loops(len(values))
    orders, stops, tails = on_arrays(loops.pack, values, GROUP) if loops else _golomb_code(values)
    header = values.new_full((2,), len(values))
    header[1:].fill_(len(stops))
    return torch.cat([header, pad(orders, (0, -len(orders) % 8)).view(torch.int64), stops, tails])


def unpack(words: Tensor, backend: Backend) -> Tensor:
    size, orders, stops, tails = _sections(words)
    if loops := backend.loops(size):
        arrays = orders.numpy(), stops.numpy(), tails.numpy()
        return torch.from_numpy(loops.unpack(*arrays, size, GROUP))
    order = _per_value(orders, size)
    widths = _unary_values(stops) + order
    starts = widths.cumsum(0) - widths
    at, shift = starts >> 6, starts & 63
    tails = pad(tails, (0, 1))
    low = (tails[at] >> shift) & ~(-2 << (63 - shift))
    high = (tails[at + 1] << 1) << (63 - shift)
    return ((low | high) & ((1 << widths) - 1)) + (1 << widths) - (1 << order)


def checked_size(words: Tensor) -> int:
    """How many values are packed. Words that `unpack` could not trust are refused."""
    require(len(words) >= 5, "packed counts")
    require(0 < int(words[0]) <= 64 * int(words[1]) < 64 * len(words), "packed counts")
    size, orders, stops, tails = _sections(words)
    require(len(tails) and len(extra_widths := _unary_values(stops)) == size, "packed counts")
    widths = extra_widths + _per_value(orders, size)
    require(widths.max() <= _MAX_WIDTH and widths.sum() // 64 + 1 == len(tails), "packed counts")
    return size


def _sections(words: Tensor) -> tuple[int, Tensor, Tensor, Tensor]:
    size, stop_words = words[:2].tolist()
    groups = -(-size // GROUP)
    stops_at = 2 + -(-groups // 8)
    orders = words[2:stops_at].view(torch.uint8)[:groups]
    return size, orders, words[stops_at : stops_at + stop_words], words[stops_at + stop_words :]


def _golomb_code(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def group_sums(terms: Tensor) -> Tensor:
        return pad(terms, (0, -len(terms) % GROUP)).view(-1, GROUP).sum(1)

    members = group_sums(torch.ones_like(values))
    orders = (group_sums(_bit_lengths(values)) - members // 2).clamp(min=0) // members
    order = _per_value(orders, len(values))
    values = values + (1 << order)
    widths = _bit_lengths(values) - 1
    values ^= 1 << widths

    # Fields never overlap, so adding them to a word sets their bits.
    marks = (widths - order + 1).cumsum(0) - 1
    ends = widths.cumsum(0)
    last_mark, end = torch.stack([marks[-1], ends[-1]]).tolist()
    stops = values.new_zeros(last_mark // 64 + 1).index_add_(0, marks >> 6, 1 << (marks & 63))
    at, shift = (ends - widths) >> 6, (ends - widths) & 63
    tails = values.new_zeros(end // 64 + 2).index_add_(0, at, values << shift)
    tails.index_add_(0, at + 1, (values >> 1) >> (63 - shift))
    return orders.to(torch.uint8), stops, tails[:-1]


def _bit_lengths(values: Tensor) -> Tensor:
    lengths = torch.frexp(values.double()).exponent.long()
    # Past 2^53 the conversion can round up to the next power of two.
    return lengths - ((values << 1) >> lengths == 0).long() * (values > 0)


def _per_value(orders: Tensor, size: int) -> Tensor:
    return orders.long()[:, None].expand(-1, GROUP).reshape(-1)[:size]


def _unary_values(stops: Tensor) -> Tensor:
    masks = 1 << torch.arange(8, dtype=torch.uint8, device=stops.device)
    marks = (stops.view(torch.uint8)[:, None] & masks).view(-1).nonzero()[:, 0]
    return marks.diff(prepend=marks.new_full((1,), -1)) - 1
