"""Association measures. Each takes float64 counts c(x,y), c(x), c(y) and the number of pairs n."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_SMOOTHING = 0.75


class Counts(NamedTuple):
    joint: Tensor
    x: Tensor
    y: Tensor
    n: float
    all_y: Tensor  # c(y) of every word, for measures that reweight them


def pmi(c: Counts) -> Tensor:
    """log2(n c(x,y) / (c(x) c(y))), grouped so that true ties for one x stay exact ties."""
    return (c.joint / c.y * (c.n / c.x)).log2()


def positive_pmi(c: Counts) -> Tensor:
    return pmi(c).clamp(min=0)


def smoothed_pmi(c: Counts) -> Tensor:
    """PMI with c(y) raised to 0.75, which tempers rare y (Levy, Goldberg and Dagan 2015)."""
    return (c.joint / c.y**_SMOOTHING * ((c.all_y.double() ** _SMOOTHING).sum() / c.x)).log2()


def npmi(c: Counts) -> Tensor:
    """PMI / -log2 P(x,y), with its limits: -1 for never together and 1 for always."""
    ratio = (pmi(c) / (c.n / c.joint).log2()).clamp(-1, 1)
    return ratio.masked_fill(c.joint == 0, -1).masked_fill(c.joint == c.n, 1)


def log_dice(c: Counts) -> Tensor:
    return 14 + (2 * c.joint / (c.x + c.y)).log2()


def t_score(c: Counts) -> Tensor:
    return (c.joint - c.x * c.y / c.n) / c.joint.sqrt()


def log_likelihood(c: Counts) -> Tensor:
    """Dunning's G^2 over the 2 x 2 table. It is large for avoidance as well as attraction."""
    not_x, not_y = c.n - c.x, c.n - c.y
    cells = (
        (c.joint, c.x * c.y),
        (c.x - c.joint, c.x * not_y),
        (c.y - c.joint, not_x * c.y),
        (not_x - c.y + c.joint, not_x * not_y),
    )
    terms = [torch.xlogy(seen, seen * c.n / margins.clamp(min=1)) for seen, margins in cells]
    return 2 * (terms[0] + terms[1] + terms[2] + terms[3]).clamp(min=0)


def average_mi(c: Counts) -> Tensor:
    """The mutual information in bits of "is x" and "is y": Rosenfeld's trigger-pair measure."""
    return log_likelihood(c) / (2 * c.n * math.log(2))


MEASURES: dict[str, Callable[[Counts], Tensor]] = {
    "pmi": pmi,
    "ppmi": positive_pmi,
    "smoothed-pmi": smoothed_pmi,
    "npmi": npmi,
    "log-dice": log_dice,
    "t-score": t_score,
    "log-likelihood": log_likelihood,
    "average-mi": average_mi,
}
