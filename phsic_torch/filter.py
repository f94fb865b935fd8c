"""`filter_pairs`: keeping the pairs of a noisy corpus that fit the rest of it."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes
from phsic_torch.devices import in_plain_mode
from phsic_torch.errors import import_extra
from phsic_torch.io import PairFile, write_selected
from phsic_torch.results import Table, html_table
from phsic_torch.scoring.form import Form, best_first
from phsic_torch.scoring.kernel_pmi import KernelPMI
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import Tally
from phsic_torch.scoring.training import CrossFit

_EXAMPLES, _MISMATCHES = 3, 1000
# The refit drops what would be rejected, within these shares: enough to shed the noise under a
# lenient cut, and not so much that a strict one starves the model.
_LEAST_DROPPED, _MOST_DROPPED = 0.1, 0.5


class FilteredPair(NamedTuple):
    row: int
    x: Any
    y: Any
    score: float
    kept: bool


@dataclass(frozen=True)
class FilterResult:
    """What `filter_pairs` decided about each pair.

    Attributes:
        scores: One score for each pair, NaN where it has none.
        kept: One boolean for each pair.
        cut: The lowest score that is kept.
        near_cut: A few pairs from either side of the cut.
        mismatched: The scores of up to 1,000 shuffled pairs, by which to judge the cut.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, filter_pairs, read_pairs, sample_path
        >>> pairs = read_pairs(sample_path())
        >>> result = filter_pairs(pairs, keep=0.5, model=PHSIC(HashedNgrams(64)))
        >>> result.write("kept.tsv", "rejected.tsv")
    """

    scores: Tensor
    kept: Tensor
    cut: float
    near_cut: Table[FilteredPair]
    mismatched: Tensor
    _file: PairFile | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The numbers of pairs kept, and rejected for each reason."""
        kept, unscorable = int(self.kept.sum()), int(self.scores.isnan().sum())
        low = len(self.kept) - kept - unscorable
        return {"kept": kept, "low_score": low, "unscorable": unscorable}

    def write(self, kept: Any, rejected: Any = ()) -> None:
        """Copy the records of a `read_pairs` file, unchanged and in order.

        Args:
            kept: The path for the kept records, or two paths for aligned files.
            rejected: Likewise for the others. By default they are not written.
        """
        if self._file is None:
            raise ValueError("only a read_pairs file can be written: select rows by kept.numpy()")
        write_selected(self._file, self.kept.numpy(), kept, rejected)

    def to_pandas(self) -> Any:
        """The score and verdict of each pair, to join to your own table."""
        columns = {"score": self.scores.numpy(), "kept": self.kept.numpy()}
        return import_extra("pandas", "pandas").DataFrame(columns)

    def _repr_html_(self) -> str:
        summary = html_table([*self.counts, "cut"], [[*self.counts.values(), self.cut]])
        return summary + html_table(FilteredPair._fields, self.near_cut, "pairs near the cut")


@in_plain_mode
@torch.no_grad()
def filter_pairs(
    xs: Any,
    ys: Any = None,
    *,
    keep: float | None = None,
    threshold: float | None = None,
    model: Scorer | None = None,
    client: Any = None,
) -> FilterResult:
    """Choose the pairs of a noisy corpus that fit the rest of it best.

    Args:
        xs: Texts, or an (n, d) array or tensor. With no `ys`, the pairs themselves:
            `read_pairs(...)`, a table of two columns, or an iterable of pairs or of batches.
        ys: The other side, with as many rows.
        keep: The share of the pairs to keep, from 0 to 1.
        threshold: In place of `keep`, the lowest score to keep.
        model: A fitted scorer is used as it is. An unfitted one, by default `KernelPMI()`, lends
            its settings: each pair is then scored by a fit on other pairs, less the worst.
        client: A `distributed.Client`, to do the work on a Dask cluster.

    Returns:
        A `FilterResult`.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, filter_pairs, read_pairs, sample_path
        >>> pairs = read_pairs(sample_path())
        >>> result = filter_pairs(pairs, keep=0.5, model=PHSIC(HashedNgrams(64)))
        >>> result.counts["kept"]
        101
    """
    _check_cut(keep, threshold)
    model = KernelPMI() if model is None else model
    if not isinstance(model, Scorer):
        raise TypeError(f"model must be a KernelPMI or a PHSIC, got {type(model).__name__}")
    pairs = as_pairs(xs, ys).rereadable()
    pairs.first()
    passes = Passes(pairs, client)
    if model.n_pairs:
        scores = model.score(pairs, client=client).float().cpu()
        forms, folds = [model._form()], np.zeros(len(scores), dtype=np.uint8)
    else:
        cross_fit = CrossFit.prepare(model._training(passes))
        forms, folds = cross_fit.forms(_trusted(cross_fit, keep, threshold)), cross_fit.folds
        scores = cross_fit.scores(forms)[0]
    order = best_first(scores)
    count = _count_kept(scores, keep, threshold)
    cut = float(scores[order[count - 1]]) if count else math.inf
    file = xs if isinstance(xs, PairFile) else None
    near, mismatched = _near(passes, scores, order, count), _mismatched(passes, forms, folds)
    return FilterResult(scores, _first(order, count), cut, near, mismatched, file)


def _check_cut(keep: float | None, threshold: float | None) -> None:
    if (keep is None) == (threshold is None):
        raise ValueError("give either keep (a fraction) or threshold (a score), and not both")
    if keep is not None and not (isinstance(keep, Real) and 0 <= keep <= 1):
        raise ValueError(f"keep must be a fraction from 0 to 1, got {keep!r}")
    if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
        raise ValueError(f"threshold must be a number, got {threshold!r}")


def _trusted(cross_fit: CrossFit, keep: float | None, threshold: float | None) -> Any:
    """The pairs to refit on: those that a first round of cross-fitting scores best."""
    scores, tally = cross_fit.scores(cross_fit.forms())
    tally.warn(None)
    usable = tally.rows - tally.unscorable
    least, most = (math.ceil(usable * (1 - share)) for share in (_MOST_DROPPED, _LEAST_DROPPED))
    trusted = min(max(_count_kept(scores, keep, threshold), least), most)
    return _first(best_first(scores), trusted).numpy()


def _mismatched(passes: Passes, forms: list[Form], folds: Any) -> Tensor:
    rows = np.random.default_rng(0).choice(len(folds), min(len(folds), _MISMATCHES), replace=False)
    (xs, ys), scores = passes.rows_at(rows), []
    for fold, form in enumerate(forms):
        if len(places := np.flatnonzero(folds[rows] == fold)):
            shuffled = xs[places], ys[np.roll(places, 1)]
            scores.append(form.score(rows[places].tolist(), *shuffled, Tally()).float().cpu())
    return torch.cat(scores)


def _count_kept(scores: Tensor, keep: float | None, threshold: float | None) -> int:
    if keep is None:
        return int((scores.double() >= float(threshold or 0)).sum())
    return min(round(keep * len(scores)), int((~scores.isnan()).sum()))


def _first(order: Tensor, count: int) -> Tensor:
    return torch.zeros_like(order, dtype=torch.bool).index_fill_(0, order[:count], True)


def _near(passes: Passes, scores: Tensor, order: Tensor, count: int) -> Table[FilteredPair]:
    start = max(count - _EXAMPLES, 0)
    rows = order[start : count + _EXAMPLES]
    rows = rows[~scores[rows].isnan()]
    xs, ys = (column.listed() for column in passes.rows_at(rows.numpy()))
    kept = (np.arange(start, start + len(rows)) < count).tolist()
    found = zip(rows.tolist(), xs, ys, scores[rows].tolist(), kept, strict=True)
    return Table((FilteredPair(*fields) for fields in found), FilteredPair._fields)
