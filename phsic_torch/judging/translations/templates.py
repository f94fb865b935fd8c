"""Near-copies: pairs that share their wording nearly whole, as those from one template do."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.translations.lexicon import KeyCounts
from phsic_torch.judging.translations.wording import Ints, Wording, hashed

_BANDS, _AGREEING_BANDS = 48, 2
_FEWEST_VARIANTS, _SAMPLE, _BATCH = 6, 50_000, 2048
_STEP = 0x2545F4914F6CDD1D


def bands_of(x: Wording, y: Wording) -> Ints:
    """MinHash: two pairs agree in a band if it draws the same two phrases from each side."""
    bands = np.tile(np.arange(_BANDS), (x.phrases.texts, 1))
    for phrases in (x.phrases, y.phrases):
        items, rows, starts = phrases.items, phrases.rows, phrases.sizes.cumsum() - phrases.sizes
        for band in range(_BANDS):
            lots = hashed(items, band << 32)
            first = np.minimum.reduceat(lots, starts)
            second = np.minimum.reduceat(np.where(lots == first[rows], 2**31, lots), starts)
            bands[:, band] = (bands[:, band] * _STEP + first) * _STEP + second
    return bands & (2**63 - 1)


def common_bands(batches: Iterable[Ints]) -> KeyCounts:
    """The bands in which several of some distinct pairs agree."""
    return KeyCounts.of((bands.ravel() for bands in batches), _FEWEST_VARIANTS)


def families(bands: Ints, common: KeyCounts) -> Ints:
    """A key that the pairs of a template share, as do those that differ only in their numbers."""
    counts = common.get(bands.ravel()).reshape(bands.shape)
    commonest = bands[np.arange(len(bands)), counts.argmax(axis=1)]
    keys: Ints = np.where((counts > 0).sum(axis=1) >= _AGREEING_BANDS, commonest, bands.sum(axis=1))
    return keys


def near_fingerprints(passes: Passes) -> Ints:
    """Each pair's family, where the templates are those of a sample."""

    def bands(shard: Shard) -> Iterator[Ints]:
        batches: Any = shard.batches(_BATCH)
        return (bands_of(Wording(xs.values), Wording(ys.values)) for _, xs, ys in batches)

    xs, ys = passes.sample(_SAMPLE, 0)[1]
    distinct = np.unique(ys.fingerprints(xs.fingerprints()), return_index=True)[1]
    common = common_bands(bands(Shard(as_pairs(xs[distinct], ys[distinct]))))
    found = passes.each("comparing", lambda shard: [families(b, common) for b in bands(shard)])
    return np.concatenate(list(chain(*found)))
