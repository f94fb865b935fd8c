"""The one owner of a count, its bookmarks and its lock."""

import copy
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch

from phsic_streaming.counts import StreamCounts
from phsic_streaming.health import CountHealth, check_health, complaint
from phsic_streaming.lists import Ranked
from phsic_streaming.queries import word_lists
from phsic_streaming.saved_state import State, require, saved_int

HEAD_RECORDS = 16


@dataclass(eq=False)
class Bookmark:
    """How much of one input has been counted, and a fingerprint of those records."""

    name: str
    pairing: str
    records: int = 0
    head: list[int] = field(default_factory=list)  # a hash of each of the first records
    digest: str = ""  # of all the records

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Bookmark":
        mark = cls(**state)
        size = min(saved_int(state, "records", 1), HEAD_RECORDS)
        texts = all(isinstance(text, str) for text in (mark.name, mark.pairing, mark.digest))
        require(texts and isinstance(mark.head, list) and len(mark.head) == size, "bookmarks")
        return mark


class Ledger:
    """A count and the bookmarks of its inputs, which change together under one lock."""

    def __init__(self, stream: StreamCounts, bookmarks: list[Bookmark] | None = None) -> None:
        self.stream, self.bookmarks = stream, bookmarks or []
        self.lock = threading.RLock()
        self._lists: Ranked | None = None

    @contextmanager
    def changing(self) -> Iterator[StreamCounts]:
        with self.lock:
            self._lists = None
            yield self.stream

    @contextmanager
    def reading(self) -> Iterator[StreamCounts]:
        """The count, with every waiting record counted."""
        with self.lock:
            if self.stream.buffer.parts:
                with uninterrupted():
                    self.stream.flush()
            yield self.stream

    def lists(self) -> Ranked:
        """Every word's list, kept until the next change. Making unreliable ones gives a warning."""
        with self.reading() as stream:
            if self._lists is None:
                lists = word_lists(stream)
                if stream.audit and not (health := check_health(stream, lists)).reliable:
                    warnings.warn(complaint(stream, health), stacklevel=3)
                self._lists = lists
            return self._lists

    def health(self) -> CountHealth:
        with self.reading() as stream:
            return check_health(stream, self._lists or word_lists(stream))

    def records_read(self) -> int:
        return sum(mark.records for mark in self.bookmarks)

    def merge(self, other: "Ledger") -> None:
        if other is self or other.stream.buffer.parts:  # merging would empty the other's buffer
            other = other.copy()
        with self.changing() as stream, uninterrupted():
            stream.merge(other.stream)
            self.bookmarks += copy.deepcopy(other.bookmarks)

    def copy(self) -> Self:
        with self.lock:
            return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stream, self.bookmarks)

    def to_state(self) -> State:
        with self.lock:
            return self.stream.to_state() | {"bookmarks": list(map(asdict, self.bookmarks))}

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        bookmarks = [Bookmark.from_state(mark) for mark in state["bookmarks"]]
        return cls(StreamCounts.from_state(state, device), bookmarks)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run Python's handlers of SIGINT and SIGTERM after the block, not inside it."""
    handlers: dict[int, Any] = {}
    held: list[tuple[int, Any]] = []
    if threading.current_thread() is threading.main_thread():  # no other thread is interrupted
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        for caught, handler in handlers.items():
            signal.signal(caught, handler)
        for arguments in held[:1]:
            handlers[arguments[0]](*arguments)
