"""The settings of a count, checked once. Memory sizes are binary: 32MB is 32 x 2^20 bytes."""

import math
import operator
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import torch

from phsic_streaming.counters import COUNTERS
from phsic_streaming.measures import Measure, UnsavedMeasure, check_measure, function_name
from phsic_streaming.saved_state import State
from phsic_streaming.word_rules import LATEST_RULES, RULES
from phsic_streaming.words import TOKENIZERS

MIN_MEMORY = 64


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
    stop_words: tuple[str, ...]
    word_rules: int = LATEST_RULES

    def __post_init__(self) -> None:
        least = {"top_k": 1, "min_count": 1, "seed": 0, "memory": 0}
        least |= {"candidates": self.top_k, "buffer": 1}
        for name, low in least.items():
            if getattr(self, name) is not None or name not in ("candidates", "buffer"):
                object.__setattr__(self, name, checked_integer(name, getattr(self, name), low))
        if self.memory < MIN_MEMORY:
            raise ValueError(
                f"memory must be at least {MIN_MEMORY} bytes, got {self.memory}: "
                "give it a unit, as in '32MB'"
            )
        check_choice("counter", self.counter, COUNTERS)
        check_measure(self.measure)
        check_choice("tokenizer", self.tokenizer, TOKENIZERS)
        if type(self.word_rules) is not int or self.word_rules not in RULES:
            raise ValueError(
                f"its word rules are version {self.word_rules!r}, and this phsic-torch knows up "
                f"to {LATEST_RULES}. Install a newer phsic-torch"
            )
        if not isinstance(self.lowercase, bool):
            raise ValueError(f"lowercase must be True or False, got {self.lowercase!r}")
        if not all(isinstance(word, str) for word in self.stop_words):
            raise TypeError("stop_words must be strings")
        object.__setattr__(self, "stop_words", tuple(sorted(set(self.stop_words))))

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


def checked_integer(name: str, value: Any, low: int, high: int = 2**60) -> int:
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


_UNITS = ("B", "KB", "MB", "GB", "TB")
_SIZE = re.compile(r"\s*(\d{1,20}\.?\d*|\.\d+)\s*(?:([KMGT])I?)?B?\s*", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise ValueError(f"memory must be a size such as '32MB' or '1.5GB', got {size!r}")
    return int(float(match[1]) * 2 ** (10 * _UNITS.index((match[2] or "").upper() + "B")))


def format_size(size: int) -> str:
    """Rounded up, so that the size it names is always enough."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{math.ceil(size / 1024**power * 10) / 10:g}{_UNITS[power]}"


def check_budget(memory: int, device: torch.device) -> None:
    available = _device_memory(device)
    if available and memory > available:
        raise ValueError(
            f"memory is {format_size(memory)}, but this {device.type} has "
            f"{format_size(available)} in all: give a smaller budget as `memory=`"
        )


def _device_memory(device: torch.device) -> int | None:
    """The bytes that the device has in all, where the system tells."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return None
