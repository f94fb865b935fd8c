"""One count of one stream, with its merging and its saved state."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from phsic_streaming.audit import Audit
from phsic_streaming.backends import is_gpu, sized, uploaded
from phsic_streaming.buffer import Buffer
from phsic_streaming.counters import COUNTERS
from phsic_streaming.counters.base import Counter
from phsic_streaming.keys import (
    STEP,
    KeyChunk,
    both_orders,
    concatenate,
    gathered,
    hash_pairs,
    join,
    join_unordered,
    select,
    split,
    sum_by_key,
)
from phsic_streaming.lists import Candidates
from phsic_streaming.measures import (
    Marginals,
    MeasureError,
    UnsavedMeasure,
    measure_label,
    try_measure,
)
from phsic_streaming.pairing import GivenPairs, Records
from phsic_streaming.saved_state import State, require, saved_vector
from phsic_streaming.settings import CountSettings
from phsic_streaming.words import Vocabulary


class StreamCounts:
    """One count of one stream: records go in, and the counter, marginals and candidates keep up.

    While every record has been symmetric, the counter holds each unordered pair once.
    """

    def __init__(self, settings: CountSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.vocabulary = Vocabulary(
            settings.lowercase, settings.stop_words, settings.seed, settings.word_rules
        )
        self.marginals = Marginals(device)
        self.counter = COUNTERS[settings.counter](settings.memory, settings.seed, device)
        kept = settings.candidates_kept
        # Sketches and candidates depend on the size of a step, so theirs is the same everywhere.
        self.large_steps = is_gpu(device) and not kept
        self.buffer = Buffer(settings.buffer, self.large_steps)
        self.candidates = Candidates(kept, device) if kept else None
        self.audit = Audit(device) if kept else None  # a table needs none until it is pruned
        self.symmetric = False
        self.pairings: list[str] = []
        self.revision = 0  # goes up whenever the counter may change, which outdates a fork of it

    def push(self, records: Records) -> None:
        """Take records in. Marginals follow at once, and pair counts when the buffer is full."""
        if not len(records):
            return
        self.adopt(records.symmetric, [records.pairing])
        self.marginals.make_room(len(self.vocabulary))
        if self.buffer.full or not self.buffer.accepts(records):
            self.flush()
        for part in self.buffer.fill(records):
            for piece in part.pieces(self.large_steps):
                self.marginals.add(piece)
            if self.buffer.full:
                self.flush()

    def flush(self) -> None:
        records = self.buffer.take()
        if records is None:
            return
        self.revision += 1
        large = self.large_steps
        for chunk in (chunk for piece in records.pieces(large) for chunk in piece.chunks(large)):
            unfolding = records.symmetric and not self.symmetric
            self.count(*(sum_by_key(*both_orders(*chunk)) if unfolding else chunk))
        self.rebuild_candidates()

    def amend(self, half: Records, whole: Records) -> int:
        """Count `whole` in place of `half`, the part of it that was counted before.

        Returns how many of the half's pairs stay counted wrongly, as only an exact table without
        an audit can take pairs back.
        """
        self.flush()
        self.revision += 1
        self.marginals.make_room(len(self.vocabulary))
        old, new = (self._keys_of(records) for records in (half, whole))
        keys, places = torch.unique(torch.cat([old[0], new[0]]), return_inverse=True)
        change = torch.zeros_like(keys).index_add_(0, places, torch.cat([-old[1], new[1]]))
        gained, lost = select((keys, change), change > 0), select((keys, -change), change < 0)
        stuck = 0
        if self.audit:
            stuck = int(self._as_given(*lost).counts().sum())
        elif len(lost[0]):
            self.marginals.add(self._as_given(lost[0], -lost[1]))
            self._take_back(*lost)
        if len(gained[0]):
            self.marginals.add(self._as_given(*gained))
            self.count(*gained)
            self.rebuild_candidates()
        return stuck

    def _keys_of(self, records: Records) -> KeyChunk:
        """The records' pairs as the counter keys them. A key may come more than once."""
        nothing = self.marginals.left[:0]
        chunk = concatenate([(nothing, nothing), *records.chunks()])
        return both_orders(*chunk) if records.symmetric and not self.symmetric else chunk

    def _as_given(self, keys: Tensor, counts: Tensor) -> GivenPairs:
        return GivenPairs(*(both_orders(keys, counts) if self.symmetric else (keys, counts)))

    def _take_back(self, lost_keys: Tensor, lost_counts: Tensor) -> None:
        """Tables only add, so this writes the table again."""
        table, self.counter = self.counter, self.counter.emptied()
        for keys, counts in gathered(table.chunks(), STEP):
            at = torch.searchsorted(lost_keys, keys).clamp_(max=len(lost_keys) - 1)
            counts = counts - lost_counts[at] * (lost_keys[at] == keys)
            self.counter.add(*select((keys, counts), counts > 0))

    def check_adoption(self, symmetric: bool) -> None:
        if self.symmetric and not symmetric and not self.counter.keeps_keys:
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
        unordered, self.counter, self.symmetric = self.counter, self.counter.emptied(), False
        if self.audit is None and self.counter.bounded:  # it may be pruned on the way
            self.audit = self.audit_of(unordered, symmetric=True)
        for chunk in gathered(unordered.chunks(), sized(STEP, self.large_steps)):
            keys, counts = sum_by_key(*both_orders(*chunk))
            if self.audit:
                self.audit.notice(self._pair_hashes(keys, symmetric=False))
            self.store(keys, counts)

    def count(self, keys: Tensor, counts: Tensor) -> None:
        """Count distinct ascending keys, unordered ones if the count is symmetric."""
        if self.audit:
            self._observe(self.audit, keys, counts, self.symmetric)
        self.store(keys, counts)
        if self.candidates:
            for part in torch.split(keys, STEP):
                seen = part, self.counter.get(self._addresses(part))
                ordered, estimates = both_orders(*seen) if self.symmetric else seen
                estimates = self.marginals.clamp(ordered, estimates)
                words = len(self.vocabulary)
                try:
                    self.candidates.offer(ordered, estimates, words, self.joint, self._standing)
                except MeasureError:  # no count may be lost to it; reading the lists reports it
                    self.candidates.hold(ordered)

    def store(self, keys: Tensor, counts: Tensor) -> None:
        """Add to the counter alone, and keep it within its budget."""
        if not self.counter.keeps_keys:
            for at in range(0, len(keys), STEP):
                self.counter.add(self._addresses(keys[at : at + STEP]), counts[at : at + STEP])
            return
        self.counter.add(keys, counts)
        if self.counter.is_full():
            self.prune()

    def prune(self) -> None:
        self.audit = self.audit or self.audit_of(self.counter, self.symmetric)
        self.counter.prune(self.marginals.of)

    def audit_of(self, table: Counter, symmetric: bool) -> Audit:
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
            try:
                self.candidates.rebuild(self.joint, self._standing)
            except MeasureError:
                self.candidates.hold()

    def check_can_grow(self) -> None:
        """Candidates are chosen by the measure, and would pile up without it."""
        if self.candidates and isinstance(self.settings.measure, UnsavedMeasure):
            raise self.settings.measure.error()

    def relist(self, **changes: Any) -> None:
        """Change settings of the lists, unless the candidates were chosen by them."""
        old, new = self.settings, replace(self.settings, **changes)
        if "measure" in changes:
            try_measure(new.measure, self.device)
        handed_back = isinstance(old.measure, UnsavedMeasure) and callable(new.measure)
        same_measure = handed_back or old.measure == new.measure
        same_cut = (old.candidates_kept, old.min_count) == (new.candidates_kept, new.min_count)
        if self.candidates and not (same_measure and same_cut):
            raise ValueError(
                f"this counter kept only {old.candidates_kept} candidates a word, chosen by "
                f"{measure_label(old.measure)} with min_count {old.min_count}: count again with "
                "the new settings, or use the default counter, which can be listed in any way"
            )
        self.settings = new

    def _standing(self, keys: Tensor, counts: Tensor) -> Tensor:
        # Pairs under the threshold fill spare places, since a merge may lift them over it.
        under = counts < self.settings.min_count
        return torch.where(under, -1e300 / (counts.double() + 1), self.score(keys, counts))

    def score(self, keys: Tensor, counts: Tensor) -> Tensor:
        return self.marginals.score(self.settings.measure, keys, counts)

    def joint(self, keys: Tensor) -> Tensor:
        """The count of each ordered pair."""
        stored = join_unordered(*split(keys)) if self.symmetric else keys
        parts = (stored,) if self.counter.keeps_keys else torch.split(stored, STEP)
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
        for chunk in self.counter.chunks():
            frequent = select(chunk, chunk[1] >= min_count)
            keys, counts = both_orders(*frequent) if self.symmetric else frequent
            yield keys, counts if self.counter.is_exact else self.marginals.clamp(keys, counts)

    def _addresses(self, keys: Tensor) -> Tensor:
        """Sketches go by the words' content, so that they merge across vocabularies."""
        return keys if self.counter.keeps_keys else self._pair_hashes(keys, self.symmetric)

    def _pair_hashes(self, keys: Tensor, symmetric: bool) -> Tensor:
        hashes = self.vocabulary.hashes(self.device)
        xs, ys = (hashes.index_select(0, side) for side in split(keys))
        return hash_pairs(xs.maximum(ys), xs.minimum(ys)) if symmetric else hash_pairs(xs, ys)

    def check_mergeable(self, other: Self) -> None:
        self.check_can_grow()
        mine, theirs = dict(vars(self.settings)), dict(vars(other.settings))
        if self.pairings and other.pairings:
            mine["pairing"], theirs["pairing"] = (
                " and ".join(sorted(t.pairings)) for t in (self, other)
            )
        harmless = {"buffer", "word_rules"} | (set() if self.counter.bounded else {"memory"})
        if not self.settings.candidates_kept:  # then no setting of the lists has shaped the counts
            harmless |= {"top_k", "min_count", "measure"}
        differing = [name for name in mine if mine[name] != theirs[name] and name not in harmless]
        if differing:
            other.check_can_grow()
            for shown in (mine, theirs):
                shown["measure"] = measure_label(shown["measure"])
            differences = (
                name if name == "stop_words" else f"{name} ({mine[name]} against {theirs[name]})"
                for name in differing
            )
            raise ValueError(f"cannot merge counters that differ in {', '.join(differences)}")
        self.counter.check_mergeable()
        self.marginals.check_room_for(other.marginals.total)

    def merge(self, other: Self) -> None:
        """Add `other`, another object, whose vocabulary may differ. Both buffers end empty."""
        self.check_mergeable(other)
        if not other.pairings:
            return
        self.flush()
        other.flush()
        self.revision += 1
        self.adopt(other.symmetric, other.pairings)
        # Newer rules would respell some of the older words, which then could not be found.
        if other.settings.word_rules < self.settings.word_rules:
            self.settings = replace(self.settings, word_rules=other.settings.word_rules)
            self.vocabulary.follow(other.settings.word_rules)
        new_ids = uploaded(self.vocabulary.merge(other.vocabulary), self.device)
        self.marginals.make_room(len(self.vocabulary))
        self.marginals.merge(other.marginals, new_ids)

        def renumber(keys: Tensor, symmetric: bool) -> Tensor:
            xs, ys = (new_ids.index_select(0, side) for side in split(keys.to(self.device)))
            return join_unordered(xs, ys) if symmetric else join(xs, ys)

        def recount(keys: Tensor, counts: Tensor) -> None:
            # Where the other side had no audit its table is exact, and is audited as it comes in.
            add = self.store if other.audit else self.count
            add(*sum_by_key(renumber(keys, self.symmetric), counts.to(self.device)))

        if other.audit:
            if self.audit is None:
                self.audit = self.audit_of(self.counter, self.symmetric)
            self.audit.merge(other.audit, new_ids, self.vocabulary.hashes(self.device))
        self.counter.merge(other.counter, recount)
        if self.candidates and other.candidates:
            keys = renumber(other.candidates.keys, symmetric=False)
            self.candidates.keys = torch.cat([self.candidates.keys, keys])
            self.rebuild_candidates()

    def to_state(self) -> State:
        """The buffer is saved uncounted, so that a resumed count goes on as an unbroken one."""
        return {
            "settings": self.settings.to_state(),
            "symmetric": self.symmetric,
            "pairings": list(self.pairings),
            "vocabulary": self.vocabulary.to_state(),
            "marginals": self.marginals.to_state(len(self.vocabulary)),
            "buffer": self.buffer.to_state(),
            "counter": self.counter.to_state(),
            "candidates": self.candidates.keys if self.candidates else None,
            "audit": self.audit.to_state() if self.audit else None,
        }

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        settings = CountSettings.from_state(state["settings"])
        COUNTERS[settings.counter].check_saved_size(state["counter"], settings.memory)
        stream = cls(settings, device)
        stream.symmetric, stream.pairings = bool(state["symmetric"]), list(state["pairings"])
        require(all(isinstance(pairing, str) for pairing in stream.pairings), "pairings")
        stream.vocabulary.restore(state["vocabulary"])
        words = len(stream.vocabulary)
        require(stream.pairings or not stream.symmetric, "pairings")
        stream.marginals.restore(state["marginals"], words)
        stream.buffer.restore(state["buffer"], words, device)
        require(
            all(part.symmetric or not stream.symmetric for part in stream.buffer.parts), "buffer"
        )
        stream.counter.restore(state["counter"])
        if stream.candidates:
            stream.candidates.keys = saved_vector(state, "candidates", device, within=(0, 2**62))
            stream._check_keys([stream.candidates.keys])
        if state["audit"] is not None or stream.candidates or not stream.counter.is_exact:
            require(state["audit"] is not None, "audit")
            stream.audit = Audit(device)
            stream.audit.restore(state["audit"])
            stream._check_keys((keys for keys, _ in stream.audit.rows.chunks()))
        if stream.counter.keeps_keys:
            stream._check_keys((keys for keys, _ in stream.counter.chunks()))
        return stream

    def _check_keys(self, pieces: Iterable[Tensor]) -> None:
        for keys in pieces:
            require(all((side < len(self.vocabulary)).all() for side in split(keys)), "word ids")
            require(all((counts > 0).all() for counts in self.marginals.of(keys)), "marginals")
