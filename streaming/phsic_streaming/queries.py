"""What is read from a count whose buffer is empty, and the types that users get it in."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import both_orders, concatenate, count_keys, join, select, split
from phsic_streaming.lists import Ranked, best_overall
from phsic_streaming.word_table import Word


class _Directed:
    """Gives a row `avoids` without a field for it, so that it unpacks as its columns."""

    avoids = False  # whether the words meet less often than chance, which log-likelihood hides

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + ", avoids=True" * self.avoids + ")"


Row = TypeVar("Row", bound=_Directed)
_Associate = NamedTuple("_Associate", [("y", Word), ("score", float), ("count", int)])  # noqa: UP014
_WordPair = NamedTuple("_WordPair", [("x", Word), ("y", Word), ("score", float), ("count", int)])  # noqa: UP014


class Associate(_Directed, _Associate):
    """One entry in a word's list, from `StreamingPMI.top` or `top_for_cues`.

    Its attribute `avoids` tells whether the two words meet less often than chance.

    Args:
        y: The associated word: a string or an integer id.
        score: How strongly it goes with the word, by the measure of the lists.
        count: How often the two were seen together.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> StreamingPMI(min_count=1).update(["hot", "wet"], ["tea", "rain"]).top("hot")[0]
        Associate(y='tea', score=1.0, count=1)
    """


class WordPair(_Directed, _WordPair):
    """Two words and how strongly they go together, from `StreamingPMI.lists` or `best_pairs`.

    Its attribute `avoids` tells whether the two words meet less often than chance.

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


def rows_of(kind: type[Row], stream: StreamCounts, ranked: Ranked, cued: bool = False) -> list[Row]:
    """`Associate` or `WordPair` rows. In a `cued` list, the scores are sums of PMI."""
    sides = split(ranked.keys.cpu())[kind is Associate :]
    columns: list[Any] = [stream.vocabulary.words.at(side.numpy()) for side in sides]
    rows = list(map(kind, *columns, ranked.scores.tolist(), ranked.counts.tolist()))
    x, y = stream.marginals.of(ranked.keys)
    avoiding = ranked.counts.double() * stream.marginals.total < x.double() * y
    for at in (ranked.scores < 0 if cued else avoiding).nonzero()[:, 0].tolist():
        rows[at].avoids = True
    return rows


def best_pairs(stream: StreamCounts, k: int) -> Ranked:
    """Where order does not matter, a pair is given once, the earlier word first."""
    pairs = stream.listed_pairs()
    if stream.symmetric and stream.settings.measure != "smoothed-pmi":
        if stream.candidates:  # a pair may be on the list of either word alone
            keys = count_keys(join(*split(next(pairs)[0]), unordered=True))[0]
            pairs = iter([both_orders(keys, stream.joint(keys))])
        pairs = (select(chunk, _is_no_mirror_image(stream, *chunk)) for chunk in pairs)
    return best_overall(pairs, stream.score, k, stream.device)


def _is_no_mirror_image(stream: StreamCounts, keys: Tensor, counts: Tensor) -> Tensor:
    xs, ys = split(keys)
    if not callable(stream.settings.measure):
        return xs <= ys
    # A user's function may score the two orders differently.
    scores, mirrored = stream.score(keys, counts), stream.score(join(ys, xs), counts)
    return (xs <= ys) | ~torch.isclose(scores, mirrored, rtol=1e-9, atol=1e-14)


def cue_list(stream: StreamCounts, cues: list[int], k: int) -> Ranked:
    """The best y by PMI summed over the cues, as keys with an x of 0."""
    ys = torch.arange(len(stream.vocabulary), device=stream.device)
    sums, counts = torch.zeros_like(ys, dtype=torch.float64), torch.zeros_like(ys)
    for cue in cues:
        keys = join(torch.full_like(ys, cue), ys)
        joint = stream.joint(keys)
        enough = joint >= stream.settings.min_count
        sums += torch.where(enough, stream.score(keys, joint, "pmi"), 0)
        counts += joint * enough
    counts[ys.new_tensor(cues)] = 0
    return Ranked(ys, counts, sums).at(counts > 0).best_first().at(slice(k))


def mutual_information(stream: StreamCounts) -> MutualInformation:
    total = stream.marginals.total
    if not total or stream.counter.is_exact:
        pairs = stream.stored_pairs(1) if total else ()
        summed = sum((counts * stream.score(keys, counts, "pmi")).sum() for keys, counts in pairs)
        return MutualInformation(float(summed) / max(total, 1), exact=True)
    assert stream.audit
    if not stream.audit.rows.runs:
        return MutualInformation(float("nan"), exact=False)
    # A row's mean PMI falls steadily as its word gets more frequent. So read it, for every word,
    # off the audited words of like frequency.
    keys, counts = concatenate(list(stream.audit.rows.chunks()))
    left = stream.marginals.left.numpy(force=True)
    terms = (counts * stream.score(keys, counts, "pmi")).numpy(force=True)
    bits = np.bincount(keys.numpy(force=True) >> 32, terms, len(left))
    audited = np.bincount(keys.numpy(force=True) >> 32, minlength=len(left)) > 0
    others = left[~audited & (left > 0)]
    sizes, groups = np.unique(left[audited], return_inverse=True)
    means = np.bincount(groups, bits[audited]) / np.bincount(groups) / sizes
    guessed = others * np.interp(np.log(others), np.log(sizes), means)
    return MutualInformation(float(bits.sum() + guessed.sum()) / total, exact=False)
