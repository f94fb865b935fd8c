"""What a score is worth against mismatched pairs, and which training pairs gave it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phsic_kernels.checks import warn
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.results import Table, html_table
from phsic_torch.scoring.form import Form, Solve
from phsic_torch.scoring.space import SIDES, Space, Tally
from phsic_torch.scoring.statistics import Moments, Statistics

_LEAST_TO_HOLD_OUT = 100


def mismatched_scores(space: Space, statistics: Statistics, solve: Solve) -> Tensor:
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


class Influence(NamedTuple):
    row: int
    x: Any
    y: Any
    term: float


@dataclass(frozen=True)
class Explanation:
    """Why a pair got its score, as `explain` tells it. `score` is `terms.sum() + rest`.

    Attributes:
        score: The pair's score.
        raising: The training pairs that raise it most, each with its `row`, `x`, `y` and `term`.
        lowering: Those that lower it most.
        terms: One term for each training pair.
        rest: Zero for PHSIC. For KernelPMI, the plain cosine and the parts that depend on x or
            on y alone.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> model = PHSIC(HashedNgrams(256)).fit(xs, ys)
        >>> model.explain("Where?", "In Paris.", xs, ys).raising[0].row
        2
    """

    score: float
    raising: Table[Influence]
    lowering: Table[Influence]
    terms: Tensor
    rest: float

    def to_pandas(self) -> Any:
        """Give a `pandas.DataFrame` of the pairs that raise the score, then those that lower it."""
        return Table([*self.raising, *self.lowering], Influence._fields).to_pandas()

    def _repr_html_(self) -> str:
        caption = f"score {self.score:.4g}: the training pairs that raise and lower it most"
        return html_table(Influence._fields, [*self.raising, *self.lowering], caption)


@torch.no_grad()
def explain(
    form: Form, directions: dict[str, Tensor], count: int, passes: Passes, score: float, top_k: int
) -> Explanation:
    """Pair i's term is (f(x_i) - mean) . directions[x] times the same for y, over `count`."""
    space, tally = form.space, Tally()

    def terms_of(shard: Shard) -> Tensor:
        parts = []
        for batch in shard.batches(space.batch_rows()):
            features, usable = space.features(*space.inputs(*batch), tally)
            left, right = (
                (features[side][:, : len(mean)].double() - mean) @ directions[side]
                for side, mean in form.means.items()
            )
            parts.append(left.new_zeros(len(usable)).masked_scatter_(usable, left * right / count))
        return torch.cat(parts)

    passes.allow_rereading()
    passes.first()
    terms = passes.each("explaining", terms_of)[0]
    if tally.rows - tally.unscorable != count:
        warn(
            f"the model was fitted on {count:,} pairs but {tally.rows - tally.unscorable:,} were "
            "passed in, so the terms do not add up to the score"
        )
    raising, lowering = (_strongest(terms, sign, top_k, passes) for sign in (1, -1))
    return Explanation(score, raising, lowering, terms, score - float(terms.sum()))


def _strongest(terms: Tensor, sign: int, top_k: int, passes: Passes) -> Table[Influence]:
    order = (sign * terms).argsort(descending=True, stable=True)[:top_k]
    rows = order[sign * terms[order] > 0].cpu().numpy()
    xs, ys = passes.rows_at(rows)
    found = zip(rows.tolist(), xs.listed(), ys.listed(), terms[rows].tolist(), strict=True)
    return Table((Influence(*fields) for fields in found), Influence._fields)
