"""A small network that weighs the signals of a pair, learnt from true pairs and wrong ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, silu, softplus

from phsic_kernels.checks import saved_floats
from phsic_torch.scoring.link import logistic

Groups = tuple[Tensor, Tensor]  # the signals and the weights that `Judge.fit` takes

_GROUPS_PER_STEP, _LEARNING_RATE, _TUNING_STEPS = 128, 0.02, 300
_LEARNT = ("direct", "hidden", "output", "offsets", "bias")  # a prior pulls on the first three
_CONSTANT = 1e30  # the spread of a signal that never varied, and so says nothing
_WIDEST = 8.0  # standard deviations; beyond what it has seen, a signal says no more
_PATH_POINTS = 64
_ALONE = 0.3  # the weight of judging pairs one by one, against picking the true one of a group


@dataclass(frozen=True)
class Judge:
    """log-odds = direct . z + output . silu(hidden z + offsets) + bias, for standardised signals z.

    A judge never changes once it is made.
    """

    names: tuple[str, ...]
    centre: Tensor
    spread: Tensor
    direct: Tensor
    hidden: Tensor
    offsets: Tensor
    output: Tensor
    bias: Tensor

    @classmethod
    def fit(
        cls,
        names: Sequence[str],
        signals: Tensor,
        weights: Tensor,
        *,
        units: int,
        seed: int,
        prior: float = 1.0,
        steps: int = 600,
    ) -> "Judge":
        """Learn from n groups, each of one true pair followed by wrong ones made from it.

        Args:
            names: The k signals.
            signals: (n, m, k). Those of a pair must come from fits that have not seen it, or the
                judge learns to trust them too much.
            weights: (n, m): how much each pair counts. 0 marks a place that is not filled.
            units: The number of hidden units. With 0 the judge is linear.
            seed: For the first weights and the order of the groups.
            prior: How strongly the weights are pulled to zero, which counts most with few groups.
            steps: Of gradient descent.
        """
        generator, zeros = torch.Generator().manual_seed(seed), signals.new_zeros
        hidden = zeros(units, len(names), device="cpu").normal_(generator=generator)
        hidden = hidden.to(signals.device) / math.sqrt(len(names))
        learnt = [zeros(len(names)), hidden, zeros(units), zeros(units), zeros(())]
        judge = cls(tuple(names), *_centre_and_spread(signals[weights > 0]), *learnt)
        return judge._descended((signals, weights), generator, prior, steps, 0)

    def tuned(self, signals: Tensor, weights: Tensor, *, seed: int, prior: float) -> "Judge":
        """This judge after learning from other groups too, given as `fit` takes them.

        The `prior` pulls it back to what it was, so that a few groups change it little.
        """
        centre, spread = _centre_and_spread(signals[weights > 0])
        is_known = self.spread < _CONSTANT
        judge = replace(
            self,
            centre=self.centre.where(is_known, centre),
            spread=self.spread.where(is_known, spread),
            direct=self.direct * is_known,
            hidden=self.hidden * is_known,
            bias=self.bias - (weights[:, 1:].sum() / weights[:, 0].sum().clamp(min=1)).log(),
        )
        generator = torch.Generator().manual_seed(seed)
        return judge._descended((signals, weights), generator, prior, _TUNING_STEPS, 1)

    def _descended(
        self, groups: Groups, generator: torch.Generator, prior: float, steps: int, anchor: int
    ) -> "Judge":
        """By Adam. The prior pulls the weights towards `anchor` times what they are now.

        torch's own Adam would follow the caller's default device, and takes a second to import.
        """
        start = {name: getattr(self, name) for name in _LEARNT}
        values = torch.cat([tensor.flatten() for tensor in start.values()])
        sizes = [tensor.numel() for tensor in start.values()]

        def judge_of(values: Tensor) -> "Judge":
            parts = zip(start.items(), torch.split(values, sizes), strict=True)
            learnt: dict[str, Any] = {name: part.view_as(old) for (name, old), part in parts}
            return replace(self, **learnt)

        standard, weights, pulled = self._standardised(groups[0]), groups[1], sum(sizes[:3])
        shape, towards = (steps, _GROUPS_PER_STEP), anchor * values[:pulled]
        draws = torch.randint(len(weights), shape, generator=generator, device="cpu")
        mean, square = values.new_zeros(2, len(values))
        for step, rows in enumerate(draws.to(values.device), 1):
            with torch.enable_grad():
                logits = judge_of(values.requires_grad_())._logits(standard[rows])
                loss = _loss(logits, weights[rows])
            (slope,), values = torch.autograd.grad(loss, values), values.detach()
            slope[:pulled] += 2 * prior / len(weights) * (values[:pulled] - towards)
            rate = _LEARNING_RATE * (1 - (step - 1) / steps) / (1 - 0.9**step)
            size = (square.lerp_(slope.square(), 0.001) / (1 - 0.999**step)).sqrt() + 1e-8
            values = values - rate * mean.lerp_(slope, 0.1) / size
        return judge_of(values)

    def calibrated(self, true: Tensor, wrong: Tensor) -> "Judge":
        """This judge, shifted and scaled to give the odds of two equally likely kinds of pair.

        `true` and `wrong` are their signals. The order of any pairs stays as it was.
        """
        scale, shift = calibration(self.logits(true), self.logits(wrong))
        direct, output = self.direct * scale, self.output * scale
        return replace(self, direct=direct, output=output, bias=self.bias * scale + shift)

    def logits(self, signals: Tensor) -> Tensor:
        """The log-odds that each pair is true, from (..., k) signals."""
        return self._logits(self._standardised(signals))

    def effects(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """What each of (..., k) signals adds to the log-odds, and the log-odds without any.

        A signal's effect is its gradient, summed along the line from an average pair to this one.
        """
        standard = self._standardised(signals)
        shares = (torch.arange(_PATH_POINTS, device=standard.device).float() + 0.5) / _PATH_POINTS
        inner = linear(standard, self.hidden)[..., None] * shares + self.offsets[:, None]
        slopes = (inner.sigmoid() * (1 + inner * (-inner).sigmoid())).mean(dim=-1)
        gradient = self.direct + (slopes * self.output) @ self.hidden
        return standard * gradient, self._logits(torch.zeros_like(self.centre))

    def _standardised(self, signals: Tensor) -> Tensor:
        return ((signals - self.centre) / self.spread).clamp_(-_WIDEST, _WIDEST)

    def _logits(self, standard: Tensor) -> Tensor:
        units = silu(linear(standard, self.hidden, self.offsets))
        return standard @ self.direct + units @ self.output + self.bias

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Judge":
        count, units = len(state["names"]), len(state["output"])
        shapes = {name: [count] for name in ("centre", "spread", "direct")}
        shapes |= {"hidden": [units, count], "offsets": [units], "output": [units], "bias": []}
        tensors = {n: saved_floats(n, state[n], *shape).float() for n, shape in shapes.items()}
        return cls(tuple(map(str, state["names"])), **tensors)


def calibration(true: Tensor, wrong: Tensor) -> tuple[float, float]:
    """The scale and shift that turn these scores into log-odds, at even odds (Platt, 1999)."""
    scores = torch.cat([true, wrong]).numpy(force=True)
    is_true = np.arange(len(scores)) < len(true)
    weights = np.where(is_true, 1, len(true) / len(wrong))
    # Platt's targets, short of 0 and 1, keep the scale finite where the kinds never overlap.
    hits = weights * (is_true * len(true) + 1) / (len(true) + 2)
    shift, scale = logistic(np.c_[np.ones(len(scores)), scores], hits, weights - hits)[1].tolist()
    return max(scale, 0.01), shift


def _centre_and_spread(signals: Tensor) -> tuple[Tensor, Tensor]:
    spread = signals.std(dim=0, correction=0)
    return signals.mean(dim=0), spread.masked_fill(spread < 1e-6, _CONSTANT)


def _loss(logits: Tensor, weights: Tensor) -> Tensor:
    """Picking the true pair of a group orders pairs; judging each alone makes groups comparable."""
    true, wrong = logits[:, 0], logits[:, 1:] + weights[:, 1:].clamp(min=1e-30).log()
    picking = weights[:, 0] * softplus(wrong.logsumexp(dim=1) - true)
    alone = weights[:, 0] * softplus(-true) + (weights[:, 1:] * softplus(logits[:, 1:])).sum(dim=1)
    return (picking + _ALONE * alone).mean()
