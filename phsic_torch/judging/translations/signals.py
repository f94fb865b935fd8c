"""The signals by which a translation is told from a pair that only looks like one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phsic_torch.judging.translations.languages import Language
from phsic_torch.judging.translations.lexicon import Lexicon, Origin
from phsic_torch.judging.translations.wording import Floats, Wording

Signals = dict[str, Floats]
Sides = tuple[Wording, Wording]

# Small counts added below the line of a ratio, so that a short text gives no extreme value.
_FEW_WORDS, _FEW_LETTERS, _FEW_MARKS = 3, 3, 2
_SAME_STEM = 0.8  # the strength of two words that begin alike
_CHANCE_SPELLING = 0.3  # the share of its spellings that any word finds in a sentence


@dataclass(frozen=True)
class Comparer:
    """A lexicon, and what is usual in the corpus that it was counted from."""

    lexicon: Lexicon
    usual_ratio: float  # the median log ratio of y's length to x's
    languages: tuple[Language, Language]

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
        unmatched = [
            np.log1p(a.numbers.sums(~a.numbers.within(b.numbers))) for a, b in [(x, y), (y, x)]
        ]
        gap, size = abs(_length_ratio(x, y) - self.usual_ratio), x.lengths + y.lengths + 1
        marks = x.marks.sizes + y.marks.sizes
        odd_marks = marks - 2 * x.marks.sums(x.marks.within(y.marks))
        return found | {
            "copy": np.minimum(_carried_share(x, y), _carried_share(y, x)) ** 4,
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


def _carried_share(text: Wording, other: Wording) -> Floats:
    """1 for a text with no words."""
    return 1 - text.stems.sums(~text.carried_to(other)) / np.maximum(text.stems.sizes, 1)
