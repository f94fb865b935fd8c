"""Reading word2vec, GloVe and fastText files."""

import bz2
import gzip
import itertools
import lzma
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Vectors = tuple[list[str], NDArray[np.float32]]

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FASTTEXT_MAGIC = struct.pack("<i", 793712314)
_HEADER = re.compile(rb"(\d+) (\d+)\s*")
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_BOM = b"\xef\xbb\xbf"
_LINES_PER_BLOCK = 4096


def read_vectors(path: Path, limit: int | None) -> Vectors:
    """The first `limit` words and their vectors. The format is told from the content."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            start = file.read(4096)
            file.seek(0)
            first_line, _, rest = start.partition(b"\n")
            if start.startswith(_FASTTEXT_MAGIC):
                words, vectors = _read_fasttext(path, limit)
            elif _HEADER.fullmatch(first_line) and _CONTROL_BYTES.search(rest):
                words, vectors = _read_word2vec(path, limit)
            else:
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
        lzma.LZMAError,
    ) as error:
        raise ValueError(
            f"{path} cannot be read as word2vec, GloVe or fastText vectors: {error}"
        ) from error
    return words, vectors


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
    loaded = _gensim_models().fasttext.load_facebook_vectors(str(path))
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
