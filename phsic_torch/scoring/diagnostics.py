"""Which training pairs gave a score."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phsic_kernels.checks import warn
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.results import Table, html_table
from phsic_torch.scoring.fitted import Fitted
from phsic_torch.scoring.form import NO_SCORE
from phsic_torch.scoring.space import Rows, Tally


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


def explain(fitted: Fitted, pair: Rows, passes: Passes, top_k: int) -> Explanation:
    """Pair i's term is (f(x_i) - mean) . directions[x] times the same for y, over their number."""
    form, space, count, tally = fitted.form, fitted.space, fitted.count, Tally()
    features, usable = space.features(pair, Tally())
    if not usable.all():
        raise ValueError(NO_SCORE)
    score, directions = float(form.score(pair, Tally())), fitted.solver.directions(form, features)

    def terms_of(shard: Shard) -> Tensor:
        parts = []
        for batch in shard.batches(space.batch_rows()):
            features, usable = space.features(batch, tally)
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
