"""Which language each column is in, and how likely a text is to be in it, by py3langid's model."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from phsic_kernels.checks import warn
from phsic_torch.errors import InputError
from phsic_torch.judging.translations.wording import Floats

_BYTES, _ROUNDS = 320, 10
_UNSEEN = 0.01  # texts' worth of the prior, for a language that did not come up
_LEAST_SHARE = 0.15  # of the pairs, for two unlike languages to win over one on both sides
# Log-likelihoods a feature. Known languages fit above -9, and unknown ones below -9.4. A language
# that fits a column's texts nearly as well as its own, as Bosnian does Croatian, is not told apart.
_KNOWN, _KIN, _KIN_OF_UNKNOWN = -9.3, 0.5, 1.0
_CAPITALISED = re.compile(r"(?<= )[^\W\d_a-z]\w*")


class ColumnLanguage(NamedTuple):
    """The languages of one column, under the identifier's codes."""

    name: str  # of the main one, or "unknown"
    shares: dict[str, float]  # they are the prior, which is what spares a short text
    accepted: list[str]

    @classmethod
    def fit(cls, evidence: Floats, sizes: Floats, main: int, name: str | None) -> "ColumnLanguage":
        codes, odds = _identifier().codes, _mixed(evidence, sizes)
        own = odds.argmax(axis=1) == main
        fits = evidence[own].sum(axis=0) / max(sizes[own].sum(), 1)
        is_known = fits[main] > _KNOWN and name in (None, codes[main])
        is_kin = fits[main] - fits < (_KIN if is_known else _KIN_OF_UNKNOWN)
        shares = dict.fromkeys(codes, _UNSEEN)
        for code, count in zip(codes, odds.sum(axis=0).tolist(), strict=True):
            shares[code] += count  # a language may have a class for each of its scripts
        accepted = [code for code, flag in zip(codes, is_kin, strict=True) if flag]
        return cls(name or (codes[main] if is_known else "unknown"), shares, accepted)

    def chances(self, texts: Sequence[str], others: Sequence[str]) -> Floats:
        """The probability that each text is in this column's language."""
        codes = _identifier().codes
        prior = np.array([self.shares.get(code, _UNSEEN) for code in codes])
        odds = _likelihoods(*_evidence(texts, others)) * prior
        chances: Floats = odds[:, np.isin(codes, self.accepted)].sum(axis=1) / odds.sum(axis=1)
        return chances

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ColumnLanguage":
        shares = {str(code): float(share) for code, share in state["shares"].items()}
        return cls(str(state["name"]), shares, list(map(str, state["accepted"])))


def language_codes(languages: Any) -> tuple[str, str]:
    """Two codes as users write them, such as "en" or "pt-BR", without their regions."""
    given = languages.split(",") if isinstance(languages, str) else languages
    codes = [re.split("[-_]", str(code).strip().lower())[0] for code in np.ravel(given)]
    if len(codes) != 2 or not all(re.fullmatch("[a-z]{2,3}", code) for code in codes):
        raise ValueError(
            f"`languages=` takes the codes of x and of y, such as en,de. Got {languages!r}"
        )
    x, y = ({"nb": "no"}.get(code, code) for code in codes)
    return x, y


def fit_languages(
    xs: list[str], ys: list[str], names: tuple[str, str] | None
) -> list[ColumnLanguage]:
    """Chosen together, so that swapped rows cannot give both columns one language."""
    codes, sides = np.array(_identifier().codes), [_evidence(xs, ys), _evidence(ys, xs)]
    x, y = (_mixed(*side) for side in sides)
    together = x.T @ y / len(xs)
    unlike = together * (codes[:, None] != codes)
    usual = np.unravel_index(together.argmax(), together.shape)
    for side, name in enumerate(names or ()):
        if name in codes:
            np.moveaxis(together, side, 0)[codes != name] = -1
        else:
            warn(f"the identifier knows no language {name!r}: going by its column's usual texts")
    if names is None and unlike.max() >= _LEAST_SHARE:
        together = unlike
    if names and together.max() * len(xs) < 1:
        raise InputError(
            f"no pair is in {names[0]} and {names[1]}. Most look like {codes[usual[0]]} and "
            f"{codes[usual[1]]}: check `languages=`, which names x first"
        )
    mains = np.unravel_index(together.argmax(), together.shape)
    each = zip(sides, mains, names or (None, None), strict=True)
    return [ColumnLanguage.fit(*side, int(main), name) for side, main, name in each]


def _mixed(evidence: Floats, sizes: Floats) -> Floats:
    """Each text's probability of each language, under the mixture that EM finds for them all."""
    odds = likelihoods = _likelihoods(evidence, sizes)
    for _ in range(_ROUNDS):
        odds = likelihoods * ((odds / odds.sum(axis=1, keepdims=True)).sum(axis=0) + _UNSEEN)
    chances: Floats = odds / odds.sum(axis=1, keepdims=True)
    return chances


def _likelihoods(evidence: Floats, sizes: Floats) -> Floats:
    """Tempered, since the features overlap and naive Bayes counts each anew."""
    gaps = evidence - evidence.max(axis=1, keepdims=True)
    likelihoods: Floats = np.exp(gaps / np.sqrt(sizes + 1)[:, None])
    return likelihoods


class _Identifier(NamedTuple):
    """An automaton that finds features in bytes, and each feature's log-likelihoods."""

    codes: list[str]
    moves: Any
    rows: Any
    features: Any
    table: torch.Tensor


@functools.cache
def _identifier() -> _Identifier:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    model = LanguageIdentifier.from_model_file(MODEL_FILE)
    moves, rows = np.asarray(model.tk_nextmove).reshape(-1, 256), np.asarray(model.tk_row)
    table = torch.from_numpy(model.nb_ptc).float()
    return _Identifier(model.nb_classes, moves, rows, np.array(model.tk_output), table)


def _evidence(texts: Sequence[str], others: Sequence[str]) -> tuple[Floats, Floats]:
    """Each text's log-likelihood under each language, and the weight of its features.

    These are py3langid's own sums, for a batch at a time.
    """
    model = _identifier()
    plain = [
        _without_names(*two).encode(errors="replace") for two in zip(texts, others, strict=True)
    ]
    octets = np.array(plain, f"S{_BYTES}").view(np.uint8).reshape(-1, _BYTES)
    state, found = np.zeros(len(octets), np.int64), np.full(octets.shape, -1)
    for place in np.flatnonzero(octets.any(axis=0)):
        state = model.moves[model.rows[state], octets[:, place]]
        found[:, place] = model.features[state]
    rows, places = np.nonzero((found >= 0) & (octets > 0))
    keys, counts = np.unique(rows << 32 | found[rows, places], return_counts=True)
    weights, starts = np.log1p(counts, dtype="f"), np.searchsorted(keys >> 32, range(len(octets)))
    features, offsets, each = map(torch.from_numpy, (keys & 0xFFFFFFFF, starts, weights))
    sums = torch.embedding_bag(model.table, features, offsets, per_sample_weights=each)[0]
    return sums.double().numpy(), np.bincount(keys >> 32, weights, len(octets)).astype(float)


def _without_names(text: str, other: str) -> str:
    """A capitalised word that the other side has too is a name, and in no language.

    The identifier knows few words in capitals.
    """

    def plain(found: re.Match[str]) -> str:
        word = found[0]
        return "" if word in other else word.lower() if word.isupper() else word

    text = text[:_BYTES]
    return text.lower() if text.isupper() else _CAPITALISED.sub(plain, text)
