"""Learning a `TranslationScorer` from a sample of a noisy corpus, with no labels."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.encoders.base import Encoder, is_blank
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_torch.data.columns import Texts
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes
from phsic_torch.errors import InputError
from phsic_torch.judging.judge import Judge
from phsic_torch.judging.translations.languages import ColumnLanguage, fit_languages
from phsic_torch.judging.translations.lexicon import Lexicon, Origin
from phsic_torch.judging.translations.scorer import (
    BATCH,
    COPIED,
    Evidence,
    TranslationScorer,
    as_texts,
    pair_fingerprints,
    screened,
    stacked,
)
from phsic_torch.judging.translations.signals import Comparer, Signals, copied_share
from phsic_torch.judging.translations.templates import bands_of, common_bands, families
from phsic_torch.judging.translations.wording import MOST_CHARACTERS, Flags, Floats, Ints, Wording
from phsic_torch.results import progress_bar
from phsic_torch.scoring.folds import FOLDS, CrossFit, shuffled_within
from phsic_torch.scoring.link import logistic
from phsic_torch.scoring.scorer import Scorer

_FEWEST_PAIRS, _MOST_PAIRS, _MOST_MEETINGS = 20, 50_000, 2**24
_JUDGED_BATCHES = 2
_FEWEST_FAMILIES = 0.25  # with fewer a pair, templates are what the corpus is for
# Storey's estimate: the pairs that score below this share of the wrong ones are that share of
# the bad ones. Higher would count good pairs too, and lower would miss the subtler faults.
_WRONG_BELOW = 0.75
_LEAST_BAD, _MOST_BAD = 0.02, 0.7
_OTHER_LANGUAGE_WEIGHT = 0.5
_REFITS, _LEAST_SPREAD = 2, 0.01
_PRIOR = 0.03  # for each pair: made-up faults are not quite the real ones, however many there are
# The judge is refitted without at least this share of the given pairs. Good ones lost cost little.
_LEAST_DROPPED = 0.3
_DROPPED_PER_BAD = 1.5  # for the words and the kernel, which need every good pair that they can get
_NEAR_WIDTH, _NEAR_ROWS = 1024, 512
_SHORTEST_CUT, _LONGEST_CUT = 0.3, 0.7


def learn_translations(
    pairs: Passes, kernel: Scorer, encoder: Encoder | None, names: tuple[str, str] | None
) -> TranslationScorer:
    """Judge a sample once by all of its words, then again by those of the pairs that did well."""
    seed = kernel.solver.seed
    xs, ys, languages = _screened_sample(pairs, seed, names)
    parts = (slice(at, at + BATCH) for at in range(0, len(xs), BATCH))
    sides = [(Wording(xs.values[part]), Wording(ys.values[part])) for part in parts]
    batches = [Origin(two, np.ones(two[0].stems.texts, bool)) for two in sides]
    prints = pair_fingerprints(xs, ys, seed)
    folds = prints % FOLDS
    with progress_bar("learning", 4, " steps") as bar:
        examples = _Examples(xs, ys, folds, seed)
        bar.update()

        comparer = Comparer.fit(batches)
        judge, bad = _fit_judge(*examples.signals(comparer, np.ones(len(xs), bool)))
        signals = (stacked(comparer.signals(b.sides, [b]), judge.names) for b in batches)
        scores = torch.cat(list(map(judge.logits, signals)))
        trusted = _best(scores, max(bad, min(_DROPPED_PER_BAD * bad, _LEAST_DROPPED)))
        bar.update()

        flags = np.split(trusted, range(BATCH, len(xs), BATCH))
        lexicon = Lexicon.fit([Origin(b.sides, f) for b, f in zip(batches, flags, strict=True)])
        comparer = replace(comparer, lexicon=lexicon)
        forms = CrossFit.of(kernel, Passes(as_pairs(xs, ys)), folds).forms(trusted)
        evidence = Evidence(comparer, np.sort(prints[trusted]), forms, encoder, seed)
        bar.update()

        judge, _ = _fit_judge(*examples.signals(comparer, trusted, evidence))
    return TranslationScorer(evidence, judge, languages)


def _screened_sample(
    passes: Passes, seed: int, names: tuple[str, str] | None
) -> tuple[Texts, Texts, list[ColumnLanguage]]:
    """Distinct pairs with no plain fault, in random order: as many as a bounded count can take.

    A template lends only one pair, or a mismatched one would vouch for itself.
    """
    xs, ys = map(as_texts, passes.first())  # vectors are refused before a sample is drawn
    xs, ys = map(as_texts, passes.sample(_MOST_PAIRS, seed)[1])
    rows = np.sort(np.unique(pair_fingerprints(xs, ys, seed), return_index=True)[1])
    rows = rows[[not (is_blank(xs.values[row]) or is_blank(ys.values[row])) for row in rows]]
    _require_enough(len(rows), "distinct pairs")
    first = rows[: _JUDGED_BATCHES * BATCH]
    first = first[copied_share(Wording(xs[first].values), Wording(ys[first].values)) < COPIED]
    _require_enough(len(first), "pairs whose y is not a copy of x")
    languages = fit_languages(xs[first].values, ys[first].values, names)
    sound: list[Ints] = []
    bands, meetings = [], 0
    for part in np.split(rows, range(BATCH, len(rows), BATCH)):
        texts = xs[part].values, ys[part].values
        x, y = map(Wording, texts)
        is_sound = ~screened(*texts, x, y, languages)[0].any(axis=0)
        meetings += int((((x.stems.sizes + y.stems.sizes) // 2) ** 2)[is_sound].sum())
        if sound and meetings > _MOST_MEETINGS:
            break
        sound.append(part[is_sound])
        bands.append(bands_of(x, y)[is_sound])
    rows = np.concatenate(sound)
    _require_enough(len(rows), "ungarbled pairs with the right languages and numbers")
    firsts = np.unique(families(np.concatenate(bands), common_bands(bands)), return_index=True)[1]
    if len(firsts) >= max(_FEWEST_PAIRS, _FEWEST_FAMILIES * len(rows)):
        rows = rows[np.sort(firsts)]
    return xs[rows], ys[rows], languages


def _require_enough(count: int, what: str) -> None:
    if count < _FEWEST_PAIRS:
        raise InputError(
            f"{count} {what} are too few to learn translations from: give at least "
            f"{_FEWEST_PAIRS} (thousands are better), or filter with a saved model"
        )


class _Examples:
    """The first pairs of the sample, and the wrong ones made from them."""

    def __init__(self, xs: Texts, ys: Texts, folds: Ints, seed: int) -> None:
        count = _JUDGED_BATCHES * BATCH
        given, self._folds = WrongPairs(1, xs.values[:count], ys.values[:count]), folds[:count]
        random = np.random.default_rng(seed)
        self._kinds = [given, *wrong_pairs(given.xs, given.ys, self._folds, random)]
        self._wording = functools.cache(Wording)

    def signals(
        self, comparer: Comparer, counted: Flags, evidence: Evidence | None = None
    ) -> tuple[list[Signals], Floats]:
        """Those of the given pairs and then of each kind of wrong pair, and the kinds' weights."""
        given = self._kinds[0]
        own = Origin(self._sides(given.xs, given.ys), counted[: len(given.xs)])
        found = []
        for _, xs, ys, lenders in self._kinds:
            sources = [own]
            if lenders is not None:
                lent = ([texts[row] for row in lenders] for texts in (given.xs, given.ys))
                sources.append(Origin(self._sides(*lent), counted[lenders]))
            found.append(comparer.signals(self._sides(xs, ys), sources))
        if evidence:  # all kinds at once, since they are mostly the same texts
            xs = [text for kind in self._kinds for text in kind.xs]
            ys = [text for kind in self._kinds for text in kind.ys]
            whole = evidence.of_vectors(Texts(xs), Texts(ys), np.tile(self._folds, len(found)))
            for at, signals in enumerate(found):
                signals |= {name: np.split(each, len(found))[at] for name, each in whole.items()}
        # There is no third language at hand. So a right translation into the wrong language is a
        # given pair, but with one side as foreign to its column as the other side would be there.
        other = dict(found[0])
        for column in (0, 1):
            for name, values in comparer.foreignness(own.sides, 1 - column, column).items():
                other[name] = np.where(np.arange(len(values)) % 2 == column, values, other[name])
        weights = np.array([*(kind.weight for kind in self._kinds[1:]), _OTHER_LANGUAGE_WEIGHT])
        return [*found, other], weights / weights.sum()

    def _sides(self, xs: list[str], ys: list[str]) -> tuple[Wording, Wording]:
        return self._wording(tuple(xs)), self._wording(tuple(ys))


class WrongPairs(NamedTuple):
    """One wrong pair for each given pair."""

    weight: float  # how much this kind counts against the others
    xs: list[str]
    ys: list[str]
    lenders: Ints | None = None  # the rows from which one side was taken


def wrong_pairs(
    xs: list[str], ys: list[str], folds: Ints, random: np.random.Generator
) -> list[WrongPairs]:
    """Near misses on either side, swaps, cut-off sides and, last, copies."""
    meanings = [_meanings(xs), _meanings(ys)]
    near_x, near_y = (_nearest(texts, meanings) for texts in (xs, ys))
    swaps = shuffled_within(folds, random)
    copies = [(x, y)[row % 2] for row, (x, y) in enumerate(zip(xs, ys, strict=True))]
    cut_xs = [_cut_off(x, random) if row % 2 else x for row, x in enumerate(xs)]
    cut_ys = [y if row % 2 else _cut_off(y, random) for row, y in enumerate(ys)]
    return [
        WrongPairs(2, [xs[row] for row in near_x], ys, near_x),
        WrongPairs(2, xs, [ys[row] for row in near_y], near_y),
        WrongPairs(2, xs, [ys[row] for row in swaps], swaps),
        WrongPairs(1, cut_xs, cut_ys),
        WrongPairs(0.5, copies, copies),
    ]


def _meanings(texts: list[str]) -> torch.Tensor:
    """A number that is the same for texts with the same stems and numbers."""
    wording = Wording(texts)
    return torch.from_numpy(sum(bags.sums(bags.items) for bags in (wording.stems, wording.numbers)))


def _nearest(texts: list[str], meanings: list[torch.Tensor]) -> Ints:
    """For each text the one most like it, as when a template holds another product or town."""
    vectors = HashedNgrams(_NEAR_WIDTH, style=False)([text[:MOST_CHARACTERS] for text in texts])
    nearest = []
    for start in range(0, len(texts), _NEAR_ROWS):
        rows = slice(start, start + _NEAR_ROWS)
        cosines = vectors[rows] @ vectors.T
        for meaning in meanings:  # a pair that shares a side would lend a right translation
            cosines.masked_fill_(meaning[rows, None] == meaning, -2)
        nearest.append(cosines.argmax(dim=1))
    return torch.cat(nearest).numpy()


def _cut_off(text: str, random: np.random.Generator) -> str:
    text = text.strip()
    start = text[: max(1, int(len(text) * random.uniform(_SHORTEST_CUT, _LONGEST_CUT)))]
    # Half keep the final mark, as when a sentence is missing, or that alone would give them away.
    mark = "" if text[-1].isalnum() or random.random() < 0.5 else text[-1]
    return start.rsplit(" ", 1)[0] + mark


def _fit_judge(kinds: list[Signals], weights: Floats) -> tuple[Judge, float]:
    """The judge and the bad share. It learns again without the given pairs that it scored worst."""
    names = tuple(kinds[0])
    signals = torch.stack([stacked(kind, names) for kind in kinds])
    # The last two kinds, copies and other languages, score as the weights say and no real pair.
    given, wrong = signals[0], signals[1:-2].flatten(0, 1)
    trusted = np.ones(len(given), bool)
    for _ in range(1 + _REFITS):
        judge = _linear_judge(names, signals[:, trusted], weights)
        scores = judge.logits(given)
        below = float((scores < judge.logits(wrong).quantile(_WRONG_BELOW)).float().mean())
        bad = min(max(below / _WRONG_BELOW, _LEAST_BAD), _MOST_BAD)
        trusted = _best(scores, max(bad, _LEAST_DROPPED))
    judge = judge.calibrated(given[torch.from_numpy(_best(scores, bad))], wrong)
    return replace(judge, bias=judge.bias + math.log(1 / bad - 1)), bad


def _linear_judge(names: tuple[str, ...], signals: Tensor, weights: Floats) -> Judge:
    """Logistic regression of the first kind against the others.

    Hidden units would learn the quirks of made-up faults, and miss real ones.
    """
    count, rows = signals.shape[1], signals.flatten(0, 1)
    centre, spread = rows.mean(dim=0), rows.std(dim=0).clamp(min=_LEAST_SPREAD)
    basis = np.c_[np.ones(len(rows)), ((rows - centre) / spread).numpy()]
    hits, misses = np.repeat([1, *0 * weights], count), np.repeat([0, *weights], count)
    learnt, none = rows.new_tensor(logistic(basis, hits, misses, _PRIOR * count)[1]), rows[:0]
    return Judge(names, centre, spread, learnt[1:], none, none[:, 0], none[:, 0], learnt[0])


def _best(scores: Tensor, dropped: float) -> Flags:
    return (scores >= scores.quantile(dropped)).numpy()
