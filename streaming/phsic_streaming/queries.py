"""What is read from a count whose buffer is empty, and the types that users get it in."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import KeyChunk, both_orders, count_keys, join, select, split
from phsic_streaming.lists import Ranked, best_overall, best_per_word
from phsic_streaming.measures import UnsavedMeasure
from phsic_streaming.words import Word


class Associate(NamedTuple):
    """One entry in a word's list, from `StreamingPMI.top` or `top_for_cues`.

    Args:
        y: The associated word: a string or an integer id.
        score: How strongly it goes with the word, by the measure of the lists.
        count: How often the two were seen together.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> StreamingPMI(min_count=1).update(["hot", "wet"], ["tea", "rain"]).top("hot")[0]
        Associate(y='tea', score=1.0, count=1)
    """

    y: Word
    score: float
    count: int  # type: ignore[assignment]

    @property
    def avoids(self) -> bool:
        """Whether the two words meet less often than chance, which log-likelihood does not tell."""
        return isinstance(self, _Avoiding)


class WordPair(NamedTuple):
    """Two words and how strongly they go together, from `StreamingPMI.lists` or `best_pairs`.

    Args:
        x: The left word: a string or an integer id.
        y: The right word.
        score: The pair's score, by the measure of the lists.
        count: How often the pair was seen.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> StreamingPMI(min_count=1).update(["hot", "wet"], ["tea", "rain"]).lists()[0]
        WordPair(x='hot', y='tea', score=1.0, count=1)
    """

    x: Word
    y: Word
    score: float
    count: int  # type: ignore[assignment]

    @property
    def avoids(self) -> bool:
        """Whether the two words meet less often than chance, which log-likelihood does not tell."""
        return isinstance(self, _Avoiding)


class _Avoiding:
    """Marks a row without adding a field, so that it unpacks like any other."""

    __slots__ = ()

    def __repr__(self) -> str:
        return super().__repr__().removeprefix("_Avoiding")[:-1] + ", avoids=True)"


class _AvoidingAssociate(_Avoiding, Associate):
    __slots__ = ()


class _AvoidingWordPair(_Avoiding, WordPair):
    __slots__ = ()


class MutualInformation(NamedTuple):
    """How much x tells about y over a whole stream, from `StreamingPMI.mutual_information`.

    Args:
        bits: The mean PMI of the counted pairs; nan if the sample is too small to estimate it.
        exact: Whether it comes from exact counts. If not, it is an estimate.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> StreamingPMI().update(["hot", "wet"], ["tea", "rain"]).mutual_information()
        MutualInformation(bits=1.0, exact=True)
    """

    bits: float
    exact: bool


def associates(stream: StreamCounts, ranked: Ranked, of_cues: bool = False) -> list[Associate]:
    ys = stream.vocabulary.words.at(split(ranked.keys)[1].cpu())
    rows = zip(ys, ranked.scores.tolist(), ranked.counts.tolist(), strict=True)
    avoiding = ranked.scores < 0 if of_cues else _avoiding(stream, ranked)
    kinds = Associate, _AvoidingAssociate
    return [kinds[avoids](*row) for avoids, row in zip(avoiding.tolist(), rows, strict=True)]


def word_pairs(stream: StreamCounts, ranked: Ranked) -> list[WordPair]:
    xs, ys = (stream.vocabulary.words.at(side.cpu()) for side in split(ranked.keys))
    rows = zip(xs, ys, ranked.scores.tolist(), ranked.counts.tolist(), strict=True)
    kinds, avoiding = (WordPair._make, _AvoidingWordPair._make), _avoiding(stream, ranked).tolist()
    return [kinds[avoids](row) for avoids, row in zip(avoiding, rows, strict=True)]


def _avoiding(stream: StreamCounts, ranked: Ranked) -> Tensor:
    x, y = stream.marginals.of(ranked.keys)
    return ranked.counts.double() * stream.marginals.total < x.double() * y


def word_lists(stream: StreamCounts) -> Ranked:
    check_measure_at_hand(stream)
    pairs = stream.ordered_pairs(stream.settings.min_count)
    return best_per_word(pairs, stream.score, stream.settings.top_k, Ranked.empty(stream.device))


def best_pairs(stream: StreamCounts, k: int) -> Ranked:
    """Where order does not matter, a pair is given once, the earlier word first."""
    check_measure_at_hand(stream)
    pairs = stream.ordered_pairs(stream.settings.min_count)
    if stream.symmetric and stream.settings.measure != "smoothed-pmi":
        if stream.candidates:  # a pair may be on the list of either word alone
            xs, ys = split(next(pairs)[0])
            keys = count_keys(join(xs.minimum(ys), xs.maximum(ys)))[0]
            pairs = iter([both_orders(keys, stream.joint(keys))])
        pairs = (_without_mirror_images(stream, chunk) for chunk in pairs)
    return best_overall(pairs, stream.score, k, Ranked.empty(stream.device))


def _without_mirror_images(stream: StreamCounts, chunk: KeyChunk) -> KeyChunk:
    (keys, counts), (xs, ys) = chunk, split(chunk[0])
    keep = xs <= ys
    if callable(stream.settings.measure):  # it may score the two orders differently
        scores, mirrored = stream.score(keys, counts), stream.score(join(ys, xs), counts)
        keep |= ~torch.isclose(scores, mirrored, rtol=1e-9, atol=1e-14)
    return select(chunk, keep)


def check_measure_at_hand(stream: StreamCounts) -> None:
    if isinstance(stream.settings.measure, UnsavedMeasure):
        raise stream.settings.measure.error()


def cue_list(stream: StreamCounts, cues: list[int], k: int) -> Ranked:
    """The best y by PMI summed over the cues, as keys with an x of 0."""
    ys = torch.arange(len(stream.vocabulary), device=stream.device)
    sums, counts = torch.zeros_like(ys, dtype=torch.float64), torch.zeros_like(ys)
    for cue in cues:
        keys = join(torch.full_like(ys, cue), ys)
        joint = stream.joint(keys)
        enough = joint >= stream.settings.min_count
        sums += torch.where(enough, stream.marginals.score("pmi", keys, joint), 0)
        counts += joint * enough
    counts[ys.new_tensor(cues)] = 0
    return Ranked(ys, counts, sums).at(counts > 0).best_first().at(slice(k))


def mutual_information(stream: StreamCounts) -> MutualInformation:
    total = stream.marginals.total
    if not total:
        return MutualInformation(0.0, exact=True)
    if stream.counter.is_exact:
        return MutualInformation(
            float(_row_bits(stream, stream.stored_pairs(1)).sum()) / total, True
        )
    assert stream.audit
    # A row's mean PMI falls steadily as its word gets more frequent. So read it, for every word,
    # off the audited words of like frequency.
    left = stream.marginals.left[: len(stream.vocabulary)].cpu().numpy()
    bits = _row_bits(stream, stream.audit.rows.chunks()).cpu().numpy()
    audited = stream.audit.sampled(stream.vocabulary.hashes(stream.device)).cpu().numpy() & (
        left > 0
    )
    if not audited.any():
        return MutualInformation(float("nan"), exact=False)
    others = left[~audited & (left > 0)]
    sizes, groups = np.unique(left[audited], return_inverse=True)
    means = np.bincount(groups, bits[audited]) / np.bincount(groups) / sizes
    guessed = others * np.interp(np.log(others), np.log(sizes), means)
    return MutualInformation(float(bits.sum() + guessed.sum()) / total, exact=False)


def _row_bits(stream: StreamCounts, pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """For each x, the sum of c(x,y) PMI(x,y)."""
    bits = torch.zeros(len(stream.vocabulary), dtype=torch.float64, device=stream.device)
    for keys, counts in pairs:
        bits.index_add_(0, keys >> 32, counts * stream.marginals.score("pmi", keys, counts))
    return bits
