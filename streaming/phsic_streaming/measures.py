"""Association measures: the built-in ones, and the checks on a user's function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from phsic_kernels.checks import one_of

SMOOTHING = 0.75


class PairCounts(NamedTuple):
    """The counts of a batch of pairs, from which a measure computes one score for each.

    A function given as `measure=` gets one of these. A pair's score must not depend on the other
    pairs in the batch. Higher scores rank first, and nan counts as minus infinity.

    Args:
        joint: c(x,y), how often each pair was seen: a float64 tensor (m,).
        x: c(x), the number of pairs with the same left word: a float64 tensor (m,).
        y: c(y), the number of pairs with the same right word: a float64 tensor (m,).
        n: The number of all pairs, as a float.
        all_y: c(y) of every word, for measures that reweight them: an int64 tensor that may end
            in spare zeros.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> counts = StreamingPMI(min_count=1, measure=lambda c: c.joint / c.x)
        >>> counts.update(["hot"] * 4, ["tea", "tea", "tea", "sun"]).score("hot", "tea")
        0.75
    """

    joint: Tensor
    x: Tensor
    y: Tensor
    n: float
    all_y: Tensor


Measure = str | Callable[[PairCounts], Tensor]


def pmi(c: PairCounts) -> Tensor:
    """log2(n c(x,y) / (c(x) c(y))), grouped so that true ties for one x stay exact ties."""
    return (c.joint / c.y * (c.n / c.x)).log2()


def smoothed_pmi(c: PairCounts) -> Tensor:
    """PMI with c(y) raised to 0.75, which tempers rare y (Levy, Goldberg and Dagan 2015)."""
    return (c.joint / c.y**SMOOTHING * ((c.all_y.double() ** SMOOTHING).sum() / c.x)).log2()


def npmi(c: PairCounts) -> Tensor:
    """PMI / -log2 P(x,y), with its limits: -1 for never together and 1 for always."""
    ratio = (pmi(c) / (c.n / c.joint).log2()).clamp(-1, 1)
    return ratio.masked_fill(c.joint == 0, -1).masked_fill(c.joint == c.n, 1)


def log_likelihood(c: PairCounts) -> Tensor:
    """Dunning's G^2 over the 2 x 2 table. It is large for avoidance as well as attraction."""
    not_x, not_y = c.n - c.x, c.n - c.y
    seen = c.joint, c.x - c.joint, c.y - c.joint, not_x - c.y + c.joint
    margins = c.x * c.y, c.x * not_y, not_x * c.y, not_x * not_y
    terms = (torch.xlogy(o, o * c.n / m.clamp(min=1)) for o, m in zip(seen, margins, strict=True))
    return 2 * sum(terms, torch.zeros_like(c.joint)).clamp(min=0)


MEASURES: dict[str, Callable[[PairCounts], Tensor]] = {
    "pmi": pmi,
    "ppmi": lambda c: pmi(c).clamp(min=0),
    "smoothed-pmi": smoothed_pmi,
    "npmi": npmi,
    "log-dice": lambda c: 14 + (2 * c.joint / (c.x + c.y)).log2(),
    "t-score": lambda c: (c.joint - c.x * c.y / c.n) / c.joint.sqrt(),
    "log-likelihood": log_likelihood,
    "signed-log-likelihood": lambda c: log_likelihood(c) * (c.joint * c.n - c.x * c.y).sign(),
    # The mutual information in bits of "is x" and "is y": Rosenfeld's measure for trigger pairs.
    "average-mi": lambda c: log_likelihood(c) / (2 * c.n * math.log(2)),
}


class MeasureError(ValueError):
    """A user's measure function failed, or is not at hand."""


@dataclass(frozen=True)
class UnsavedMeasure:
    """Stands for the function that a saved count was listed by, since a file holds no code."""

    name: str

    def __call__(self, counts: object = None) -> Tensor:
        raise MeasureError(
            f"this count's measure was the function {self.name}, and a file holds no code. "
            "The counts are whole: give it a measure with relist(measure=...)"
        )


def check_at_hand(measure: Measure) -> None:
    if isinstance(measure, UnsavedMeasure):
        measure()


def function_name(function: object) -> str:
    name = function.name if isinstance(function, UnsavedMeasure) else type(function).__name__
    return str(getattr(function, "__name__", name))


def measure_label(measure: Measure) -> str:
    unsaved = " (not saved)" * isinstance(measure, UnsavedMeasure)
    return measure if isinstance(measure, str) else f"function {function_name(measure)}{unsaved}"


def try_measure(measure: Measure, device: torch.device) -> None:
    """Score two sample pairs, so that a faulty measure fails before anything is counted."""
    joint, x, y = torch.tensor([[6, 9], [20, 30], [40, 60]], dtype=torch.float64, device=device)
    apply_measure(measure, PairCounts(joint, x, y, 100.0, y.long()))


def apply_measure(measure: Measure, counts: PairCounts) -> Tensor:
    if not callable(measure):
        return MEASURES[one_of("measure", measure, MEASURES)](counts)
    check_at_hand(measure)
    if not len(joint := counts.joint):
        return joint
    try:
        # `all_y` is the count's own tensor, which the function must not be able to change.
        given = measure(counts._replace(all_y=counts.all_y.clone()))
        scores = torch.as_tensor(given, dtype=torch.float64, device=joint.device).detach()
        if scores.shape != joint.shape:
            raise ValueError(f"it must give one score for each pair, got {tuple(scores.shape)}")
    except Exception as error:
        raise MeasureError(f"the measure, {measure_label(measure)}, failed: {error!r}") from error
    return scores.masked_fill(scores.isnan(), -math.inf)
