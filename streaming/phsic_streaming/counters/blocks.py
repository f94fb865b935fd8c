"""Sorted keys and their counts, packed in blocks at about log2(value) + 2 bits a number.

This is the exponential Golomb code, with an order k chosen for each group of values. For a value
v, the number v + 2^k has some width w below its leading bit. "Stops" hold w - k in unary, and
"tails" hold those w bits. Keeping the two apart lets tensor operations code all values at once.

Packed int64 words: the number of values, the number of stop words, a byte per order, stops, tails.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.backends import compiled_loops, is_gpu, sized
from phsic_streaming.keys import KeyChunk, add_sorted, as_chunk, gathered, select, split, widen
from phsic_streaming.saved_state import require

# Up to this size torch works in the calling thread. Waking its pool for each small step gains
# nothing, and is ten times slower when other programs keep the cores busy.
BLOCK_KEYS = 2**15


def block_keys(device: torch.device) -> int:
    """The most keys in a block that is packed on this device."""
    return sized(BLOCK_KEYS, is_gpu(device))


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

    def __init__(self, device: torch.device, chunks: Iterable[KeyChunk] = ()) -> None:
        self.device = device
        self.blocks: list[Block] = []
        self.nbytes = 0
        self.extend(chunks)

    def append(self, block: Block) -> None:
        self.blocks.append(block)
        self.nbytes += block.nbytes

    def extend(self, chunks: Iterable[KeyChunk]) -> None:
        most = block_keys(self.device)
        for keys, counts in gathered(chunks, most // 2):
            pieces = -(-len(keys) // most)
            for piece in zip(keys.tensor_split(pieces), counts.tensor_split(pieces), strict=True):
                self.append(_encode(*piece))

    def fork(self) -> "BlockRun":
        fork = BlockRun(self.device)
        fork.blocks, fork.nbytes = list(self.blocks), self.nbytes
        return fork

    def drain(self) -> Iterator[KeyChunk]:
        """Decode the run while destroying it, so that rewriting a table never holds two copies."""
        self.blocks.reverse()
        while self.blocks:
            yield decode(self.blocks.pop())


def _encode(keys: Tensor, counts: Tensor) -> Block:
    xs, ys = split(keys)
    first, last, largest_y = torch.stack([keys[0], keys[-1], ys.max()]).tolist()
    y_bits = largest_y.bit_length()
    narrow = ys.add_(xs, alpha=1 << y_bits)
    gaps = narrow.diff(prepend=narrow[:1] - 1)
    return Block(first, last, y_bits, len(keys), pack(gaps.sub_(1)), pack(counts - 1))


def decode(block: Block) -> KeyChunk:
    gaps = unpack(block.gaps).add_(1)
    gaps[:1].fill_((block.first >> 32 << block.y_bits) + (block.first & 0xFFFFFFFF))
    return widen(gaps.cumsum(0), block.y_bits), unpack(block.counts).add_(1)


def decode_row(block: Block, x: int) -> KeyChunk:
    """The keys of a block whose left word is x."""
    if loops := compiled_loops(block.gaps, BLOCK_KEYS):
        packed = block.gaps.numpy(), block.counts.numpy()
        return as_chunk(loops.unpack_row(*packed, block.first, block.y_bits, x, GROUP))
    keys, counts = decode(block)
    return select((keys, counts), keys >> 32 == x)


def add_streams(first: Iterator[KeyChunk], second: Iterator[KeyChunk]) -> Iterator[KeyChunk]:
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


GROUP = 64
_MAX_WIDTH = 62


def pack(values: Tensor) -> Tensor:
    """Pack at least one int64 value, each below 2^61."""
    if loops := compiled_loops(values):
        orders, stops, tails = map(torch.from_numpy, loops.pack(values.numpy(), GROUP))
    else:
        orders, stops, tails = _golomb_code(values)
    header = values.new_full((2,), len(values))
    header[1:].fill_(len(stops))
    return torch.cat([header, pad(orders, (0, -len(orders) % 8)).view(torch.int64), stops, tails])


def unpack(words: Tensor) -> Tensor:
    size, orders, stops, tails = _sections(words)
    if loops := compiled_loops(words, size):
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


def check_packed(words: Tensor) -> None:
    """Refuse words that `pack` cannot have written, so that `unpack` may trust them."""
    require(len(words) >= 5, "packed counts")
    size, stop_words = words[:2].tolist()
    require(0 < size <= 64 * stop_words, "packed counts")
    require(2 + -(-size // (8 * GROUP)) + stop_words < len(words), "packed counts")
    _, orders, stops, tails = _sections(words)
    extra_widths = _unary_values(stops)
    require(len(extra_widths) == size, "packed counts")
    widths = extra_widths + _per_value(orders, size)
    fits = int(widths.max()) <= _MAX_WIDTH and int(widths.sum()) // 64 + 1 == len(tails)
    require(fits, "packed counts")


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
