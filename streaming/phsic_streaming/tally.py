"""One count of one stream: records go in, and the counter, marginals and candidates keep up."""

from collections.abc import Iterator

import torch
from torch import Tensor

from phsic_streaming.audit import Audit
from phsic_streaming.buffer import Buffer
from phsic_streaming.builders.base import Records
from phsic_streaming.candidates import Candidates
from phsic_streaming.counters import COUNTERS
from phsic_streaming.counters.compact import CompactCounter
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.hashing import hash_pairs
from phsic_streaming.keys import (
    STEP,
    both_orders,
    gathered,
    join_unordered,
    select,
    split,
    sum_by_key,
)
from phsic_streaming.marginals import Marginals
from phsic_streaming.settings import Settings
from phsic_streaming.vocabulary import Vocabulary


class Tally:
    """While every record has been symmetric, the counter holds each unordered pair once."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.vocabulary = Vocabulary(settings.lowercase, settings.stop_words, settings.seed)
        self.marginals = Marginals(device)
        self.buffer = Buffer(settings.buffer)
        self.counter = COUNTERS[settings.counter](settings.memory, settings.seed, device)
        kept = settings.candidates_kept
        self.candidates = Candidates(kept, device) if kept else None
        self.audit = Audit(device) if kept else None  # a table needs none until it is pruned
        self.symmetric = False
        self.pairings: list[str] = []

    @property
    def has_exact_counts(self) -> bool:
        pruned = isinstance(self.counter, CompactCounter) and self.counter.prunings > 0
        return not (self.settings.is_sketch or pruned)

    def push(self, records: Records) -> None:
        """Take records in. Marginals follow at once, and pair counts when the buffer is full."""
        if not len(records):
            return
        self.adopt(records.symmetric, [records.pairing])
        self.marginals.make_room(len(self.vocabulary))
        if not self.buffer.accepts(records):
            self.flush()
        for part in self.buffer.fill(records):
            self.marginals.add(part)
            if self.buffer.full:
                self.flush()

    def flush(self) -> None:
        records = self.buffer.take()
        if records is None:
            return
        for chunk in records.chunks():
            unfolding = records.symmetric and not self.symmetric
            self.count(*(sum_by_key(*both_orders(*chunk)) if unfolding else chunk))
        self.rebuild_candidates()

    def check_adoption(self, symmetric: bool) -> None:
        if self.symmetric and not symmetric and self.settings.is_sketch:
            raise ValueError(
                f"this {self.settings.counter} sketch holds unordered pairs ({self.pairings[0]}) "
                "and cannot take ordered ones: count the ordered pairs first, or use the "
                "default counter"
            )

    def adopt(self, symmetric: bool, pairings: list[str]) -> None:
        """Make ready for pairs of this kind."""
        self.check_adoption(symmetric)
        if not self.pairings:
            self.symmetric = symmetric
        elif self.symmetric and not symmetric:
            self._unfold()
        self.pairings += [pairing for pairing in pairings if pairing not in self.pairings]

    def _unfold(self) -> None:
        self.flush()
        assert isinstance(self.counter, ExactCounter)
        unordered = ExactCounter(0, 0, self.device)
        unordered.runs, self.counter.runs, self.symmetric = self.counter.runs, [], False
        if self.audit is None and isinstance(self.counter, CompactCounter):
            self.audit = self.audit_of(unordered, symmetric=True)
        for chunk in gathered(unordered.chunks(), STEP):
            keys, counts = sum_by_key(*both_orders(*chunk))
            if self.audit:
                self.audit.notice(self._pair_hashes(keys, symmetric=False))
            self.store(keys, counts)

    def count(self, keys: Tensor, counts: Tensor) -> None:
        """Count distinct ascending keys, unordered ones if the tally is symmetric."""
        if self.audit:
            self._observe(self.audit, keys, counts, self.symmetric)
        self.store(keys, counts)
        if self.candidates:
            for part in torch.split(keys, STEP):
                seen = part, self.counter.get(self._addresses(part))
                ordered, estimates = both_orders(*seen) if self.symmetric else seen
                estimates = self.marginals.clamp(ordered, estimates)
                words = len(self.vocabulary)
                self.candidates.offer(ordered, estimates, words, self.joint, self._standing)

    def store(self, keys: Tensor, counts: Tensor) -> None:
        """Add to the counter alone, and keep it within its budget."""
        if self.settings.is_sketch:
            for at in range(0, len(keys), STEP):
                self.counter.add(self._addresses(keys[at : at + STEP]), counts[at : at + STEP])
            return
        self.counter.add(keys, counts)
        if isinstance(self.counter, CompactCounter) and self.counter.is_full():
            self.audit = self.audit or self.audit_of(self.counter, self.symmetric)
            self.counter.prune()

    def audit_of(self, table: ExactCounter, symmetric: bool) -> Audit:
        """The audit that a table would have had from the start, made while it is still exact."""
        audit = Audit(self.device)
        for chunk in table.chunks():
            self._observe(audit, *chunk, symmetric)
        return audit

    def _observe(self, audit: Audit, keys: Tensor, counts: Tensor, symmetric: bool) -> None:
        audit.add(keys, counts, self.vocabulary.hashes(self.device), symmetric)
        audit.notice(self._pair_hashes(keys, symmetric))

    def rebuild_candidates(self) -> None:
        if self.candidates:
            self.candidates.rebuild(self.joint, self._standing)

    def _standing(self, keys: Tensor, counts: Tensor) -> Tensor:
        # Pairs under the threshold fill spare places, since a merge may lift them over it.
        under = counts < self.settings.min_count
        return torch.where(under, -1e300 / (counts.double() + 1), self.score(keys, counts))

    def score(self, keys: Tensor, counts: Tensor) -> Tensor:
        return self.marginals.score(self.settings.measure, keys, counts)

    def joint(self, keys: Tensor) -> Tensor:
        """The count of each ordered pair."""
        stored = join_unordered(*split(keys)) if self.symmetric else keys
        parts = torch.split(stored, STEP) if self.settings.is_sketch else (stored,)
        counts = torch.cat([self.counter.get(self._addresses(part)) for part in parts])
        return self.marginals.clamp(keys, counts)

    def ordered_pairs(self, min_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The pairs that lists are made from: the candidates, or else all that the table holds."""
        if self.candidates:
            counts = self.joint(self.candidates.keys)
            yield select((self.candidates.keys, counts), counts >= min_count)
        else:
            yield from self.stored_pairs(min_count)

    def stored_pairs(self, min_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        assert isinstance(self.counter, ExactCounter)
        for chunk in self.counter.chunks():
            frequent = select(chunk, chunk[1] >= min_count)
            keys, counts = both_orders(*frequent) if self.symmetric else frequent
            yield keys, counts if self.has_exact_counts else self.marginals.clamp(keys, counts)

    def _addresses(self, keys: Tensor) -> Tensor:
        """Sketches go by the words' content, so that they merge across vocabularies."""
        return self._pair_hashes(keys, self.symmetric) if self.settings.is_sketch else keys

    def _pair_hashes(self, keys: Tensor, symmetric: bool) -> Tensor:
        hashes = self.vocabulary.hashes(self.device)
        xs, ys = (hashes.index_select(0, side) for side in split(keys))
        return hash_pairs(xs.maximum(ys), xs.minimum(ys)) if symmetric else hash_pairs(xs, ys)
