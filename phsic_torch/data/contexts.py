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
from phsic_torch.io import MAX_HISTORY, spoken_turns

Turns = tuple[str, ...]

_CHAT_FIELDS = ("messages", "conversations", "conversation", "dialog", "dialogue", "turns")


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
        context = _messages_in(context) or [context]
    if isinstance(context, np.ndarray) and context.dtype.kind in "OUT":
        context = context.tolist()
    if context is None or (isinstance(context, float) and math.isnan(context)):
        return ()
    if not isinstance(context, list | tuple) or not all(
        isinstance(t, str | Mapping) for t in context
    ):
        raise TypeError(
            "a context must be a text, or a list of texts or of messages with a role and content, "
            f"got {str(context)[:40]}... Only KernelPMI and PHSIC take vectors"
        )
    is_plain = all(isinstance(turn, str) for turn in context)
    return tuple(
        t for t in (context if is_plain else spoken_turns(list(context))) if not is_blank(t)
    )


def _messages_in(record: Mapping[str, Any]) -> list[Any]:
    """The conversation that a row of a data set holds, or nothing if it is itself a message."""
    lists = (record.get(name) for name in _CHAT_FIELDS)
    return next(
        (list(found) for found in lists if isinstance(found, list | tuple | np.ndarray)), []
    )


def exchanges_in(item: Any) -> list[tuple[Turns, Any]]:
    """A pair of a context and its reply, or every turn of a conversation with those before it."""
    is_chat = isinstance(item, list) and all(isinstance(turn, str | Mapping) for turn in item)
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    if is_pair and not (is_chat and isinstance(item[1], Mapping)):
        return [(as_turns(item[0]), item[1])]
    if not (is_chat or (isinstance(item, Mapping) and _messages_in(item))):
        raise TypeError(
            "with no responses, each item must be a pair (context, reply) or a conversation: a "
            f"list of turns, or a dict with its `messages`. Got {str(item)[:40]}..."
        )
    turns = as_turns(item)
    return [(turns[max(0, at - MAX_HISTORY) : at], turns[at]) for at in range(1, len(turns))]


def as_contexts(source: Any) -> Contexts:
    """A user's column of contexts. A bare text, or a flat list of messages, is one context."""
    if isinstance(source, Contexts):
        return source
    rows = _rows_of(source)
    is_one = any(isinstance(row, Mapping) and not _messages_in(row) for row in rows)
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
    if isinstance(source, list | tuple) and any(isinstance(row, Mapping) for row in source):
        source = [_text_of(row) if isinstance(row, Mapping) else row for row in source]
    column = whole_column(source)
    if not isinstance(column, Texts):
        raise TypeError(
            "a Reranker's responses must be texts: only KernelPMI and PHSIC take vectors"
        )
    return column


def _text_of(reply: Mapping[str, Any]) -> Any:
    return reply["text"] if "text" in reply else "\n".join(spoken_turns([reply]))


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
