"""The probability that a pair is a translation, learnt from a noisy parallel corpus itself."""

import math
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_kernels.encoders.base import Encoder, composed
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import Column, Texts
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.judge import Judge
from phsic_torch.judging.translations.languages import ColumnLanguage
from phsic_torch.judging.translations.lexicon import Origin
from phsic_torch.judging.translations.signals import Comparer, Signals, copied_share
from phsic_torch.judging.translations.slips import garbled, numbers_changed
from phsic_torch.judging.translations.wording import Flags, Floats, Ints, Wording, found_at
from phsic_torch.results import Summarised
from phsic_torch.scoring.folds import FOLDS, held_out_scores, shuffled_within
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.space import Space

# What is wrong with a pair, should it be rejected. All but the last two need no low score.
FAULTS = ("copy", "garbled", "other language", "numbers differ", "length", "low score")

BATCH = 2048
_KERNEL_SCALE = 5  # bits; beyond this the score counts by its logarithm
COPIED, _LENGTH_GAP, _DISQUALIFIED = 0.9, math.log(1.5), 0.01

Findings = tuple[Tensor, NDArray[np.uint8]]  # the pairs' scores, and their places in FAULTS


def screened(
    xs: list[str], ys: list[str], x: Wording, y: Wording, languages: list[ColumnLanguage]
) -> tuple[Flags, Floats]:
    """A row for each fault that needs no score, and the chance that both languages are right."""
    chances = np.ones(len(xs))
    for language, sides in zip(languages, [(xs, ys), (ys, xs)], strict=False):
        chances *= language.chances(*sides)
    changed = numbers_changed(xs, ys, x, y)
    is_copy = (copied_share(x, y) >= COPIED) & ~changed
    return np.stack([is_copy, garbled(xs, ys), chances < 0.5, changed]), chances


@dataclass(frozen=True)
class Evidence:
    """All that turns a pair into signals. None of it lets a pair vouch for itself."""

    comparer: Comparer
    counted: Ints  # the sorted fingerprints of the pairs in the lexicon
    forms: list[Form]  # for each fold, a kernel score fitted on the others
    encoder: Encoder | None
    seed: int

    def of_vectors(self, xs: Texts, ys: Texts, folds: Ints) -> Signals:
        """The kernel's score, and any encoder's cosine."""
        scores = held_out_scores(self.forms, folds, xs, ys).double().nan_to_num().numpy()
        signals = {"kernel": np.arcsinh(scores / _KERNEL_SCALE)}
        if self.encoder is not None:
            (xs, of_x), (ys, of_y) = xs.distinct(), ys.distinct()
            x, y = self.encoder(xs.values, "x")[of_x], self.encoder(ys.values, "y")[of_y]
            signals["cosine"] = torch.cosine_similarity(x, y).numpy()
        return signals


@dataclass(frozen=True, repr=False, eq=False)
class TranslationScorer(Summarised):
    """Gives the probability that each pair is a translation.

    `filter_pairs(..., translations=True)` makes one, as `result.model`. `save` and `load` take it.

    Example:
        >>> from phsic_torch import filter_pairs, read_pairs, sample_path
        >>> pairs = read_pairs(sample_path().with_name("translations.tsv"))
        >>> model = filter_pairs(pairs, translations=True).model
        >>> (model.score(["The train is late."] * 2, ["Der Zug ist spät.", "Um 9"]) > 0.5).tolist()
        [True, False]
    """

    kind: ClassVar[str] = "translations"

    _evidence: Evidence
    _judge: Judge
    _languages: list[ColumnLanguage]  # none in a file that was saved without them

    @property
    def languages(self) -> tuple[str, ...]:
        """The codes of the main languages of x and y, with "unknown" for one that has none."""
        return tuple(language.name for language in self._languages) or ("unknown", "unknown")

    @property
    def n_pairs(self) -> int:
        """The number of distinct pairs that it learnt its words from."""
        return self._evidence.comparer.lexicon.size

    @in_plain_mode
    def score(self, xs: Any, ys: Any = None, *, client: Any = None) -> Tensor:
        """Give the probability that each y is a translation of the x in its row.

        Args:
            xs: Texts in the language of the corpus's x. With no `ys`, the pairs themselves.
            ys: Texts in the language of its y.
            client: A `distributed.Client`, to do the work on a Dask cluster.

        Returns:
            A tensor (n,) on the CPU, with NaN where a side is blank.
        """
        return self.findings(Passes(as_pairs(xs, ys), client))[0]

    def findings(self, passes: Passes) -> Findings:
        """Give each pair's score and likeliest fault, for `filter_pairs`.

        Args:
            passes: The pairs.
        """

        def findings_of(shard: Shard) -> list[Findings]:
            return [self._findings(as_texts(x), as_texts(y)) for _, x, y in shard.batches(BATCH)]

        none = torch.zeros(0, dtype=torch.float32, device="cpu"), np.zeros(0, np.uint8)
        scores, faults = zip(none, *chain(*passes.each("scoring", findings_of)), strict=True)
        return torch.cat(scores), np.concatenate(faults)

    def shuffled_scores(self, xs: Column, ys: Column) -> Tensor:
        """Score each x with another pair's y. Neither of the two pairs vouches for the new one.

        Args:
            xs: One side of some pairs.
            ys: The other side.
        """
        xs, ys = as_texts(xs), as_texts(ys)
        folds = pair_fingerprints(xs, ys, self._evidence.seed) % FOLDS
        lenders = shuffled_within(folds, np.random.default_rng(0))
        return self._findings(xs, ys[lenders], (xs, ys), (xs[lenders], ys[lenders]))[0]

    @in_plain_mode
    def to(self, device: DeviceLike) -> Self:
        """Give a copy whose kernel score is worked out on another device.

        Args:
            device: "cpu", "cuda" or "cuda:N". Words and numbers are always compared on the CPU.
        """
        space = self._evidence.forms[0].space.to(resolve_device(device))
        forms = [form.within(space) for form in self._evidence.forms]
        return replace(self, _evidence=replace(self._evidence, forms=forms))

    @torch.no_grad()
    def _findings(self, xs: Texts, ys: Texts, *origins: tuple[Texts, Texts]) -> Findings:
        evidence, (x, y) = self._evidence, (Wording(xs.values), Wording(ys.values))
        prints = [pair_fingerprints(*pairs, evidence.seed) for pairs in origins or [(xs, ys)]]
        sides = [(Wording(a.values), Wording(b.values)) for a, b in origins] or [(x, y)]
        counted = (found_at(evidence.counted, each)[1] for each in prints)
        signals = evidence.comparer.signals((x, y), list(map(Origin, sides, counted)))
        signals |= evidence.of_vectors(xs, ys, prints[0] % FOLDS)
        scores = self._judge.logits(stacked(signals, self._judge.names)).sigmoid()
        scores[torch.from_numpy((x.lengths == 0) | (y.lengths == 0))] = math.nan
        faults, chances = screened(xs.values, ys.values, x, y, self._languages)
        disqualified = faults.any(axis=0)
        if not self._languages:  # such a file scores as it did: its spellings judge the language
            faults[2] = np.maximum(signals["foreign_x"], signals["foreign_y"]) > 1
            is_copy = (signals["copy"] >= COPIED**4) & (signals["numbers_differ"] == 0)
            disqualified = is_copy | faults[2]
        scores *= torch.from_numpy(chances * np.where(disqualified, _DISQUALIFIED, 1)).float()
        others = [signals["length_gap"] > _LENGTH_GAP, np.ones(len(xs), bool)]
        return scores, np.argmax([*faults, *others], axis=0).astype(np.uint8)

    def __repr__(self) -> str:
        return f"<TranslationScorer, fitted on {self.n_pairs:,} pairs>"

    def summary(self) -> dict[str, str | int | float]:
        """The facts that `phsic info` and Jupyter show."""
        evidence = self._evidence
        return {
            "pairs": self.n_pairs,
            "languages": ", ".join(self.languages),
            "word_pairs": len(evidence.comparer.lexicon.meetings.keys),
            "kernel": repr(evidence.forms[0].space.recipes["x"].main),
            "encoder": "none" if evidence.encoder is None else repr(evidence.encoder),
        }

    def to_state(self) -> dict[str, Any]:
        """Give what `save` writes."""
        evidence = self._evidence
        return {
            "comparer": evidence.comparer.to_state(),
            "counted": torch.from_numpy(evidence.counted),
            "space": evidence.forms[0].space.to_state(),
            "forms": [form.to_state() for form in evidence.forms],
            "encoder": None if evidence.encoder is None else evidence.encoder.to_state(),
            "seed": evidence.seed,
            "judge": self._judge.to_state(),
            "languages": [language._asdict() for language in self._languages],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        """Rebuild it from what `load` has read.

        Args:
            state: What `to_state` gave.
            device: Where it is to live.
            **given: The `encoder`, `similarity` and `cache` of `load`.
        """
        restorer = Restorer(**given)
        space = Space.from_state(on_device(state["space"], device), restorer, device)
        evidence = Evidence(
            Comparer.from_state(state["comparer"]),
            state["counted"].long().numpy(),
            [Form.from_state(on_device(state["forms"][f], device), space) for f in range(FOLDS)],
            None if state["encoder"] is None else restorer.encoder(state["encoder"], "x"),
            whole_number("seed", state["seed"], 0, 2**32),
        )
        languages = list(map(ColumnLanguage.from_state, state.get("languages", [])))
        return cls(evidence, Judge.from_state(state["judge"]), languages)


def as_texts(column: Column) -> Texts:
    if not isinstance(column.values, list):
        raise TypeError("only texts can be judged as translations, but a side holds vectors")
    return Texts(composed(column.values))  # or a separate accent would add to a text's length


def pair_fingerprints(xs: Texts, ys: Texts, seed: int) -> Ints:
    return ys.fingerprints(xs.fingerprints(seed)).view(np.int64)


def stacked(signals: Signals, names: tuple[str, ...]) -> Tensor:
    return torch.from_numpy(np.stack([signals[name] for name in names], axis=1)).float()
