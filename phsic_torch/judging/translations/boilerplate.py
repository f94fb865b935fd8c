"""Boilerplate: pairs that recur with a few words or numbers changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phsic_torch.judging.translations.lexicon import KeyCounts
from phsic_torch.judging.translations.wording import Flags, Ints, Wording, hashed

_BANDS, _AGREEING_BANDS = 48, 2
_FEWEST_VARIANTS, _VARIANTS_PER_PAIR = 6, 0.001
_STEP = 0x2545F4914F6CDD1D


class Templates(NamedTuple):
    """The wordings that many distinct pairs share nearly whole, found by MinHash."""

    common: KeyCounts

    @classmethod
    def fit(cls, batches: Sequence[tuple[Wording, Wording]]) -> "Templates":
        bands = np.concatenate([_bands(*sides) for sides in batches])
        least = max(_FEWEST_VARIANTS, round(_VARIANTS_PER_PAIR * len(bands)))
        templates = cls(KeyCounts.of([bands.ravel()], least))
        # Where most pairs follow templates, those are what the corpus is for.
        return (
            templates
            if templates._match(bands).mean() <= 0.5
            else cls(KeyCounts.of([bands[:0, 0]]))
        )

    def match(self, x: Wording, y: Wording) -> Flags:
        return self._match(_bands(x, y))

    def _match(self, bands: Ints) -> Flags:
        is_common = self.common.get(bands.ravel()).reshape(bands.shape) > 0
        matches: Flags = is_common.sum(axis=1) >= _AGREEING_BANDS
        return matches


def _bands(x: Wording, y: Wording) -> Ints:
    """Two pairs agree in a band if it draws the same two phrases from each of their sides."""
    bands = np.tile(np.arange(_BANDS), (x.phrases.texts, 1))
    for phrases in (x.phrases, y.phrases):
        items, rows, starts = phrases.items, phrases.rows, phrases.sizes.cumsum() - phrases.sizes
        for band in range(_BANDS):
            lots = hashed(items, band << 32)
            first = np.minimum.reduceat(lots, starts)
            second = np.minimum.reduceat(np.where(lots == first[rows], 2**31, lots), starts)
            bands[:, band] = (bands[:, band] * _STEP + first) * _STEP + second
    return bands & (2**63 - 1)
