"""Each word with the words that follow it closely, or that stand close on either side."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.builders import describe_pairing
from phsic_streaming.builders.base import BUFFER_PAIRS, TokenRecords
from phsic_streaming.keys import Chunk, count_keys, join, join_unordered, split
from phsic_streaming.saved_state import State

MAX_WINDOW = 10_000


@dataclass
class Windows(TokenRecords):
    window: int
    two_sided: bool

    @property
    def pairing(self) -> str:
        return describe_pairing(False, self.window, self.two_sided)

    @property
    def symmetric(self) -> bool:
        return self.two_sided

    def costs(self) -> Tensor:
        return self.lengths * self.window + 1

    def most_pairs(self) -> float:
        return 2.0 * self.window * len(self.ids)

    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        present = self.ids >= 0
        before = pad(present.cumsum(0), (1, 0))  # how many words stand before each place
        places = torch.arange(len(self.ids), device=self.ids.device)
        ends = self.lengths.cumsum(0)
        first = torch.maximum(places - self.window, self.per_token(ends - self.lengths))
        last = torch.minimum(places + (self.window + 1), self.per_token(ends))
        as_left = (before.index_select(0, last) - before[1:]) * present
        as_right = (before[:-1] - before.index_select(0, first)) * present
        if self.two_sided:
            as_left = as_right = as_left + as_right
        ids = self.ids.clamp(min=0)
        return (ids, as_left), (ids, as_right)

    def chunks(self) -> Iterator[Chunk]:
        window = min(self.window, int(self.lengths.max()) - 1)
        if window < 1:
            return
        # Blanks after each document keep every window inside its own.
        size = len(self.ids) + window * len(self)
        gaps = self.per_token(torch.arange(len(self), device=self.ids.device) * window)
        places = gaps.add_(torch.arange(len(self.ids), device=self.ids.device))
        spaced = self.ids.new_full((size,), -1).index_copy_(0, places, self.ids)
        step = 2 * BUFFER_PAIRS // window
        for start in range(0, size - window, step):
            span = min(step, size - window - start)
            xs = spaced[start : start + span]
            ys = spaced[start + 1 : start + span + window].unfold(0, span, 1)
            keys, counts = count_keys((join_unordered if self.two_sided else join)(xs, ys).ravel())
            if self.two_sided:  # two places of one word make two ordered pairs with one key
                counts = counts << torch.eq(*split(keys)).long()
            yield keys, counts

    def to_state(self) -> State:
        return super().to_state() | {"window": self.window, "two_sided": self.two_sided}
