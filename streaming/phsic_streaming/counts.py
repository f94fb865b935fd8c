"""One count of one stream, with its merging and its saved state."""

import operator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.checks import warn
from phsic_streaming import measures
from phsic_streaming.audit import Audit
from phsic_streaming.backends import BUFFER_PAIRS, STEP, Backend
from phsic_streaming.counters import COUNTERS
from phsic_streaming.counters.blocks import Chunks
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.keys import both_orders, concatenate, gathered, join, select, split, sum_by_key
from phsic_streaming.lists import Candidates
from phsic_streaming.marginals import Marginals
from phsic_streaming.pairing import Pairing
from phsic_streaming.records import Buffer, GivenPairs, Records, pieces_of
from phsic_streaming.saved_state import State, require, saved_vector
from phsic_streaming.settings import CountSettings, format_size
from phsic_streaming.word_rules import RULES, SEGMENTING_HINT, UNSPACED_SCRIPT, Tokenizer
from phsic_streaming.words import Vocabulary


class StreamCounts:
    """One count of one stream: records go in, and the counter, marginals and candidates keep up.

    While every record has been symmetric, the counter holds each unordered pair once.
    """

    def __init__(self, settings: CountSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        treatment = settings.lowercase, settings.stop_words, settings.seed, settings.word_rules
        self.vocabulary, self.marginals = Vocabulary(*treatment), Marginals(device)
        self.counter = COUNTERS[settings.counter](settings.memory, settings.seed, device)
        self.backend = self.table.backend if self.counter.keeps_keys else Backend(device)
        self._step = 2**62 if self.counter.keeps_keys else STEP  # the keys that it takes at once
        if kept := settings.candidates_kept:
            # The size of a step decides which updates see each other, so it is the CPU's.
            self.backend.step, self.backend.buffer_pairs = STEP, BUFFER_PAIRS
        self.buffer = Buffer(settings.buffer, self.backend)
        self.candidates = Candidates(kept, device) if kept else None
        self.audit = Audit(self.vocabulary, self.backend) if kept else None  # or once it is pruned
        self.symmetric = False
        self.pairings: list[Pairing] = []
        self.revision = 0  # goes up whenever the counter may change, which outdates a fork of it

    @property
    def table(self) -> ExactCounter:
        if not isinstance(self.counter, ExactCounter):
            name = self.counter.name
            raise ValueError(f"a {name} sketch does not keep its pairs: use the default counter")
        return self.counter

    @property
    def tokenizer(self) -> Tokenizer:
        return RULES[self.settings.word_rules].tokenizers[self.settings.tokenizer]

    def word_totals(self) -> Tensor:
        """c(x) + c(y) of each word."""
        return (self.marginals.left + self.marginals.right)[: len(self.vocabulary)]

    def id_of(self, word: Any) -> int:
        """The id of a word as a user spells it, or -1."""
        if isinstance(word, bool) or not (isinstance(word, str) or hasattr(word, "__index__")):
            raise ValueError(f"a word must be a string or a whole number, got {word!r:.60}")
        number = self.vocabulary.find(word if isinstance(word, str) else operator.index(word))
        if number >= 0 or not isinstance(word, str):
            return number
        pieces = self.tokenizer.cut(word) if UNSPACED_SCRIPT.search(word) else []
        if len(pieces) > 1 and min(map(self.vocabulary.find, pieces)) >= 0:
            warn(f"{word!r} was counted as {' + '.join(pieces)}, since {SEGMENTING_HINT}")
        return self.vocabulary.find(self.tokenizer.cleaned(word))

    def push(self, records: Records) -> None:
        """Take records in. Marginals follow at once, and pair counts when the buffer is full."""
        if not len(records):
            return
        self._adopt(records.pairing.symmetric, [records.pairing])
        self.marginals.make_room(len(self.vocabulary))
        if self.buffer.full or any(p.pairing != records.pairing for p in self.buffer.parts[:1]):
            self.flush()
        for part in self.buffer.fill(records):
            self.marginals.add(part)
            if self.buffer.full:
                self.flush()

    def flush(self) -> None:
        if records := self.buffer.take():
            self.revision += 1
            for chunk in self.keyed(records):
                self.count(*chunk)
            self._rebuild_candidates()

    def keyed(self, records: Records) -> Chunks:
        """The records' pairs as the counter keys them. A key may come in several chunks."""
        unfolding = records.pairing.symmetric and not self.symmetric
        for chunk in (chunk for piece in pieces_of(records) for chunk in piece.chunks()):
            yield sum_by_key(*both_orders(*chunk)) if unfolding else chunk

    def amend(self, half: Records, whole: Records) -> int:
        """Count `whole` in place of `half`, the part of it that was counted before.

        Returns how many of the half's pairs stay counted wrongly, as only an exact table without
        an audit can take pairs back.
        """
        self.flush()
        self.revision += 1
        self.marginals.make_room(len(self.vocabulary))
        self.marginals.add_occurrences(half, sign=-1)
        self.marginals.add_occurrences(whole)
        nothing = self.marginals.left[:0]
        old = [(keys, -counts) for keys, counts in self.keyed(half)]
        keys, counts = concatenate([(nothing, nothing), *old, *self.keyed(whole)])
        keys, places = torch.unique(keys, return_inverse=True)
        change = torch.zeros_like(keys).index_add_(0, places, counts)
        gained, lost = select((keys, change), change > 0), select((keys, -change), change < 0)
        stuck = int(self._ordered(*lost)[1].sum()) if self.audit else 0
        if len(lost[0]) and not stuck:  # tables only add, so this writes the table again
            self.marginals.add_pairs(GivenPairs(*self._ordered(*lost)), sign=-1)
            table, self.counter = self.table, self.table.emptied()
            for keys, counts in gathered(table.chunks(), STEP):
                at = torch.searchsorted(lost[0], keys).clamp_(max=len(lost[0]) - 1)
                counts = counts - lost[1][at] * (lost[0][at] == keys)
                self.counter.add(*select((keys, counts), counts > 0))
        self.marginals.add_pairs(GivenPairs(*self._ordered(*gained)))
        self.count(*gained)
        self._rebuild_candidates()
        return stuck

    def _ordered(self, keys: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        return both_orders(keys, counts) if self.symmetric else (keys, counts)

    def check_adoption(self, symmetric: bool) -> None:
        if self.symmetric and not symmetric and not self.counter.keeps_keys:
            raise ValueError(
                f"this sketch holds unordered pairs ({self.pairings[0]}) and cannot take ordered "
                "ones: count the ordered pairs first, or use the default counter"
            )

    def _adopt(self, symmetric: bool, pairings: list[Pairing]) -> None:
        """Make ready for pairs of this kind."""
        self.check_adoption(symmetric)
        if not self.pairings:
            self.symmetric, self.revision = symmetric, self.revision + 1
        elif self.symmetric and not symmetric:
            self._unfold()
            self.revision += 1
        self.pairings += [pairing for pairing in pairings if pairing not in self.pairings]

    def _unfold(self) -> None:
        self.flush()
        if self.counter.bounded:  # it may be pruned on the way
            self._audited()
        unordered, self.counter, self.symmetric = self.table, self.table.emptied(), False
        for chunk in gathered(unordered.chunks(), self.backend.step):
            keys, counts = sum_by_key(*both_orders(*chunk))
            if self.audit:
                self.audit.notice(self.vocabulary.pair_hashes(keys, unordered=False))
            self.store(keys, counts)

    def count(self, keys: Tensor, counts: Tensor) -> None:
        """Count distinct ascending keys, unordered ones if the count is symmetric."""
        if self.audit:
            self.audit.observe(keys, counts, self.symmetric)
        self.store(keys, counts)
        if self.candidates:
            for part in torch.split(keys, STEP):
                seen, read = self._ordered(part, self.counter.get(self._addresses(part)))
                if self.candidates.offer(seen, self.marginals.clamp(seen, read), self._standing):
                    self.candidates.rebuild(self.joint, self._standing, len(self.vocabulary))

    def store(self, keys: Tensor, counts: Tensor) -> None:
        """Add to the counter alone, and keep it within its budget."""
        for at in range(0, len(keys), step := self._step):
            self.counter.add(self._addresses(keys[at : at + step]), counts[at : at + step])
        if self.counter.is_full():
            self.prune()

    def prune(self) -> None:
        self._audited()
        self.counter.prune(self.marginals.of)

    def _audited(self) -> Audit:
        """The audit. A table without one is still exact, and gets the one it would have had."""
        if self.audit is None:
            audit = Audit(self.vocabulary, self.backend)
            for chunk in self.table.chunks():
                audit.observe(*chunk, self.symmetric)
            self.audit = audit
        return self.audit

    def _rebuild_candidates(self) -> None:
        if self.candidates:
            self.candidates.rebuild(self.joint, self._standing)

    def check_can_grow(self) -> None:
        """Candidates are chosen by the measure, and would pile up without it."""
        if self.candidates:
            measures.check_at_hand(self.settings.measure)

    def relist(self, **changes: Any) -> None:
        """Change settings of the lists, unless the candidates were chosen by them."""
        old, new = self.settings, replace(self.settings, **changes)
        if "measure" in changes:
            measures.try_measure(new.measure, self.device)
        handed_back = isinstance(old.measure, measures.UnsavedMeasure) and callable(new.measure)
        same_measure = handed_back or old.measure == new.measure
        same_cut = (old.candidates_kept, old.min_count) == (new.candidates_kept, new.min_count)
        if self.candidates and not (same_measure and same_cut):
            raise ValueError(
                f"this counter kept only {old.candidates_kept} candidates a word, chosen by "
                f"{self.summary()['measure']} with min_count {old.min_count}: count again with "
                "the new settings, or use the default counter, which can be listed in any way"
            )
        self.settings = new

    def _standing(self, keys: Tensor, counts: Tensor) -> Tensor:
        # Pairs under the threshold fill spare places, since a merge may lift them over it.
        under = counts < self.settings.min_count
        return torch.where(under, -1e300 / (counts.double() + 1), self.score(keys, counts))

    def score(self, keys: Tensor, counts: Tensor, measure: Any = None) -> Tensor:
        """By this measure, or else by that of the lists."""
        measure, sides = self.settings.measure if measure is None else measure, self.marginals
        by_word = sides.occurrences if measure == "log-dice" else None  # as lexicographers have it
        x, y = sides.of(keys) if by_word is None else (by_word[ids] for ids in split(keys))
        given = counts.double(), x.double(), y.double(), float(sides.total), sides.right
        return measures.apply_measure(measure, measures.PairCounts(*given))

    def joint(self, keys: Tensor) -> Tensor:
        """The count of each ordered pair."""
        stored = join(*split(keys), unordered=True) if self.symmetric else keys
        parts = torch.split(stored, self._step)
        counts = torch.cat([self.counter.get(self._addresses(part)) for part in parts])
        return self.marginals.clamp(keys, counts)

    def listed_pairs(self) -> Chunks:
        """The pairs that lists are made from: the candidates, or else all that the table holds."""
        measures.check_at_hand(self.settings.measure)
        if not self.candidates:
            return self.stored_pairs(self.settings.min_count)
        counts = self.joint(self.candidates.keys)
        return iter([select((self.candidates.keys, counts), counts >= self.settings.min_count)])

    def stored_pairs(self, min_count: int) -> Chunks:
        for chunk in self.table.chunks():
            keys, counts = self._ordered(*select(chunk, chunk[1] >= min_count))
            yield keys, counts if self.counter.is_exact else self.marginals.clamp(keys, counts)

    def _addresses(self, keys: Tensor) -> Tensor:
        """Sketches go by the words' content, so that they merge across vocabularies."""
        is_table = self.counter.keeps_keys
        return keys if is_table else self.vocabulary.pair_hashes(keys, self.symmetric)

    def check_mergeable(self, other: Self) -> None:
        self.check_can_grow()
        mine, theirs = dict(vars(self.settings)), dict(vars(other.settings))
        harmless = {"buffer", "word_rules"} | (set() if self.counter.bounded else {"memory"})
        if not self.candidates:  # then no setting of the lists has shaped the counts
            harmless |= {"top_k", "min_count", "measure"}
        differing = [name for name in mine if mine[name] != theirs[name] and name not in harmless]
        if self.pairings and other.pairings and set(self.pairings) != set(other.pairings):
            differing.append("pairing")
        if differing:
            other.check_can_grow()
            mine, theirs = self.summary(), other.summary()
            shown = (f"{n} ({mine[n]} against {theirs[n]})" if n in mine else n for n in differing)
            raise ValueError(f"cannot merge counters that differ in {', '.join(shown)}")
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
        if self.pairings and self.settings.word_rules != other.settings.word_rules:
            warn(
                "one of these counts was started under older word rules, which the merged "
                "count keeps. Words such as C++, #tea and 10:30 were counted differently "
                "in the two; count the older one's text again to make them agree"
            )
        self._adopt(other.symmetric, other.pairings)
        # Newer rules would respell some of the older words, which then could not be found.
        if other.settings.word_rules < self.settings.word_rules:
            self.settings = replace(self.settings, word_rules=other.settings.word_rules)
            self.vocabulary.follow(other.settings.word_rules)
        new_ids = self.backend.upload(self.vocabulary.merge(other.vocabulary))
        self.marginals.make_room(len(self.vocabulary))
        self.marginals.merge(other.marginals, new_ids)

        def renumber(keys: Tensor, symmetric: bool = False) -> Tensor:
            xs, ys = (new_ids.index_select(0, side) for side in split(keys.to(self.device)))
            return join(xs, ys, unordered=symmetric)

        def recount(keys: Tensor, counts: Tensor) -> None:
            # Where the other side had no audit its table is exact, and is audited as it comes in.
            add = self.store if other.audit else self.count
            add(*sum_by_key(renumber(keys, self.symmetric), counts.to(self.device)))

        if other.audit:
            self._audited().merge(other.audit, renumber)
        self.counter.merge(other.counter, recount)
        if self.candidates and other.candidates:
            kept = self.candidates.keys, renumber(other.candidates.keys)
            self.candidates.keys = torch.cat(kept)
            self._rebuild_candidates()

    def summary(self) -> dict[str, str | int | float]:
        settings = self.settings
        return {
            "pairs": self.marginals.total,
            "words": len(self.vocabulary),
            "pairing": ", ".join(map(str, self.pairings)) or "none yet",
            "counter": settings.counter,
            "memory": format_size(settings.memory) if self.counter.bounded else "unbounded",
            "measure": measures.measure_label(settings.measure),
            "top_k": settings.top_k,
            "min_count": settings.min_count,
            "tokenizer": settings.tokenizer + ", lower-cased" * settings.lowercase,
            "stop_words": len(list(settings.stop_words)),
            "seed": settings.seed,
        }

    def to_state(self) -> State:
        """The buffer is saved uncounted, so that a resumed count goes on as an unbroken one."""
        waiting = self.buffer.contents()
        return {
            "settings": self.settings.to_state(),
            "symmetric": self.symmetric,
            "pairings": [dict(vars(pairing)) for pairing in self.pairings],
            "vocabulary": self.vocabulary.to_state(),
            "marginals": self.marginals.to_state(len(self.vocabulary)),
            "buffer": waiting.to_state() if waiting else None,
            "counter": self.counter.to_state(),
            "candidates": self.candidates.keys if self.candidates else None,
            "audit": self.audit.to_state() if self.audit else None,
        }

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        settings = CountSettings.from_state(state["settings"])
        # A sketch takes its memory at once, so it may claim no more than the file holds.
        is_table = COUNTERS[settings.counter].keeps_keys
        require(is_table or settings.memory < state["counter"]["cells"].nbytes + 16, "cells")
        stream = cls(settings, device)
        stream.symmetric = bool(state["symmetric"])
        stream.pairings = list(map(Pairing.from_state, state["pairings"]))
        stream.vocabulary.restore(state["vocabulary"])
        stream.marginals.restore(state["marginals"], len(stream.vocabulary))
        if state["buffer"] is not None:
            stream.buffer.restore(state["buffer"], len(stream.vocabulary))
            earlier = stream.marginals.without(stream.buffer.parts[0])
            require(earlier.left.min() >= 0 and earlier.right.min() >= 0, "buffer")
        used = stream.pairings + [part.pairing for part in stream.buffer.parts]
        require(not stream.symmetric or {p.symmetric for p in used} == {True}, "pairings")
        stream.counter.restore(state["counter"])
        if stream.candidates:
            stream.candidates.keys = saved_vector(state, "candidates", device, within=(0, 2**62))
            stream._check_keys(stream.candidates.keys)
        tables = [stream.table] if is_table else []
        if state["audit"] is not None or stream.candidates or not stream.counter.is_exact:
            stream.audit = Audit(stream.vocabulary, stream.backend)
            stream.audit.restore(state["audit"])
            tables.append(stream.audit.rows)
        for keys, _ in (chunk for table in tables for chunk in table.chunks()):
            stream._check_keys(keys)
        return stream

    def _check_keys(self, keys: Tensor) -> None:
        require(all((side < len(self.vocabulary)).all() for side in split(keys)), "word ids")
        require(all((counts > 0).all() for counts in self.marginals.of(keys)), "marginals")
