"""Whether a text is well formed, from which words follow which in the training replies.

The views, the signals and their order are part of the saved format.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from phsic_kernels.checks import saved_floats
from phsic_kernels.devices import add_rows
from phsic_streaming.keys import count_keys, join, split
from phsic_streaming.measures import PairCounts, pmi
from phsic_torch.judging.judge import Judge
from phsic_torch.judging.replies.guards import hashed_words
from phsic_torch.judging.replies.terms import LEAST_TEXTS

_EDGE, _RARE = 0, 1  # the ids of a text's start and end, and of every uncommon word
_COMMON = 0.01  # the share of texts in which the coarse view's words occur
_FOLDS, _SPOILT_PER_FOLD, _ROUNDS, _LONGEST = 4, 750, 5, 1000
_SLOPPY = 0.15  # the share of examples that lose their capitals, and again their last stop
_LEAST_PIECES, _PRIOR, _STEPS = 3, 10.0, 150
_LENIENCE, _LONGEST_TURN = 1.0, 400
_JUMBLED, _CUT_OFF = 1.0, 0.5  # how much each counts. Real chat often lacks its last stop

_OF_A_VIEW = ("mean", "losses", "least", "first", "last", "last but one", "rare", "repeated")
_NAMES = (*(f"{v}: {what}" for v in ("words", "coarse") for what in _OF_A_VIEW), "length")
_CAPITAL = regex.compile(r"\b(?=\p{Lu})")
_PIECE = regex.compile(r"[\p{Han}\p{Hiragana}]|[^\s\p{Han}\p{Hiragana}]+")
_STOP = ".!?。！？"
_TERSE = regex.compile(rf"\W*\w*\W*|(?:\S+\s+)?\S{{1,20}}\s?[{_STOP}]")  # "Yes", "Me too."

Hashed = tuple[Tensor, Tensor]  # what `hashed_words` gives


@dataclass(frozen=True)
class Neighbours:
    """The PMI of adjacent words. It keeps no word or pair that fewer than five texts had."""

    words: Tensor  # ascending hashes. A word's id is its place here, plus 2
    counts: Tensor  # by id
    keys: Tensor  # of pairs of ids, ascending
    joint: Tensor

    @classmethod
    def of(cls, texts: Hashed, least: float) -> "Neighbours":
        """Words that fewer than `least` texts have count as one."""
        sizes, hashes = texts
        words, found_in = _texts_with(hashes, torch.repeat_interleave(sizes))
        words = words[found_in >= max(least, LEAST_TEXTS)]
        keys, owners = _pairs(words, texts)
        counts = torch.bincount(split(keys)[0], minlength=len(words) + 2).float()
        (distinct, joint), kept = count_keys(keys), _texts_with(keys, owners)[1] >= LEAST_TEXTS
        return cls(words, counts, distinct[kept], joint[kept].float())

    def signals(self, texts: Hashed) -> Tensor:
        """The (n, signals) that `_OF_A_VIEW` names."""
        (keys, owners), sizes = _pairs(self.words, texts), texts[0] + 1
        x, y = (self.counts[ids].clamp(min=1) for ids in split(keys))
        total = self.counts.sum().clamp(min=1)
        # A pair that was not kept is as common as chance has it, up to once. The added counts
        # draw the PMI of rare pairs towards 0.
        chance, kept = x * y / total, pad(self.joint, (0, 1))[_places(self.keys, keys)]
        joint = kept.maximum(chance.clamp(max=1)) + 1
        bits = pmi(PairCounts(joint, x * (1 + 1 / chance), y, float(total), self.counts))
        again = _seen_before(_pairs_of_hashes(texts), owners)
        parts = torch.stack([bits, bits.clamp(max=0), split(keys)[0] == _RARE, again], dim=1)
        sums = bits.new_zeros(len(sizes), 4)
        add_rows(sums, owners, parts)
        mean, losses, rare, repeated = (sums / sizes[:, None]).T
        least, stops = (
            torch.zeros_like(mean).scatter_reduce(0, owners, bits, "amin"),
            sizes.cumsum(0),
        )
        ends = bits[stops - sizes], bits[stops - 1], bits[stops - sizes.clamp(max=2)]
        return torch.stack([mean, losses, least, *ends, rare, repeated], dim=1)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Neighbours":
        words, keys = state["words"].long(), state["keys"].long()
        counts = saved_floats("the word counts", state["counts"], len(words) + 2).float()
        return cls(words, counts, keys, saved_floats("joint", state["joint"], len(keys)).float())


def _places(ascending: Tensor, values: Tensor) -> Tensor:
    """Where each value stands, or -1."""
    at = torch.searchsorted(ascending, values)
    return at.where(pad(ascending, (0, 1), value=-1)[at] == values, -1)


def _adjacent(values: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two sides of each pair of neighbours, a text's edges among them, and each pair's text."""
    owners = torch.repeat_interleave(sizes + 1)
    row = owners.new_full((len(owners) + 1,), _EDGE)
    row[torch.arange(len(values), device=row.device) + torch.repeat_interleave(sizes) + 1] = values
    return row[:-1], row[1:], owners


def _pairs(words: Tensor, texts: Hashed) -> tuple[Tensor, Tensor]:
    left, right, owners = _adjacent(_places(words, texts[1]) + 2, texts[0])
    return join(left, right), owners


def _pairs_of_hashes(texts: Hashed) -> Tensor:
    left, right, _ = _adjacent(texts[1], texts[0])
    return left * 31 + right


def _seen_before(values: Tensor, owners: Tensor) -> Tensor:
    """Whether each value has come earlier in its text. `owners` ascend."""
    ascending, order = values.sort(stable=True)
    again = (ascending[1:] == ascending[:-1]) & (owners[order].diff() == 0)
    return torch.zeros_like(values, dtype=torch.bool).index_put_((order[1:],), again)


def _texts_with(values: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values, and the number of texts that have each."""
    return count_keys(values[~_seen_before(values, owners)])


def _views(texts: Sequence[str], device: torch.device) -> list[Hashed]:
    """The words, and the words with a mark before each capital. A long text gives its two ends."""
    ends = [t if len(t) <= _LONGEST else t[: _LONGEST // 2] + t[-_LONGEST // 2 :] for t in texts]
    return [hashed_words(view, device) for view in (ends, [_CAPITAL.sub("^", t) for t in ends])]


def _counted(views: list[Hashed], kept: Tensor) -> list[Neighbours]:
    some = [(sizes[kept], hashes[kept.repeat_interleave(sizes)]) for sizes, hashes in views]
    return [Neighbours.of(some[0], 0), Neighbours.of(some[1], _COMMON * len(some[1][0]))]


def _signals(counted: list[Neighbours], texts: Sequence[str]) -> Tensor:
    views = _views(texts, counted[0].keys.device)
    columns = [one.signals(view) for one, view in zip(counted, views, strict=True)]
    return torch.column_stack([*columns, views[0][0].float().log1p()])


def _examples(text: str, generator: random.Random) -> list[str]:
    """A text, then itself shuffled, looped and cut off. A copy that is not spoilt is blank."""
    text = text.lower() if generator.random() < _SLOPPY else text
    text = text.rstrip(_STOP) if generator.random() < _SLOPPY else text
    if len(pieces := _PIECE.findall(text[:_LONGEST])) < _LEAST_PIECES:
        return [text, "", "", ""]
    shuffled, at = generator.sample(pieces, len(pieces)), generator.randrange(2, len(pieces) + 1)
    phrase = pieces[max(0, at - generator.randint(2, 5)) : at]
    looped = pieces[:at] + phrase * generator.randint(2, 4) + pieces[at:]
    cut = pieces[: round(len(pieces) * generator.uniform(0.3, 0.75))]
    spoilt = shuffled * (shuffled != pieces), looped, cut * (cut[-1][-1] not in _STOP)
    return [text, *map(" ".join, spoilt)]


@dataclass(frozen=True)
class Fluency:
    """Tells texts like those that it was fitted on from jumbled ones and from cut-off ones."""

    counted: list[Neighbours]
    judges: list[Judge]

    @classmethod
    def fit(cls, texts: Sequence[str], device: torch.device, seed: int) -> "Fluency":
        """Learn from texts in random order, most of them well formed. A thousand are enough."""
        texts, generator = list(dict.fromkeys(texts)), random.Random(seed)
        views, folds = _views(texts, device), torch.arange(len(texts), device=device) % _FOLDS
        examples, parts = [], []
        for fold in range(_FOLDS):  # an example's signals come from counts that lack it
            held = (texts[fold::_FOLDS] * _ROUNDS)[:_SPOILT_PER_FOLD]
            examples.append([one for text in held for one in _examples(text, generator)])
            parts.append(_signals(_counted(views, folds != fold), examples[-1]))
        signals = torch.cat(parts).view(-1, 4, len(_NAMES))
        weights = signals.new_tensor([bool(one) for some in examples for one in some]).view(-1, 4)
        weights[:, 1:3] /= 2  # so that each judge has even odds
        options: dict[str, Any] = {"units": 16, "seed": seed, "prior": _PRIOR, "steps": _STEPS}
        kinds = ([0, 1, 2], [0, 3])
        judges = [Judge.fit(_NAMES, signals[:, k], weights[:, k], **options) for k in kinds]
        return cls(_counted(views, folds >= 0), judges)

    @classmethod
    def of_turns(cls, texts: Sequence[str], device: torch.device, seed: int) -> "Fluency":
        """Empty if most are documents or code, whose tables and lists would pass for jumbled."""
        documents = sum(len(text) > _LONGEST_TURN or "\n" in text.strip() for text in texts)
        return cls([], []) if 2 * documents > len(texts) else cls.fit(texts, device, seed)

    def logits(self, texts: Sequence[str]) -> Tensor:
        """(n, 2): the log-odds that each text is not jumbled, and that it is not cut off.

        They are infinite for a text as terse as "Yes.", which has no form to get wrong.
        """
        signals = _signals(self.counted, texts)
        is_terse = signals.new_tensor([bool(_TERSE.fullmatch(t.strip()[:64])) for t in texts])
        logits = torch.stack([judge.logits(signals) for judge in self.judges], dim=1)
        return logits.masked_fill(is_terse.bool()[:, None], torch.inf)

    def penalties(self, texts: Sequence[str]) -> Tensor:
        """What each text's form adds to a reply's log-odds: next to nothing if it is sound."""
        jumbled, cut_off = logsigmoid(self.logits(texts) + _LENIENCE).unbind(dim=1)
        return _JUMBLED * jumbled + _CUT_OFF * cut_off

    def to_state(self) -> dict[str, Any]:
        return {name: [dict(vars(one)) for one in parts] for name, parts in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Fluency":
        counted = list(map(Neighbours.from_state, state["counted"]))
        return cls(counted, list(map(Judge.from_state, state["judges"])))
