"""A batch of texts in any script, taken apart into stems, spellings, numbers and punctuation.

All of it is array work on code points. The hashes are part of the saved format.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

MOST_CHARACTERS, MOST_WORDS = 2000, 150  # of one text; its length counts all of it
_STEM, _UNSPACED_STEM = 4, 3
_STEP, _MIX = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
_SPACE, _MARK, _DIGIT, _SMALL, _CAPITAL, _UNSPACED, _IDEOGRAPH = range(1, 8)
_UNSPACED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR")
_MARKS_BY_NAME = {
    "QUOTATION": '"', "CORNER BRACKET": '"', "DOUBLE ANGLE": '"', "DASH": "-", "HYPHEN": "-",
    "FULL STOP": ".", "DANDA": ".", "COMMA": ",", "QUESTION": "?", "DECIMAL SEPARATOR": ".",
    "THOUSANDS SEPARATOR": ",",
}  # fmt: skip
_INSIDE_NUMBERS = [ord(mark) for mark in " ,.'"]


def hashed(values: Ints, salt: int = 0) -> Ints:
    """31 well-mixed bits of each value."""
    values = (values + salt) * _MIX
    return (((values ^ (values >> 32)) * _STEP) >> 32) & 0x7FFFFFFF


def found_at(keys: Ints, wanted: Ints) -> tuple[Ints, Flags]:
    """Where each of `wanted` stands among the sorted `keys`, and whether it is there at all."""
    if not len(keys):
        return np.zeros_like(wanted), np.zeros(len(wanted), bool)
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return places, keys[places] == wanted


def spans(starts: Ints, sizes: Ints) -> Ints:
    """The ranges from each start, of each size, end to end."""
    places: Ints = np.arange(sizes.sum()) + np.repeat(starts - sizes.cumsum() + sizes, sizes)
    return places


class HashSets(NamedTuple):
    """A set of hashes for each of some texts, as sorted keys: the row, then the hash."""

    keys: Ints
    texts: int

    @classmethod
    def of(cls, rows: Ints, items: Ints, texts: int) -> "HashSets":
        keys = np.sort(rows << 32 | items)
        return cls(keys[np.diff(keys, prepend=-1) != 0], texts)

    @property
    def rows(self) -> Ints:
        return self.keys >> 32

    @property
    def items(self) -> Ints:
        return self.keys & 0xFFFFFFFF

    @property
    def sizes(self) -> Ints:
        return np.bincount(self.rows, minlength=self.texts)

    def within(self, other: "HashSets") -> Flags:
        """For each item, whether the same row of `other` has it too."""
        return found_at(other.keys, self.keys)[1]

    def sums(self, values: Any) -> Floats:
        """For each text, the sum of its items' values."""
        return np.bincount(self.rows, values, self.texts).astype(float)


class Wording:
    """What the signals of a translation need to know about one side of a batch.

    A word is a run of letters, or one or two ideographs or Hangul syllables. In other scripts
    without spaces, such as Thai, it is any three letters in a row. Its stem is its first four
    letters, without case or accents.

    Attributes:
        stems: The distinct stems of each text. `capitals` and `words` have an entry for each.
        words: A hash of the whole word.
        spellings: For each letter of those words, a hash of it and its two neighbours.
        plain_spellings: The same without accents.
        owners: For each spelling, the place of its word among the stems.
        phrases: Each two words or marks in a row, with all numbers alike.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        count = len(texts)
        self.lengths = np.fromiter((len(text.strip()) for text in texts), np.int64, count)
        texts = [unicodedata.normalize("NFKC", text.strip()[:MOST_CHARACTERS]) for text in texts]
        joined = f" {' '.join(texts)}     ".encode("utf-32-le", "surrogatepass")
        kinds, lower, plain = _characters(np.frombuffer(joined, "<u4"))
        ends = np.cumsum([len(text) + 1 for text in texts], dtype=np.int64)
        rows = np.minimum(np.searchsorted(ends, np.arange(len(kinds))), count - 1)

        is_letter = kinds >= _SMALL
        script = np.where(kinds == _CAPITAL, _SMALL, kinds)
        goes_on = is_letter & (script == np.roll(script, 1)) & (kinds != _IDEOGRAPH)
        starts = np.flatnonzero(is_letter & (~goes_on | (kinds == _UNSPACED)))
        breaks = np.flatnonzero(~goes_on)
        sizes = breaks[np.searchsorted(breaks, starts, "right")] - starts
        sizes = np.where(kinds[starts] == _UNSPACED, np.minimum(sizes, _UNSPACED_STEM), sizes)
        twos = np.flatnonzero((kinds == _IDEOGRAPH) & (np.roll(kinds, -1) == _IDEOGRAPH))
        order = np.argsort(np.append(starts, twos), kind="stable")
        starts, sizes = np.append(starts, twos)[order], np.append(sizes, twos * 0 + 2)[order]
        stems = _span_hashes(plain, starts, np.minimum(sizes, _STEM))

        is_early = np.arange(len(starts)) - np.searchsorted(rows[starts], rows[starts]) < MOST_WORDS
        keys, firsts = np.unique((rows[starts] << 32 | stems)[is_early], return_index=True)
        at, size = starts[is_early][firsts], sizes[is_early][firsts]
        self.stems = HashSets(keys, count)
        self.capitals: Flags = kinds[at] == _CAPITAL
        self.words = _span_hashes(lower, at, size)
        self.owners = np.repeat(np.arange(len(at)), size)
        letters = spans(at, size)
        self.spellings, self.plain_spellings = (
            hashed(
                (codes[letters - 1] * goes_on[letters] << 42)
                + (codes[letters] << 21)
                + codes[letters + 1] * goes_on[letters + 1]
            )
            for codes in (lower, plain)
        )

        number_starts, numbers = _numbers(kinds, plain, rows)
        self.numbers = HashSets.of(rows[number_starts], numbers, count)
        marks = np.flatnonzero(kinds == _MARK)
        self.marks = _numbered(rows[marks], plain[marks], count)
        self.last_marks = np.where(kinds[ends - 1] == _MARK, plain[ends - 1], 0)

        # Every number is the token 1, and the end of a text is 2.
        tokens = np.zeros(len(kinds), np.int64)
        tokens[marks], tokens[number_starts] = plain[marks], 1
        tokens[starts], tokens[ends] = stems, 2
        tokens[(ends - 1)[self.last_marks > 0]] = 0  # a full stop is no sign of a template
        places = np.flatnonzero(tokens)
        chain = np.append(2, tokens[places])
        self.phrases = HashSets.of(rows[places], hashed(chain[:-1] << 31 | chain[1:]), count)

    def bags(self, spellings: Ints) -> HashSets:
        """The set of each text's `spellings` or `plain_spellings`."""
        return HashSets.of(self.stems.rows[self.owners], spellings, self.stems.texts)

    def numbers_lacking(self, other: "Wording") -> Floats:
        """For each text, how many of its numbers the same row of `other` lacks."""
        return self.numbers.sums(~self.numbers.within(other.numbers))

    def carried_to(self, other: "Wording") -> Flags:
        """For each word, whether the same row of `other` has the very same."""
        places, found = found_at(other.stems.keys, self.stems.keys)
        return found & (other.words[places] == self.words) if len(other.words) else found

    def spelt_in(self, other: "Wording") -> Floats:
        """For each word, the share of its spellings that the same row of `other` has."""
        own = self.stems.rows[self.owners] << 32 | self.plain_spellings
        return self.word_means(found_at(other.bags(other.plain_spellings).keys, own)[1])

    def word_means(self, values: Any) -> Floats:
        """For each word, the mean of its spellings' values."""
        count = len(self.words)
        return np.bincount(self.owners, values, count) / np.bincount(self.owners, minlength=count)


def _span_hashes(codes: Ints, starts: Ints, sizes: Ints) -> Ints:
    offsets = spans(np.zeros_like(starts), sizes)
    mixed = hashed(codes[np.repeat(starts, sizes) + offsets] + (offsets << 21))
    return hashed(np.add.reduceat(mixed, sizes.cumsum() - sizes))


def _numbers(kinds: Ints, plain: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Where each number starts, and a hash that is the same for 1,000 and 1000, or 06 and 6."""
    is_digit = kinds == _DIGIT
    places = np.flatnonzero(is_digit)
    after = [is_digit[places + step] for step in (1, 2, 3)]
    is_thousands = after[0] & after[1] & ~after[2] & np.isin(plain[places - 1], _INSIDE_NUMBERS)
    is_thousands &= is_digit[places - 2] & (rows[places - 2] == rows[places])
    begins = ~is_digit[places - 1] & ~is_thousands
    number, digits = begins.cumsum() - 1, plain[places] - ord("0")
    to_end = np.searchsorted(number, number, "right") - 1 - np.arange(len(number))
    values = np.zeros(begins.sum(), np.int64)
    np.add.at(values, number, digits * 10 ** (to_end % 18))
    return places[begins][values != 0], hashed(values[values != 0])  # 9.00 is 9


def _numbered(rows: Ints, marks: Ints, count: int) -> HashSets:
    """Sets in which a second comma is another item than the first."""
    keys = np.sort(rows << 32 | marks)
    repeats = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return HashSets.of(keys >> 32, hashed((keys & 0xFFFFFFFF) + (repeats << 21)), count)


# Filled as characters are met: the kind, the lower-case form, and that form without accents.
_table = np.zeros((0x110000, 3), np.int32)


def _characters(codes: NDArray[np.uint32]) -> tuple[Ints, Ints, Ints]:
    for code in np.unique(codes[_table[codes, 0] == 0]).tolist():
        _table[code] = _described(chr(code))
    kinds, lower, plain = np.ascontiguousarray(_table[codes].T, np.int64)
    return kinds, lower, plain


def _described(character: str) -> tuple[int, int, int]:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    lower = character.lower()[0]
    if category[0] in "ZC":
        kind, plain = _SPACE, " "
    elif category == "Nd":
        kind, plain = _DIGIT, str(unicodedata.digit(character))
    elif category[0] not in "LM":
        kind = _MARK
        plain = next((mark for part, mark in _MARKS_BY_NAME.items() if part in name), character)
    elif name.startswith(("CJK", "HIRAGANA", "HANGUL SYLLABLE")):
        kind, plain = _IDEOGRAPH, character
    else:
        cased = _CAPITAL if character.isupper() else _SMALL
        kind = _UNSPACED if name.startswith(_UNSPACED_SCRIPTS) else cased
        plain = unicodedata.normalize("NFD", lower)[0]
    return kind, ord(lower), ord(plain)
