"""Files as batches of records: how they are read, and hints where that looks wrong."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from phsic_kernels.checks import warn
from phsic_streaming.pairing import Pairing
from phsic_streaming.sentences import looks_wrapped, paragraphs_of
from phsic_torch.counting.batching import PAIRS_PER_BATCH, Columns, as_documents
from phsic_torch.errors import InputError
from phsic_torch.io import (
    TextFile,
    format_suffix,
    read_baskets,
    read_conllu,
    read_pairs,
    read_texts,
)

_TEXTS_SAMPLED = 1000
_FIRST_CONLLU_TOKEN = r"^1(\t[^\t]+){9}$"
_TEXTS_PER_BATCH = 2**16
_TEXT_BYTES_PER_BATCH = 2**23


@dataclass(frozen=True)
class Input:
    """A file or a shard of one. CoNLL-U has no `file`. Neither it nor paragraphs are split."""

    path: str
    pairing: Pairing
    options: dict[str, Any]  # for the reader
    may_be_empty: bool = False  # as a log is that has just been rotated
    file: Any = None

    def opened(self) -> "Input":
        pairing, options = self.pairing, self.options
        if misplaced := set(options) & ({"field"} if pairing.pairs else {"x", "y", "weight"}):
            use = "not" if pairing.pairs else "only"
            raise ValueError(f"`{min(misplaced)}=` is {use} for `pairs=True`")
        named = str(options.get("format", format_suffix(self.path))).lower().lstrip(".")
        is_text = not (pairing.pairs or pairing.baskets)
        if is_text and (named in ("conllu", "conll") or pairing.pos or pairing.lemmas):
            if pairing.paragraphs:
                raise ValueError(f"`paragraphs=True` is for plain text, and {self.path} is CoNLL-U")
            return replace(self, file=None)
        reader = read_pairs if pairing.pairs else read_baskets if pairing.baskets else read_texts
        file = reader(self.path, **options)
        # A shard, unlike a whole file, is allowed to hold no records.
        return replace(self, file=file.shards(1)[0] if self.may_be_empty else file)

    @property
    def label(self) -> str:
        return "standard input" if self.path == "-" else self.path

    @property
    def is_file(self) -> bool:
        """Whether it can be read again, as a pipe cannot."""
        return self.path != "-" and Path(self.path).is_file()

    @property
    def nbytes(self) -> int:
        return Path(self.path).stat().st_size

    def shards(self, count: int) -> list["Input"]:
        if self.file is None or count == 1 or self.pairing.paragraphs:
            return [self]
        return [replace(self, file=shard) for shard in self.file.shards(count)]

    def columns(self) -> Iterator[Columns]:
        """Arrow arrays of texts, and perhaps a NumPy array of weights, with one row a record."""
        if self.file is None:
            if not (self.may_be_empty and self.is_file and not self.nbytes):
                yield from self._conllu_as_json()
        elif self.pairing.pairs:
            for xs, ys, weights in self.file.batches(PAIRS_PER_BATCH, once=True, arrow=True):
                yield [self._texts(xs), self._texts(ys), *([] if weights is None else [weights])]
        else:
            # A basket stays one text until `batch`, so that it is hashed like any record.
            read = TextFile.batches(self.file, _TEXTS_PER_BATCH, once=True, arrow=True)
            batches = map(self._texts, read)
            if self.pairing.paragraphs:
                lists = (texts.to_pylist() for texts in batches)
                batches = map(as_documents, paragraphs_of(lists, self.file.format == "text"))
            for texts in batches:
                step = max(len(texts) * _TEXT_BYTES_PER_BATCH // max(texts.nbytes, 1), 1)
                yield from ([texts[at : at + step]] for at in range(0, len(texts), step))

    def batch(self, columns: Columns, first_row: int) -> Columns:
        """The records as a `Feed` takes them."""
        if self.pairing.baskets:
            return [self.file.items_of(columns[0])]
        if self.file is not None:
            if not (first_row or self.pairing.pairs):
                self._check_first_texts(columns[0][:_TEXTS_SAMPLED])
            return columns
        documents = map(json.loads, columns[0].to_pylist())
        if self.pairing.window or self.pairing.sentences:  # a window stops at its sentence's end
            return [as_documents([sentence for document in documents for sentence in document])]
        return [as_documents([[word for s in document for word in s] for document in documents])]

    def _check_first_texts(self, texts: pa.Array) -> None:
        texts = texts.filter(pc.less(pc.binary_length(texts), 4096))
        is_token = pc.match_substring_regex(texts, _FIRST_CONLLU_TOKEN)
        if "format" not in self.options and is_token.true_count:
            raise InputError('this looks like CoNLL-U: give `format="conllu"`, or `format="text"`')
        are_lines = self.file.format == "text" and not self.pairing.paragraphs
        if are_lines and looks_wrapped(texts.to_pylist()):
            warn(
                f"{self.label} looks hard-wrapped, and no pair spans two lines: "
                "`paragraphs=True` joins the lines up to each blank one"
            )

    def _texts(self, column: Any) -> pa.Array:
        if not isinstance(column, pa.Array):
            raise InputError(f"{self.path} holds vectors, which cannot be counted: see phsic fit")
        return column

    def _conllu_as_json(self) -> Iterator[Columns]:
        """A text for each document, so that it is hashed like any record. A batch a second."""
        options: Any = self.options | {"pos": self.pairing.pos or None, "format": None}
        held, started = [], time.monotonic()
        for document in read_conllu(self.path, lemmas=self.pairing.lemmas, **options):
            held.append(json.dumps(document))
            if time.monotonic() - started > 1:
                yield [as_documents(held)]
                held, started = [], time.monotonic()
        if held:
            yield [as_documents(held)]
