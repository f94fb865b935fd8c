"""The buffered lists of Van Durme and Lall, for counters that cannot list their pairs."""

from collections.abc import Callable

import torch
from torch import Tensor

from phsic_streaming.keys import STEP, count_keys
from phsic_streaming.rank_lists import Ranked, Scorer, best_per_word, last_scores

Lookup = Callable[[Tensor], Tensor]


class Candidates:
    """Up to `size` ordered pairs for each x.

    After each buffer every list is rebuilt from its members and the pairs in that buffer, all
    rescored. Offers that cannot make their list are dropped at once, to bound the memory.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.keys = torch.zeros(0, dtype=torch.int64, device=device)
        self._offers: list[Tensor] = []
        self._bars: Tensor | None = None

    def offer(
        self, keys: Tensor, counts: Tensor, words: int, lookup: Lookup, score: Scorer
    ) -> None:
        if self._bars is not None:
            keys = keys[score(keys, counts) >= self._bars.index_select(0, keys >> 32)]
        self._offers.append(keys)
        if sum(map(len, self._offers)) > max(len(self.keys), STEP):
            self._bars = last_scores(self.rebuild(lookup, score), self.size, words)

    def rebuild(self, lookup: Lookup, score: Scorer) -> Ranked:
        keys = count_keys(torch.cat([self.keys, *self._offers]))[0]
        lists = best_per_word([(keys, lookup(keys))], score, self.size, Ranked.empty(keys.device))
        self.keys, self._offers, self._bars = lists.keys, [], None
        return lists
