"""Contexts of several turns, as one side of a batch."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.encoders.base import is_blank
from phsic_torch.data.columns import Column, Positions, Texts, whole_column
from phsic_torch.io import spoken_turns

Turns = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Contexts(Column):
    """Each row's turns, oldest first, and any replies that are known to be wrong for it.

    Kernels read the last turn alone.
    """

    turns: list[Turns]
    negatives: list[Turns]

    @classmethod
    def of(cls, turns: Iterable[Sequence[str]]) -> "Contexts":
        rows = [tuple(row) for row in turns]
        return cls(rows, [()] * len(rows))

    @cached_property
    def values(self) -> list[str]:  # type: ignore[override]
        return [row[-1] if row else "" for row in self.turns]

    def __len__(self) -> int:
        return len(self.turns)

    def __getitem__(self, rows: slice | Positions) -> Self:
        places = range(len(self))[rows] if isinstance(rows, slice) else rows.tolist()
        return type(self)([self.turns[at] for at in places], [self.negatives[at] for at in places])

    def listed(self) -> list[Any]:
        return [list(row) for row in self.turns]

    def distinct(self) -> tuple[Self, Tensor]:
        seen: dict[Turns, int] = {}
        places = [seen.setdefault(row, len(seen)) for row in self.turns]
        unique = type(self)(list(seen), [()] * len(seen))
        return unique, torch.tensor(places, dtype=torch.long, device="cpu")

    @classmethod
    def _joined(cls, columns: Sequence[Self]) -> Self:
        turns = [row for column in columns for row in column.turns]
        return cls(turns, [row for column in columns for row in column.negatives])

    def _contents(self) -> Iterable[Any]:
        return Texts(["\0".join(row) for row in self.turns])._contents()


def as_turns(context: Any) -> Turns:
    """One context as users give it: a text, or a list of texts or of messages."""
    if isinstance(context, str):
        return (context,)
    if isinstance(context, Mapping):
        context = [context]
    if isinstance(context, np.ndarray) and context.dtype.kind in "OUT":
        context = context.tolist()
    if context is None or (isinstance(context, float) and math.isnan(context)):
        return ()
    if not isinstance(context, list | tuple) or not all(
        isinstance(t, str | Mapping) for t in context
    ):
        raise TypeError(
            "a context must be a text, or a list of texts or of messages with a role and content, "
            f"got {str(context)[:40]}. For vectors, use KernelPMI"
        )
    is_plain = all(isinstance(turn, str) for turn in context)
    return tuple(
        t for t in (context if is_plain else spoken_turns(list(context))) if not is_blank(t)
    )


def as_contexts(source: Any) -> Contexts:
    """A user's column of contexts. A bare text, or a flat list of messages, is one context."""
    if isinstance(source, Contexts):
        return source
    rows = _rows_of(source)
    is_one = any(isinstance(row, Mapping) for row in rows)
    return Contexts.of(map(as_turns, [rows] if is_one else rows))


def _rows_of(source: Any) -> list[Any]:
    if isinstance(source, str | Mapping):
        return [source]
    if isinstance(source, Column):
        return source.listed()
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(source, method):
            return list(getattr(source, method)())
    if isinstance(source, Set) or not isinstance(source, Iterable):
        raise TypeError(f"expected contexts in order, such as a list, got {type(source).__name__}")
    return list(source)


def as_replies(source: Any) -> Texts:
    column = whole_column(source)
    if not isinstance(column, Texts):
        raise TypeError("a Reranker's responses must be texts. For vectors, use KernelPMI")
    return column


def as_negatives(source: Any, count: int) -> list[Turns]:
    """For each of `count` pairs, its wrong replies. A bare text is one, and None is none."""
    rows = [()] * count if source is None or isinstance(source, str) else _rows_of(source)
    if isinstance(source, str) or len(rows) != count:
        got = "one text" if isinstance(source, str) else f"{len(rows):,}"
        raise ValueError(f"negatives must hold a list for each of the {count:,} pairs, got {got}")
    try:
        return list(map(as_turns, rows))
    except TypeError:
        raise TypeError("negatives must hold a list of texts for each pair") from None
