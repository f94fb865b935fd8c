"""The one owner of a count, its bookmarks and its lock."""

import copy
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Self

import torch

from phsic_kernels.checks import warn
from phsic_kernels.devices import in_plain_mode, plain_mode
from phsic_streaming.counts import StreamCounts
from phsic_streaming.health import CountHealth, check_health, complaint
from phsic_streaming.lists import Ranked
from phsic_streaming.reader import CountReader
from phsic_streaming.saved_state import State
from phsic_torch.counting.bookmarks import Bookmark


class Ledger:
    """A count and the bookmarks of its inputs, which change together under one lock."""

    def __init__(self, stream: StreamCounts, bookmarks: list[Bookmark] | None = None) -> None:
        self.stream, self.bookmarks = stream, bookmarks or []
        self.lock = threading.RLock()
        self._reader = CountReader(stream)

    @contextmanager
    def changing(self) -> Iterator[StreamCounts]:
        with self.lock, plain_mode():
            try:
                yield self.stream
            finally:
                self._reader.changed()

    @contextmanager
    def reading(self, *, checked: bool = False) -> Iterator[StreamCounts]:
        """The count with every waiting record counted. If `checked`, an unreliable one warns."""
        with self.lock, plain_mode():
            if checked:
                self._check()
            yield self._reader.whole()

    def lists(self, x: int | None = None) -> Ranked:
        """Every word's list, or that of the word with the id x. Unreliable ones give a warning."""
        with self.lock, plain_mode():
            self._check()
            return self._reader.lists() if x is None else self._reader.top(x)

    def health(self) -> CountHealth:
        with self.reading() as stream:
            return check_health(stream, self._reader.lists())

    def _check(self) -> None:
        if self._reader.check_is_due() and not (health := self.health()).reliable:
            warn(complaint(self._reader.whole(), health))

    def records_read(self) -> int:
        return sum(mark.records for mark in self.bookmarks)

    def move(self, old: Bookmark, new: Bookmark) -> None:
        """Put a bookmark in the place of an earlier one of its input."""
        if old not in self.bookmarks:
            raise ValueError(f"another thread is counting {old.name} into this counter")
        self.bookmarks[self.bookmarks.index(old)] = new

    def merge(self, other: "Ledger") -> None:
        """Add another count, as it is at this moment."""
        first, second = sorted((self, other), key=id)  # one order, so that no two merges deadlock
        with first.lock, second.lock, self.changing() as stream:
            if other is self or other.stream.buffer.parts:  # merging empties the other's buffer
                other = other.copy()
            stream.check_mergeable(other.stream)
            rules = {side.settings.word_rules for side in (stream, other.stream) if side.pairings}
            if len(rules) > 1:
                warn(
                    "one of these counts was started under older word rules, which the merged "
                    "count keeps. Words such as U.S., _very_ and emoji were counted differently "
                    "in the two; count the older one's text again to make them agree"
                )
            with uninterrupted():
                stream.merge(other.stream)
                self.bookmarks += copy.deepcopy(other.bookmarks)

    def copy(self) -> Self:
        """The count as it is at this moment, sharing nothing with it."""
        with self.lock, plain_mode():
            return type(self)(*copy.deepcopy((self.stream, self.bookmarks)))

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot = self.copy()  # pickle reads the parts after the lock is released
        return _unpickled, (snapshot.stream, snapshot.bookmarks)

    def to_state(self) -> State:
        """A snapshot, which later counting does not change."""
        with self.lock, plain_mode():
            state: State = _cloned(self.stream.to_state())
            return state | {"bookmarks": list(map(asdict, self.bookmarks))}

    @classmethod
    @in_plain_mode
    def from_state(cls, state: State, device: torch.device) -> Self:
        bookmarks = [Bookmark.from_state(mark) for mark in state["bookmarks"]]
        return cls(StreamCounts.from_state(state, device), bookmarks)


def _unpickled(stream: StreamCounts, bookmarks: list[Bookmark]) -> Ledger:
    ledger = Ledger(stream, bookmarks)
    # Tensors that were made in inference mode could not be changed outside it.
    return ledger.copy() if torch.is_inference_mode_enabled() else ledger


def _cloned(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _cloned(value) for key, value in state.items()}
    if isinstance(state, list):
        return list(map(_cloned, state))
    return state.detach().to("cpu", copy=True) if isinstance(state, torch.Tensor) else state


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
