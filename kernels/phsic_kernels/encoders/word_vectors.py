"""A text as the sum or mean of its words' vectors, from a file of them or from a saved model."""

import codecs
import functools
import itertools
import os
import re
import shutil
import tempfile
import zipfile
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
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_HEADER = re.compile(rb"(\d+) (\d+)\s*")
_NUMBER = re.compile(rb"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_PAPERWORK = re.compile(r"__MACOSX/|(^|/)(\.|readme|licen[cs]e)|\.(json|md)$|/$", re.IGNORECASE)


class WordVectors(Encoder):
    r"""Encodes a text as the mean or sum of its words' vectors, which it reads from a file.

    A text is split at spaces. Each part is looked up as written, then in lower case, then without
    its punctuation. A text with no known word is unscorable. The file is read on first use.

    Args:
        path: A word2vec, GloVe or fastText file, perhaps compressed as .gz, .bz2, .xz, .zst, .lz4
            or .zip. It may be text, or binary with the `vectors` extra installed.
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
        return _pool_words(texts, rows, table, self.pooling)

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


def _pool_words(texts: list[str], rows: dict[str, int], table: Tensor, pooling: str) -> Encoded:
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


def read_vectors(path: Path, limit: int | None) -> tuple[list[str], NDArray[np.float32]]:
    """The first `limit` words and their vectors. The format is told from the content."""
    try:
        with _opened(path) as file:
            start = file.read(4096)
        first_line, _, rest = start.partition(b"\n")
        is_fasttext = start.startswith(_FASTTEXT_MAGIC)
        if is_fasttext or (_HEADER.fullmatch(first_line) and _CONTROL_BYTES.search(rest)):
            words, vectors = _read_binary(path, limit, is_fasttext)
        elif start[257:262] == b"ustar" and b"\0" in start[:257]:
            raise ValueError("it is a tar archive: unpack it, and name the file of vectors")
        else:
            with _opened(path) as file:
                words, vectors = _read_text(file, limit)
        if not (is_finite := np.isfinite(vectors).all(axis=1)).all():
            word = words[is_finite.argmin()]
            raise ValueError(f"the vector of {word!r} holds a NaN or an infinite value")
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # gensim and the decompressors share no error class
        formats = "word2vec, GloVe or fastText vectors"
        raise ValueError(f"{path} cannot be read as {formats}: {error}") from error
    return words, vectors


def _opened(path: Path) -> Any:
    from fsspec.core import OpenFile, filesystem

    if path.suffix.lower() != ".zip":
        # Not fsspec.open, which would read a name with * or :: in it as a pattern or a URL.
        return OpenFile(filesystem("file"), str(path), compression="infer")
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not _PAPERWORK.search(name)]
        if len(names) == 1:
            return archive.open(names[0])
    listed = f"{len(names)} files ({', '.join(names[:6])})"
    raise ValueError(f"it is a zip archive of {listed}: unzip it, and name the one that you want")


def _read_binary(path: Path, limit: int | None, is_fasttext: bool) -> tuple[list[str], Any]:
    try:
        from gensim.models import KeyedVectors, fasttext
    except ImportError as error:
        remedy = 'run pip install ".[vectors]" in your clone of phsic-torch'
        raise ImportError(f"binary word vectors need gensim: {remedy}") from error
    with tempfile.TemporaryDirectory() as folder:
        if path.suffix.lower() in (".bz2", ".xz", ".zst", ".lz4", ".zip"):  # gensim knows .gz
            with _opened(path) as source, (path := Path(folder, "vectors")).open("wb") as target:
                shutil.copyfileobj(source, target)
        try:
            if is_fasttext:
                loaded = fasttext.load_facebook_vectors(str(path))
                return loaded.index_to_key[:limit], np.array(loaded.vectors[:limit])
        except NotImplementedError as error:
            raise ValueError("it is a supervised fastText model: use its .vec file") from error
        options = {"binary": True, "limit": limit, "unicode_errors": "replace"}
        loaded = KeyedVectors.load_word2vec_format(str(path), **options)
        return [word or "" for word in loaded.index_to_key], loaded.vectors


def _read_text(file: IO[bytes], limit: int | None) -> tuple[list[str], Any]:
    """Not gensim's, which fails on a word with a space in it, as the largest GloVe file has."""
    first = file.readline().removeprefix(codecs.BOM_UTF8)
    header = _HEADER.fullmatch(first)
    numbers = itertools.takewhile(_NUMBER.fullmatch, reversed(first.split()[1:]))
    if not (width := int(header[2]) if header else len(list(numbers))):
        raise ValueError("line 1 is neither a header nor a word followed by numbers")
    lines = enumerate(file, 2) if header else enumerate(itertools.chain([first], file), 1)
    words, table = [], bytearray()
    for number, line in itertools.islice((each for each in lines if not each[1].isspace()), limit):
        word, *fields = line.rsplit(maxsplit=width)
        try:
            table += np.array(fields, dtype=np.float32).reshape(width).tobytes()
        except ValueError:
            raise ValueError(f"line {number} is not a word followed by {width} numbers") from None
        try:
            words.append(word.decode())
        except UnicodeDecodeError:
            words.append(word.decode("cp1252", "replace"))
    promised = min(int(header[1]), limit or int(header[1])) if header else 1
    if not words or len(words) < promised:
        raise ValueError(f"it ends after {len(words):,} of {promised:,} words")
    return words, np.frombuffer(table, np.float32).reshape(-1, width)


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
        return _pool_words(texts, self._rows, self.vectors.to(device), "mean")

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
