"""A count seen whole: its words, its matrix, a topic's coherence, and contrasts with another."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import join, split
from phsic_streaming.measures import Measure, PairCounts, check_measure, npmi
from phsic_streaming.settings import checked_integer
from phsic_streaming.words import Word

MAX_TOPIC_WORDS = 2000


class WordFrequency(NamedTuple):
    """How many counted pairs hold one word, from `StreamingPMI.frequencies`.

    Args:
        word: A string or an integer id.
        as_x: c(x), the number of pairs with this word on the left.
        as_y: c(y), the number of pairs with it on the right.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> StreamingPMI().update(["hot", "hot"], ["tea", "sun"]).frequencies()[0]
        WordFrequency(word='hot', as_x=2, as_y=0)
    """

    word: Word
    as_x: int
    as_y: int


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


def frequencies(stream: StreamCounts) -> Iterable[WordFrequency]:
    size = len(stream.vocabulary)
    left, right = stream.marginals.left[:size], stream.marginals.right[:size]
    order = (left + right).argsort(descending=True, stable=True)
    words = stream.vocabulary.words.at(order.tolist())
    return map(WordFrequency, words, left[order].tolist(), right[order].tolist())


def check_lists_pairs(stream: StreamCounts, wanted: str) -> ExactCounter:
    """The count's table. A sketch has none, and is refused."""
    if not isinstance(stream.counter, ExactCounter):
        raise ValueError(
            f"{wanted} cannot be made from a {stream.settings.counter} sketch, which does not keep "
            "its pairs: count with the default counter"
        )
    return stream.counter


def to_sparse(stream: StreamCounts, sparse: Any, measure: Measure | None, min_count: int) -> Any:
    """A CSR array by word id. `sparse` is the module `scipy.sparse`."""
    check_lists_pairs(stream, "a matrix")
    measure = stream.settings.measure if measure is None else measure
    if measure != "count":
        check_measure(measure)
    nothing = stream.marginals.left[:0].cpu()
    keys, values = [nothing], [nothing if measure == "count" else nothing.double()]
    for chunk in stream.stored_pairs(checked_integer("min_count", min_count, 1)):
        scores = chunk[1] if measure == "count" else stream.marginals.score(measure, *chunk)
        keys.append(chunk[0].cpu())
        values.append(scores.cpu())
    cells = tuple(side.int().numpy() for side in split(torch.cat(keys)))
    matrix = sparse.csr_array((torch.cat(values).numpy(), cells), (len(stream.vocabulary),) * 2)
    matrix.eliminate_zeros()
    return matrix


def coherence(stream: StreamCounts, ids: list[int]) -> float:
    """The mean NPMI of all pairs of these distinct words, with both orders counted as one."""
    if not 2 <= len(ids) <= MAX_TOPIC_WORDS:
        raise ValueError(
            f"coherence needs from 2 to {MAX_TOPIC_WORDS:,} different words, got {len(ids):,}"
        )
    marginals = stream.marginals
    totals = marginals.left + marginals.right
    xs, ys = torch.combinations(totals.new_tensor(ids)).T
    joint = stream.joint(torch.cat([join(xs, ys), join(ys, xs)])).view(2, -1).sum(0)
    cells = joint.double(), totals[xs].double(), totals[ys].double()
    return float(npmi(PairCounts(*cells, 2.0 * marginals.total, totals)).mean())


def scored_pairs(stream: StreamCounts, x: int, ys: list[int]) -> list[tuple[float, int]]:
    """The score and count of the id x with each y: (nan, 0) where they were never together."""
    keys = stream.marginals.left.new_tensor([x << 32 | y for y in ys])
    counts, scores = torch.zeros_like(keys), torch.full_like(keys, math.nan, dtype=torch.float64)
    counts[keys >= 0] = stream.joint(keys[keys >= 0])
    seen = counts > 0
    scores[seen] = stream.score(keys[seen], counts[seen])
    return list(zip(scores.tolist(), counts.tolist(), strict=True))


def contrasts(
    ys: list[Word], first: list[tuple[float, int]], second: list[tuple[float, int]]
) -> list[Contrast]:
    """From the most typical of the first count to the most typical of the second."""

    def lead(row: Contrast) -> tuple[int, float]:
        if row.count and row.other_count:
            return 0, row.score - row.other_score
        return (1, row.score) if row.count else (-1, -row.other_score)

    sides = zip(ys, first, second, strict=True)
    rows = (Contrast(y, mine[0], theirs[0], mine[1], theirs[1]) for y, mine, theirs in sides)
    return sorted(rows, key=lead, reverse=True)
