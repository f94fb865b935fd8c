"""The signals by which a translation is told from a pair that only looks like one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phsic_kernels.checks import positive_number
from phsic_torch.judging.translations.lexicon import KeyCounts, Lexicon, Origin
from phsic_torch.judging.translations.wording import Floats, Wording

Signals = dict[str, Floats]
Sides = tuple[Wording, Wording]

# Small counts added below the line of a ratio, so that a short text gives no extreme value.
_FEW_WORDS, _FEW_LETTERS, _FEW_MARKS = 3, 3, 2
_SAME_STEM = 0.8  # the strength of two words that begin alike
_CHANCE_SPELLING = 0.3  # the share of its spellings that any word finds in a sentence

_ROUNDS, _SUSPECTED = 3, 0.1
_RARE = 0.01  # spellings in less than this share of the texts are all about equally foreign
_NAME = 0.5  # what a capitalised word, which may be a name, says about the language
_FEW_TEXTS = 30  # among few texts, many usual spellings have not come up
_DEVIATIONS, _LEAST_FOREIGN = 3.5, 0.25
_QUARTILES_PER_DEVIATION = 1.349


@dataclass(frozen=True)
class Comparer:
    """A lexicon, and what is usual in the corpus that it was counted from."""

    lexicon: Lexicon
    usual_ratio: float  # the median log ratio of y's length to x's
    languages: "tuple[Language, Language]"

    @classmethod
    def fit(cls, batches: Sequence[Origin]) -> "Comparer":
        ratios = np.concatenate([_length_ratio(*batch.sides) for batch in batches])
        x = Language.fit([(x, y) for (x, y), _ in batches])
        y = Language.fit([(y, x) for (x, y), _ in batches])
        return cls(Lexicon.fit(batches), float(np.median(ratios)), (x, y))

    def signals(self, sides: Sides, sources: Sequence[Origin]) -> Signals:
        """One value for each pair, under each name. The `sources` vouch for nothing."""
        x, y = sides
        found: Signals = {}
        for side, (counts, strengths) in enumerate(self.lexicon.partners(sides, sources)):
            own = self._coverage(sides, side, counts, strengths)
            found |= {f"{name}_{'xy'[side]}": values for name, values in own.items()}
            found |= self.foreignness(sides, side, side)
        unmatched = np.log1p([x.numbers_lacking(y), y.numbers_lacking(x)])
        gap, size = abs(_length_ratio(x, y) - self.usual_ratio), x.lengths + y.lengths + 1
        marks = x.marks.sizes + y.marks.sizes
        odd_marks = marks - 2 * x.marks.sums(x.marks.within(y.marks))
        return found | {
            "copy": copied_share(x, y) ** 4,
            "numbers_differ": np.minimum(*unmatched),
            "numbers_one_sided": abs(unmatched[0] - unmatched[1]),
            "numbers_shared": np.log1p(x.numbers.sums(x.numbers.within(y.numbers))),
            "length_gap": gap,
            "length_surprise": np.log1p(gap * np.sqrt(size)),  # long texts' ratios vary less
            "size": np.log(size),
            "marks_differ": odd_marks / (marks + _FEW_MARKS),
            "last_mark_differs": (x.last_marks != y.last_marks).astype(float),
        }

    def foreignness(self, sides: Sides, side: int, column: int) -> Signals:
        """Of one side, were it in this column. Squared, since a little is only an unusual topic."""
        foreignness = self.languages[column].foreignness(sides[side], sides[1 - side])
        return {f"foreign_{'xy'[column]}": foreignness**2}

    def _coverage(self, sides: Sides, side: int, counts: Any, strengths: Floats) -> Signals:
        text, other = sides[side], sides[1 - side]
        sums = text.stems.sums
        spelt = (text.spelt_in(other) - _CHANCE_SPELLING) / (1 - _CHANCE_SPELLING)
        found = np.maximum.reduce([strengths, spelt, _SAME_STEM * text.stems.within(other.stems)])
        idf = np.log((self.lexicon.size + 2) / (counts + 1))
        # A word counts against a pair only if it has a sure partner, and that is absent.
        expected = self.lexicon.strongest(side, text.stems.items) * (counts > 0)
        missed = (expected - found).clip(0)
        return {
            "coverage": sums(idf * found) / (sums(idf) + _FEW_WORDS),
            "found": np.log1p(sums(idf * found**2)),
            "missed_share": sums(missed * expected) / (sums(expected**2) + 0.1 * _FEW_WORDS),
            "missed": np.log1p(sums((2 * missed) ** 2)),
            "names_missed": np.log1p(sums(text.capitals * (1 - found) ** 2 / np.sqrt(1 + counts))),
        }

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {
            "lexicon": self.lexicon.to_state(),
            "languages": [one.to_state() for one in self.languages],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Comparer":
        x, y = map(Language.from_state, state["languages"])
        return cls(Lexicon.from_state(state["lexicon"]), float(state["usual_ratio"]), (x, y))


def _length_ratio(x: Wording, y: Wording) -> Floats:
    ratio: Floats = np.log((y.lengths + _FEW_LETTERS) / (x.lengths + _FEW_LETTERS))
    return ratio


def copied_share(x: Wording, y: Wording) -> Floats:
    """The lesser of the two sides' shares of words that the other has too. 1 with no words."""
    own = (a.stems.sums(~a.carried_to(b)) / a.stems.sizes.clip(1) for a, b in [(x, y), (y, x)])
    shares: Floats = 1 - np.maximum(*own)
    return shares


@dataclass(frozen=True)
class Language:
    """The language of one column, known only by the spellings that are common in it."""

    spellings: KeyCounts  # in how many texts each occurs
    rare: float  # a count
    usual: float = 1.0  # the mean familiarity of a word
    limit: float = 1.0  # the shortfall from that, as a share, at which a text is foreign

    @classmethod
    def fit(cls, batches: Sequence[tuple[Wording, Wording]]) -> "Language":
        """From the first side of each batch. The most foreign texts are left out in rounds, or a
        second language would make itself at home."""
        counted = [np.ones(text.stems.texts, bool) for text, _ in batches]
        for _ in range(_ROUNDS):
            bags = (text.bags(text.spellings) for text, _ in batches)
            each = (bag.items[flags[bag.rows]] for bag, flags in zip(bags, counted, strict=True))
            flags = np.concatenate(counted)
            language = cls(KeyCounts.of(each, least=2), _RARE * len(flags))
            totals, weights = np.concatenate([language._sums(*sides) for sides in batches], axis=1)
            usual = float((totals[flags].sum() + 1) / (weights[flags].sum() + 1))
            shortfalls = _shortfall(totals, weights, usual)
            low, high, most = np.quantile(shortfalls, [0.25, 0.75, 1 - _SUSPECTED])
            counted = np.split(shortfalls <= most, np.cumsum(list(map(len, counted)))[:-1])
        limit = max(float(_DEVIATIONS * (high - low) / _QUARTILES_PER_DEVIATION), _LEAST_FOREIGN)
        return replace(language, usual=usual, limit=limit + _FEW_TEXTS / len(flags))

    def foreignness(self, text: Wording, other: Wording) -> Floats:
        """From 0 for a usual text; above 1 it is of another language."""
        totals, weights = self._sums(text, other)
        shortfall: Floats = _shortfall(totals, weights, self.usual).clip(0)
        return shortfall / self.limit

    def _sums(self, text: Wording, other: Wording) -> Floats:
        """Words that the other side has too are names, and say nothing."""
        weights = ~text.carried_to(other) * np.where(text.capitals, _NAME, 1)
        others = (self.spellings.get(text.spellings) - 1).clip(0)
        familiarity = text.word_means(np.log1p(others / self.rare))
        return np.stack([text.stems.sums(weights * familiarity), text.stems.sums(weights)])

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"spellings": self.spellings.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Language":
        numbers = (positive_number(name, state[name]) for name in ("rare", "usual", "limit"))
        return cls(KeyCounts.from_state(state["spellings"]), *numbers)


def _shortfall(totals: Floats, weights: Floats, usual: float) -> Floats:
    return (weights - totals / usual) / (weights + _FEW_WORDS)
