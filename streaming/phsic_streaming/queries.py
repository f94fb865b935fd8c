"""What is read from a tally whose buffer is empty."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_streaming.keys import count_keys, join, select, split
from phsic_streaming.rank_lists import Ranked, best_overall, best_per_word
from phsic_streaming.tally import Tally


class MutualInformation(NamedTuple):
    bits: float
    exact: bool


def word_lists(tally: Tally) -> Ranked:
    pairs = tally.ordered_pairs(tally.settings.min_count)
    return best_per_word(pairs, tally.score, tally.settings.top_k, Ranked.empty(tally.device))


def best_pairs(tally: Tally, k: int) -> Ranked:
    """Where order does not matter, a pair is given once, the earlier word first."""
    pairs = tally.ordered_pairs(tally.settings.min_count)
    if tally.symmetric and tally.settings.measure != "smoothed-pmi":
        if tally.candidates:  # a pair may be on the list of either word alone
            xs, ys = split(next(pairs)[0])
            keys = count_keys(join(xs.minimum(ys), xs.maximum(ys)))[0]
            pairs = iter([(keys, tally.joint(keys))])
        pairs = (select(chunk, torch.le(*split(chunk[0]))) for chunk in pairs)
    return best_overall(pairs, tally.score, k, Ranked.empty(tally.device))


def cue_list(tally: Tally, cues: list[int], k: int) -> Ranked:
    """The best y by PMI summed over the cues, as keys with an x of 0."""
    ys = torch.arange(len(tally.vocabulary), device=tally.device)
    sums, counts = torch.zeros_like(ys, dtype=torch.float64), torch.zeros_like(ys)
    for cue in cues:
        keys = join(torch.full_like(ys, cue), ys)
        joint = tally.joint(keys)
        enough = joint >= tally.settings.min_count
        sums += torch.where(enough, tally.marginals.score("pmi", keys, joint), 0)
        counts += joint * enough
    counts[ys.new_tensor(cues)] = 0
    return Ranked(ys, counts, sums).at(counts > 0).best_first().at(slice(k))


def mutual_information(tally: Tally) -> MutualInformation:
    total = tally.marginals.total
    if not total:
        return MutualInformation(0.0, exact=True)
    if tally.has_exact_counts:
        return MutualInformation(float(_row_bits(tally, tally.stored_pairs(1)).sum()) / total, True)
    assert tally.audit
    # A row's mean PMI falls steadily as its word gets more frequent. So read it, for every word,
    # off the audited words of like frequency.
    left = tally.marginals.left[: len(tally.vocabulary)].cpu().numpy()
    bits = _row_bits(tally, tally.audit.rows.chunks()).cpu().numpy()
    audited = tally.audit.sampled(tally.vocabulary.hashes(tally.device)).cpu().numpy() & (left > 0)
    if not audited.any():
        return MutualInformation(float("nan"), exact=False)
    others = left[~audited & (left > 0)]
    sizes, groups = np.unique(left[audited], return_inverse=True)
    means = np.bincount(groups, bits[audited]) / np.bincount(groups) / sizes
    guessed = others * np.interp(np.log(others), np.log(sizes), means)
    return MutualInformation(float(bits.sum() + guessed.sum()) / total, exact=False)


def _row_bits(tally: Tally, pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """For each x, the sum of c(x,y) PMI(x,y)."""
    bits = torch.zeros(len(tally.vocabulary), dtype=torch.float64, device=tally.device)
    for keys, counts in pairs:
        bits.index_add_(0, keys >> 32, counts * tally.marginals.score("pmi", keys, counts))
    return bits
