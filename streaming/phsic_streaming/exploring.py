"""A count seen whole: its words, its matrix, a topic's coherence, and contrasts with another."""

import math
from typing import Any, NamedTuple

import torch

from phsic_kernels.checks import whole_number
from phsic_streaming.backends import STEP
from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import concatenate, join, split
from phsic_streaming.measures import Measure, PairCounts, npmi
from phsic_streaming.word_table import Word

MAX_TOPIC_WORDS = 2000


_WordFrequency = NamedTuple("_WordFrequency", [("word", Word), ("as_x", int), ("as_y", int)])  # noqa: UP014


class WordFrequency(_WordFrequency):
    """How often one word was seen, from `StreamingPMI.frequencies`.

    It unpacks as the three values below. Its attribute `count` is the word's occurrences, or None
    if the count holds ready-made pairs or was saved without them.

    Args:
        word: A string or an integer id.
        as_x: c(x), the number of pairs with this word on the left.
        as_y: c(y), the number of pairs with it on the right.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> StreamingPMI().update_documents(["tea for two", "tea"], 2).frequencies()[0]
        WordFrequency(word='tea', as_x=2, as_y=0, count=2)
    """

    count: int | None = None  # type: ignore[assignment]

    def _asdict(self) -> dict[str, Any]:
        """The columns of a `Table`, which include `count`."""
        return super()._asdict() | {"count": self.count}

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, count={self.count})"


class Contrast(NamedTuple):
    """One associate of a word in two counts, from `StreamingPMI.compare`.

    Args:
        y: The associated word.
        score: Its score in the first count; nan where the two were never together.
        other_score: Likewise in the other count, by the same measure.
        count: How often the two were together in the first count.
        other_count: Likewise in the other.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> old = StreamingPMI(min_count=1).update(["cold", "hot"], ["rain", "tea"])
        >>> old.compare(StreamingPMI(min_count=1).update("cold", "war"), "cold")[0]
        Contrast(y='rain', score=1.0, other_score=nan, count=1, other_count=0)
    """

    y: Word
    score: float
    other_score: float
    count: int  # type: ignore[assignment]
    other_count: int


def frequencies(stream: StreamCounts) -> list[WordFrequency]:
    sides, order = stream.marginals, stream.word_totals().argsort(descending=True, stable=True)
    counts: list[Any] = [None] * len(order)
    if sides.occurrences is not None:
        order = order[sides.occurrences[order].argsort(descending=True, stable=True)]
        counts = sides.occurrences[order].tolist()
    words = stream.vocabulary.words.at(order.tolist())
    rows = list(map(WordFrequency, words, sides.left[order].tolist(), sides.right[order].tolist()))
    for row, count in zip(rows, counts, strict=True):
        row.count = count
    return rows


def to_sparse(stream: StreamCounts, sparse: Any, measure: Measure | None, min_count: int) -> Any:
    """A CSR array by word id. `sparse` is the module `scipy.sparse`."""
    nothing = stream.marginals.left[:0]
    keys, counts = concatenate([(nothing, nothing), *stream.stored_pairs(min_count)])
    steps = zip(torch.split(keys, STEP), torch.split(counts, STEP), strict=True)
    values = counts if measure == "count" else torch.cat([stream.score(*s, measure) for s in steps])
    cells = tuple(side.int().numpy(force=True) for side in split(keys))
    matrix = sparse.csr_array((values.numpy(force=True), cells), (len(stream.vocabulary),) * 2)
    matrix.eliminate_zeros()
    return matrix


def coherence(stream: StreamCounts, ids: list[int]) -> float:
    """The mean NPMI of all pairs of these distinct words, with both orders counted as one."""
    whole_number("the number of different words", len(ids), 2, MAX_TOPIC_WORDS)
    totals = stream.word_totals()
    xs, ys = torch.combinations(totals.new_tensor(ids)).T
    joint = stream.joint(torch.cat([join(xs, ys), join(ys, xs)])).view(2, -1).sum(0)
    cells = joint.double(), totals[xs].double(), totals[ys].double()
    return float(npmi(PairCounts(*cells, 2.0 * stream.marginals.total, totals)).mean())


def scored_pairs(stream: StreamCounts, x: Word, ys: list[Word]) -> tuple[list[float], list[int]]:
    """The scores and counts of x with each y: nan and 0 where they were never together."""
    keys = stream.marginals.left.new_tensor([stream.id_of(x) << 32 | stream.id_of(y) for y in ys])
    counts, scores = torch.zeros_like(keys), torch.full_like(keys, math.nan, dtype=torch.float64)
    counts[keys >= 0] = stream.joint(keys[keys >= 0])
    scores[counts > 0] = stream.score(keys[counts > 0], counts[counts > 0])
    return scores.tolist(), counts.tolist()


def lead(row: Contrast) -> tuple[int, float]:
    """How much more typical of the first count a word is, as a key for sorting."""
    if row.count and row.other_count:
        return 0, row.score - row.other_score
    return (1, row.score) if row.count else (-1, -row.other_score)
