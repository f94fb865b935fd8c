"""Faults of an answer that its score does not show, since the answer suits its topic."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from phsic_torch.data.columns import Column
from phsic_torch.judging.replies.fluency import Fluency
from phsic_torch.judging.replies.guards import Words, echoes, loops

ANSWER_FAULTS = ("placeholder", "refusal", "echo", "loop", "cut off")

_PLACEHOLDER = re.compile(
    r"""[\W_]*(?:
        n/a | nan | undefined | tb[ad] | fixme | xxx+ | todo\b.{0,60} | lorem\ ipsum\b.*
        | placeholder(?:\ \w+)? | no\ ?(?:output|response|answer)(?:\ \w+ed)?
        | (?:insert|your|add|write|enter)\ (?:\w+\ ){0,2}(?:answer|response|reply|code|text)\ here
        | \w+\ goes\ here
    )[\W_]*
    | [\[<{]+\ ?(?:(?:insert|your)\ [\w\ ]+
        |deleted|removed|redacted|blank|empty|null|none|answer|response|output|reply|text)\ ?[\]>}]+
    | null | \.{3,} | … | [-_?]{3,}""",
    re.I | re.S | re.X,
)
_REFUSAL = re.compile(
    r"""(?:[^.!?\n]{0,40}(?:sorry|apolog)[^.!?\n]{0,30}[.!]\ )?[^.!?\n]{0,80}?(?:
        \bas\ an?\ (?:ai|(?:\w+\ )?language\ model)\b[^.!?\n]{0,60}(?:n.t|not|unable)\b
        | \bi(?:\ can.?t|\ cannot|\ won.t|\ will\ not|(?:.m|\ am)\ (?:unable|not\ able)\ to)
          \ (?:be\ able\ to\ )?(?:assist|comply|fulfill?|provide|generate|help\ (?:you\ )?with
          |(?:answer|complete|continue|do)\ (?:that|this)\ (?:request|question|task))\b
        | \bsorry,\ but\ i\ can.?(?:no)?t\ (?:help|do\ that|answer)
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
_CUT_OFF, _PARAGRAPH_CUT_OFF = -2.0, 1.0  # log-odds
_SHORT, _LONG = 30, 150  # characters: people leave the stop off a short reply, not off a paragraph
_NO_BRACKETS = re.compile(r"""(["']).{0,3}\1|[:;]-?[(\[]""")  # as in "(", or a sad face


def answer_faults(
    xs: Column, ys: Column, fluency: Fluency | None, allowed: Collection[str], device: torch.device
) -> NDArray[np.bool_]:
    """A row for each of `ANSWER_FAULTS`, and a column for each pair of texts."""
    asked: Any = xs.values
    texts = [str(text).strip() for text in ys.values]
    answers, rows = Words.of(texts, device), torch.arange(len(texts), device=device)[:, None]
    ends = fluency.logits(texts)[:, 1].tolist() if fluency else [math.inf] * len(texts)
    repeats = echoes(Words.of(asked, device), rows, answers, rows)[:, 0].tolist()
    circles = loops(answers).tolist()
    faults = [
        (
            len(y) < _LONGEST_PLACEHOLDER and bool(_PLACEHOLDER.fullmatch(y)) and not _offers(x, y),
            len(y) < _LONGEST_REFUSAL and bool(_REFUSAL.match(y)),
            is_echo and not _edits(x, y),
            is_loop and bool(_VERBATIM.search(y[-_LOOP_CHARACTERS:])),
            _is_cut_off(y, end),
        )
        for x, y, is_echo, is_loop, end in zip(asked, texts, repeats, circles, ends, strict=True)
    ]
    found: NDArray[np.bool_] = (np.array(faults) & ~np.isin(ANSWER_FAULTS, list(allowed))).T
    return found


def _offers(request: str, answer: str) -> bool:
    """Whether the request names the answer, as in "Give the year, or N/A"."""
    return any(map(str.isalpha, answer)) and answer.lower() in request.lower()


def _edits(request: str, answer: str) -> bool:
    """Whether the answer has only the material of a request such as "Mend this: ..."."""
    task, *material = re.split(r":\s|\n", request.strip(), maxsplit=1)
    words = set(task.lower().split())
    shared = words & set(answer.lower().replace(":", " ").split())
    return bool(material) and len(shared) < _MOST_OF_TASK * len(words)


def _is_cut_off(text: str, logit: float) -> bool:
    """By a bracket or a block of code that is left open, or by how the corpus's answers end."""
    if len(text) < _SHORT or text.endswith(tuple(".!?。！？)]}")):
        return False
    bare, line = _NO_BRACKETS.sub("", text), text.rpartition("\n")[2]
    if bare.count("```") % 2 or sum(map(bare.count, "([{")) > sum(map(bare.count, ")]}")):
        return True
    is_paragraph, is_code = len(line) > _LONG and ". " in line, line[0].isspace()
    return logit < (_PARAGRAPH_CUT_OFF if is_paragraph else _CUT_OFF) and not is_code
