"""Files as batches of records: how they are read, and hints where that looks wrong."""

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from phsic_kernels.checks import warn
from phsic_streaming.pairing import (
    MAX_WINDOW,
    describe_pairing,
    describe_units,
)
from phsic_streaming.sentences import Paragraphs, looks_wrapped
from phsic_streaming.settings import checked_integer
from phsic_torch.counting.batching import PAIRS_PER_BATCH, PairArrays, as_documents, as_weights
from phsic_torch.errors import InputError
from phsic_torch.io import (
    PairFile,
    TextFile,
    format_suffix,
    read_conllu,
    read_pairs,
    read_texts,
    strings,
)

# Arrow arrays of texts, and perhaps a NumPy array of weights, with one row a record.
Columns = list[Any]

_TEXTS_SAMPLED = 1000
_FIRST_CONLLU_TOKEN = r"^1(\t[^\t]+){9}$"
_TEXTS_PER_BATCH = 2**16
_TEXT_BYTES_PER_BATCH = 2**23


def checked_window(window: int | None, two_sided: bool) -> int | None:
    if window is None and two_sided:
        raise ValueError("`two_sided=True` needs a window: give `window=`")
    return None if window is None else checked_integer("window", window, 1, MAX_WINDOW)


@dataclass(frozen=True)
class Reading:
    """How files are read and their words paired. `options` go to the reader."""

    window: int | None
    two_sided: bool
    pairs: bool
    pos: tuple[str, ...] | None
    lemmas: bool
    options: dict[str, Any]
    sentences: bool = False
    paragraphs: bool = False

    @classmethod
    def checked(
        cls,
        window: int | None,
        two_sided: bool,
        pairs: bool,
        pos: str | Iterable[str] | None,
        lemmas: bool,
        options: dict[str, Any],
        sentences: bool = False,
        paragraphs: bool = False,
    ) -> "Reading":
        options = {name: value for name, value in options.items() if value is not None}
        if pairs and (window is not None or pos or lemmas):
            raise ValueError(
                "`pairs=True` cannot be combined with `window=`, `pos=` or `lemmas=True`"
            )
        if pairs and (sentences or paragraphs):
            raise ValueError("`sentences=True` and `paragraphs=True` are not for `pairs=True`")
        if misplaced := sorted(set(options) & ({"field"} if pairs else {"x", "y", "weight"})):
            raise ValueError(f"`{misplaced[0]}=` is {'not' if pairs else 'only'} for `pairs=True`")
        tags = pos.split(",") if isinstance(pos, str) else pos or ()
        kept = tuple(sorted({tag.strip().upper() for tag in tags})) or None
        window = checked_window(window, two_sided)
        return cls(window, two_sided, pairs, kept, lemmas, options, sentences, paragraphs)

    @property
    def units(self) -> str:
        return describe_units(self.sentences, self.paragraphs)

    def __str__(self) -> str:
        unit = describe_pairing(self.pairs, self.window, self.two_sided, self.units)
        tags = f" of {','.join(self.pos)}" if self.pos else ""
        return unit + tags + " as lemmas" * self.lemmas

    def is_conllu(self, path: str) -> bool:
        named = str(self.options.get("format", format_suffix(path))).lower().lstrip(".")
        return not self.pairs and (named in ("conllu", "conll") or bool(self.pos) or self.lemmas)

    def open(self, path: str, may_be_empty: bool = False) -> "Input":
        if self.is_conllu(path):
            if self.paragraphs:
                raise ValueError(f"`paragraphs=True` is for plain text, and {path} is CoNLL-U")
            return Input(path, self, None, may_be_empty)
        file = (read_pairs if self.pairs else read_texts)(path, **self.options)
        # A shard, unlike a whole file, is allowed to hold no records.
        return Input(path, self, file.shards(1)[0] if may_be_empty else file, may_be_empty)


@dataclass(frozen=True)
class Input:
    """A file or a shard of one. CoNLL-U has no `file`. Neither it nor paragraphs are split."""

    path: str
    reading: Reading
    file: PairFile | TextFile | None
    may_be_empty: bool = False  # as a log is that has just been rotated

    @property
    def label(self) -> str:
        return "standard input" if self.path == "-" else self.path

    @property
    def is_file(self) -> bool:
        """Whether it can be read again, as a pipe cannot."""
        return self.path != "-" and Path(self.path).is_file()

    @property
    def closing(self) -> bytes:
        """The bytes that end a record however little of it has been written."""
        return b"]]" if self.file is None else b""

    @property
    def nbytes(self) -> int:
        return Path(self.path).stat().st_size

    def shards(self, count: int) -> list["Input"]:
        if self.file is None or count == 1 or self.reading.paragraphs:
            return [self]
        return [Input(self.path, self.reading, shard) for shard in self.file.shards(count)]

    def columns(self) -> Iterator[Columns]:
        if self.file is None:
            if not (self.may_be_empty and self.is_file and not self.nbytes):
                yield from _as_json(self._conllu_documents())
        elif isinstance(self.file, PairFile):
            for xs, ys, weights in self.file.batches(PAIRS_PER_BATCH, once=True, arrow=True):
                yield [self._texts(xs), self._texts(ys), *([] if weights is None else [weights])]
        else:
            batches = map(self._texts, self.file.batches(_TEXTS_PER_BATCH, once=True, arrow=True))
            for texts in self._paragraphs(batches) if self.reading.paragraphs else batches:
                step = max(len(texts) * _TEXT_BYTES_PER_BATCH // max(texts.nbytes, 1), 1)
                yield from ([texts[at : at + step]] for at in range(0, len(texts), step))

    def _paragraphs(self, batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        joiner = Paragraphs()
        for texts in batches:
            complete = joiner.add(texts.to_pylist(), are_lines=self._is_plain_text)
            yield strings(list(map(str.encode, complete)))
        yield strings(list(map(str.encode, joiner.finish())))

    @property
    def _is_plain_text(self) -> bool:
        return self.file is not None and self.file._parts[0].sides[0].table.format == "text"

    def batch(self, columns: Columns, first_row: int) -> PairArrays | pa.Array:
        if self.reading.pairs:
            weights = as_weights(columns[2], first_row) if len(columns) == 3 else None
            return columns[0], columns[1], weights
        if self.file is not None:
            if not first_row:
                self._check_first_texts(columns[0][:_TEXTS_SAMPLED])
            return columns[0]
        documents = map(json.loads, columns[0].to_pylist())
        if (
            self.reading.window or self.reading.sentences
        ):  # a window stops at the end of its sentence
            return as_documents([sentence for document in documents for sentence in document])
        return as_documents([[word for s in document for word in s] for document in documents])

    def _check_first_texts(self, texts: pa.Array) -> None:
        texts = texts.filter(pc.less(pc.binary_length(texts), 4096))
        is_token = pc.match_substring_regex(texts, _FIRST_CONLLU_TOKEN)
        if "format" not in self.reading.options and is_token.true_count:
            raise InputError(
                'this looks like CoNLL-U: give `format="conllu"`, or `format="text"` if not'
            )
        if not self.reading.paragraphs and self._is_plain_text and looks_wrapped(texts.to_pylist()):
            warn(
                f"{self.label} looks hard-wrapped, and no pair spans two lines: "
                "`paragraphs=True` joins the lines up to each blank one"
            )

    def _texts(self, column: Any) -> pa.Array:
        if not isinstance(column, pa.Array):
            raise InputError(f"{self.path} holds vectors, which cannot be counted: see phsic fit")
        return column

    def _conllu_documents(self) -> Iterator[Any]:
        options = {name: v for name, v in self.reading.options.items() if name != "format"}
        return read_conllu(self.path, pos=self.reading.pos, lemmas=self.reading.lemmas, **options)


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
