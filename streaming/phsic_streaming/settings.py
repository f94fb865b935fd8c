"""The settings of a count, checked once. Memory sizes are binary: 32MB is 32 x 2^20 bytes."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from phsic_kernels.checks import one_of, whole_number
from phsic_streaming.counters import COUNTERS
from phsic_streaming.measures import MEASURES, Measure, UnsavedMeasure, function_name
from phsic_streaming.saved_state import State
from phsic_streaming.word_rules import LATEST_RULES, RULES


@dataclass(frozen=True)
class CountSettings:
    top_k: int
    min_count: int
    memory: int
    counter: str
    measure: Measure
    candidates: int | None
    buffer: int | None
    seed: int
    tokenizer: str
    lowercase: bool
    stop_words: Iterable[str]
    word_rules: int = LATEST_RULES

    def __post_init__(self) -> None:
        least = {"top_k": 1, "min_count": 1, "seed": 0, "memory": 0}
        for name, low in (least | {"candidates": self.top_k, "buffer": 1}).items():
            if name in least or getattr(self, name) is not None:
                value = whole_number(name, getattr(self, name), low)
                object.__setattr__(self, name, whole_number(name, value, low, 2**60))
        if self.memory < 64:
            raise ValueError(f"memory must be 64 bytes or more, got {self.memory}: give it a unit")
        if type(self.word_rules) is not int or self.word_rules not in RULES:
            raise ValueError("its rules for words are unknown: install a newer phsic-torch")
        one_of("counter", self.counter, COUNTERS)
        one_of("tokenizer", self.tokenizer, RULES[self.word_rules].tokenizers)
        if not callable(self.measure):
            one_of("measure", self.measure, MEASURES)
        words = self.stop_words if isinstance(self.stop_words, str) else tuple(self.stop_words)
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"stop_words must be a list of words, got {words!r:.60}")
        object.__setattr__(self, "stop_words", tuple(sorted(set(words))))
        object.__setattr__(self, "lowercase", bool(self.lowercase))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing here changes, and a copy of a measure function would not equal it

    def to_state(self) -> State:
        name = self.measure
        measure = name if isinstance(name, str) else {"function": function_name(name)}
        return vars(self) | {"measure": measure, "stop_words": list(self.stop_words)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        if isinstance(state["measure"], dict):
            state = state | {"measure": UnsavedMeasure(str(state["measure"]["function"]))}
        unnumbered: State = {"word_rules": 1}  # the first rules were saved without their version
        return cls(**unnumbered | state)

    @property
    def candidates_kept(self) -> int | None:
        """None where lists are read from all the pairs in the counter."""
        default = None if COUNTERS[self.counter].keeps_keys else max(20, 2 * self.top_k)
        return self.candidates or default


_UNITS = ("B", "KB", "MB", "GB", "TB")
_SIZE = re.compile(r"\s*(\d{1,20}\.?\d*|\.\d+)\s*(?:([KMGT])I?)?B?\s*", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    match = _SIZE.fullmatch(str(size))
    if not match or (isinstance(size, str) and not size.strip()[-1].isalpha()):  # 256 of what?
        raise ValueError(
            f"memory must be a size with a unit, such as '32MB' or '1.5GB', got {size!r}"
        )
    return int(float(match[1]) * 2 ** (10 * _UNITS.index((match[2] or "").upper() + "B")))


def format_size(size: int) -> str:
    """Rounded up, so that the size it names is always enough."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{math.ceil(size / 1024**power * 10) / 10:g}{_UNITS[power]}"
