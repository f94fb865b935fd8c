"""The k best y for every x, chosen from pairs that arrive in pieces."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from phsic_kernels.devices import is_cpu
from phsic_streaming.backends import STEP
from phsic_streaming.keys import KeyChunk, count_keys, gathered, split
from phsic_streaming.measures import MeasureError

Pairs = Iterable[KeyChunk]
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

    def best_first(self) -> "Ranked":
        """Equal scores keep the order in which their words first appeared."""
        order = self.keys.argsort()
        # Integers sort several times faster than floats, and these sort the same way.
        bits = (0.0 - self.scores[order]).view(torch.int64)
        return self.at(order[(bits ^ (bits >> 63 & 2**63 - 1)).argsort(stable=True)])


def _with_pairs(best: Ranked, keys: Tensor, counts: Tensor, score: KeyScorer) -> Ranked:
    return Ranked(*map(torch.cat, zip(best, (keys, counts, score(keys, counts)), strict=True)))


def _step(device: torch.device) -> int:
    """Keys per step of listing: a cache's worth on a CPU, enough to fill a GPU."""
    return 2**18 if is_cpu(device) else 2**23


def best_per_word(pairs: Pairs, score: KeyScorer, k: int, device: torch.device) -> Ranked:
    """The lists, ordered by x and then by falling score."""
    best = Ranked.empty(device)
    for keys, counts in gathered(pairs, 4 * _step(device)):
        ranked = _contenders(_with_pairs(best, keys, counts, score), k).best_first()
        ranked = ranked.at((ranked.keys >> 32).argsort(stable=True))
        best = ranked.at(ranks(ranked.keys) < k)
    return best


def best_overall(pairs: Pairs, score: KeyScorer, k: int, device: torch.device) -> Ranked:
    best = Ranked.empty(device)
    for keys, counts in gathered(pairs, _step(device)):
        best = _with_pairs(best, keys, counts, score)
        if len(best.keys) > k > 0:
            best = best.at(best.scores >= best.scores.topk(k).values[-1])
        best = best.best_first().at(slice(k))
    return best


def ranks(keys: Tensor) -> Tensor:
    """The place of each pair in the list of its x, from 0."""
    sizes = torch.unique_consecutive(keys >> 32, return_counts=True)[1]
    starts: Tensor = (sizes.cumsum(0) - sizes).repeat_interleave(sizes, output_size=len(keys))
    return torch.arange(len(keys), device=keys.device) - starts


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


class Candidates:
    """The buffered lists of Van Durme and Lall: up to `size` ordered pairs for each x.

    After each buffer every list is rebuilt from its members and the pairs in that buffer, all
    rescored. Offers that cannot make their list are dropped at once, to bound the memory.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.keys = torch.zeros(0, dtype=torch.int64, device=device)
        self._offers: tuple[Tensor, ...] = ()
        self._bars: Tensor | None = None  # for each x, the score that enters its list

    def offer(self, keys: Tensor, counts: Tensor, score: KeyScorer) -> bool:
        """Take these pairs into account, and tell whether so many wait that a rebuild is due."""
        if self._bars is not None:
            with suppress(MeasureError):
                keys = keys[score(keys, counts) >= self._bars.index_select(0, keys >> 32)]
        self._offers += (keys,)
        return sum(map(len, self._offers)) > max(len(self.keys), STEP)

    def rebuild(self, joint: Callable[[Tensor], Tensor], score: KeyScorer, words: int = 0) -> None:
        """Choose among members and offers. In mid-buffer, `words` is the vocabulary's size."""
        keys = count_keys(torch.cat([self.keys, *self._offers]))[0]
        self.keys, self._offers, self._bars = keys, (), None
        # If a user's measure fails, all are kept until it works. Reading the lists reports it.
        with suppress(MeasureError):
            lists = best_per_word([(keys, joint(keys))], score, self.size, keys.device)
            self.keys = lists.keys
            if words:
                last = lists.at(ranks(lists.keys) == self.size - 1)
                self._bars = last.scores.new_full((words,), -math.inf)
                self._bars.index_copy_(0, last.keys >> 32, last.scores)
