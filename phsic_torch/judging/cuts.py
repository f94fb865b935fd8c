"""Where to cut a corpus: as the user says, or at the share of its pairs that seem to be bad."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from phsic_torch.scoring.form import best_first

_LEVELS = np.geomspace(0.02, 0.9, 24)
_STANDARD_ERRORS = 3  # wide, or the least of many levels would be one that is low by chance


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
        """How many pairs to keep. NaN marks those that cannot be kept."""
        if self.keep is None:
            return int((scores.double() >= float(self.threshold or 0)).sum())
        return min(round(self.keep * len(scores)), int((~scores.isnan()).sum()))

    def settled(self, scores: Tensor, shuffled: Tensor) -> "Cut":
        """This cut or, if it is open, one that drops the estimated share of mismatched pairs."""
        if not self.is_open:
            return self
        scores = scores[~scores.isnan()]
        dropped = round(mismatched_share(scores, shuffled[~shuffled.isnan()]) * len(scores))
        least = scores.sort().values[dropped] if dropped < len(scores) else math.inf
        return Cut(threshold=float(least))


def mismatched_share(scores: Tensor, shuffled: Tensor) -> float:
    """Storey's estimate: if 6% of the pairs score below 20% of shuffled ones, 30% are mismatched.

    Good pairs down there make that too high, the more so at a higher level; at a lower one few
    pairs are counted. So it takes the level at which the estimate's upper bound is least.
    """
    if not len(scores) or not len(shuffled):
        return 0.0
    marks = np.quantile(shuffled.double().numpy(), _LEVELS)
    counts = np.searchsorted(np.sort(scores.double().numpy()), marks)
    shares = counts / len(scores) / _LEVELS
    own = (counts + 1) / (len(scores) * _LEVELS) ** 2
    errors = np.sqrt(own + shares**2 * (1 - _LEVELS) / (_LEVELS * len(shuffled)))
    return min(1.0, float(shares[np.argmin(shares + _STANDARD_ERRORS * errors)]))


def best(scores: Tensor, count: int) -> Tensor:
    """Which pairs are among the `count` highest. Of tied ones, the first are."""
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    return chosen.index_fill_(0, best_first(scores)[:count], True)
