"""`filter_pairs`: scoring the pairs, naming their faults, and choosing those to keep."""

import copy
import math
from collections.abc import Collection
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.kernels.base import EncoderLike, as_encoder
from phsic_torch.data.columns import Texts
from phsic_torch.data.pairs import Pairs, as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.filter.answers import ANSWER_FAULTS, Endings, answer_faults
from phsic_torch.filter.cuts import (
    Cut,
    best,
    mismatch_threshold,
    mismatched_share,
    require_aligned,
    require_better_than_shuffled,
    translation_threshold,
)
from phsic_torch.filter.result import (
    DUPLICATE,
    KEPT,
    LENGTH,
    LOW_SCORE,
    REASONS,
    UNSCORABLE,
    Corpus,
    FilteredPair,
    FilterResult,
)
from phsic_torch.io import Conversations, conversations_of
from phsic_torch.judging.translations.languages import language_codes
from phsic_torch.judging.translations.scorer import BATCH, TranslationScorer
from phsic_torch.judging.translations.templates import near_fingerprints
from phsic_torch.judging.translations.training import learn_translations
from phsic_torch.judging.translations.wording import hashed
from phsic_torch.results import Table
from phsic_torch.scoring.folds import CrossFit, fingerprints, held_out_scores, shuffled_within
from phsic_torch.scoring.form import Form, as_float32, best_first
from phsic_torch.scoring.scorer import KernelPMI, Scorer

Codes = NDArray[np.uint8]  # for each pair, the reason that it has if it is rejected

_UNLEARNT = list(
    map(REASONS.index, ("copy", "garbled", "other language", "echo", "refusal", "placeholder"))
)
_FEWEST_SOUND = 20
_TRANSLATION_FEATURES = 128
_EXAMPLES, _SHUFFLED, _SHUFFLED_TO_ESTIMATE = 3, 1000, 5000
_MOST_ANSWERS = 10_000  # to learn how a whole one ends
# The refit drops what would be rejected, within these shares: enough to shed the noise under a
# lenient cut, and not so much that a strict one starves the model.
_LEAST_DROPPED, _MOST_DROPPED = 0.1, 0.5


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
    languages: tuple[str, str] | str | None = None,
    drop_duplicates: bool | Literal["near"] = False,
    allow: Collection[str] = (),
    device: DeviceLike = None,
) -> FilterResult:
    """Choose the pairs of a noisy corpus that fit the rest of it best.

    Chats are kept or rejected whole, so for them the arguments and the result count conversations.

    Args:
        xs: Texts, or an (n, d) array or tensor. With no `ys`, the pairs themselves:
            `read_pairs(...)`, a table of two columns, or an iterable of pairs or of batches.
        ys: The other side, with as many rows.
        keep: The share to keep, from 0 to 1. Pairs with a fault, such as an echo, go first.
        threshold: In place of `keep`, the lowest score to keep. With neither, it chooses the
            cut. Either way, a pair with a fault goes whatever its score.
        model: A fitted model, such as an earlier `result.model`, is used as it is. An unfitted
            `KernelPMI` (the default) or `PHSIC` lends its settings: each pair is then scored by a
            fit on other pairs, less the worst.
        client: A `distributed.Client`, to do the work on a Dask cluster.
        translations: Whether each y should be a translation of its x. The score is then the
            probability that it is, learnt from the pairs themselves with nothing to download.
        encoder: For translations, a multilingual sentence model or its name. Its cosine becomes
            one more signal.
        languages: For translations, the codes of x's and y's, such as `("en", "de")`. By default
            the commonest two.
        drop_duplicates: Whether to reject each pair that is the same as an earlier one. `"near"`
            keeps only the best of pairs that differ in their numbers, or follow one template.
        allow: Faults of answers not to look for: any of "refusal", "placeholder", "echo", "loop"
            and "cut off".
        device: "cpu" or "cuda". By default the CPU, or wherever a given `model` is.

    Returns:
        A `FilterResult`. With no cut given, pairs that teach nothing raise `InputError`.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, filter_pairs, read_pairs, sample_path
        >>> pairs = read_pairs(sample_path())
        >>> result = filter_pairs(pairs, keep=0.5, model=PHSIC(HashedNgrams(64)))
        >>> result.counts["kept"]
        101
    """
    cut, allowed = Cut(keep, threshold), _checked_faults(allow)
    if drop_duplicates not in (False, True, "near"):
        raise ValueError(f"drop_duplicates must be True, False or 'near', got {drop_duplicates!r}")
    names = None if languages is None else language_codes(languages)
    translations = translations or names is not None
    model, cosine_encoder = _checked_model(model, translations, encoder, names)
    if device is not None:
        model = copy.copy(model).to(device)
    pairs = as_pairs(xs, ys).rereadable()
    are_texts, learns = all(isinstance(s, Texts) for s in pairs.first()), _learns(model)
    passes, chats = Passes(pairs, client), conversations_of(pairs.file) if pairs.file else None
    if cut.is_open and learns and are_texts:
        require_aligned(pairs)
    if translations and learns:
        model = learn_translations(passes, model, cosine_encoder, names)
    if isinstance(model, TranslationScorer):
        scores, shuffled, codes = _judged_translations(model, passes)
    else:
        codes = np.full(passes.count(), LOW_SCORE, np.uint8)
        codes = _answer_codes(passes, allowed, model) if are_texts else codes
        scores, shuffled = _scored(model, passes, pairs, client, cut, ~np.isin(codes, _UNLEARNT))
    codes[scores.isnan().numpy()] = UNSCORABLE

    if is_open := cut.is_open:
        if learns:
            require_better_than_shuffled(_without(scores, np.isin(codes, _UNLEARNT)), shuffled)
        sound = _without(scores, codes < LENGTH)
        if isinstance(model, TranslationScorer):
            cut = Cut(threshold=translation_threshold(sound))
        elif chats:
            answers = _without(sound, chats.by_user)
            cut = Cut(threshold=mismatch_threshold(answers, shuffled, chats.size))
        else:
            cut = Cut(threshold=mismatch_threshold(sound, shuffled))
    deciding = None
    if chats:
        scores, codes, deciding = _by_conversation(chats, scores, codes)
    if drop_duplicates:
        is_near = drop_duplicates == "near" and are_texts
        rows = _duplicates(passes, chats, _ranks(scores, codes) if is_near else None)
        codes[rows] = codes[rows].clip(DUPLICATE)  # what is unscorable stays so

    ranks = _ranks(scores, codes)
    sound = _without(scores, (codes < LENGTH) | (codes >= DUPLICATE))
    count = cut.count(sound if keep is None else ranks)
    kept, judged = best(ranks, count), int((~ranks.isnan()).sum())
    good = float(count)
    if is_open and not (chats or isinstance(model, TranslationScorer)):
        good = int((~sound.isnan()).sum()) * (1 - mismatched_share(sound, shuffled))
    frame = (xs.index, list(getattr(xs, "columns", ()))) if hasattr(xs, "iloc") else None
    corpus = Corpus(pairs, chats, deciding, frame)
    return FilterResult(
        scores,
        kept,
        float(scores[kept].min()) if count else math.inf,
        _near(passes, corpus, sound, kept),
        shuffled[:: -(-len(shuffled) // _SHUFFLED) or 1],
        None if _learns(model) else model,
        np.where(kept.numpy(), KEPT, codes).astype(np.uint8),
        corpus,
        (1 - good / judged if judged else 0.0) if is_open else None,
    )


def translation_kernel(device: DeviceLike = None, seed: int = 0) -> KernelPMI:
    """Narrow, since it is one signal of many."""
    return KernelPMI(HashedNgrams(_TRANSLATION_FEATURES), device=device, seed=seed)


def _learns(model: Any) -> bool:
    """Any other model is used as it is: one that is fitted, or that needs no fit."""
    return isinstance(model, Scorer) and not model.n_pairs


def _checked_faults(allow: Collection[str]) -> list[str]:
    given = allow.split(",") if isinstance(allow, str) else allow
    names = [str(name).strip().replace("_", " ") for name in given]
    if not set(names) <= set(ANSWER_FAULTS):
        raise ValueError(f"`allow=` takes any of {', '.join(ANSWER_FAULTS)}. Got {allow!r}")
    return names


def _checked_model(
    model: Any, translations: bool, encoder: Any, languages: Any
) -> tuple[Any, Encoder | None]:
    """The model to score with or to take settings from, and any encoder that adds a cosine."""
    if model is None:
        model = translation_kernel() if translations else KernelPMI()
    kind = type(model).__name__
    if not hasattr(model, "score"):
        raise TypeError(f"model must be a KernelPMI, a PHSIC or a fitted model, got {kind}")
    if translations and not _learns(model) and not isinstance(model, TranslationScorer):
        raise ValueError(
            f"a fitted {kind} knows no translations: leave out `translations=True` or `model=`"
        )
    if languages and not _learns(model):
        raise ValueError("a fitted `model=` brings its own languages: leave out `languages=`")
    if encoder is None:
        return model, None
    if not (translations and _learns(model)):
        raise ValueError(
            "`encoder=` applies only where `translations=True` learns a new model. "
            "For other pairs, give model=KernelPMI(encoder)"
        )
    encoder = as_encoder(encoder)
    return model, None if isinstance(encoder, HashedNgrams) else encoder


def _judged_translations(model: TranslationScorer, passes: Passes) -> tuple[Tensor, Tensor, Codes]:
    scores, faults = model.findings(passes)
    codes = faults + np.uint8(len(ANSWER_FAULTS))
    rows = _drawn(_without(scores, np.isin(codes, _UNLEARNT)), _SHUFFLED)
    shuffled = model.shuffled_scores(*passes.rows_at(rows)) if len(rows) else scores[:0]
    return scores, shuffled, codes


def _answer_codes(passes: Passes, allowed: list[str], model: Any) -> Codes:
    answers: Any = passes.sample(_MOST_ANSWERS, 0)[1][1].values
    device, endings = resolve_device(getattr(model, "device", None)), Endings(answers)

    def faults_of(shard: Shard) -> list[Any]:
        return [answer_faults(x, y, endings, allowed, device) for _, x, y in shard.batches(BATCH)]

    faults = np.concatenate(list(chain(*passes.each("checking", faults_of))), axis=1)
    return np.where(faults.any(axis=0), faults.argmax(axis=0), LOW_SCORE).astype(np.uint8)


def _scored(
    model: Any, passes: Passes, pairs: Pairs, client: Any, cut: Cut, is_sound: Any
) -> tuple[Tensor, Tensor]:
    """The scores of the pairs and of some shuffled ones. Only sound pairs are learnt from."""
    size = _SHUFFLED_TO_ESTIMATE if cut.is_open else _SHUFFLED
    if not _learns(model):
        scores = as_float32(model.score(pairs, client=client)).cpu()
        if not len(rows := _drawn(scores, size)):
            return scores, scores[:0]
        xs, ys = passes.rows_at(rows)
        return scores, model.score(xs, ys[np.roll(np.arange(len(ys)), 1)]).float().cpu()
    cross_fit = CrossFit.of(model, passes)
    is_sound = is_sound | (is_sound.sum() < _FEWEST_SOUND)
    forms = cross_fit.forms(_trusted(cross_fit, cut, is_sound))
    scores = cross_fit.scores(forms)[0]
    return scores, _shuffled(cross_fit, forms, _drawn(_without(scores, ~is_sound), size))


def _trusted(cross_fit: CrossFit, cut: Cut, is_sound: Any) -> Any:
    """The pairs to refit on: those that a first round of cross-fitting scores best."""
    forms = cross_fit.forms(is_sound)
    scores, tally = cross_fit.scores(forms)
    tally.warn(None)
    scores = _without(scores, ~is_sound)
    usable = int((~scores.isnan()).sum())
    if cut.is_open:
        shuffled = _shuffled(cross_fit, forms, _drawn(scores, _SHUFFLED))
        cut = Cut(threshold=mismatch_threshold(scores, shuffled))
    least, most = (math.ceil(usable * (1 - share)) for share in (_MOST_DROPPED, _LEAST_DROPPED))
    return best(scores, min(max(cut.count(scores), least), most)).numpy()


def _drawn(scores: Tensor, size: int) -> Any:
    """The positions of up to `size` pairs that have a score, in random order."""
    rows = np.random.default_rng(0).choice(len(scores), min(len(scores), size), replace=False)
    return rows[~scores[rows].isnan().numpy()]


def _shuffled(cross_fit: CrossFit, forms: list[Form], rows: Any) -> Tensor:
    (xs, ys), folds = cross_fit.passes.rows_at(rows), cross_fit.folds[rows]
    return held_out_scores(forms, folds, xs, ys[shuffled_within(folds)])


def _ranks(scores: Tensor, codes: Codes) -> Tensor:
    """The scores, with any fault below all that have none, and NaN for what cannot be kept."""
    finite = scores.double().nan_to_num(0, 0, 0)
    lowered = scores.double() - 2 * (finite.abs().max() + 1) * torch.from_numpy(codes < LENGTH)
    return _without(lowered, codes >= DUPLICATE)


def _without(scores: Tensor, left_out: Any) -> Tensor:
    return scores.masked_fill(torch.from_numpy(left_out), math.nan)


def _by_conversation(
    chats: Conversations, scores: Tensor, codes: Codes
) -> tuple[Tensor, Codes, Any]:
    """Each conversation's lowest score, its reason, and the pair that gives that reason.

    A user may change the subject, or say what they like, so their turns are not judged.
    """
    judged = np.flatnonzero(~chats.by_user & (codes != UNSCORABLE))
    owners, lowest = chats.of_pairs[judged], np.full(chats.size, np.nan, np.float32)
    np.fmin.at(lowest, owners, scores.numpy()[judged])
    order = np.lexsort((_ranks(scores, codes).numpy()[judged], owners))
    found, firsts = np.unique(owners[order], return_index=True)
    deciding = np.full(chats.size, -1)
    deciding[found] = judged[order[firsts]]
    codes = np.append(codes, np.uint8(UNSCORABLE))[deciding]
    lowest[chats.calls], codes[chats.calls] = math.inf, LOW_SCORE  # no turn counts against them
    return torch.from_numpy(lowest), codes, deciding


def _duplicates(passes: Passes, chats: Conversations | None, ranks: Tensor | None) -> Any:
    """All but the first of equal ones or, given their `ranks`, all but the best of near-copies."""
    keys = fingerprints(passes).view(np.int64) if ranks is None else near_fingerprints(passes)
    if chats:
        each, keys = keys * (2 * hashed(chats.turns) + 1), np.zeros(chats.size, np.int64)
        np.add.at(keys, chats.of_pairs, each)
        keys[chats.calls] = chats.calls
    order = np.arange(len(keys)) if ranks is None else best_first(ranks).numpy()
    return np.delete(order, np.unique(keys[order], return_index=True)[1])


def _near(passes: Passes, corpus: Corpus, scores: Tensor, kept: Tensor) -> Table[FilteredPair]:
    """The pairs on either side of the cut, of those that their score decided."""
    count = int((kept & ~scores.isnan()).sum())
    rows = best_first(scores)[max(count - _EXAMPLES, 0) : count + _EXAMPLES]
    rows = rows[~scores[rows].isnan()]
    xs, ys = corpus.sides(rows.numpy(), passes)
    found = zip(rows.tolist(), xs, ys, scores[rows].tolist(), kept[rows].tolist(), strict=True)
    return Table((FilteredPair(*fields) for fields in found), FilteredPair._fields)
