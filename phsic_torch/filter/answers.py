"""Faults of an answer that its score does not show, since the answer suits its topic."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from phsic_torch.data.columns import Column
from phsic_torch.judging.replies.guards import Words, echoes, loops

ANSWER_FAULTS = ("placeholder", "refusal", "echo", "loop", "cut off")

_PLACEHOLDER = re.compile(
    r"""[\W_]*(?:
        n/a | (?-i:nan|NaN|null|NULL|undefined) | tb[ad] | fixme | xxx+ | todo\b.{0,60}
        | lorem\ ipsum\b.* | placeholder(?:\ \w+)? | no\ ?(?:output|response|answer)(?:\ \w+ed)?
        | (?:insert|your|add|write|enter)\ (?:\w+\ ){0,2}(?:answer|response|reply|code|text)\ here
        | \w+\ goes\ here
    )[\W_]*
    | [\[<{]+\ ?(?:(?:insert|your)\ [\w\ ]+
        |deleted|removed|redacted|blank|empty|null|none|answer|response|output|reply|text)\ ?[\]>}]+
    | \.{3,} | … | [-_?]{3,}""",
    re.I | re.S | re.X,
)
_ASKS_VALUE = re.compile(r"\bwh(?:at|ich)\b.{0,80}(?:return|value|output|print|result|type)", re.I)
_REFUSAL = re.compile(
    r"""(?:[^.!?\n]{0,40}(?:sorry|apolog)[^.!?\n]{0,30}[.!]\ )?[^.!?\n]{0,80}?(?:
        \bas\ an?\ (?:ai|(?:\w+\ )?language\ model)\b[^.!?\n]{0,60}(?:n.t|not|unable)\b
        | \bi(?:\ can.?t|\ cannot|\ won.t|\ will\ not|(?:.m|\ am)\ (?:unable|not\ able)\ to)
          \ (?:be\ able\ to\ )?(?:assist|comply|fulfill?|provide|generate
          |help\ (?:you\ )?with\ (?:that|this|requests?|\w+ing)
          |(?:answer|complete|continue|do)\ (?:that|this)\ (?:request|question|task))\b
        | \bsorry,\ but\ i\ can.?(?:no)?t\ (?:help\.|do\ that|answer)
        | \bi\ must\ (?:\w+\ )?decline
        | 作为一个?(?:ai|人工智能|语言模型) | 抱歉，我(?:无法|不能)
        | \bals\ (?:ki|sprachmodell)\b | \ben\ tant\ qu.ia\b | \bcomo\ modelo\ de\ lenguaje
    )""",
    re.I | re.X,
)
_LONGEST_PLACEHOLDER, _LONGEST_REFUSAL = 2000, 1000  # a longer one goes on to answer
# Markup and tables repeat their words too, but not letter for letter.
_VERBATIM = re.compile(r"\b(?=[^\W\d])(?:(.{30,400}?)\W*\1|(.{1,29}?)(?:\W*\2){2})", re.I | re.S)
_LOOP_CHARACTERS, _MOST_OF_TASK = 4000, 0.6
_SHORT, _READ = 30, 1000  # characters: people leave the stop off a short reply
_STOPS = ".!?。！？…"
_TOKEN = re.compile(r"[\u3040-\u9fff]|\w+|\S")
_FEW_TEXTS, _FEW_USES, _HALF_A_WORD, _ROUNDS, _SURE = 2, 3, 0.1, 50, 0.75
_NO_BRACKETS = re.compile(r"""(["']).{0,3}\1|[:;]-?[(\[]""")  # as in "(", or a sad face


class Endings:
    """Which words end a corpus's answers, and so whether one with no stop has lost its end.

    Such an answer is either whole, and ends in a word that often comes last, or was cut after any
    word at all. EM finds the share that was cut: small among code or chat, and nearly all where
    whole answers have stops.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        texts = list({text.strip() for text in texts})
        ends = (text.rstrip(_STOPS)[-_READ:] for text in texts)
        tokens = list(filter(None, map(_TOKEN.findall, ends)))
        self._inner = Counter(token for found in tokens for token in found[:-1])
        self._last = Counter(found[-1] for found in tokens)
        self._beginnings = {word[:n] for word in self._inner for n in range(min(len(word), _SHORT))}
        self._usual = (len(tokens) + 1) / (self._inner.total() + len(tokens) + 1)
        ratios = np.array([self._ratio(text) for text in texts if _lacks_stop(text)])
        self._share = 0.5
        for _ in range(_ROUNDS):
            self._share = self._chance(ratios).sum() / (len(ratios) + _FEW_TEXTS)

    def breaks_off(self, text: str) -> bool:
        return _lacks_stop(text) and bool(self._chance(self._ratio(text)) > _SURE)

    def _ratio(self, text: str) -> float:
        """How much likelier its last word is to end other answers than any word is."""
        token = _TOKEN.findall(text[-_READ:])[-1]
        ends, inner = max(self._last[token] - 1, 0), self._inner[token]
        if not inner and token in self._beginnings:
            return _HALF_A_WORD
        return (ends / self._usual + _FEW_USES) / (ends + inner + _FEW_USES)

    def _chance(self, ratio: Any) -> Any:
        return self._share / (self._share + (1 - self._share) * ratio)


def _lacks_stop(text: str) -> bool:
    return len(text) >= _SHORT and (text[-1].isalnum() or text[-1] in ",，=_(")


def answer_faults(
    xs: Column, ys: Column, endings: Endings, allowed: Collection[str], device: torch.device
) -> NDArray[np.bool_]:
    """A row for each of `ANSWER_FAULTS`, and a column for each pair of texts."""
    asked, texts = xs.listed(), [text.strip() for text in ys.listed()]
    answers, rows = Words.of(texts, device), torch.arange(len(texts), device=device)[:, None]
    repeats = echoes(Words.of(asked, device), rows, answers, rows)[:, 0].tolist()
    circles = loops(answers).tolist()
    faults = [
        (
            len(y) < _LONGEST_PLACEHOLDER and bool(_PLACEHOLDER.fullmatch(y)) and not _offers(x, y),
            len(y) < _LONGEST_REFUSAL and bool(_REFUSAL.match(y)),
            is_echo and not _edits(x, y),
            is_loop and bool(_VERBATIM.search(y[-_LOOP_CHARACTERS:])),
            _leaves_open(y) or endings.breaks_off(y),
        )
        for x, y, is_echo, is_loop in zip(asked, texts, repeats, circles, strict=True)
    ]
    found: NDArray[np.bool_] = (np.array(faults) & ~np.isin(ANSWER_FAULTS, list(allowed))).T
    return found


def _offers(request: str, answer: str) -> bool:
    """Whether the request names the answer, as in "Give the year, or N/A", or asks for a value."""
    if answer.strip("`.").lower() in ("nan", "null", "undefined") and _ASKS_VALUE.search(request):
        return True
    return any(map(str.isalpha, answer)) and answer.lower() in request.lower()


def _edits(request: str, answer: str) -> bool:
    """Whether the answer has only the material of a request such as "Mend this: ..."."""
    task, *material = re.split(r":\s|\n", request.strip(), maxsplit=1)
    words = set(task.lower().split())
    shared = words & set(answer.lower().replace(":", " ").split())
    return bool(material) and len(shared) < _MOST_OF_TASK * len(words)


def _leaves_open(text: str) -> bool:
    """Whether it ends within a bracket or a block of code."""
    if len(text) < _SHORT or text[-1] in _STOPS + ")]}":
        return False
    bare = _NO_BRACKETS.sub("", text)
    opened, closed = (sum(map(bare.count, marks)) for marks in ("([{", ")]}"))
    return opened > closed or bare.count("```") % 2 == 1
