"""Where to cut the scores, and whether they hold anything to cut by."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_torch.data.pairs import Pairs
from phsic_torch.errors import InputError
from phsic_torch.io import counted
from phsic_torch.scoring.form import best_first

_LEVELS = np.geomspace(0.02, 0.9, 24)
_STANDARD_ERRORS = 3  # wide, or the least of many levels would be one that is low by chance
_LOWEST_CUT, _PLAINLY_BAD, _SURE = -3.0, -2.0, 2.5  # log-odds
_FEWEST_BELOW, _FEW_PAIRS, _STRONG = 60, 400, 0.01
_LEAST_WINS = 0.56  # ROC-AUC against shuffled pairs
_SHIFTS, _SHIFTED_ROWS, _SHIFTED_GAIN = (1, -1, 2, -2, 3, -3), 20_000, 0.4


@dataclass(frozen=True)
class Cut:
    """A share to keep, or the lowest score to keep, or neither."""

    keep: float | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        keep, threshold = self.keep, self.threshold
        if keep is not None and threshold is not None:
            raise ValueError("give either `keep=` (a fraction) or `threshold=` (a score), not both")
        if keep is not None and not (isinstance(keep, Real) and 0 <= keep <= 1):
            raise ValueError(f"keep must be a fraction from 0 to 1, got {keep!r}")
        if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
            raise ValueError(f"threshold must be a number, got {threshold!r}")

    @property
    def is_open(self) -> bool:
        return self.keep is None and self.threshold is None

    def count(self, scores: Tensor) -> int:
        """How many to keep, under a cut that is not open. NaN marks those that cannot be kept."""
        if self.keep is not None:
            return min(round(self.keep * len(scores)), int((~scores.isnan()).sum()))
        return int((scores.double() >= float(self.threshold or 0)).sum())


def best(scores: Tensor, count: int) -> Tensor:
    """Which are among the `count` highest. Of tied ones, the first are."""
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    return chosen.index_fill_(0, best_first(scores)[:count], True)


def mismatched_share(scores: Tensor, shuffled: Tensor) -> float:
    """Storey's estimate: if 6% of the pairs score below 20% of shuffled ones, 30% are mismatched.

    Good pairs down there make that too high, the more so at a higher level; at a lower one few
    pairs are counted. So it takes the level at which the estimate's upper bound is least, and then
    the highest that agrees with it. Few pairs allow no low level, so there the scorer's weakness
    is taken off.
    """
    ranked, wrong = _ascending(scores), _ascending(shuffled)
    if not len(ranked) or not len(wrong):
        return 0.0
    levels = _LEVELS[min(_FEWEST_BELOW / len(wrong), 0.5) <= _LEVELS]
    counts = np.searchsorted(ranked, np.quantile(wrong, levels))
    shares = counts / len(ranked) / levels
    own = (counts + _STANDARD_ERRORS) / (len(ranked) * levels) ** 2
    errors = np.sqrt(own + shares**2 * (1 - levels) / (levels * len(wrong)))
    level = np.argmin(shares + _STANDARD_ERRORS * errors)
    # About the share of good pairs that look mismatched.
    weakness = 3 * (wrong > np.quantile(ranked, 0.8)).mean()
    fewness = min(1, _FEW_PAIRS / len(ranked))
    reach = 2 if weakness < _STRONG else 1 - fewness  # in standard errors
    level = np.flatnonzero(shares <= shares[level] + reach * errors[level])[-1]
    return float(np.clip(shares[level] - weakness * fewness, 0, 1))


def mismatch_threshold(scores: Tensor, shuffled: Tensor, conversations: int | None = None) -> float:
    """The cut with the fewest mistakes, if mismatched pairs score as shuffled ones do.

    A weak scorer finds mismatches among good pairs about as often as it scores a shuffled pair
    above the median. Where a turn rejects its conversation, that is charged once a conversation.
    """
    ranked, wrong = _ascending(scores), _ascending(shuffled)
    if not len(ranked) or not len(wrong):
        return -math.inf
    # Dropping those below a pair finds this part of the mismatched ones. The rest were good.
    dropped, share = np.searchsorted(ranked, ranked), mismatched_share(scores, shuffled)
    found = np.append(0, np.searchsorted(wrong, ranked, "right"))[dropped] / len(wrong)
    count = int(np.argmax(2 * share * found - dropped / len(ranked)))
    if conversations:
        share -= float((wrong > np.median(ranked)).mean())
        sure = int(np.argmax(2 * share * found - dropped / len(ranked)))
        count = max(sure, count * min(conversations, len(ranked)) // len(ranked))
    return float(ranked[count])


def _ascending(scores: Tensor) -> Any:
    return np.sort(scores[~scores.isnan()].double().numpy())


def translation_threshold(scores: Tensor) -> float:
    """From 0.05, where the noise is plain and few pairs are in doubt, up to 0.92.

    Many doubtful pairs mean subtler noise than the judge has learnt from, and of which it is too
    forgiving.
    """
    logits = scores.double().logit()
    doubtful = int(((logits > _PLAINLY_BAD) & (logits < _SURE)).sum())
    share = doubtful / max(int((logits < _SURE).sum()), 1)
    return 1 / (1 + math.exp(-_LOWEST_CUT - (_SURE - _LOWEST_CUT) * share))


def require_better_than_shuffled(scores: Tensor, shuffled: Tensor) -> None:
    """Refuse a corpus whose sides do not belong together, as the cut would be arbitrary."""
    ranked, wrong = _ascending(scores), _ascending(shuffled)
    if np.searchsorted(wrong, ranked).sum() < _LEAST_WINS * len(ranked) * len(wrong):
        _refuse(
            "they score no better than shuffled ones. Perhaps one side was sorted or has slipped, "
            "the wrong fields were read, or the pairs are too few"
        )


def require_aligned(pairs: Pairs) -> None:
    """Refuse texts whose lengths agree far better with those of a row nearby than in place."""
    xs, ys = next(pairs.batches(_SHIFTED_ROWS))
    for step in _SHIFTS:  # in a dialogue, one row's y is the next one's x
        if (xs.fingerprints() == np.roll(ys.fingerprints(), -step)).mean() > _SHIFTED_GAIN / 2:
            return
    x, y = (np.log1p(list(map(len, side.listed()))) for side in (xs, ys))
    x, y = ((side - side.mean()) / (side.std() + 1e-9) for side in (x, y))
    gain, step = max(((x * (np.roll(y, -step) - y)).mean(), step) for step in _SHIFTS)
    if gain > max(_SHIFTED_GAIN, (_STANDARD_ERRORS + 2) / math.sqrt(len(x))):
        rows = f"{counted(abs(step), 'row')} {'down' if step > 0 else 'up'}"
        _refuse(f"each x seems to go with the y {rows}, as when one side has lost a line")


def _refuse(cause: str) -> None:
    raise InputError(
        f"there is nothing to learn from these pairs: {cause}. "
        "To filter them as they are, give `keep=` or `threshold=`"
    )
