"""What a parallel corpus teaches about its two languages: which words go with which."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from phsic_torch.judging.translations.wording import (
    Flags,
    Floats,
    HashSets,
    Ints,
    Wording,
    found_at,
    spans,
)

_CELLS = 2**19  # pairs of words at a time
_WEAKEST = 0.04  # partners less strong than this are forgotten
_DOUBT = 2  # added to two words' counts, so that one meeting does not make them sure partners


class KeyCounts(NamedTuple):
    """How often each of some sorted keys was seen."""

    keys: Ints
    counts: Ints

    @classmethod
    def of(cls, batches: Iterable[Ints], least: int = 1) -> "KeyCounts":
        keys, counts = np.unique(np.concatenate(list(batches)), return_counts=True)
        return cls(keys[counts >= least], counts[counts >= least])

    def get(self, wanted: Ints) -> Ints:
        places, found = found_at(self.keys, wanted)
        return self.counts[places] * found if len(self.keys) else places

    def to_state(self) -> dict[str, Any]:
        return {"keys": torch.from_numpy(self.keys), "counts": torch.from_numpy(self.counts).int()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "KeyCounts":
        keys, counts = (state[name].long().numpy() for name in cls._fields)
        if keys.ndim != 1 or keys.shape != counts.shape or (keys[1:] <= keys[:-1]).any():
            raise ValueError("a table of counts is out of order")
        return cls(keys, counts)


class Origin(NamedTuple):
    """For each row, a pair that it was made from, and whether the lexicon counted that pair."""

    sides: tuple[Wording, Wording]
    counted: Flags


@dataclass(frozen=True)
class Lexicon:
    """Counts over `size` distinct pairs. Every answer leaves out the given sources' own counts."""

    size: int
    stems: tuple[KeyCounts, KeyCounts]  # in how many pairs each occurs, in x and in y
    meetings: KeyCounts  # of a stem of x and a stem of y in one pair

    @classmethod
    def fit(cls, batches: Sequence[Origin]) -> "Lexicon":
        seen_x, seen_y, meetings = [], [], []
        for (a, b), counted in batches:
            rows = counted[a.stems.rows]
            seen_x.append(a.stems.items[rows])
            seen_y.append(b.stems.items[counted[b.stems.rows]])
            meetings += [keys[rows[at]] for at, _, keys in _cells(a.stems, b.stems)]
        x, y, met = KeyCounts.of(seen_x), KeyCounts.of(seen_y), KeyCounts.of(meetings, least=2)
        del meetings  # up to 130 MB
        whole = cls(sum(int(batch.counted.sum()) for batch in batches), (x, y), met)
        strong = whole._strengths() >= _WEAKEST
        return cls(whole.size, (x, y), KeyCounts(met.keys[strong], met.counts[strong]))

    def _strengths(self) -> Floats:
        """Of each meeting, as one of the pairs in which it happened would see it."""
        a, b = map(KeyCounts.get, self.stems, divmod(self.meetings.keys, 2**32))
        return _strength(self.meetings.counts - 1, a - 1, b - 1)

    @cached_property
    def _strongest(self) -> list[Floats]:
        strengths = self._strengths()
        found: list[Floats] = []
        for counts, side in zip(self.stems, divmod(self.meetings.keys, 2**32), strict=True):
            found.append(np.zeros(len(counts.keys) + 1))
            np.maximum.at(found[-1], np.searchsorted(counts.keys, side), strengths)
        return found

    def strongest(self, side: int, stems: Ints) -> Floats:
        """The strength of each stem's best partner anywhere in the corpus."""
        places, found = found_at(self.stems[side].keys, stems)
        return self._strongest[side][places] * found

    def partners(
        self, sides: tuple[Wording, Wording], sources: Sequence[Origin]
    ) -> list[tuple[Ints, Floats]]:
        """For each side's stems: their counts, and their best partner's strength in the row."""
        x, y = bags = sides[0].stems, sides[1].stems
        own = [
            [bag.within(s.sides[side].stems) & s.counted[bag.rows] for s in sources]
            for side, bag in enumerate(bags)
        ]
        counts = [
            np.maximum(self.stems[side].get(bag.items) - sum(own[side]), 0)
            for side, bag in enumerate(bags)
        ]
        best = [np.zeros(len(bag.keys)) for bag in bags]
        for a, b, keys in _cells(x, y):
            met = self.meetings.get(keys)
            a, b, met = a[met > 0], b[met > 0], met[met > 0]
            met = met - sum(in_x[a] & in_y[b] for in_x, in_y in zip(*own, strict=True))
            strength = _strength(met, counts[0][a], counts[1][b])
            np.maximum.at(best[0], a, strength)
            np.maximum.at(best[1], b, strength)
        return list(zip(counts, best, strict=True))

    def to_state(self) -> dict[str, Any]:
        stems = [counts.to_state() for counts in self.stems]
        return {"size": self.size, "stems": stems, "meetings": self.meetings.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Lexicon":
        x, y = map(KeyCounts.from_state, state["stems"])
        return cls(int(state["size"]), (x, y), KeyCounts.from_state(state["meetings"]))


def _strength(met: Ints, count_x: Ints, count_y: Ints) -> Floats:
    """Dice's coefficient: near 1 for two words that never occur apart."""
    return 2 * met / (count_x + count_y + _DOUBT)


def _cells(x: HashSets, y: HashSets) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Each stem of x with each stem of y in its row: their places, and the key of the two."""
    widths, rows = y.sizes, x.rows
    sizes, starts = widths[rows], (widths.cumsum() - widths)[rows]
    edges = np.flatnonzero(np.diff(sizes.cumsum() // _CELLS)) + 1
    for part in np.split(np.arange(len(rows)), edges):
        a, b = np.repeat(part, sizes[part]), spans(starts[part], sizes[part])
        yield a, b, x.keys[a] << 32 | y.keys[b] & 0xFFFFFFFF
