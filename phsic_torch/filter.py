"""`filter_pairs`: keeping the pairs of a noisy corpus that fit the rest of it."""

import math
from dataclasses import dataclass
from functools import cached_property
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
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.errors import import_extra
from phsic_torch.io import PairFile, write_selected
from phsic_torch.judging.cuts import Cut, best
from phsic_torch.judging.translations.scorer import (
    FAULTS,
    OUTRIGHT_FAULTS,
    TranslationScorer,
    as_texts,
)
from phsic_torch.judging.translations.training import learn_translations
from phsic_torch.results import Table, html_table
from phsic_torch.scoring.form import Form, as_float32, best_first
from phsic_torch.scoring.kernel_pmi import KernelPMI
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import Tally
from phsic_torch.scoring.training import CrossFit

_REASONS = (*FAULTS, "duplicate", "unscorable")
_LOW_SCORE, _DUPLICATE, _UNSCORABLE = map(_REASONS.index, ("low score", "duplicate", "unscorable"))
_KEPT = len(_REASONS)
_TRANSLATION_FEATURES = 512
_EXAMPLES, _SHUFFLED, _SHUFFLED_TO_ESTIMATE = 3, 1000, 5000
# The refit drops what would be rejected, within these shares: enough to shed the noise under a
# lenient cut, and not so much that a strict one starves the model.
_LEAST_DROPPED, _MOST_DROPPED = 0.1, 0.5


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
    _codes: NDArray[np.uint8] | None = None  # places in _REASONS, where a score is not the only one

    @property
    def counts(self) -> dict[str, int]:
        """The numbers `kept`, `low_score` and `unscorable`, and of any other reason that came.

        A key is the reason with an underscore for each space.
        """
        counts = np.bincount(self._reason_codes(), minlength=_KEPT + 1).tolist()
        others = [code for code in range(_KEPT) if counts[code]]
        rejected = {
            _REASONS[c].replace(" ", "_"): counts[c] for c in (_LOW_SCORE, _UNSCORABLE, *others)
        }
        return {"kept": counts[_KEPT], **rejected}

    @cached_property
    def reasons(self) -> list[str | None]:
        """For each pair, why it was rejected, such as "numbers differ", or None if it was kept."""
        reasons: list[str | None] = np.array([*_REASONS, None])[self._reason_codes()].tolist()
        return reasons

    def _reason_codes(self) -> NDArray[np.uint8]:
        codes = (
            np.where(self.scores.isnan(), _UNSCORABLE, _LOW_SCORE)
            if self._codes is None
            else self._codes
        )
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

    Returns:
        A `FilterResult`.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, filter_pairs, read_pairs, sample_path
        >>> pairs = read_pairs(sample_path())
        >>> result = filter_pairs(pairs, keep=0.5, model=PHSIC(HashedNgrams(64)))
        >>> result.counts["kept"]
        101
    """
    cut = Cut(keep, threshold)
    model, cosine_encoder = _checked_model(model, translations, encoder)
    pairs = as_pairs(xs, ys).rereadable()
    pairs.first()
    passes = Passes(pairs, client)
    if translations and not model.n_pairs:
        model = learn_translations(passes, model, cosine_encoder)
    scored = _scored(model, pairs, passes, client, cut)

    scores, codes = scored.scores, scored.faults
    if drop_duplicates:
        codes = np.full(len(scores), _LOW_SCORE, np.uint8) if codes is None else codes
        codes[_duplicates(passes)] = _DUPLICATE
    eligible = ranked = scores
    if codes is not None:
        codes[scores.isnan().numpy()] = _UNSCORABLE
        eligible = ranked = scores.masked_fill(torch.from_numpy(codes == _DUPLICATE), math.nan)
        if threshold is None:  # boilerplate may score well, and still goes before any other pair
            ranked = eligible.double() - 2 * torch.from_numpy(codes < OUTRIGHT_FAULTS)
    if cut.is_open and isinstance(model, TranslationScorer):
        count = Cut(threshold=model._even_odds(eligible)).count(ranked)
    else:
        count = cut.settled(ranked, scored.shuffled).count(ranked)
    kept, judged = best(ranked, count), int((~ranked.isnan()).sum())
    return FilterResult(
        scores,
        kept,
        float(scores[kept].min()) if count else math.inf,
        _near(passes, scores.masked_fill(ranked != scores, math.nan), kept),
        scored.shuffled[:: -(-len(scored.shuffled) // _SHUFFLED) or 1],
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


class _Scored(NamedTuple):
    scores: Tensor
    shuffled: Tensor
    faults: NDArray[np.uint8] | None = None


def _scored(model: Any, pairs: Pairs, passes: Passes, client: Any, cut: Cut) -> _Scored:
    if isinstance(model, TranslationScorer):
        scores, faults = model._findings(passes)
        rows = _drawn(scores, _SHUFFLED)
        sample = map(as_texts, passes.rows_at(rows))
        return _Scored(scores, model._shuffled_scores(*sample) if len(rows) else scores[:0], faults)
    size = _SHUFFLED_TO_ESTIMATE if cut.is_open else _SHUFFLED
    if model.n_pairs:
        scores = as_float32(model.score(pairs, client=client)).cpu()
        if not len(rows := _drawn(scores, size)):
            return _Scored(scores, scores[:0])
        xs, ys = passes.rows_at(rows)
        return _Scored(scores, model.score(xs, ys[np.roll(np.arange(len(ys)), 1)]).float().cpu())
    cross_fit = CrossFit.prepare(model._training(passes))
    forms = cross_fit.forms(_trusted(cross_fit, cut))
    scores = cross_fit.scores(forms)[0]
    return _Scored(scores, _shuffled(cross_fit, forms, _drawn(scores, size)))


def _trusted(cross_fit: CrossFit, cut: Cut) -> Any:
    """The pairs to refit on: those that a first round of cross-fitting scores best."""
    forms = cross_fit.forms()
    scores, tally = cross_fit.scores(forms)
    tally.warn(None)
    if cut.is_open:
        cut = cut.settled(scores, _shuffled(cross_fit, forms, _drawn(scores, _SHUFFLED)))
    usable = tally.rows - tally.unscorable
    least, most = (math.ceil(usable * (1 - share)) for share in (_MOST_DROPPED, _LEAST_DROPPED))
    return best(scores, min(max(cut.count(scores), least), most)).numpy()


def _drawn(scores: Tensor, size: int) -> Any:
    """The positions of up to `size` pairs that have a score, in random order."""
    rows = np.random.default_rng(0).choice(len(scores), min(len(scores), size), replace=False)
    return rows[~scores[rows].isnan().numpy()]


def _shuffled(cross_fit: CrossFit, forms: list[Form], rows: Any) -> Tensor:
    (xs, ys), scores = cross_fit.training.passes.rows_at(rows), [torch.zeros(0)]
    for fold, form in enumerate(forms):
        if len(places := np.flatnonzero(cross_fit.folds[rows] == fold)):
            shuffled = xs[places], ys[np.roll(places, 1)]
            scores.append(form.score(rows[places].tolist(), *shuffled, Tally()).float().cpu())
    return torch.cat(scores)


def _duplicates(passes: Passes) -> NDArray[np.bool_]:
    shards = passes.each("finding duplicates", _fingerprints_of)
    prints = np.concatenate([batch for shard in shards for batch in shard])
    is_repeat = np.ones(len(prints), bool)
    is_repeat[np.unique(prints, return_index=True)[1]] = False
    return is_repeat


def _fingerprints_of(shard: Shard) -> list[Any]:
    return [ys.fingerprints(xs.fingerprints()) for _, xs, ys in shard.batches(8192)]


def _near(passes: Passes, scores: Tensor, kept: Tensor) -> Table[FilteredPair]:
    """The pairs on either side of the cut, of those that their score decided."""
    count = int((kept & ~scores.isnan()).sum())
    rows = best_first(scores)[max(count - _EXAMPLES, 0) : count + _EXAMPLES]
    rows = rows[~scores[rows].isnan()]
    xs, ys = (column.listed() for column in passes.rows_at(rows.numpy()))
    found = zip(rows.tolist(), xs, ys, scores[rows].tolist(), kept[rows].tolist(), strict=True)
    return Table((FilteredPair(*fields) for fields in found), FilteredPair._fields)
