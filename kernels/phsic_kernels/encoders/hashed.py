"""Word and character n-grams, hashed into a fixed width."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import MAX_WIDTH, require_memory, whole_number
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed
from phsic_kernels.subclasses import Given

_CHUNK_CHARACTERS = 2**17  # small enough for the working tensors to stay in the CPU's cache
_OVERLAP = 2**13  # characters that the pieces of a long text share, far more than an n-gram spans
_LONGEST_NGRAM = 16
# The constants and salts are part of the saved format.
_STEP, _MIX = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
_WORD, _CHARACTER, _SHAPE, _FIRST, _LAST, _LENGTH = (salt << 40 for salt in range(1, 7))
# A character's shape is one of these, or the character itself if it is a sign or punctuation.
SPACE, DIGIT, UPPER, LOWER, IDEOGRAPH = map(ord, " 0Aa一")

# Filled as characters are met, since filling all 1.1 million takes most of a second.
_lower = np.zeros(0x110000, dtype=np.int32)
_shape = np.zeros(0x110000, dtype=np.int32)


class _Run(NamedTuple):
    """The symbols of several texts end to end, each with the row of its text."""

    symbols: Tensor
    rows: Tensor

    def where(self, mask: Tensor) -> "_Run":
        kept = mask.nonzero()[:, 0]
        return _Run(self.symbols.index_select(0, kept), self.rows.index_select(0, kept))


class HashedNgrams(Encoder):
    """Encodes a text of any script by its words and runs of characters, with no model to download.

    Each lower-cased n-gram is hashed to a column and a sign. A vector holds the signs of the
    columns' sums, scaled to length 1, and is the same in every process.

    Args:
        width: The number of columns, from 1 to 16,384. With more, fewer n-grams collide.
        words: The lengths of the word n-grams, each from 1 to 16, such as (1, 2). A Chinese
            character or a punctuation mark is a word.
        chars: The lengths of the character n-grams. Either this or `words` may be empty.
        style: Whether to add the first and last word, the length, and the pattern of capitals,
            digits and punctuation.

    Example:
        >>> from phsic_torch import HashedNgrams
        >>> cat, cats, other = HashedNgrams(512)(["The cat sat.", "The cats sit.", "Wie bitte?"])
        >>> cat.shape, bool(cat @ cats > cat @ other)
        (torch.Size([512]), True)
    """

    _kind = "hashed"

    # For a subclass that does not call `__init__`.
    width: int = 2048
    words: tuple[int, ...] = (1,)
    chars: tuple[int, ...] = (3,)
    style: bool = True

    def __init__(
        self,
        width: int = 2048,
        *,
        words: Sequence[int] = (1,),
        chars: Sequence[int] = (3,),
        style: bool = True,
    ) -> None:
        self.width = whole_number("width", width, most=MAX_WIDTH)
        self.words, self.chars = _lengths("words", words), _lengths("chars", chars)
        self.style = bool(style)
        if not (self.words or self.chars):
            raise ValueError("words and chars are both empty: give at least one n-gram length")

    def __repr__(self) -> str:
        settings = f"words={self.words}, chars={self.chars}, style={self.style}"
        return f"HashedNgrams({self.width}, {settings})"

    def encode(self, texts: list[str]) -> Tensor:
        """Hash the n-grams of each text into a vector of length 1.

        Args:
            texts: A list of texts.

        Returns:
            A float32 tensor on the CPU, one row a text, with zeros where nothing can be encoded.
        """
        return self._encode_as(HashedNgrams, texts)

    def to_state(self) -> dict[str, Any]:
        lengths = {"words": list(self.words), "chars": list(self.chars)}
        return {"kind": self._kind, "width": self.width, **lengths, "style": self.style}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        return cls(state["width"], words=state["words"], chars=state["chars"], style=state["style"])

    def encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        stripped = [text.strip() for text in composed(texts)]
        what = f"{len(texts):,} vectors of width {self.width:,}"
        require_memory(4 * len(texts) * self.width, device, what, "encode fewer texts at a time")
        vectors = torch.zeros(len(texts), self.width, dtype=torch.float32, device=device)
        sizes = np.fromiter(map(len, stripped), dtype=np.int64, count=len(texts))
        usable = torch.from_numpy(sizes > 0).to(device)
        chunk_of_text = np.cumsum(sizes + self.width // 16) // _CHUNK_CHARACTERS
        is_long = sizes > _CHUNK_CHARACTERS
        # A long text begins a chunk of itself, and must also end it.
        begins = (np.diff(chunk_of_text, prepend=-1) > 0) | np.roll(is_long, 1)
        starts = np.flatnonzero(begins).tolist()
        for start, stop in itertools.pairwise([*starts, len(texts)]):
            chunk, group = vectors[start:stop], stripped[start:stop]
            for part, sign in _pieces(group[0]) if is_long[start] else [(group, 1)]:
                for hashes, rows in self.ngrams(part, device, sizes[start:stop]):
                    mixed = mixed_bits(hashes)
                    columns = (((mixed >> 32) & 0x7FFFFFFF) * self.width) >> 31
                    signs = (mixed >> 63).float() * (2 * sign) + sign
                    # Sums of whole numbers, which are the same in whatever order a GPU adds them.
                    chunk.view(-1).scatter_add_(0, rows * self.width + columns, signs)
            # Only presence counts: otherwise a text's commonest n-grams would outweigh the rest.
            chunk.sign_()
            lengths = chunk.norm(dim=1)
            usable[start:stop] &= lengths > 0
            chunk *= (usable[start:stop] / lengths.clamp(min=1))[:, None]
        return Encoded(vectors, usable)

    def ngrams(
        self, texts: list[str], device: torch.device, whole_sizes: Any = None
    ) -> Iterator[_Run]:
        """Hash the n-grams of a few texts, one kind of n-gram after another.

        Args:
            texts: The texts, stripped and with their accents composed.
            device: Where to work.
            whole_sizes: If the texts are pieces, the lengths of those that they come from.

        Returns:
            For each kind, the hashes and the row of each one's text.
        """
        lower, shape = _symbols(f" {'  '.join(texts)} ", device)
        sizes = torch.tensor([len(text) + 2 for text in texts], dtype=torch.long, device=device)
        rows = torch.repeat_interleave(sizes, output_size=len(lower))
        # Where ideographs count as words, runs of them are too rare to add anything but noise.
        letters = lower.masked_fill(shape == IDEOGRAPH, SPACE) if self.words else lower
        yield from (_windows(_Run(letters, rows), length, _CHARACTER) for length in self.chars)
        if self.words or self.style:
            words = _words(lower, shape, rows)
            yield from (_windows(words, length, _WORD) for length in self.words)
        if self.style:
            sizes = sizes if whole_sizes is None else torch.from_numpy(whole_sizes + 2).to(device)
            yield from _style(words, _Run(shape, rows), sizes)


def _pieces(text: str) -> Iterator[tuple[list[str], int]]:
    """Overlapping pieces to add, and their overlaps to take away, so that cuts leave no trace."""
    for at in range(0, len(text) - _OVERLAP, _CHUNK_CHARACTERS):
        yield [text[at : at + _CHUNK_CHARACTERS + _OVERLAP]], 1
        if at:
            yield [text[at : at + _OVERLAP]], -1


def _symbols(text: str, device: torch.device) -> Iterator[Tensor]:
    """Each character's lower-case form, and then each one's shape."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4").astype(np.intp)
    for code in np.unique(codes[_shape[codes] == 0]).tolist():
        character = chr(code)
        _lower[code] = SPACE if character.isspace() else ord(character.lower()[0])
        _shape[code] = _shape_of(character)
    return (torch.from_numpy(table[codes]).to(device, torch.long) for table in (_lower, _shape))


def _lengths(name: str, lengths: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(lengths, Sequence):
        raise TypeError(f"{name} must list n-gram lengths, such as (1, 2), got {lengths!r}")
    return tuple(sorted({whole_number(name, n, most=_LONGEST_NGRAM) for n in lengths}))


def mixed_bits(values: Tensor) -> Tensor:
    values = values * _MIX
    return (values ^ ((values >> 32) & 0xFFFFFFFF)) * _STEP


def _changes(values: Tensor) -> Tensor:
    """Where a value differs from the one before it; true at the start."""
    changes = values != values.roll(1)
    changes[:1] = True
    return changes


def _windows(run: _Run, length: int, salt: int) -> _Run:
    """A hash of every `length` symbols in a row that lie within one text."""
    count = max(len(run.symbols) - length + 1, 0)
    hashes = run.symbols[:count] + (salt + length)
    for offset in range(1, length):
        hashes = hashes * _STEP + run.symbols[offset : offset + count]
    windows = _Run(hashes, run.rows[:count])
    return windows if length == 1 else windows.where(windows.rows == run.rows[length - 1 :])


def _words(lower: Tensor, shape: Tensor, rows: Tensor) -> _Run:
    joins = (shape == LOWER) | (shape == UPPER) | (shape == DIGIT)
    begins = ~(joins & joins.roll(1))
    starts, word = begins.nonzero()[:, 0], begins.cumsum(0) - 1
    places = torch.arange(len(lower), device=lower.device) - starts.index_select(0, word)
    hashes = torch.zeros_like(starts).scatter_add_(0, word, mixed_bits(lower + (places << 21)))
    return _Run(hashes, rows[starts]).where(shape[starts] != SPACE)


def _style(words: _Run, shapes: _Run, sizes: Tensor) -> Iterator[_Run]:
    firsts = _changes(words.rows)
    yield _windows(words.where(firsts), 1, _FIRST)
    yield _windows(words.where(firsts.roll(-1)), 1, _LAST)
    # "Oh, no!" has the pattern " Aa, a! ". Each end of a text gets a symbol of its own.
    ends = _changes(shapes.rows)
    pattern = _Run(shapes.symbols.masked_fill(ends | ends.roll(-1), 0), shapes.rows)
    pattern = pattern.where(_changes(pattern.symbols) | ends)
    yield _windows(pattern, 2, _SHAPE)
    yield _windows(pattern, 3, _SHAPE)
    # Half-octaves of length; three overlapping ones, so that near lengths are alike.
    half_octaves = torch.frexp(sizes.double().square()).exponent.long()
    rows = torch.arange(len(sizes), device=sizes.device)
    for step in range(3):
        yield _Run(half_octaves + (_LENGTH + step), rows)


def _shape_of(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or category == "Cc":
        return SPACE
    if category[0] == "N":
        return DIGIT
    if category == "Lo" and unicodedata.name(character, "").startswith(("CJK", "HIRAGANA")):
        return IDEOGRAPH
    if category[0] in "LM":
        return UPPER if character.isupper() else LOWER
    return ord(character)
