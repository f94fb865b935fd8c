"""Batches into a count, so that an error or Ctrl-C never leaves a batch half counted."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from phsic_kernels.devices import is_cpu, upload
from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import join
from phsic_streaming.pairing import Pairing
from phsic_streaming.records import GivenPairs, Records, documents_of
from phsic_streaming.sentences import split_sentences
from phsic_streaming.word_rules import SEGMENTING_HINT, lacks_spaces
from phsic_streaming.words import distinct_values, tokenize
from phsic_torch.counting.batching import Columns, as_weights, as_words
from phsic_torch.counting.checkpoints import uninterrupted
from phsic_torch.io import counted

_WORDS_SAMPLED = 1000
_ID_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Feed:
    """One call's worth of input. A batch is the columns xs, ys and any weights, or documents."""

    def __init__(self, stream: StreamCounts, pairing: Pairing, records_before: int = 0) -> None:
        self.stream, self.vocabulary, self.backend = stream, stream.vocabulary, stream.backend
        self.pairing = replace(pairing, pos=(), lemmas=False)  # the reader has applied those
        self.records = records_before
        self._incomplete_pairs: int | Tensor = 0  # read once, for the warning
        self._lacks_spaces = False

    def add(self, batches: Iterable[Columns], done: Callable[[int], Any]) -> None:
        """Count all the batches or none. `done` is told the number of records in each."""
        waiting = self.encoded(batches)[::-1]
        while waiting:
            with uninterrupted():
                records, size = waiting.pop()
                self.stream.push(records)
                done(size)

    def encoded(self, batches: Iterable[Columns]) -> list[tuple[Records, int]]:
        """Each batch in word ids, with its size. If any is refused, no new word is kept."""
        self.stream.check_can_grow()
        self.stream.check_adoption(self.pairing.symmetric)
        words, encoded = len(self.vocabulary), []
        try:
            for batch in batches:
                records = self._pairs(*batch) if self.pairing.pairs else self._documents(*batch)
                encoded.append((records, len(batch[0])))
                self.records += len(batch[0])
            self.stream.marginals.check_room_for(sum(part.most_pairs() for part, _ in encoded))
        except BaseException:
            self.vocabulary.truncate(words)
            raise
        return encoded

    def _pairs(self, xs: Any, ys: Any, weights: Any = None) -> Records:
        counts = None if weights is None else self.backend.upload(as_weights(weights, self.records))
        are_ids = (isinstance(v, Tensor) and v.dtype in _ID_TYPES and v.ndim == 1 for v in (xs, ys))
        on_device = not is_cpu(self.backend.device) and all(are_ids)
        keys = (self._keys_of_ids if on_device else self._keys_of_words)(xs, ys)
        if not self.stream.settings.stop_words:
            self._incomplete_pairs += (keys < 0).count_nonzero()
        return GivenPairs(keys, counts)

    def _keys_of_words(self, xs: Any, ys: Any) -> Tensor:
        x_words, x_places, x_firsts = distinct_values(as_words(xs, "xs"), self.backend)
        y_words, y_places, y_firsts = distinct_values(as_words(ys, "ys"), self.backend)
        # Number new words in the order x, y, x, y, so that ids do not depend on the batch size.
        order = np.argsort(np.concatenate([2 * x_firsts, 2 * y_firsts + 1]), kind="stable")
        ids = np.empty(len(order), np.int64)
        if all(pa.types.is_signed_integer(w.type) and not w.null_count for w in (x_words, y_words)):
            integers = np.concatenate([x_words.to_numpy(), y_words.to_numpy()], dtype=np.int64)
            ids[order] = self.vocabulary.add_integers(integers[order])
        else:
            words = np.array(x_words.to_pylist() + y_words.to_pylist(), dtype=object)
            ids[order] = self.vocabulary.add(words[order].tolist())
        left, right = ids.take(x_places), ids[len(x_words) :].take(y_places)
        return join(self.backend.upload(left), self.backend.upload(right))

    def _keys_of_ids(self, xs: Tensor, ys: Tensor) -> Tensor:
        """As `_keys_of_words`, but only the distinct ids go to the host."""
        given = torch.stack([upload(v, self.backend.device).long() for v in (xs, ys)], 1).view(-1)
        words, places = torch.unique(given, return_inverse=True)
        positions = torch.arange(len(given), device=given.device)
        firsts = torch.full_like(words, len(given)).scatter_reduce_(0, places, positions, "amin")
        order = firsts.argsort()
        numbers = self.backend.upload(self.vocabulary.add_integers(words[order].numpy(force=True)))
        ids = torch.empty_like(words).index_copy_(0, order, numbers)[places]
        return join(ids[::2], ids[1::2])

    def _documents(self, documents: pa.Array) -> Records:
        """`documents` holds texts, or lists of tokens, which are never cut further."""
        if pa.types.is_large_list(documents.type):
            words, places, _ = distinct_values(documents.flatten(), self.backend)
            ids = self.vocabulary.add(words.to_pylist()).take(places)
            lengths = pc.list_value_length(documents).fill_null(0).to_numpy().copy()
        else:
            texts = split_sentences(documents) if self.pairing.sentences else documents
            known = len(self.vocabulary)
            ids, lengths = tokenize(texts, self.stream.tokenizer, self.vocabulary, self.backend)
            new_words = self.vocabulary.words[known : known + _WORDS_SAMPLED]
            self._lacks_spaces |= lacks_spaces(new_words)
        records = documents_of(self.backend.upload(ids), lengths, self.pairing, self.backend)
        records.check_widths(self.records + 1)
        return records

    def warnings(self, place: str = "") -> list[str]:
        count = int(self._incomplete_pairs)
        left_out = [f"{place}left out {counted(count, 'pair')} with an empty side"] if count else []
        return left_out + [SEGMENTING_HINT] * self._lacks_spaces
