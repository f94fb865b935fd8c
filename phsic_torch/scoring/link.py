"""The rising curve that turns a score into bits: the log-odds that its pair is a true one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.checks import saved_floats, whole_number
from phsic_kernels.scaling import along

Floats = NDArray[np.float64]

_BENDS = (0, 1, 3, 6, 12)
_PRICE = 2  # in nats of likelihood, for each bend
_LEAST_RISE = 1e-3  # between two knots, so that bits keep the order of scores
_SUMMARY = 600  # scores that stand for those of all the mismatched pairs
_LOG_FROM = 0.1  # a score that is a ratio gets a logarithm, from about this size on


@dataclass(frozen=True)
class Link:
    """A line through knots, over the scores or over something like their logarithms."""

    knots: Tensor
    bits: Tensor
    is_logarithmic: bool
    count: int  # of the pairs that the model had when this was fitted

    def __call__(self, scores: Tensor) -> Tensor:
        knots, bits = self.knots.to(scores.device), self.bits.to(scores.device)
        values = scores.double()
        values = (values / _LOG_FROM).asinh() if self.is_logarithmic else values
        beyond = values - values.clamp(knots[0], knots[-1])  # where no held-out pair has been
        return (along(knots, bits, values) + _LEAST_RISE * beyond.asinh()).to(scores.dtype)

    @classmethod
    def fit(cls, true: Floats, mismatched: Floats, worth: float, count: int) -> "Link":
        """By logistic regression, with as many bends as pay. The `true` are `worth` so many pairs.

        Each kind of pair gets a trace of the other, which bounds the bits by what these can show.
        """
        summary, shares = _summarised(mismatched)
        scores, odds = np.r_[true, summary], len(mismatched) / len(true)
        of_true = np.r_[np.full(len(true), 1 / len(true)), np.zeros(len(summary))]
        of_false = np.r_[np.zeros(len(true)), shares]
        hits, misses = worth * of_true + 0.05 * of_false, worth * odds * of_false + of_true
        fits = []
        for is_logarithmic in (False, True):
            values = np.arcsinh(scores / _LOG_FROM) if is_logarithmic else scores
            for bends in _BENDS:
                knots = _knots(values, len(true), bends)
                loss, logits = _rising_logits(values, knots, hits, misses)
                fits.append(
                    (loss + _PRICE * (bends + is_logarithmic), knots, logits, is_logarithmic)
                )
        _, knots, logits, is_logarithmic = min(fits, key=lambda fit: fit[0])
        bits = (logits + math.log(misses.sum() / hits.sum())) / math.log(2)
        return cls(torch.from_numpy(knots), torch.from_numpy(bits), is_logarithmic, count)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Link":
        knots = saved_floats("the link's knots", state["knots"], None).double()
        bits = saved_floats("the link's bits", state["bits"], len(knots)).double()
        if len(knots) < 2 or (knots.diff() <= 0).any() or (bits.diff() <= 0).any():
            raise ValueError("the link does not rise")
        count = whole_number("count", state["count"], 2, 2**62)
        return cls(knots, bits, bool(state["is_logarithmic"]), count)


def _summarised(scores: Floats) -> tuple[Floats, Floats]:
    """The means and the shares of runs of the scores. The highest, which are rare, stand alone."""
    edges = np.unique((np.linspace(0, 1, _SUMMARY + 1) ** 3 * len(scores)).astype(int))
    sizes = np.diff(edges)
    return np.add.reduceat(np.sort(scores)[::-1], edges[:-1]) / sizes, sizes / len(scores)


def _knots(values: Floats, true: int, bends: int) -> Floats:
    """The ends, and quantiles of the first so many values that reach well into their tails."""
    shares = 1 / (1 + np.exp(-np.linspace(-1, 1, bends + 2)[1:-1] * (2 + bends / 4)))
    inner, low, high = np.quantile(values[:true], shares), values.min(), values.max()
    gaps = np.minimum(np.diff(inner, prepend=low), high - inner)
    return np.hstack([low, inner[gaps > 1e-6 * (high - low)], high if high > low else low + 1])


def _rising_logits(
    values: Floats, knots: Floats, hits: Floats, misses: Floats
) -> tuple[float, Floats]:
    """The least loss, and its logits at the knots. A stretch that would fall is held level."""
    ramps = ((values[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
    basis, rises = np.c_[np.ones(len(values)), ramps], np.ones(len(knots), dtype=bool)
    while True:
        loss, found = logistic(basis[:, rises], hits, misses)
        steps = np.zeros(len(knots))
        steps[rises] = found
        if steps[1:].min() >= 0:
            return loss, np.cumsum(np.r_[steps[0], steps[1:] + _LEAST_RISE])
        rises[1 + steps[1:].argmin()] = False


def logistic(basis: Floats, hits: Floats, misses: Floats, ridge: float = 0) -> tuple[float, Floats]:
    """The least loss and its weights, by Newton's method with its steps halved until they help.

    The first column of `basis` is all ones, and `ridge` pulls on the weights of the others.
    """
    totals, weights = hits + misses, np.zeros(basis.shape[1])
    weights[0] = math.log(hits.sum() / misses.sum())
    pull = np.r_[0, np.full(len(weights) - 1, ridge)]

    def loss_at(weights: Floats) -> float:
        logits = basis @ weights
        return float(totals @ np.logaddexp(0, logits) - hits @ logits + pull @ weights**2 / 2)

    loss, gain = loss_at(weights), math.inf
    while gain > 1e-3:
        chances = (1 + np.tanh(basis @ weights / 2)) / 2
        curvature = (basis.T * (totals * chances * (1 - chances))) @ basis
        slope = basis.T @ (hits - totals * chances) - pull * weights
        step = np.linalg.solve(curvature + np.diag(pull + 1e-6), slope)
        while (lower := loss_at(weights + step)) > loss:
            step /= 2
        weights, loss, gain = weights + step, lower, loss - lower
    return loss, weights
