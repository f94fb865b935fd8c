"""The settings of a count, checked once."""

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from phsic_streaming.counters import COUNTERS
from phsic_streaming.counters.base import Sketch
from phsic_streaming.measures import MEASURES
from phsic_streaming.tokenizer import TOKENIZERS

MIN_MEMORY = 64


@dataclass(frozen=True)
class Settings:
    top_k: int
    min_count: int
    memory: int
    counter: str
    measure: str
    candidates: int | None
    buffer: int | None
    seed: int
    tokenizer: str
    lowercase: bool
    stop_words: tuple[str, ...]

    def __post_init__(self) -> None:
        least = {"top_k": 1, "min_count": 1, "seed": 0, "memory": 0}
        least |= {"candidates": self.top_k, "buffer": 1}
        for name, low in least.items():
            if getattr(self, name) is not None or name not in ("candidates", "buffer"):
                object.__setattr__(self, name, whole_number(name, getattr(self, name), low))
        if self.memory < MIN_MEMORY:
            raise ValueError(
                f"memory must be at least {MIN_MEMORY} bytes, got {self.memory}: "
                "give it a unit, as in '32MB'"
            )
        check_choice("counter", self.counter, COUNTERS)
        check_choice("measure", self.measure, MEASURES)
        check_choice("tokenizer", self.tokenizer, TOKENIZERS)
        if not isinstance(self.lowercase, bool):
            raise ValueError(f"lowercase must be True or False, got {self.lowercase!r}")
        if not all(isinstance(word, str) for word in self.stop_words):
            raise TypeError("stop_words must be strings")
        object.__setattr__(self, "stop_words", tuple(sorted(set(self.stop_words))))

    @property
    def is_sketch(self) -> bool:
        return issubclass(COUNTERS[self.counter], Sketch)

    @property
    def candidates_kept(self) -> int | None:
        """None where lists are read from all the pairs in the counter."""
        return self.candidates or (max(20, 2 * self.top_k) if self.is_sketch else None)


def whole_number(name: str, value: Any, low: int, high: int = 2**60) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    value = operator.index(value)
    if not low <= value <= high:
        allowed = f"at least {low:,}" if value < low else f"at most {high:,}"
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
