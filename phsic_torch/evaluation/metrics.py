"""Ranking metrics with 95% confidence intervals. A tie counts against the scorer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

METRICS = ("recall_at_1", "recall_at_2", "mrr", "roc_auc")
_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def measure(scores: Tensor, present: Tensor) -> dict[str, Estimate]:
    """From (questions, candidates) scores with the right one first; `present` marks real ones.

    An unscorable candidate ranks last.
    """
    scores = scores.double().nan_to_num(nan=-math.inf, neginf=-math.inf)
    right, wrong, is_wrong = scores[:, 0], scores[:, 1:], present[:, 1:]
    ranks = 1 + ((wrong >= right[:, None]) & is_wrong).sum(dim=1)
    estimates = _share(ranks <= 1), _share(ranks <= 2), _mean(1 / ranks.double())
    return dict(zip(METRICS, (*estimates, _roc_auc(right, wrong, is_wrong)), strict=True))


def chance(present: Tensor) -> dict[str, Estimate]:
    """The exact expectations for a random order."""
    sizes = present.sum(dim=1).double()
    reciprocals = 1 / torch.arange(1, present.shape[1] + 1, device=present.device).double()
    harmonic = (reciprocals * present).sum(dim=1)
    values = [float(hits.div(sizes).mean()) for hits in (sizes**0, sizes.clamp(max=2), harmonic)]
    return {name: Estimate(v, v, v) for name, v in zip(METRICS, [*values, 0.5], strict=True)}


def _share(hits: Tensor) -> Estimate:
    """Wilson's interval, which stays honest near 0 and 1."""
    share, pull = float(hits.double().mean()), _Z**2 / len(hits)
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - half, share), 0.0), min(max(centre + half, share), 1.0))


def _mean(values: Tensor) -> Estimate:
    mean = float(values.mean())
    half = _Z * float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    return Estimate(mean, max(mean - half, 0.0), min(mean + half, 1.0))


def _roc_auc(right: Tensor, wrong: Tensor, is_wrong: Tensor) -> Estimate:
    """Over all right and wrong pairs pooled, with DeLong's variance taken question by question."""
    negatives, positives = wrong[is_wrong].sort().values, right.sort().values
    beats = torch.searchsorted(negatives, right.contiguous()).double() / len(negatives)
    not_above = torch.searchsorted(positives, wrong.contiguous(), right=True)
    beaten = 1 - not_above.double() / len(positives)
    from_wrong = ((beaten - beats.mean()) * is_wrong).sum(dim=1) * len(right) / len(negatives)
    return _mean(beats + from_wrong)
