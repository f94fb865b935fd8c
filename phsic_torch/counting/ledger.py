"""The one owner of a count, its bookmarks and its lock. Every read and change goes through it."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from phsic_kernels.checks import warn
from phsic_kernels.devices import plain_mode
from phsic_streaming.counts import StreamCounts
from phsic_streaming.fork import Fork
from phsic_streaming.health import CountHealth, check_health, complaint
from phsic_streaming.lists import Ranked, best_per_word
from phsic_torch.counting.checkpoints import uninterrupted


class Ledger:
    """A count and the bookmarks of its inputs, which change together under one lock."""

    def __init__(self, stream: StreamCounts, bookmarks: list[Any] | None = None) -> None:
        self.stream, self.bookmarks = stream, bookmarks or []
        self.lock = threading.RLock()
        self._fork: Fork | None = None
        self._lists: Ranked | None = None  # kept until the next change
        self._rows_read = 0

    @contextmanager
    def changing(self) -> Iterator[StreamCounts]:
        with self.lock, plain_mode():
            try:
                yield self.stream
            finally:
                self._lists, self._rows_read = None, 0
                self._fork = self._fork if self._fork and self._fork.is_of(self.stream) else None

    @contextmanager
    def reading(self, *, checked: bool = False) -> Iterator[StreamCounts]:
        """The count with every waiting record counted. If `checked`, an unreliable one warns."""
        with self.lock, plain_mode():
            if checked:
                self._warn_if_unreliable()
            yield self._followed(fold=True).stream

    def lists(self) -> Ranked:
        with self.reading() as stream:
            if self._lists is None:
                k, device = stream.settings.top_k, stream.device
                self._lists = best_per_word(stream.listed_pairs(), stream.score, k, device)
            return self._lists

    def top(self, x: int) -> Ranked:
        """The list of the word with this id; empty for a negative id."""
        with self.lock, plain_mode():
            self._warn_if_unreliable()
            if x < 0:
                return Ranked.empty(self.stream.device)
            if self._lists is None and not self.stream.candidates:
                fork, self._rows_read = self._followed(fold=False), self._rows_read + 1
                # A row costs about one block, so past this many rows all the lists are cheaper.
                if self._rows_read <= 4 + fork.stream.table.stored_blocks():
                    return fork.top(x)
            lists = self.lists()
            # Keys are in order of x alone, which is all that these two searches compare.
            bounds = torch.searchsorted(lists.keys, lists.keys.new_tensor([x << 32, x + 1 << 32]))
            return lists.at(slice(*bounds.tolist()))

    def health(self) -> CountHealth:
        with self.reading() as stream:
            return check_health(stream, self.lists())

    def _warn_if_unreliable(self) -> None:
        """Approximate lists are checked once for each time that they could have got worse."""
        fork = self._followed(fold=False)
        is_due, fork.checked = fork.checked is not self.stream.settings, self.stream.settings
        if is_due and fork.stream.audit and not (health := self.health()).reliable:
            warn(complaint(fork.stream, health))

    def _followed(self, fold: bool) -> Fork:
        fork, self._fork = self._fork, None  # one that is interrupted is not used again
        if fork and not (fork.is_of(self.stream) and fork.follow(self.stream)):
            fork = None  # free it before the next is made
        fork = fork or Fork(self.stream)
        if fold:
            fork.fold()
        self._fork = fork
        return fork

    def records_read(self) -> int:
        return sum(mark.records for mark in self.bookmarks)

    def merge(self, other: "Ledger") -> None:
        """Add another count, as it is at this moment."""
        first, second = sorted((self, other), key=id)  # one order, so that no two merges deadlock
        with first.lock, second.lock, self.changing() as stream:
            if other is self or other.stream.buffer.parts:  # merging empties the other's buffer
                other = other.copy()
            with uninterrupted():
                stream.merge(other.stream)
                self.bookmarks += copy.deepcopy(other.bookmarks)

    def copy(self, memo: object = None) -> Self:
        """The count as it is at this moment, sharing nothing with it."""
        with self.lock, plain_mode():
            return type(self)(*copy.deepcopy((self.stream, self.bookmarks)))

    __deepcopy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot = self.copy()  # pickle reads the parts after the lock is released
        return _unpickled, (snapshot.stream, snapshot.bookmarks)


def _unpickled(stream: StreamCounts, bookmarks: list[Any]) -> Ledger:
    ledger = Ledger(stream, bookmarks)
    # Tensors that were made in inference mode could not be changed outside it.
    return ledger.copy() if torch.is_inference_mode_enabled() else ledger
