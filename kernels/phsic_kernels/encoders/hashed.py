"""Word and character n-grams, hashed into a fixed width."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.checks import MAX_WIDTH, whole_number
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed
from phsic_kernels.subclasses import Given

_CHUNK_CHARACTERS = 2**17  # small enough for the working tensors to stay in the CPU's cache
_LONGEST_NGRAM = 16
# The constants and salts are part of the saved format.
_STEP, _MIX = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
_WORD, _CHARACTER, _SHAPE, _FIRST, _LAST, _LENGTH = (salt << 40 for salt in range(1, 7))


class _Run(NamedTuple):
    """The symbols of several texts end to end, each with the row of its text."""

    symbols: Tensor
    rows: Tensor

    def where(self, mask: Tensor) -> "_Run":
        kept = mask.nonzero()[:, 0]
        return _Run(self.symbols[kept], self.rows[kept])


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

    def _to_state(self) -> dict[str, Any]:
        lengths = {"words": list(self.words), "chars": list(self.chars)}
        return {"kind": self._kind, "width": self.width, **lengths, "style": self.style}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        return cls(state["width"], words=state["words"], chars=state["chars"], style=state["style"])

    def _encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        stripped = [text.strip() for text in composed(texts)]
        vectors = torch.zeros(len(texts), self.width, device=device)
        sizes = np.fromiter(map(len, stripped), dtype=np.int64, count=len(texts))
        usable = torch.from_numpy(sizes > 0).to(device)
        chunk_of_text = np.cumsum(sizes + self.width // 16) // _CHUNK_CHARACTERS
        starts = np.flatnonzero(np.diff(chunk_of_text, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(texts)], strict=False):
            chunk = vectors[start:stop]
            for hashes, rows in self._ngrams(stripped[start:stop], device):
                mixed = _mixed(hashes)
                columns = (((mixed >> 32) & 0x7FFFFFFF) * self.width) >> 31
                signs = (mixed >> 63).float() * 2 + 1
                chunk.view(-1).scatter_add_(0, rows * self.width + columns, signs)
            # Only presence counts: otherwise a text's commonest n-grams would outweigh the rest.
            chunk.sign_()
            lengths = chunk.norm(dim=1)
            usable[start:stop] &= lengths > 0
            chunk *= (usable[start:stop] / lengths.clamp(min=1))[:, None]
        return Encoded(vectors, usable)

    def _ngrams(self, texts: list[str], device: torch.device) -> Iterator[_Run]:
        padded = f" {'  '.join(texts)} ".encode("utf-32-le", "surrogatepass")
        lower, shape = (
            torch.from_numpy(table).to(device, torch.long)
            for table in lower_and_shape(np.frombuffer(padded, dtype="<u4"))
        )
        sizes = torch.tensor([len(text) + 2 for text in texts], device=device)
        rows = torch.repeat_interleave(sizes, output_size=len(lower))
        # Where ideographs count as words, runs of them are too rare to add anything but noise.
        is_word = shape == IDEOGRAPH
        letters = lower.masked_fill(is_word, SPACE) if self.words else lower
        for length in self.chars:
            yield _windows(_Run(letters, rows), length, _CHARACTER)
        if self.words or self.style:
            words = _words(lower, shape, rows)
            for length in self.words:
                yield _windows(words, length, _WORD)
            if self.style:
                yield from _style(words, _Run(shape, rows), sizes)


def _lengths(name: str, lengths: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(lengths, Sequence):
        raise TypeError(f"{name} must list n-gram lengths, such as (1, 2), got {lengths!r}")
    return tuple(sorted({whole_number(name, n, most=_LONGEST_NGRAM) for n in lengths}))


def _mixed(values: Tensor) -> Tensor:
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
    starts = begins.nonzero()[:, 0]
    word = begins.cumsum(0) - 1
    places = torch.arange(len(lower), device=lower.device) - starts[word]
    hashes = torch.zeros_like(starts).scatter_add_(0, word, _mixed(lower + (places << 21)))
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


# A character's shape is one of these, or the character itself if it is a sign or punctuation.
SPACE, DIGIT, UPPER, LOWER, IDEOGRAPH = map(ord, " 0Aa一")

# Filled as characters are met, since filling all 1.1 million takes most of a second.
_lower = np.zeros(0x110000, dtype=np.int32)
_shape = np.zeros(0x110000, dtype=np.int32)


def lower_and_shape(codes: NDArray[np.uint32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each code point, its lower-case form and its shape."""
    for code in np.unique(codes[_shape[codes] == 0]).tolist():
        character = chr(code)
        _lower[code] = SPACE if character.isspace() else ord(character.lower()[0])
        _shape[code] = _shape_of(character)
    return _lower[codes], _shape[codes]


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
