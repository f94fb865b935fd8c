"""`filter_pairs`: keeping the pairs of a noisy corpus that fit the rest of it."""

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.devices import DeviceLike, in_plain_mode
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.kernels.base import EncoderLike, as_encoder
from phsic_torch.data.pairs import Pairs, as_pairs
from phsic_torch.data.passes import Passes
from phsic_torch.errors import import_extra
from phsic_torch.io import PairFile, write_selected
from phsic_torch.judging.translations.scorer import FAULTS, OUTRIGHT_FAULTS, TranslationScorer
from phsic_torch.judging.translations.training import learn_translations
from phsic_torch.results import Table, html_table
from phsic_torch.scoring.folds import CrossFit, fingerprints, held_out_scores, shuffled_within
from phsic_torch.scoring.form import Form, as_float32, best_first
from phsic_torch.scoring.scorer import KernelPMI, Scorer

_REASONS = (*FAULTS, "duplicate", "unscorable")
_LOW_SCORE, _DUPLICATE, _UNSCORABLE = map(_REASONS.index, ("low score", "duplicate", "unscorable"))
_KEPT = len(_REASONS)
_TRANSLATION_FEATURES = 512
_EXAMPLES, _SHUFFLED, _SHUFFLED_TO_ESTIMATE = 3, 1000, 5000
# The refit drops what would be rejected, within these shares: enough to shed the noise under a
# lenient cut, and not so much that a strict one starves the model.
_LEAST_DROPPED, _MOST_DROPPED = 0.1, 0.5

_LEVELS = np.geomspace(0.02, 0.9, 24)
_STANDARD_ERRORS = 3  # wide, or the least of many levels would be one that is low by chance


class FilteredPair(NamedTuple):
    row: int
    x: Any
    y: Any
    score: float
    kept: bool


@dataclass(frozen=True, repr=False)
class FilterResult:
    """What `filter_pairs` decided about each pair.

    Attributes:
        scores: One score for each pair, NaN where it has none.
        kept: One boolean for each pair.
        cut: The lowest score that is kept.
        near_cut: A few pairs from either side of the cut.
        mismatched: The scores of up to 1,000 shuffled pairs, by which to judge the cut.
        bad_share: The estimated share of bad pairs, if no cut was given. Blank pairs, and any
            duplicates that were dropped, are not counted.
        model: The fitted model that gave the scores, to `save` or to use on another file. None
            where the pairs were scored by several fits of a `KernelPMI` or `PHSIC`.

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
    bad_share: float | None = None
    model: Any = None
    # Places in _REASONS, where a score is not the only reason.
    _codes: NDArray[np.uint8] | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The numbers `kept`, `low_score` and `unscorable`, and of any other reason that came.

        A key is the reason with an underscore for each space.
        """
        counts = np.bincount(self._reason_codes(), minlength=_KEPT + 1).tolist()
        shown = [_LOW_SCORE, _UNSCORABLE, *(code for code in range(_KEPT) if counts[code])]
        return {"kept": counts[_KEPT]} | {_REASONS[c].replace(" ", "_"): counts[c] for c in shown}

    @cached_property
    def reasons(self) -> list[str | None]:
        """For each pair, why it was rejected, such as "numbers differ", or None if it was kept."""
        reasons: list[str | None] = np.array([*_REASONS, None])[self._reason_codes()].tolist()
        return reasons

    def _reason_codes(self) -> NDArray[np.uint8]:
        by_score = np.where(self.scores.isnan(), _UNSCORABLE, _LOW_SCORE)
        codes = by_score if self._codes is None else self._codes
        return np.where(self.kept.numpy(), _KEPT, codes).astype(np.uint8)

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
        """The score and verdict of each pair, to join to your own table.

        For translations, or where duplicates were dropped, it has the `reason` too.
        """
        columns: dict[str, Any] = {"score": self.scores.numpy(), "kept": self.kept.numpy()}
        if self._codes is not None:
            columns["reason"] = self.reasons
        return import_extra("pandas", "pandas").DataFrame(columns)

    def __repr__(self) -> str:
        return f"<FilterResult of {len(self.kept):,} pairs: {self.counts}, cut at {self.cut:.4g}>"

    def _repr_html_(self) -> str:
        facts: dict[str, float] = {**self.counts, "cut": self.cut}
        if self.bad_share is not None:
            facts["bad_share"] = self.bad_share
        summary = html_table(list(facts), [facts.values()])
        return summary + html_table(FilteredPair._fields, self.near_cut, "pairs near the cut")


@in_plain_mode
@torch.no_grad()
def filter_pairs(
    xs: Any,
    ys: Any = None,
    *,
    keep: float | None = None,
    threshold: float | None = None,
    model: Any = None,
    client: Any = None,
    translations: bool = False,
    encoder: EncoderLike | None = None,
    drop_duplicates: bool = False,
    device: DeviceLike = None,
) -> FilterResult:
    """Choose the pairs of a noisy corpus that fit the rest of it best.

    Args:
        xs: Texts, or an (n, d) array or tensor. With no `ys`, the pairs themselves:
            `read_pairs(...)`, a table of two columns, or an iterable of pairs or of batches.
        ys: The other side, with as many rows.
        keep: The share of the pairs to keep, from 0 to 1.
        threshold: In place of `keep`, the lowest score to keep. With neither, it estimates the
            share of bad pairs, and rejects that.
        model: A fitted model, such as an earlier `result.model`, is used as it is. An unfitted
            `KernelPMI` (the default) or `PHSIC` lends its settings: each pair is then scored by a
            fit on other pairs, less the worst.
        client: A `distributed.Client`, to do the work on a Dask cluster.
        translations: Whether each y should be a translation of its x. The score is then the
            probability that it is, learnt from the pairs themselves with nothing to download.
        encoder: For translations, a multilingual sentence model or its name. Its cosine becomes
            one more signal.
        drop_duplicates: Whether to reject each pair that is the same as an earlier one.
        device: "cpu" or "cuda". By default the CPU, or wherever a given `model` is.

    Returns:
        A `FilterResult`.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, filter_pairs, read_pairs, sample_path
        >>> pairs = read_pairs(sample_path())
        >>> result = filter_pairs(pairs, keep=0.5, model=PHSIC(HashedNgrams(64)))
        >>> result.counts["kept"]
        101
    """
    cut = _Cut(keep, threshold)
    model, cosine_encoder = _checked_model(model, translations, encoder)
    if device is not None:
        model = copy.copy(model).to(device)
    pairs = as_pairs(xs, ys).rereadable()
    pairs.first()
    passes = Passes(pairs, client)
    if translations and not model.n_pairs:
        model = learn_translations(passes, model, cosine_encoder)
    scores, shuffled, codes = _scored(model, passes, pairs, client, cut)

    if drop_duplicates:
        codes = np.full(len(scores), _LOW_SCORE, np.uint8) if codes is None else codes
        firsts = np.unique(fingerprints(passes), return_index=True)[1]
        codes[np.isin(np.arange(len(codes)), firsts, invert=True)] = _DUPLICATE
    eligible = ranked = scores
    if codes is not None:
        codes[scores.isnan().numpy()] = _UNSCORABLE
        eligible = ranked = scores.masked_fill(torch.from_numpy(codes == _DUPLICATE), math.nan)
        if threshold is None:  # boilerplate may score well, and still goes before any other pair
            ranked = eligible.double() - 2 * torch.from_numpy(codes < OUTRIGHT_FAULTS)
    if cut.is_open and isinstance(model, TranslationScorer):
        count = _Cut(threshold=model.even_odds(eligible)).count(ranked)
    else:
        count = cut.count(ranked, shuffled)
    kept, judged = _best(ranked, count), int((~ranked.isnan()).sum())
    return FilterResult(
        scores,
        kept,
        float(scores[kept].min()) if count else math.inf,
        _near(passes, scores.masked_fill(ranked != scores, math.nan), kept),
        shuffled[:: -(-len(shuffled) // _SHUFFLED) or 1],
        xs if isinstance(xs, PairFile) else None,
        (1 - count / judged if judged else 0.0) if cut.is_open else None,
        model if model.n_pairs else None,
        codes,
    )


def translation_kernel(device: DeviceLike = None, seed: int = 0) -> KernelPMI:
    """Narrow, since it is one signal of many."""
    return KernelPMI(HashedNgrams(_TRANSLATION_FEATURES), device=device, seed=seed)


def _checked_model(model: Any, translations: bool, encoder: Any) -> tuple[Any, Encoder | None]:
    """The model to score with or to take settings from, and any encoder that adds a cosine."""
    if model is None:
        model = translation_kernel() if translations else KernelPMI()
    kind = type(model).__name__
    if not all(hasattr(model, name) for name in ("score", "n_pairs")):
        raise TypeError(f"model must be a KernelPMI, a PHSIC or a fitted model, got {kind}")
    if not model.n_pairs and not isinstance(model, Scorer):
        raise ValueError(f"a {kind} must be fitted before it can filter: call its fit first")
    if translations and model.n_pairs and not isinstance(model, TranslationScorer):
        raise ValueError(
            f"a fitted {kind} knows no translations: leave out `translations=True` or `model=`"
        )
    if encoder is None:
        return model, None
    if not translations or model.n_pairs:
        raise ValueError(
            "`encoder=` applies only where `translations=True` learns a new model. "
            "For other pairs, give model=KernelPMI(encoder)"
        )
    encoder = as_encoder(encoder)
    return model, None if isinstance(encoder, HashedNgrams) else encoder


@dataclass(frozen=True)
class _Cut:
    """A share to keep, or the lowest score to keep, or neither."""

    keep: float | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        keep, threshold = self.keep, self.threshold
        if keep is not None and threshold is not None:
            raise ValueError("give either `keep=` (a fraction) or `threshold=` (a score), not both")
        if keep is not None and not (isinstance(keep, Real) and 0 <= keep <= 1):
            raise ValueError(f"keep must be a fraction from 0 to 1, got {keep!r}")
        if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
            raise ValueError(f"threshold must be a number, got {threshold!r}")

    @property
    def is_open(self) -> bool:
        return self.keep is None and self.threshold is None

    def count(self, scores: Tensor, shuffled: Tensor | None = None) -> int:
        """How many pairs to keep. NaN marks those that cannot be kept.

        An open cut drops the share that seems mismatched, by the scores of `shuffled` pairs.
        """
        usable, least = scores[~scores.isnan()].double(), float(self.threshold or 0)
        if self.keep is not None:
            return min(round(self.keep * len(scores)), len(usable))
        if self.is_open and shuffled is not None:
            dropped = round(mismatched_share(usable, shuffled[~shuffled.isnan()]) * len(usable))
            least = float(usable.sort().values[dropped]) if dropped < len(usable) else math.inf
        return int((usable >= least).sum())


def mismatched_share(scores: Tensor, shuffled: Tensor) -> float:
    """Storey's estimate: if 6% of the pairs score below 20% of shuffled ones, 30% are mismatched.

    Good pairs down there make that too high, the more so at a higher level; at a lower one few
    pairs are counted. So it takes the level at which the estimate's upper bound is least.
    """
    if not len(scores) or not len(shuffled):
        return 0.0
    marks = np.quantile(shuffled.double().numpy(), _LEVELS)
    counts = np.searchsorted(np.sort(scores.double().numpy()), marks)
    shares = counts / len(scores) / _LEVELS
    own = (counts + 1) / (len(scores) * _LEVELS) ** 2
    errors = np.sqrt(own + shares**2 * (1 - _LEVELS) / (_LEVELS * len(shuffled)))
    return min(1.0, float(shares[np.argmin(shares + _STANDARD_ERRORS * errors)]))


def _best(scores: Tensor, count: int) -> Tensor:
    """Which pairs are among the `count` highest. Of tied ones, the first are."""
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    return chosen.index_fill_(0, best_first(scores)[:count], True)


def _scored(
    model: Any, passes: Passes, pairs: Pairs, client: Any, cut: _Cut
) -> tuple[Tensor, Tensor, NDArray[np.uint8] | None]:
    """The scores of the pairs and of some shuffled ones, and any faults that the model names."""
    if isinstance(model, TranslationScorer):
        scores, faults = model.findings(passes)
        if not len(rows := _drawn(scores, _SHUFFLED)):
            return scores, scores[:0], faults
        return scores, model.shuffled_scores(*passes.rows_at(rows)), faults
    size = _SHUFFLED_TO_ESTIMATE if cut.is_open else _SHUFFLED
    if model.n_pairs:
        scores = as_float32(model.score(pairs, client=client)).cpu()
        if not len(rows := _drawn(scores, size)):
            return scores, scores[:0], None
        xs, ys = passes.rows_at(rows)
        return scores, model.score(xs, ys[np.roll(np.arange(len(ys)), 1)]).float().cpu(), None
    cross_fit = CrossFit.of(model, passes)
    forms = cross_fit.forms(_trusted(cross_fit, cut))
    scores = cross_fit.scores(forms)[0]
    return scores, _shuffled(cross_fit, forms, _drawn(scores, size)), None


def _trusted(cross_fit: CrossFit, cut: _Cut) -> Any:
    """The pairs to refit on: those that a first round of cross-fitting scores best."""
    forms = cross_fit.forms()
    scores, tally = cross_fit.scores(forms)
    tally.warn(None)
    shuffled = _shuffled(cross_fit, forms, _drawn(scores, _SHUFFLED)) if cut.is_open else None
    usable = tally.rows - tally.unscorable
    least, most = (math.ceil(usable * (1 - share)) for share in (_MOST_DROPPED, _LEAST_DROPPED))
    return _best(scores, min(max(cut.count(scores, shuffled), least), most)).numpy()


def _drawn(scores: Tensor, size: int) -> Any:
    """The positions of up to `size` pairs that have a score, in random order."""
    rows = np.random.default_rng(0).choice(len(scores), min(len(scores), size), replace=False)
    return rows[~scores[rows].isnan().numpy()]


def _shuffled(cross_fit: CrossFit, forms: list[Form], rows: Any) -> Tensor:
    (xs, ys), folds = cross_fit.passes.rows_at(rows), cross_fit.folds[rows]
    return held_out_scores(forms, folds, xs, ys[shuffled_within(folds)])


def _near(passes: Passes, scores: Tensor, kept: Tensor) -> Table[FilteredPair]:
    """The pairs on either side of the cut, of those that their score decided."""
    count = int((kept & ~scores.isnan()).sum())
    rows = best_first(scores)[max(count - _EXAMPLES, 0) : count + _EXAMPLES]
    rows = rows[~scores[rows].isnan()]
    xs, ys = (column.listed() for column in passes.rows_at(rows.numpy()))
    found = zip(rows.tolist(), xs, ys, scores[rows].tolist(), kept[rows].tolist(), strict=True)
    return Table((FilteredPair(*fields) for fields in found), FilteredPair._fields)
