"""The rows that `StreamingPMI` returns."""

from typing import NamedTuple

from phsic_streaming.keys import split
from phsic_streaming.rank_lists import Ranked
from phsic_streaming.vocabulary import Word
from phsic_torch.results import Table


class Associate(NamedTuple):
    y: Word
    score: float
    count: int  # type: ignore[assignment]


class ScoredPair(NamedTuple):
    x: Word
    y: Word
    score: float
    count: int  # type: ignore[assignment]


def associates(ranked: Ranked, words: list[Word]) -> Table[Associate]:
    ys = map(words.__getitem__, split(ranked.keys)[1].tolist())
    rows = zip(ys, ranked.scores.tolist(), ranked.counts.tolist(), strict=True)
    return Table(map(Associate._make, rows), Associate._fields)


def scored_pairs(ranked: Ranked, words: list[Word]) -> Table[ScoredPair]:
    xs, ys = (map(words.__getitem__, side.tolist()) for side in split(ranked.keys))
    rows = zip(xs, ys, ranked.scores.tolist(), ranked.counts.tolist(), strict=True)
    return Table(map(ScoredPair._make, rows), ScoredPair._fields)
