"""The language of one column, known only by the spellings that are common in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phsic_kernels.checks import positive_number
from phsic_torch.judging.translations.lexicon import KeyCounts
from phsic_torch.judging.translations.wording import Floats, Wording

_ROUNDS, _SUSPECTED = 3, 0.1
_RARE = 0.01  # spellings in less than this share of the texts are all about equally foreign
_NAME = 0.5  # what a capitalised word, which may be a name, says about the language
_FEW_WORDS = 3  # counted as usual in every text, so that a short one gives no extreme value
_FEW_TEXTS = 30  # among few texts, many usual spellings have not come up
_DEVIATIONS, _LEAST_FOREIGN = 3.5, 0.25
_QUARTILES_PER_DEVIATION = 1.349


@dataclass(frozen=True)
class Language:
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
            bags = (text.spelling_bags for text, _ in batches)
            each = (bag.items[flags[bag.rows]] for bag, flags in zip(bags, counted, strict=True))
            flags = np.concatenate(counted)
            language = cls(KeyCounts.of(each, least=2), _RARE * len(flags))
            totals, weights = np.concatenate([language._sums(*sides) for sides in batches], axis=1)
            usual = float((totals[flags].sum() + 1) / (weights[flags].sum() + 1))
            shortfalls = _shortfall(totals, weights, usual)
            low, high, most = np.quantile(shortfalls, [0.25, 0.75, 1 - _SUSPECTED])
            counted = np.split(
                shortfalls <= most, np.cumsum([len(c) for c in counted[:-1]], dtype=int)
            )
        limit = float(_DEVIATIONS * (high - low) / _QUARTILES_PER_DEVIATION)
        return replace(
            language, usual=usual, limit=max(limit, _LEAST_FOREIGN) + _FEW_TEXTS / len(flags)
        )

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
