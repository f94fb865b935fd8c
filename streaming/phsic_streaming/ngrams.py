"""Runs of words that occur together more than chance explains, found one length at a time.

A run of n words can be frequent only if its first and its last n - 1 words are. So each length
counts pairs of two overlapping runs of the length before, and most places soon drop out.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.keys import concatenate, join, select, sort_together, split, sum_by_key
from phsic_streaming.measures import PairCounts, npmi

# Runs of one length n: word ids (m, n), scores (m,) and counts (m,).
Runs = Iterator[tuple[Tensor, Tensor, Tensor]]


def scored_runs(batches: list[Tensor], is_connector: Tensor, min_count: int, longest: int) -> Runs:
    """The frequent runs that neither start nor end with a connector, shortest first.

    `batches` are int32 word ids, in which -1 ends a run. They are overwritten. A run is cut in
    two at each gap between words that are not connectors, and scores the least NPMI of its cuts.
    """
    counts = torch.zeros(len(is_connector) + 1, dtype=torch.int64, device=is_connector.device)
    for ids in batches:
        counts += torch.bincount(ids + 1, minlength=len(counts))
    counts = counts[1:]
    tokens = float(counts.sum())
    words = torch.arange(len(counts), device=counts.device)[:, None]
    # In column j: the count of a run's words up to j, and of those from j on.
    up_to = onwards = counts[:, None]
    for _ in range(longest - 1):
        keys, counts = _frequent_neighbours(batches, min_count)
        if not len(keys):
            return
        first, second = split(keys)
        words = torch.cat([words[first], words[second, -1:]], 1)
        up_to = torch.cat([up_to[first], counts[:, None]], 1)
        onwards = torch.cat([counts[:, None], onwards[second]], 1)
        content = ~is_connector[words]
        # Counts only fall as a run grows, so this gives the count up to the last content word.
        before = up_to.masked_fill(~content, 2**62).cummin(1).values[:, :-1]
        sides = counts[:, None].double(), before.double(), onwards[:, 1:].double()
        scores = npmi(PairCounts(*sides, tokens, counts)).masked_fill(~content[:, 1:], 1).amin(1)
        whole = content[:, 0] & content[:, -1]
        yield words[whole], scores[whole], counts[whole]


def _frequent_neighbours(batches: list[Tensor], min_count: int) -> tuple[Tensor, Tensor]:
    """Count the pairs of adjacent numbers, and put each frequent pair's number in their place."""
    distinct: list[Tensor] = []
    counted: list[tuple[Tensor, Tensor]] = []
    for numbers in batches:  # first each pair is numbered within its batch
        places = ((numbers[:-1] | numbers[1:]) >= 0).nonzero()[:, 0]
        first, second = (side.index_select(0, places).long() for side in (numbers, numbers[1:]))
        keys, places = sort_together(join(first, second), places)
        keys, local, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)  # type: ignore[no-untyped-call]
        numbers.fill_(0).index_copy_(0, places, local.int() + 1)
        distinct.append(keys)
        counted.append((keys, counts))
        if numbers is batches[-1] or sum(len(keys) for keys, _ in counted) > 4 * len(counted[0][0]):
            counted = [sum_by_key(*concatenate(counted))]
    frequent, counts = select(counted[0], counted[0][1] >= min_count)
    for numbers, keys in zip(batches, distinct, strict=True) if len(frequent) else ():
        found = torch.searchsorted(frequent, keys, out_int32=True).clamp_(max=len(frequent) - 1)
        found.masked_fill_(frequent.index_select(0, found) != keys, -1)
        numbers.copy_(pad(found, (1, 0), value=-1).index_select(0, numbers))
    return frequent, counts
