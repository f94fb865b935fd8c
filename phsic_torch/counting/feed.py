"""Batches into a count, so that an error or Ctrl-C never leaves a batch half counted."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from torch import Tensor

from phsic_streaming.counts import StreamCounts
from phsic_streaming.encoding import encode_documents, encode_ids, encode_pairs
from phsic_streaming.pairing import Documents, Records
from phsic_streaming.word_rules import SEGMENTING_HINT, lacks_spaces
from phsic_torch.counting.batching import PairArrays
from phsic_torch.counting.ingest import Reading, checked_window
from phsic_torch.counting.ledger import uninterrupted
from phsic_torch.io import (
    counted,
)

_WORDS_SAMPLED = 1000


class Feed:
    """One call's worth of input: pairs, or documents with the way to pair their words."""

    def __init__(
        self,
        stream: StreamCounts,
        window: int | None = None,
        two_sided: bool = False,
        units: str = "",
    ) -> None:
        self.stream, self.two_sided = stream, bool(two_sided)
        self.window = checked_window(window, two_sided)
        self.units = units
        self.records = 0
        self._incomplete_pairs: int | Tensor = 0  # read once, for the warning
        self._lacks_spaces = False

    @classmethod
    def of(cls, stream: StreamCounts, reading: Reading) -> "Feed":
        """The feed for files that are read in this way."""
        return cls(stream, reading.window, reading.two_sided, reading.units)

    def add(self, batches: Iterable[PairArrays | pa.Array], done: Callable[[int], Any]) -> None:
        """Count all the batches or none. `done` is told the number of records in each."""
        self.stream.check_can_grow()
        with self._undoing_new_words():
            encoded = [self._encode(batch) for batch in batches]
            self.stream.marginals.check_room_for(sum(part.most_pairs() for part, _ in encoded))
            for records, _ in encoded:
                self.stream.check_adoption(records.symmetric)
        encoded.reverse()
        while encoded:
            with uninterrupted():
                records, size = encoded.pop()
                self.stream.push(records)
                done(size)

    def amend(self, half: PairArrays | pa.Array, whole: PairArrays | pa.Array) -> int:
        """Count a record in place of its first part, as `StreamCounts.amend` does."""
        with self._undoing_new_words():
            before, after = self._encode(half)[0], self._encode(whole)[0]
            self.stream.marginals.check_room_for(after.most_pairs())
        return self.stream.amend(before, after)

    @contextmanager
    def _undoing_new_words(self) -> Iterator[None]:
        words = len(self.stream.vocabulary)
        try:
            yield
        except BaseException:
            self.stream.vocabulary.truncate(words)
            raise

    def _encode(self, batch: PairArrays | pa.Array) -> tuple[Records, int]:
        """The batch in word ids, and its number of records before any is cut into sentences."""
        vocabulary, device = self.stream.vocabulary, self.stream.device
        records: Records
        if isinstance(batch, tuple):
            xs, ys, weights = batch
            size = len(xs)
            encode = encode_ids if isinstance(xs, Tensor) else encode_pairs
            records = encode(xs, ys, weights, vocabulary, device)
            if not self.stream.settings.stop_words:
                self._incomplete_pairs += (records.keys < 0).count_nonzero()
        else:
            size, known = len(batch), len(vocabulary)
            tokenizer = self.stream.settings.tokenizer
            records = encode_documents(
                batch, self.window, self.two_sided, tokenizer, vocabulary, device, self.units
            )
            if len(vocabulary) > known and not pa.types.is_large_list(batch.type):
                self._lacks_spaces |= lacks_spaces(vocabulary.words[known : known + _WORDS_SAMPLED])
            if isinstance(records, Documents):
                records.check_widths(self.records + 1)
        self.records += size
        return records, size

    def warnings(self, place: str = "") -> list[str]:
        count = int(self._incomplete_pairs)
        left_out = [f"{place}left out {counted(count, 'pair')} with an empty side"] if count else []
        return left_out + [SEGMENTING_HINT] * self._lacks_spaces
