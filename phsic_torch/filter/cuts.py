"""Where to cut the scores, and whether they hold anything to cut by."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from phsic_torch.data.pairs import Pairs
from phsic_torch.errors import InputError
from phsic_torch.scoring.form import best_first

_LEVELS = np.geomspace(0.02, 0.9, 24)
_STANDARD_ERRORS = 3  # wide, or the least of many levels would be one that is low by chance
_LOWEST_CUT, _PLAINLY_BAD, _SURE = -3.0, -2.0, 2.5  # log-odds
_STRONG = 0.01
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

    def count(self, scores: Tensor, shuffled: Tensor | None = None) -> int:
        """How many to keep. NaN marks those that cannot be kept.

        An open cut drops the share that seems mismatched, by the scores of `shuffled` pairs.
        """
        usable, least = scores[~scores.isnan()].double(), float(self.threshold or 0)
        if self.keep is not None:
            return min(round(self.keep * len(scores)), len(usable))
        if self.is_open and shuffled is not None:
            dropped = round(mismatched_share(usable, shuffled) * len(usable))
            least = float(usable.sort().values[dropped]) if dropped < len(usable) else math.inf
        return int((usable >= least).sum())


def best(scores: Tensor, count: int) -> Tensor:
    """Which are among the `count` highest. Of tied ones, the first are."""
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    return chosen.index_fill_(0, best_first(scores)[:count], True)


def mismatched_share(scores: Tensor, shuffled: Tensor) -> float:
    """Storey's estimate: if 6% of the pairs score below 20% of shuffled ones, 30% are mismatched.

    Good pairs down there make that too high, the more so at a higher level; at a lower one few
    pairs are counted. So it takes the level at which the estimate's upper bound is least or, for a
    strong scorer, the highest level that agrees with that one.
    """
    scores, shuffled = scores[~scores.isnan()], shuffled[~shuffled.isnan()]
    if not len(scores) or not len(shuffled):
        return 0.0
    marks = np.quantile(shuffled.double().numpy(), _LEVELS)
    counts = np.searchsorted(np.sort(scores.double().numpy()), marks)
    shares = counts / len(scores) / _LEVELS
    own = (counts + _STANDARD_ERRORS) / (len(scores) * _LEVELS) ** 2
    errors = np.sqrt(own + shares**2 * (1 - _LEVELS) / (_LEVELS * len(shuffled)))
    level = np.argmin(shares + _STANDARD_ERRORS * errors)
    if _overlap(scores, shuffled) < _STRONG:
        level = np.flatnonzero(shares <= shares[level] + 2 * errors[level])[-1]
    return min(1.0, float(shares[level]))


def _overlap(scores: Tensor, shuffled: Tensor) -> float:
    """The share of shuffled pairs that outscore the median pair."""
    return float((shuffled > scores.median()).float().mean())


def translation_threshold(scores: Tensor) -> float:
    """From 0.05, where the noise is plain and few pairs are in doubt, up to 0.92.

    Many doubtful pairs mean subtler noise than the judge has learnt from, and of which it is too
    forgiving.
    """
    logits = scores.double().logit()
    doubtful = int(((logits > _PLAINLY_BAD) & (logits < _SURE)).sum())
    share = doubtful / max(int((logits < _SURE).sum()), 1)
    return 1 / (1 + math.exp(-_LOWEST_CUT - (_SURE - _LOWEST_CUT) * share))


def turn_threshold(scores: Tensor, shuffled: Tensor, conversations: int) -> float:
    """The score below which one turn rejects its conversation. NaN marks a turn that is not judged.

    A weak scorer finds mismatches even among good pairs, about as often as it scores a shuffled
    pair above the median. That share is charged once a conversation, and not for each turn.
    """
    if not len(scores := scores[~scores.isnan()].sort().values):
        return -math.inf
    share, overlap = mismatched_share(scores, shuffled), _overlap(scores, shuffled)
    dropped = max((share - overlap) * len(scores), share * min(conversations, len(scores)))
    return float(scores[min(round(dropped), len(scores) - 1)])


def require_better_than_shuffled(scores: Tensor, shuffled: Tensor) -> None:
    """Refuse a corpus whose sides do not belong together, as the cut would be arbitrary."""
    scores, shuffled = (each[~each.isnan()].sort().values for each in (scores, shuffled))
    wins = torch.searchsorted(shuffled, scores).sum()
    if wins < _LEAST_WINS * len(scores) * len(shuffled):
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
    x, y = (np.log1p(list(map(len, side.values))) for side in (xs, ys))
    x, y = ((side - side.mean()) / (side.std() + 1e-9) for side in (x, y))
    gain, step = max(((x * (np.roll(y, -step) - y)).mean(), step) for step in _SHIFTS)
    if gain > max(_SHIFTED_GAIN, (_STANDARD_ERRORS + 2) / math.sqrt(len(x))):
        rows = f"{abs(step)} row{'s' * (abs(step) > 1)} {'down' if step > 0 else 'up'}"
        _refuse(f"each x seems to go with the y {rows}, as when one side has lost a line")


def _refuse(cause: str) -> None:
    raise InputError(
        f"there is nothing to learn from these pairs: {cause}. "
        "To filter them as they are, give `keep=` or `threshold=`"
    )
