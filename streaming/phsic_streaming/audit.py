"""A small exact sample of the stream, by which approximate counts and lists are judged."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from phsic_streaming.backends import Backend
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.keys import both_orders, count_keys, select, split, sum_by_key
from phsic_streaming.saved_state import State, saved_int, saved_vector
from phsic_streaming.words import Vocabulary

AUDIT_BYTES = 2**20
_KEPT_HASHES = 4096
_MAX_HALVINGS = 40


class Audit:
    """The whole rows of a random share of the words x, and a count of distinct pairs.

    A word's hash decides whether it is in the sample, so shards agree. The share is halved
    whenever the rows outgrow `AUDIT_BYTES`. Nothing here is used to make the lists.
    """

    def __init__(self, vocabulary: Vocabulary, backend: Backend) -> None:
        self.rows = ExactCounter(0, 0, backend.device, backend)
        self.vocabulary, self.halvings = vocabulary, 0
        self._least_hashes = torch.zeros(0, dtype=torch.int64, device=backend.device)

    def fork(self) -> "Audit":
        fork = copy.copy(self)
        fork.rows = self.rows.fork()
        return fork

    def is_sampled(self, ids: Tensor) -> Tensor:
        hashes = self.vocabulary.hashes(ids.device).index_select(0, ids)
        return hashes & (1 << self.halvings) - 1 == 0

    def observe(self, keys: Tensor, counts: Tensor, symmetric: bool) -> None:
        self.notice(self.vocabulary.pair_hashes(keys, symmetric))
        if symmetric:  # only the pairs that hold a sampled word are worth turning round
            xs, ys = map(self.is_sampled, split(keys))
            keys, counts = both_orders(*select((keys, counts), xs | ys))
        self._add_rows(keys, counts)

    def _add_rows(self, keys: Tensor, counts: Tensor) -> None:
        self.rows.add(*sum_by_key(*select((keys, counts), self.is_sampled(keys >> 32))))
        if self.rows.nbytes > AUDIT_BYTES:
            self.rows.merge_runs()
            while self.rows.nbytes > 0.75 * AUDIT_BYTES and self.halvings < _MAX_HALVINGS:
                self._thin(self.halvings + 1)

    def _thin(self, halvings: int) -> None:
        if halvings > self.halvings:
            self.halvings = halvings
            self.rows.retain(lambda keys, _: self.is_sampled(keys >> 32))

    def notice(self, pair_hashes: Tensor) -> None:
        hashes = pair_hashes & 2**62 - 1
        if len(self._least_hashes) == _KEPT_HASHES:
            hashes = hashes[hashes < self._least_hashes[-1]]
        least = count_keys(torch.cat([self._least_hashes, hashes]))[0]
        self._least_hashes = least[:_KEPT_HASHES].clone()

    def distinct_pairs(self) -> int:
        """Estimated from the k-th least hash, to about 1.6%."""
        if len(self._least_hashes) < _KEPT_HASHES:
            return len(self._least_hashes)
        return (_KEPT_HASHES - 1) * 2**62 // max(int(self._least_hashes[-1]), 1)

    def merge(self, other: "Audit", renumber: Callable[[Tensor], Tensor]) -> None:
        self._thin(other.halvings)
        self.notice(other._least_hashes.to(self.rows.device))
        for keys, counts in other.rows.chunks():
            self._add_rows(renumber(keys), counts.to(self.rows.device))

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self._least_hashes.nbytes

    def to_state(self) -> State:
        rows = self.rows.to_state()
        return {"rows": rows, "halvings": self.halvings, "least_hashes": self._least_hashes}

    def restore(self, state: State) -> None:
        self.rows.restore(state["rows"])
        self.halvings = saved_int(state, "halvings", 0, _MAX_HALVINGS)
        self.notice(saved_vector(state, "least_hashes", self.rows.device))
