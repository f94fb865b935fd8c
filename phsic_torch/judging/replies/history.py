"""KernelPMI over a context's history. Each turn is projected once, and a context mixes its turns.

With f a turn's kernel features and p their leading principal components, x is

    [f(last) + 0.3 f(earlier), 0.6 p(turn before), 0.7 p(the last speaker's), 0.7 p(the other's)]

where a group of turns gives its mean, weighted by 0.8 for each turn of age.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from phsic_kernels.checks import saved_floats
from phsic_kernels.encoders.base import Side, is_blank
from phsic_kernels.inputs import Inputs
from phsic_kernels.products import inner_products
from phsic_torch.data.columns import Column, Positions
from phsic_torch.data.contexts import Contexts
from phsic_torch.data.passes import Shard
from phsic_torch.judging.replies.terms import Bags, Rarity
from phsic_torch.scoring.canonical import canonical_directions, leading_svd
from phsic_torch.scoring.kernel_pmi import usual_lexical_weight, usual_ridge
from phsic_torch.scoring.space import SIDES, Space, Tally
from phsic_torch.scoring.statistics import Moments

DEPTH = 32  # the turns that are read, counting back from the last
_MIXED_TURNS = 12  # older ones would weigh next to nothing in x
DECAY = 0.8
BATCH_ROWS = 2048
_EARLIER, _BEFORE, _SPEAKER = 0.3, 0.6, 0.7
_COMPONENTS, _RANK = 320, 192
_COMOMENTS = ("xy", "xx", "yy")


def newest_turns(contexts: Contexts, most: int, device: torch.device) -> tuple[list[str], Tensor]:
    """The distinct turns, and for each context their places, newest first, padded with -1."""
    places: dict[str, int] = {}
    rows = [
        [places.setdefault(turn, len(places)) for turn in turns[: -most - 1 : -1]]
        or [places.setdefault("", len(places))]
        for turns in contexts.turns
    ]
    depth = max(map(len, rows), default=1)
    padded = [row + [-1] * (depth - len(row)) for row in rows]
    return list(places), torch.tensor(padded, dtype=torch.long, device=device).view(-1, depth)


def mixing_weights(slots: Tensor, groups: int) -> Tensor:
    """(groups, n, turns): the share of each turn in each part of x."""
    ages = torch.arange(slots.shape[1], device=slots.device)
    faded = (slots >= 0) * DECAY ** ages.float()

    def mean_of(members: Tensor) -> Tensor:
        return faded * members / (faded * members).sum(dim=1, keepdim=True).clamp(min=1e-6)

    if groups == 1:  # fitted without any history
        return mean_of(ages == 0)[None]
    speakers = (_SPEAKER * mean_of((ages > 1) & (ages % 2 == side)) for side in (0, 1))
    last = mean_of(ages == 0) + _EARLIER * mean_of(ages > 0)
    return torch.stack([last, _BEFORE * mean_of(ages == 1), *speakers])


def mixed(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(slots.clamp(min=0), rows, per_sample_weights=weights, mode="sum")


@dataclass(frozen=True)
class Variates:
    """How features become the variates a and b, whose PMI is a sum over their columns.

    A turn has one block of columns in `matrices["x"]` for each part of x; a is their mix, less
    `offset`. The matrix for y has one more column, which tells true replies from given wrong ones.
    """

    means: dict[Side, Tensor]
    matrices: dict[Side, Tensor]
    offset: Tensor
    gains: Tensor
    penalties: Tensor

    @property
    def groups(self) -> int:
        return self.matrices["x"].shape[1] // len(self.gains)

    def of_contexts(self, turns: Tensor, slots: Tensor) -> Tensor:
        """a, from the projections of the turns."""
        slots = slots[:, :_MIXED_TURNS]
        blocks, weights = (
            torch.split(turns, len(self.gains), dim=1),
            mixing_weights(slots, self.groups),
        )
        parts = (mixed(block, slots, w) for block, w in zip(blocks, weights, strict=True))
        return sum(parts, -self.offset)

    def with_taught(self, weights: Tensor) -> "Variates":
        y = torch.cat([self.matrices["y"][:, :-1], weights.float()[:, None]], dim=1)
        return replace(self, matrices=self.matrices | {"y": y})

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: dict[str, Any], space: Space) -> "Variates":
        rank = len(state["gains"])
        columns = {"x": state["matrices"]["x"].shape[1], "y": rank + 1}
        if columns["x"] not in (rank, 4 * rank):
            raise ValueError("the projection of the turns has the wrong width")
        widths = space.widths
        return cls(
            {s: saved_floats("a mean", state["means"][s], widths[s]) for s in SIDES},
            {
                s: saved_floats("a projection", state["matrices"][s], widths[s], columns[s])
                for s in SIDES
            },
            *(saved_floats(n, state[n], rank).float() for n in ("offset", "gains", "penalties")),
        )


class Learnt(NamedTuple):
    """What is kept of some training pairs. Two of these add."""

    moments: Moments
    rarity: Rarity
    tally: Tally

    def merged(self, other: "Learnt") -> "Learnt":
        return Learnt(*map(operator.add, self, other))


@dataclass(frozen=True)
class HistorySpace:
    """The features of contexts and replies, with what a sample has settled about them."""

    space: Space
    centre: Tensor  # of a turn's features, so that a missing turn counts as an average one
    weights: dict[Side, Tensor]  # of the kernel to which each feature belongs
    components: Tensor | None  # None where no context has more than one turn

    @classmethod
    def fit(cls, space: Space, contexts: Contexts, replies: Column, seed: int) -> "HistorySpace":
        features, weights = {}, {}
        for inputs in space.inputs(range(len(replies)), contexts, replies):
            side = inputs.side
            features[side] = space.maps[side](inputs)[inputs.usable]
            if not len(features[side]):
                raise ValueError(f"every {side} is blank or has no known word: nothing to fit")
            variances = features[side].var(dim=0, correction=0)
            weights[side] = torch.ones_like(variances)
            if space.recipes[side].lexical:
                main, words = space.columns(side, "main"), space.columns(side, "lexical")
                totals = float(variances[main].sum()), float(variances[words].sum())
                weights[side][words] = usual_lexical_weight(*totals)
        centre, components = features["x"].mean(dim=0), None
        if any(len(turns) > 1 for turns in contexts.turns):
            scale = weights["x"].sqrt()
            axes = leading_svd((features["x"] - centre) * scale, _COMPONENTS, seed)[2]
            components = (axes[:, :_COMPONENTS].T * scale).contiguous()
        return cls(space, centre, weights, components)

    @property
    def widths(self) -> dict[str, int]:
        added = 0 if self.components is None else 3 * len(self.components)
        return self.space.widths | {"x": self.space.widths["x"] + added}

    @torch.no_grad()
    def learn(self, shard: Shard, skipped: Positions) -> Learnt:
        """From a shard's pairs, but for those at the `skipped` positions."""
        device = self.space.device
        moments, tally = Moments.empty(self.widths, _COMOMENTS, device), Tally()
        rarity = Rarity.of(Bags.of([], device))
        for rows, contexts, replies in shard.batches(BATCH_ROWS):
            assert isinstance(contexts, Contexts)
            # A row with negatives and no reply is there for the judge alone.
            is_pair = [
                not (wrong and is_blank(y))
                for wrong, y in zip(contexts.negatives, replies.listed(), strict=True)
            ]
            kept = np.flatnonzero(~np.isin(rows, skipped) & is_pair)
            if len(kept):
                moments.absorb(self._features(contexts[kept], replies[kept], tally), torch.float32)
                rarity += Rarity.of(Bags.of(replies[kept].distinct()[0].listed(), device))
        return Learnt(moments, rarity, tally)

    def _features(self, contexts: Contexts, replies: Column, tally: Tally) -> dict[str, Tensor]:
        texts, slots = newest_turns(contexts, _MIXED_TURNS, self.space.device)
        x, y = Inputs(texts, "x", slots.device), Inputs(replies.values, "y", slots.device)
        turns, fy = self.space.maps["x"](x) - self.centre, self.space.maps["y"](y)
        usable = x.usable[slots[:, 0]] & y.usable
        slots = slots.masked_fill(~x.usable[slots], -1)
        main, *others = mixing_weights(slots, 1 if self.components is None else 4)
        parts = [mixed(turns, slots, main)]
        if self.components is not None:
            reduced = inner_products(turns, self.components)
            parts += [mixed(reduced, slots, weights) for weights in others]
        y.leave_out(~usable)
        tally.note(y)
        tally.truncated += x.truncated
        return {"x": torch.cat(parts, dim=1)[usable], "y": fy[usable]}

    def solve(self, moments: Moments, seed: int) -> Variates:
        ridged = {}
        for side in SIDES:
            ridged[side] = moments.covariance(side * 2).float()  # enough, under so large a ridge
            diagonal, weights = ridged[side].diagonal(), self.weights[side]
            variance = float(diagonal[self.space.columns(side, "main")].sum())
            weights = torch.cat([weights, weights.new_ones(len(diagonal) - len(weights))])
            diagonal += usual_ridge(variance, moments.count) / weights
        canonical = canonical_directions(
            ridged["x"], ridged["y"], moments.covariance("xy").float(), _RANK, seed
        )
        blocks = [canonical.x[: len(self.centre)]]
        if self.components is not None:
            rest = torch.split(canonical.x[len(self.centre) :], len(self.components))
            blocks += [self.components.T @ block for block in rest]
        gains, penalties, _ = canonical.pmi_terms()
        return Variates(
            {"x": self.centre, "y": moments.means["y"].float()},
            {"x": torch.cat(blocks, dim=1), "y": pad(canonical.y, (0, 1))},
            moments.means["x"].float() @ canonical.x,
            gains,
            penalties,
        )
