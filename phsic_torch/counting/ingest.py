"""Batches and files into a count, so that an error or Ctrl-C never leaves a batch half counted."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from phsic_streaming.counts import StreamCounts
from phsic_streaming.pairing import (
    MAX_WINDOW,
    Documents,
    Records,
    describe_pairing,
    encode_documents,
    encode_pairs,
)
from phsic_streaming.settings import checked_integer
from phsic_torch.counting.batching import PAIRS_PER_BATCH, PairArrays, as_documents, as_weights
from phsic_torch.counting.ledger import uninterrupted
from phsic_torch.errors import InputError
from phsic_torch.io import (
    PairFile,
    TextFile,
    counted,
    format_suffix,
    read_conllu,
    read_pairs,
    read_texts,
    strings,
)


def checked_window(window: int | None, two_sided: bool) -> int | None:
    if window is None and two_sided:
        raise ValueError("`two_sided=True` needs a window: give `window=`")
    return None if window is None else checked_integer("window", window, 1, MAX_WINDOW)


class Feed:
    """One call's worth of input: pairs, or documents with the way to pair their words."""

    def __init__(
        self, stream: StreamCounts, window: int | None = None, two_sided: bool = False
    ) -> None:
        self.stream, self.two_sided = stream, bool(two_sided)
        self.window = checked_window(window, two_sided)
        self.records = 0
        self._incomplete_pairs = 0

    def add(self, batches: Iterable[PairArrays | pa.Array], done: Callable[[int], Any]) -> None:
        """Count all the batches or none. `done` is told the number of records in each."""
        self.stream.check_can_grow()
        with self._undoing_new_words():
            encoded = [self._encode(batch) for batch in batches]
            self.stream.marginals.check_room_for(sum(records.most_pairs() for records in encoded))
            for records in encoded:
                self.stream.check_adoption(records.symmetric)
        encoded.reverse()
        while encoded:
            with uninterrupted():
                records = encoded.pop()
                self.stream.push(records)
                done(len(records))

    @contextmanager
    def _undoing_new_words(self) -> Iterator[None]:
        words = len(self.stream.vocabulary)
        try:
            yield
        except BaseException:
            self.stream.vocabulary.truncate(words)
            raise

    def _encode(self, batch: PairArrays | pa.Array) -> Records:
        vocabulary, device = self.stream.vocabulary, self.stream.device
        records: Records
        if isinstance(batch, tuple):
            xs, ys, weights = batch
            records = encode_pairs(xs, ys, weights, vocabulary, device)
            if not self.stream.settings.stop_words:
                self._incomplete_pairs += int((records.keys < 0).count_nonzero())
        else:
            pairing = self.window, self.two_sided
            records = encode_documents(
                batch, *pairing, self.stream.settings.tokenizer, vocabulary, device
            )
            if isinstance(records, Documents):
                records.check_widths(self.records + 1)
        self.records += len(records)
        return records

    def warnings(self) -> list[str]:
        count = self._incomplete_pairs
        return [f"left out {counted(count, 'pair')} with an empty side"] if count else []


# Arrow arrays of texts, and perhaps a NumPy array of weights, with one row a record.
Columns = list[Any]

_FIRST_CONLLU_TOKEN = re.compile(r"1(\t[^\t]+){9}")
_TEXTS_PER_BATCH = 2**16
_TEXT_BYTES_PER_BATCH = 2**23


@dataclass(frozen=True)
class Reading:
    """How files are read and their words paired. `options` go to the reader."""

    window: int | None
    two_sided: bool
    pairs: bool
    pos: tuple[str, ...] | None
    lemmas: bool
    options: dict[str, Any]

    @classmethod
    def checked(
        cls,
        window: int | None,
        two_sided: bool,
        pairs: bool,
        pos: str | Iterable[str] | None,
        lemmas: bool,
        options: dict[str, Any],
    ) -> "Reading":
        options = {name: value for name, value in options.items() if value is not None}
        if pairs and (window is not None or pos or lemmas):
            raise ValueError(
                "`pairs=True` cannot be combined with `window=`, `pos=` or `lemmas=True`"
            )
        if misplaced := sorted(set(options) & ({"field"} if pairs else {"x", "y", "weight"})):
            raise ValueError(f"`{misplaced[0]}=` is {'not' if pairs else 'only'} for `pairs=True`")
        tags = pos.split(",") if isinstance(pos, str) else pos or ()
        kept = tuple(sorted({tag.strip().upper() for tag in tags})) or None
        return cls(checked_window(window, two_sided), two_sided, pairs, kept, lemmas, options)

    def __str__(self) -> str:
        unit = describe_pairing(self.pairs, self.window, self.two_sided)
        tags = f" of {','.join(self.pos)}" if self.pos else ""
        return unit + tags + " as lemmas" * self.lemmas

    def is_conllu(self, path: str) -> bool:
        named = str(self.options.get("format", format_suffix(path))).lower().lstrip(".")
        return not self.pairs and (named == "conllu" or bool(self.pos) or self.lemmas)

    def open(self, path: str) -> "Input":
        if self.pairs:
            return Input(path, self, read_pairs(path, **self.options))
        if self.is_conllu(path):
            return Input(path, self, None)
        return Input(path, self, read_texts(path, **self.options))


@dataclass(frozen=True)
class Input:
    """A file or a shard of one. CoNLL-U has no `file`, and is never split."""

    path: str
    reading: Reading
    file: PairFile | TextFile | None

    @property
    def nbytes(self) -> int:
        return Path(self.path).stat().st_size

    def shards(self, count: int) -> list["Input"]:
        if self.file is None or count == 1:
            return [self]
        return [Input(self.path, self.reading, shard) for shard in self.file.shards(count)]

    def columns(self) -> Iterator[Columns]:
        if self.file is None:
            yield from _as_json(self._conllu_documents())
        elif isinstance(self.file, PairFile):
            for xs, ys, weights in self.file.batches(PAIRS_PER_BATCH, once=True, arrow=True):
                yield [self._texts(xs), self._texts(ys), *([] if weights is None else [weights])]
        else:
            for texts in self.file.batches(_TEXTS_PER_BATCH, once=True, arrow=True):
                step = max(len(texts) * _TEXT_BYTES_PER_BATCH // self._texts(texts).nbytes, 1)
                yield from ([texts[at : at + step]] for at in range(0, len(texts), step))

    def batch(self, columns: Columns, first_row: int) -> PairArrays | pa.Array:
        if self.reading.pairs:
            weights = as_weights(columns[2], first_row) if len(columns) == 3 else None
            return columns[0], columns[1], weights
        if self.file is not None:
            if not first_row and "format" not in self.reading.options:
                _refuse_conllu(columns[0])
            return columns[0]
        documents = map(json.loads, columns[0].to_pylist())
        if self.reading.window:  # a window stops at the end of its sentence
            return as_documents([sentence for document in documents for sentence in document])
        return as_documents([[word for s in document for word in s] for document in documents])

    def _texts(self, column: Any) -> pa.Array:
        if not isinstance(column, pa.Array):
            raise InputError(f"{self.path} holds vectors, which cannot be counted: see phsic fit")
        return column

    def _conllu_documents(self) -> Iterator[Any]:
        options = {name: v for name, v in self.reading.options.items() if name != "format"}
        return read_conllu(self.path, pos=self.reading.pos, lemmas=self.reading.lemmas, **options)


def _refuse_conllu(texts: pa.Array) -> None:
    if any(_FIRST_CONLLU_TOKEN.fullmatch(text) for text in texts[:20].to_pylist()):
        raise InputError(
            'this looks like CoNLL-U: give `format="conllu"`, or `format="text"` if not'
        )


def _as_json(documents: Iterable[Any]) -> Iterator[Columns]:
    """A text for each document, so that it is fingerprinted like any record. A batch a second."""
    held: list[bytes] = []
    started = time.monotonic()
    for document in documents:
        held.append(json.dumps(document).encode())
        if time.monotonic() - started > 1:
            yield [strings(held)]
            held, started = [], time.monotonic()
    if held:
        yield [strings(held)]
