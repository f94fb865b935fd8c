"""The exact counts of single words, which the measures need."""

import copy

import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.keys import split
from phsic_streaming.records import Documents, Records, pieces_of
from phsic_streaming.saved_state import State, require, saved_vector

MAX_PAIRS = 2**60


class Marginals:
    """The exact c(x), c(y) and n, and each word's occurrences while only documents are counted.

    The tensors go by word id, and end in spare zeros.
    """

    def __init__(self, device: torch.device) -> None:
        self.left = torch.zeros(1, dtype=torch.int64, device=device)
        self.right = torch.zeros_like(self.left)
        self.occurrences: Tensor | None = torch.zeros_like(self.left)
        self._total: int | Tensor = 0  # it stays on the device until it is asked for
        self._promised = 0.0  # at least the total, and known without asking the device

    @property
    def total(self) -> int:
        self._total = int(self._total)
        return self._total

    def make_room(self, words: int) -> None:
        if words > len(self.left):
            spare = (0, (1 << words.bit_length()) - len(self.left))
            self.left, self.right = pad(self.left, spare), pad(self.right, spare)
            self.occurrences = None if self.occurrences is None else pad(self.occurrences, spare)

    def check_room_for(self, pairs: float) -> None:
        """Refuse to add this many pairs if that would overflow. Every addition asks first."""
        if self._promised + pairs > MAX_PAIRS / 2:
            if self.total + pairs > MAX_PAIRS:
                raise ValueError("the counts would sum past 2^60: scale the weights down")
            self._promised = self.total
        self._promised += pairs

    def add(self, records: Records, sign: int = 1) -> None:
        self.add_occurrences(records, sign)
        self.add_pairs(records, sign)

    def add_occurrences(self, records: Records, sign: int = 1) -> None:
        if not isinstance(records, Documents):
            self.occurrences = None
        elif self.occurrences is not None:
            for ids in torch.split(records.ids, records.backend.step):
                self.occurrences.scatter_add_(0, ids.clamp(min=0), (ids >= 0) * sign)

    def add_pairs(self, records: Records, sign: int = 1) -> None:
        for (xs, x_counts), (ys, y_counts) in (piece.marginals() for piece in pieces_of(records)):
            self.left.scatter_add_(0, xs, x_counts if sign > 0 else -x_counts)
            self.right.scatter_add_(0, ys, y_counts if sign > 0 else -y_counts)
            self._total = self._total + sign * x_counts.sum()

    def without(self, records: Records) -> "Marginals":
        """These marginals as they were before the records were added."""
        earlier = copy.deepcopy(self)
        earlier.add(records, sign=-1)
        return earlier

    def merge(self, other: "Marginals", new_ids: Tensor) -> None:
        self.occurrences = None if other.occurrences is None else self.occurrences
        for name, counts in self._known().items():
            counts.scatter_add_(0, new_ids, getattr(other, name)[: len(new_ids)].to(counts.device))
        self._total = self._total + other.total

    def of(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        xs, ys = split(keys)
        return self.left.index_select(0, xs), self.right.index_select(0, ys)

    def clamp(self, keys: Tensor, counts: Tensor) -> Tensor:
        """Bring estimated counts within what the marginals allow."""
        x, y = self.of(keys)
        return counts.clamp((x + y - self.total).clamp_(min=0), torch.minimum(x, y))

    def _known(self) -> dict[str, Tensor]:
        sides = {"left": self.left, "right": self.right}
        return sides if self.occurrences is None else sides | {"occurrences": self.occurrences}

    @property
    def nbytes(self) -> int:
        return sum(counts.nbytes for counts in self._known().values())

    def to_state(self, words: int) -> State:
        return {name: counts[:words] for name, counts in self._known().items()}

    def restore(self, state: State, words: int) -> None:
        def saved(name: str) -> Tensor:
            counts = saved_vector(state, name, self.left.device, size=words, within=(0, MAX_PAIRS))
            require(counts.double().sum() < 2 * MAX_PAIRS, "marginals")
            return pad(counts, (0, 1))

        self.left, self.right = saved("left"), saved("right")
        self.occurrences = saved("occurrences") if "occurrences" in state else None
        self._promised = self._total = int(self.left.sum())
        require(self.right.sum() == self._total, "marginals")
