"""A score as a sum of one term for each training pair."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phsic_torch.data.passes import Passes, Shard
from phsic_torch.data.values import listed
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.tally import Tally
from phsic_torch.table import Table, html_table


class Influence(NamedTuple):
    row: int
    x: Any
    y: Any
    term: float


@dataclass(frozen=True)
class Explanation:
    """`score` is `terms.sum() + rest`. For PHSIC `rest` is zero.

    For KernelPMI it holds the plain cosine, and the parts that depend on x or on y alone.
    """

    score: float
    raising: Table[Influence]
    lowering: Table[Influence]
    terms: Tensor
    rest: float

    def to_pandas(self) -> Any:
        """The pairs that raise the score, then those that lower it."""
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
        warnings.warn(
            f"the model was fitted on {count:,} pairs but {tally.rows - tally.unscorable:,} were "
            "passed in, so the terms do not add up to the score",
            stacklevel=6,
        )
    raising, lowering = (_strongest(terms, sign, top_k, passes) for sign in (1, -1))
    return Explanation(score, raising, lowering, terms, score - float(terms.sum()))


def _strongest(terms: Tensor, sign: int, top_k: int, passes: Passes) -> Table[Influence]:
    order = (sign * terms).argsort(descending=True, stable=True)[:top_k]
    rows = order[sign * terms[order] > 0].cpu().numpy()
    xs, ys = passes.rows_at(rows)
    found = zip(rows.tolist(), listed(xs), listed(ys), terms[rows].tolist(), strict=True)
    return Table((Influence(*fields) for fields in found), Influence._fields)
