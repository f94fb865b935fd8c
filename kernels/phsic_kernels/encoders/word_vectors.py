"""A text as the sum or mean of its words' vectors, from a file of them or from a saved model."""

import functools
import gzip
import itertools
import lzma
import os
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import regex
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.checks import one_of, whole_number
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed
from phsic_kernels.subclasses import Given, pickled_on_base

_PIECES = regex.compile(r"\p{Han}|[^\W\p{Han}]+")


class WordVectors(Encoder):
    r"""Encodes a text as the mean or sum of its words' vectors, which it reads from a file.

    A text is split at spaces. Each part is looked up as written, then in lower case, then without
    its punctuation. A text with no known word is unscorable. The file is read on first use.

    Args:
        path: A word2vec, GloVe or fastText file, perhaps compressed as .gz, .bz2, .xz or .zip. It
            may be text, or binary with the `vectors` extra installed.
        pooling: "mean" or "sum".
        limit: How many of the file's first words to keep. By default all.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import WordVectors
        >>> _ = Path("vectors.txt").write_text("cat 1 2\ndog 3 6\n")
        >>> WordVectors("vectors.txt")(["Cat and dog!", "unknown"]).tolist()
        [[2.0, 4.0], [0.0, 0.0]]
    """

    _kind = "word-vectors"
    _resources = ("path", "_digest", "_table")

    def __init__(
        self, path: str | os.PathLike[str], *, pooling: str = "mean", limit: int | None = None
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self.pooling = one_of("pooling", pooling, ("mean", "sum"))
        self.limit = None if limit is None else whole_number("limit", limit)
        self._digest: str | None = None  # of the vectors that a saved model was fitted with
        self._table: tuple[dict[str, int], Tensor] | None = None

    def __repr__(self) -> str:
        return f"WordVectors({str(self.path)!r}, pooling={self.pooling!r}, limit={self.limit})"

    def encode(self, texts: list[str]) -> Tensor:
        """Pool the vectors of each text's known words.

        Args:
            texts: A list of texts.

        Returns:
            A float32 tensor on the CPU, one row a text, with zeros where nothing can be encoded.
        """
        return self._encode_as(WordVectors, texts)

    def _load(self) -> tuple[dict[str, int], Tensor]:
        if self._table is None:
            if not self.path.is_file():
                raise FileNotFoundError(f"the word vector file {self.path} does not exist")
            words, vectors = read_vectors(self.path, self.limit)
            digest = xxhash.xxh3_128(vectors.data)
            digest.update("\n".join(words).encode())
            if self._digest not in (None, digest.hexdigest()):
                raise ValueError(
                    f"the word vectors in {self.path} have changed since this model was fitted: "
                    "restore them, pass the original as load(..., encoder=), or refit"
                )
            # In reverse, so that the first of two entries for a word wins.
            rows = {word: row for row, word in reversed(list(enumerate(composed(words))))}
            self._digest, self._table = digest.hexdigest(), (rows, torch.from_numpy(vectors))
        return self._table

    def encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        rows, table = self._load()
        table = table.to(device)
        self._table = rows, table
        return pool_words(texts, rows, table, self.pooling)

    def to_state(self) -> dict[str, Any]:
        settings = {"path": str(self.path), "pooling": self.pooling, "limit": self.limit}
        return {"kind": self._kind, **settings, "digest": self._digest}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        """A given file stands in for the saved path. Any other encoder is for another term."""
        moved = given.encoder.path if isinstance(given.encoder, WordVectors) else given.encoder
        path = moved if isinstance(moved, str | os.PathLike) and moved else state["path"]
        encoder = cls(path, pooling=state["pooling"], limit=state["limit"])
        encoder._digest = state["digest"]
        return encoder

    def same_as(self, other: Encoder) -> bool:
        if type(other) is not WordVectors or self.pooling != other.pooling:
            return False
        if self._digest and other._digest:
            return self._digest == other._digest
        return (self.path, self.limit) == (other.path, other.limit)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel to a worker as settings, so that each worker reads the file once."""
        if type(self) is not WordVectors:
            return pickled_on_base(self)
        return _worker_encoder, (tuple(self.to_state().items()),)


def pool_words(texts: list[str], rows: dict[str, int], table: Tensor, pooling: str) -> Encoded:
    """The mean or sum, for each text, of the rows of `table` that `rows` gives for its words."""
    device = table.device

    @functools.cache
    def look_up(part: str) -> list[int]:
        for form in (part, part.lower()):
            if form in rows:
                return [rows[form]]
        pieces = _PIECES.findall(part)
        return [] if pieces == [part] else [row for piece in pieces for row in look_up(piece)]

    bags = [[row for part in text.split() for row in look_up(part)] for text in composed(texts)]
    sizes = torch.tensor([len(bag) for bag in bags], dtype=torch.long, device=device)
    words = torch.tensor(list(itertools.chain(*bags)), dtype=torch.long, device=device)
    offsets = sizes.cumsum(0) - sizes
    vectors = torch.nn.functional.embedding_bag(words, table, offsets, mode=pooling)
    return Encoded(vectors, sizes > 0)


@functools.lru_cache(maxsize=4)
def _worker_encoder(state: tuple[tuple[str, Any], ...]) -> WordVectors:
    return WordVectors._from_state(dict(state), Given())


Vectors = tuple[list[str], NDArray[np.float32]]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}  # under fsspec's names
_FASTTEXT_MAGIC = struct.pack("<i", 793712314)
_HEADER = re.compile(rb"(\d+) (\d+)\s*")
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_ZIP_MAGIC = b"PK\x03\x04"
_PAPERWORK = re.compile(r"__MACOSX/|(^|/)(\.|readme|licen[cs]e)|\.(json|md)$|/$", re.IGNORECASE)
_BOM = b"\xef\xbb\xbf"
_LINES_PER_BLOCK = 4096


def read_vectors(path: Path, limit: int | None) -> Vectors:
    """The first `limit` words and their vectors. The format is told from the content."""
    try:
        with _opened(path) as file:
            start = file.read(4096)
        first_line, _, rest = start.partition(b"\n")
        if start.startswith(_FASTTEXT_MAGIC):
            with _unzipped(path) as name:
                words, vectors = _read_fasttext(name, limit)
        elif _HEADER.fullmatch(first_line) and _CONTROL_BYTES.search(rest):
            with _unzipped(path) as name:
                words, vectors = _read_word2vec(name, limit)
        elif start[257:262] == b"ustar" and b"\0" in start[:257]:
            raise ValueError("it is a tar archive: unpack it, and name the file of vectors")
        else:
            with _opened(path) as file:
                words, vectors = _read_text(file, limit)
        if not np.isfinite(vectors).all():
            word = words[int(np.argmin(np.isfinite(vectors).all(axis=1)))]
            raise ValueError(f"the vector of {word!r} holds a NaN or an infinite value")
    except (
        ValueError,
        EOFError,
        AssertionError,
        struct.error,
        zlib.error,
        zipfile.BadZipFile,
        gzip.BadGzipFile,
        lzma.LZMAError,
    ) as error:
        raise ValueError(
            f"{path} cannot be read as word2vec, GloVe or fastText vectors: {error}"
        ) from error
    return words, vectors


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    from fsspec.compression import compr

    if _is_zip(path):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not _PAPERWORK.search(name)]
            if len(names) != 1:
                raise ValueError(
                    f"it is a zip archive of {len(names)} files ({', '.join(names[:6])}): "
                    "unzip it, and name the one that you want"
                )
            try:
                member = archive.open(names[0])
            except RuntimeError as error:  # a password, or a method that Python lacks
                raise ValueError(f"{error}: unzip it first") from error
            with member:
                yield member
        return
    # Not fsspec.open, which would read a name with * or :: in it as a pattern or a URL.
    decompress = compr[_COMPRESSIONS.get(path.suffix.lower())]
    with path.open("rb") as raw, decompress(raw, mode="rb") as file:
        yield file


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


@contextmanager
def _unzipped(path: Path) -> Iterator[Path]:
    """For gensim, which wants a file's name and knows the other compressions."""
    if not _is_zip(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with _opened(path) as source, Path(folder, "vectors").open("wb") as target:
            shutil.copyfileobj(source, target)
        yield Path(folder, "vectors")


def _gensim_models() -> Any:
    try:
        from gensim import models
    except ImportError as error:
        raise ImportError(
            'binary word vectors need gensim: run pip install ".[vectors]" in your clone of '
            "phsic-torch"
        ) from error
    return models


def _read_fasttext(path: Path, limit: int | None) -> Vectors:
    try:
        loaded = _gensim_models().fasttext.load_facebook_vectors(str(path))
    except NotImplementedError as error:
        raise ValueError(
            "it is a supervised fastText model, a classifier: use the .vec file that was "
            "written beside it"
        ) from error
    return loaded.index_to_key[:limit], np.array(loaded.vectors[:limit])


def _read_word2vec(path: Path, limit: int | None) -> Vectors:
    loaded = _gensim_models().KeyedVectors.load_word2vec_format(
        str(path), binary=True, limit=limit, unicode_errors="replace"
    )
    return [word or "" for word in loaded.index_to_key], loaded.vectors


def _read_text(file: IO[bytes], limit: int | None) -> Vectors:
    first = file.readline().removeprefix(_BOM)
    header = _HEADER.fullmatch(first)
    width = int(header[2]) if header else _count_trailing_numbers(first)
    if not width:
        raise ValueError("line 1 is neither a header nor a word followed by numbers")
    lines = enumerate(file, 2) if header else enumerate(itertools.chain([first], file), 1)
    entries = itertools.islice(_entries(lines, width), limit)
    words: list[str] = []
    blocks = []
    while block := list(itertools.islice(entries, _LINES_PER_BLOCK)):
        words += [word for word, _ in block]
        blocks.append(np.stack([vector for _, vector in block]))
    promised = min(int(header[1]), limit or int(header[1])) if header else 1
    if not words or len(words) < promised:
        raise ValueError(f"it ends after {len(words):,} of {promised:,} words")
    return words, np.concatenate(blocks)


def _entries(
    lines: Iterator[tuple[int, bytes]], width: int
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for number, line in lines:
        if line.isspace():
            continue
        # The last fields are the vector, since a word may hold spaces.
        word, *fields = line.rsplit(maxsplit=width)
        try:
            vector = np.array(fields, dtype=np.float32).reshape(width)
        except ValueError:
            raise ValueError(f"line {number} is not a word followed by {width} numbers") from None
        try:
            yield word.decode(), vector
        except UnicodeDecodeError:
            yield word.decode("cp1252", "replace"), vector


def _count_trailing_numbers(line: bytes) -> int:
    fields = line.split()[1:]
    for count, field in enumerate(reversed(fields)):
        try:
            float(field)
        except ValueError:
            return count
    return len(fields)


class StoredVectors(Encoder):
    """Encodes a text as the mean of its words' vectors, looked up as `WordVectors` does."""

    _kind = "stored-vectors"

    def __init__(self, words: list[str], vectors: Tensor) -> None:
        if not (vectors.ndim == 2 and vectors.dtype == torch.float32 and vectors.isfinite().all()):
            raise ValueError("word vectors must be a finite float32 matrix")
        if len(words) != len(vectors) or not all(isinstance(word, str) for word in words):
            raise ValueError("word vectors need one word for each row")
        self.words, self.vectors = words, vectors
        self._rows = {word: row for row, word in reversed(list(enumerate(words)))}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(words={len(self.words)}, dim={self.vectors.shape[1]})"

    def encode(self, texts: list[str]) -> Tensor:
        """Average the vectors of each text's known words.

        Args:
            texts: A list of texts.

        Returns:
            A float32 tensor on the CPU, one row a text, with zeros where no word is known.
        """
        return self._encode_as(StoredVectors, texts)

    def encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        return pool_words(texts, self._rows, self.vectors.to(device), "mean")

    def to_state(self) -> dict[str, Any]:
        return {"kind": StoredVectors._kind, "words": self.words, "vectors": self.vectors}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        return cls(state["words"], state["vectors"])

    def same_as(self, other: Encoder) -> bool:
        return self is other or (
            isinstance(other, StoredVectors)
            and self.words == other.words
            and torch.equal(self.vectors.cpu(), other.vectors.cpu())
        )
