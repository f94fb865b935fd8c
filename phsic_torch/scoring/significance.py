"""What a score or an HSIC is worth against mismatched pairs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from phsic_torch.scoring.form import Form
from phsic_torch.scoring.moments import Moments
from phsic_torch.scoring.space import SIDES, Space
from phsic_torch.scoring.training import Statistics

_LEAST_TO_HOLD_OUT = 100


def mismatched_scores(
    space: Space, statistics: Statistics, solve: Callable[[Space, Moments], Form]
) -> Tensor:
    """The sorted scores of each sampled x with every other sampled y.

    The sample is first taken out of the moments: a model scores the texts that it has seen
    differently, even in other pairs.
    """
    moments, features = statistics.moments, statistics.reference.features
    if moments.count >= _LEAST_TO_HOLD_OUT:
        features = {side: rows[: moments.count // 4] for side, rows in features.items()}
        held = Moments.empty(space.widths, tuple(moments.comoments), space.device)
        held.absorb(features, torch.float64)
        moments = moments - held
    form = solve(space, moments)
    a, b = (form.vectors_of_features(features[side], side) for side in SIDES)
    return (a @ b.T)[~torch.eye(len(a), dtype=torch.bool, device=a.device)].sort().values


def percentiles(scores: Tensor, mismatched: Tensor) -> Tensor:
    """From 0 to 100. Ties, within float32 rounding, count as half."""
    values = scores.detach().double()
    slack = 1e-5 * mismatched.std()
    below = torch.searchsorted(mismatched, values - slack)
    not_above = torch.searchsorted(mismatched, values + slack, right=True)
    shares = (below + not_above).to(scores.dtype) * (50 / len(mismatched))
    return shares.masked_fill(scores.isnan(), math.nan)


def permutation_p_value(fx: Tensor, fy: Tensor, permutations: int, seed: int) -> float:
    """The share of shuffles of y, counting the true order, whose HSIC reaches the true one."""
    fx, fy = (rows.double() - rows.double().mean(dim=0) for rows in (fx, fy))
    if fx.shape[1] * fy.shape[1] <= 16 * len(fx):

        def statistic(order: Tensor) -> Tensor:
            return (fx.T @ fy[order]).square().sum()

    else:  # wide features: shuffling the sample's Gram matrix is cheaper
        gram_x, gram_y = (fx @ fx.T).flatten(), fy @ fy.T

        def statistic(order: Tensor) -> Tensor:
            return gram_x @ gram_y[order].index_select(1, order).flatten()

    generator = torch.Generator().manual_seed(seed)
    orders = (
        torch.randperm(len(fx), generator=generator, device="cpu") for _ in range(permutations)
    )
    shuffled = torch.stack([statistic(order.to(fx.device)) for order in orders])
    observed = statistic(torch.arange(len(fx), device=fx.device))
    return (1 + int((shuffled >= observed * (1 - 1e-9)).sum())) / (1 + permutations)
