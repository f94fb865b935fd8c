"""Batches into a tally, so that an error or Ctrl-C never leaves one half counted."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from phsic_streaming.builders.base import Records
from phsic_streaming.builders.documents import Documents
from phsic_streaming.builders.windows import MAX_WINDOW
from phsic_streaming.encoding import encode_documents, encode_pairs
from phsic_streaming.settings import whole_number
from phsic_streaming.tally import Tally
from phsic_torch.counting.batching import PairArrays
from phsic_torch.counting.interrupts import uninterrupted
from phsic_torch.io import counted


def checked_window(window: int | None, two_sided: bool) -> int | None:
    if window is None and two_sided:
        raise ValueError("two_sided (--two-sided) needs a window")
    return None if window is None else whole_number("window", window, 1, MAX_WINDOW)


class Feed:
    """One call's worth of input: pairs, or documents with the way to pair their words."""

    def __init__(self, tally: Tally, window: int | None = None, two_sided: bool = False) -> None:
        self.tally, self.two_sided = tally, bool(two_sided)
        self.window = checked_window(window, two_sided)
        self.records = 0
        self._incomplete_pairs = 0

    def add(self, batches: Iterable[PairArrays | pa.Array], done: Callable[[int], Any]) -> None:
        """Count all the batches or none. `done` is told the number of records in each."""
        with self._undoing_new_words():
            encoded = [self._encode(batch) for batch in batches]
            self.tally.marginals.check_room_for(sum(records.most_pairs() for records in encoded))
            for records in encoded:
                self.tally.check_adoption(records.symmetric)
        encoded.reverse()
        while encoded:
            with uninterrupted():
                records = encoded.pop()
                self.tally.push(records)
                done(len(records))

    @contextmanager
    def _undoing_new_words(self) -> Iterator[None]:
        words = len(self.tally.vocabulary)
        try:
            yield
        except BaseException:
            self.tally.vocabulary.truncate(words)
            raise

    def _encode(self, batch: PairArrays | pa.Array) -> Records:
        vocabulary, device = self.tally.vocabulary, self.tally.device
        records: Records
        if isinstance(batch, tuple):
            xs, ys, weights = batch
            records = encode_pairs(xs, ys, weights, vocabulary, device)
            if not self.tally.settings.stop_words:
                self._incomplete_pairs += int((records.keys < 0).count_nonzero())
        else:
            pairing = self.window, self.two_sided
            records = encode_documents(
                batch, *pairing, self.tally.settings.tokenizer, vocabulary, device
            )
            if isinstance(records, Documents):
                records.check_widths(self.records + 1)
        self.records += len(records)
        return records

    def warnings(self) -> list[str]:
        count = self._incomplete_pairs
        return [f"left out {counted(count, 'pair')} with an empty side"] if count else []
