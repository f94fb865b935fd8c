"""The k best y for every x, chosen from pairs that arrive in pieces."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from phsic_streaming.keys import STEP, chunk_size, count_keys, gathered, split

KeyScorer = Callable[[Tensor, Tensor], Tensor]


class Ranked(NamedTuple):
    keys: Tensor
    counts: Tensor
    scores: Tensor

    @classmethod
    def empty(cls, device: torch.device) -> "Ranked":
        nothing = torch.zeros(0, dtype=torch.int64, device=device)
        return cls(nothing, nothing, nothing.double())

    def at(self, places: Tensor | slice) -> "Ranked":
        return Ranked(self.keys[places], self.counts[places], self.scores[places])

    def followed_by(self, other: "Ranked") -> "Ranked":
        return Ranked(*(torch.cat(parts) for parts in zip(self, other, strict=True)))

    def best_first(self) -> "Ranked":
        """Equal scores keep the order in which their words first appeared."""
        order = self.keys.argsort()
        # Integers sort several times faster than floats, and these sort the same way.
        bits = (0.0 - self.scores[order]).view(torch.int64)
        return self.at(order[(bits ^ (bits >> 63 & 2**63 - 1)).argsort(stable=True)])


def best_per_word(
    pairs: Iterable[tuple[Tensor, Tensor]], score: KeyScorer, k: int, best: Ranked
) -> Ranked:
    """Extend the lists `best`, which are ordered by x and then by falling score, with new pairs."""
    for keys, counts in gathered(pairs, 4 * chunk_size(best.keys.device)):
        ranked = _contenders(best.followed_by(Ranked(keys, counts, score(keys, counts))), k)
        ranked = ranked.best_first()
        ranked = ranked.at((ranked.keys >> 32).argsort(stable=True))
        best = ranked.at(ranks(ranked.keys) < k)
    return best


def best_overall(
    pairs: Iterable[tuple[Tensor, Tensor]], score: KeyScorer, k: int, best: Ranked
) -> Ranked:
    for keys, counts in gathered(pairs, chunk_size(best.keys.device)):
        ranked = best.followed_by(Ranked(keys, counts, score(keys, counts)))
        if len(ranked.keys) > k > 0:
            ranked = ranked.at(ranked.scores >= ranked.scores.topk(k).values[-1])
        best = ranked.best_first().at(slice(k))
    return best


def ranks(keys: Tensor) -> Tensor:
    """The place of each pair in the list of its x, from 0."""
    sizes = torch.unique_consecutive(keys >> 32, return_counts=True)[1]
    starts: Tensor = (sizes.cumsum(0) - sizes).repeat_interleave(sizes, output_size=len(keys))
    return torch.arange(len(keys), device=keys.device) - starts


def last_scores(lists: Ranked, k: int, words: int) -> Tensor:
    """For each x, the score that a pair must reach to enter its list."""
    last = lists.at(ranks(lists.keys) == k - 1)
    return lists.scores.new_full((words,), -math.inf).index_copy_(0, last.keys >> 32, last.scores)


def _contenders(ranked: Ranked, k: int) -> Ranked:
    """Drop most losers without sorting.

    Deal each word's pairs into piles. At least k pairs reach the k-th best of the piles' maxima.
    """
    xs, ys = split(ranked.keys)
    words, piles = int(xs.max()) + 1, 1 << k.bit_length()
    if words * piles > 4 * len(xs):
        return ranked
    maxima = ranked.scores.new_full((words * piles,), -math.inf)
    maxima.scatter_reduce_(0, (ys & piles - 1).add_(xs, alpha=piles), ranked.scores, "amax")
    bars = maxima.view(words, piles).topk(k).values[:, -1]
    return ranked.at((ranked.scores >= bars.index_select(0, xs)).nonzero()[:, 0])


Lookup = Callable[[Tensor], Tensor]


class Candidates:
    """The buffered lists of Van Durme and Lall: up to `size` ordered pairs for each x.

    After each buffer every list is rebuilt from its members and the pairs in that buffer, all
    rescored. Offers that cannot make their list are dropped at once, to bound the memory.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.keys = torch.zeros(0, dtype=torch.int64, device=device)
        self._offers: list[Tensor] = []
        self._bars: Tensor | None = None

    def fork(self) -> "Candidates":
        """A copy, made between buffers."""
        fork = Candidates(self.size, self.keys.device)
        fork.keys = self.keys
        return fork

    def offer(
        self, keys: Tensor, counts: Tensor, words: int, lookup: Lookup, score: KeyScorer
    ) -> None:
        if self._bars is not None:
            keys = keys[score(keys, counts) >= self._bars.index_select(0, keys >> 32)]
        self._offers.append(keys)
        if sum(map(len, self._offers)) > max(len(self.keys), STEP):
            self._bars = last_scores(self.rebuild(lookup, score), self.size, words)

    def rebuild(self, lookup: Lookup, score: KeyScorer) -> Ranked:
        keys = count_keys(torch.cat([self.keys, *self._offers]))[0]
        lists = best_per_word([(keys, lookup(keys))], score, self.size, Ranked.empty(keys.device))
        self.keys, self._offers, self._bars = lists.keys, [], None
        return lists

    def hold(self, *more: Tensor) -> None:
        """Keep every offer, and these keys too, until a rebuild can choose among them."""
        self.keys = count_keys(torch.cat([self.keys, *self._offers, *more]))[0]
        self._offers, self._bars = [], None
