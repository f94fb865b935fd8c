"""The exact counts c(x), c(y) and n, and what follows from them for a pair."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.builders.base import Records
from phsic_streaming.keys import split
from phsic_streaming.measures import MEASURES, Counts
from phsic_streaming.saved_state import State, require, saved_vector

MAX_PAIRS = 2**60


class Marginals:
    """`left` and `right` are indexed by word id, and end in spare zeros."""

    def __init__(self, device: torch.device) -> None:
        self.left = torch.zeros(1, dtype=torch.int64, device=device)
        self.right = torch.zeros_like(self.left)
        self.total = 0

    def make_room(self, words: int) -> None:
        if words > len(self.left):
            spare = (0, (1 << words.bit_length()) - len(self.left))
            self.left, self.right = pad(self.left, spare), pad(self.right, spare)

    def check_room_for(self, pairs: float) -> None:
        if self.total + pairs > MAX_PAIRS:
            raise ValueError("the counts would sum past 2^60: scale the weights down")

    def add(self, records: Records) -> None:
        (xs, x_counts), (ys, y_counts) = records.marginals()
        self.left.scatter_add_(0, xs, x_counts)
        self.right.scatter_add_(0, ys, y_counts)
        self.total += int(x_counts.sum())

    def merge(self, other: "Marginals", new_ids: Tensor) -> None:
        self.left.scatter_add_(0, new_ids, other.left[: len(new_ids)].to(new_ids.device))
        self.right.scatter_add_(0, new_ids, other.right[: len(new_ids)].to(new_ids.device))
        self.total += other.total

    def of(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        xs, ys = split(keys)
        return self.left.index_select(0, xs), self.right.index_select(0, ys)

    def clamp(self, keys: Tensor, counts: Tensor) -> Tensor:
        """Bring estimated counts within what the marginals allow."""
        x, y = self.of(keys)
        return counts.clamp((x + y - self.total).clamp_(min=0), torch.minimum(x, y))

    def score(self, measure: str, keys: Tensor, counts: Tensor) -> Tensor:
        x, y = self.of(keys)
        cells = counts.double(), x.double(), y.double()
        return MEASURES[measure](Counts(*cells, float(self.total), self.right))

    def to_state(self, words: int) -> State:
        return {"left": self.left[:words], "right": self.right[:words]}

    def restore(self, state: State, words: int) -> None:
        left, right = (
            saved_vector(state, side, self.left.device, size=words, within=(0, MAX_PAIRS))
            for side in ("left", "right")
        )
        require(max(left.double().sum(), right.double().sum()) < 2 * MAX_PAIRS, "marginals")
        require(left.sum() == right.sum(), "marginals")
        self.left, self.right, self.total = pad(left, (0, 1)), pad(right, (0, 1)), int(left.sum())
