"""Word vectors made from a count, which are also an encoder for the kernel scorers."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, final

import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, warn, whole_number
from phsic_kernels.devices import in_plain_mode
from phsic_kernels.encoders.base import composed
from phsic_kernels.encoders.word_vectors import StoredVectors
from phsic_streaming import factorising
from phsic_streaming.counts import StreamCounts
from phsic_streaming.word_table import Word
from phsic_torch.counting.batching import is_collection
from phsic_torch.io import PathLike, atomic_write, format_suffix
from phsic_torch.results import Table

_BYTES_PER_PAIR = 160  # at the peak of making the matrix, which holds both orders


class SimilarWord(NamedTuple):
    """A word whose vector lies near another's, from `CountedVectors.most_similar`.

    Args:
        word: The word.
        similarity: The cosine of the two vectors, from -1 to 1.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> counts = StreamingPMI().update_documents(["hot tea", "hot soup", "wet rain"], 1)
        >>> word, similarity = counts.word_vectors(5).most_similar("tea")[0]
        >>> word, round(similarity, 2)
        ('soup', 1.0)
    """

    word: str
    similarity: float


@final
class CountedVectors(StoredVectors):
    """A vector for each word, near those of words with like associates. It is also an `Encoder`.

    `StreamingPMI.word_vectors` makes it. `vectors[word]`, `word in vectors` and `len(vectors)`
    work. As an encoder it gives a text the mean of its words' vectors, and a scorer that is fitted
    on it saves the vectors in its own file.

    Args:
        words: The words, most frequent first. They stay at hand as `words`.
        vectors: A float32 tensor with a row for each word, at hand as `vectors`.

    Example:
        >>> from phsic_torch import KernelPMI, StreamingPMI, read_pairs, read_texts, sample_path
        >>> counts = StreamingPMI().update_documents(read_texts(sample_path(), field=2), 5)
        >>> vectors = counts.word_vectors(32)
        >>> vectors["the"].shape
        torch.Size([32])
        >>> model = KernelPMI(vectors).fit(read_pairs(sample_path()))
    """

    @in_plain_mode
    def most_similar(self, word: Word, k: int = 10) -> Table[SimilarWord]:
        """List the words whose vectors are nearest to that of one word.

        Args:
            word: The word, which is looked up as written and then in lower case.
            k: The most words to give.

        Returns:
            Rows of `SimilarWord` (word, similarity), nearest first. An unknown word gives none,
            and a warning.
        """
        if is_collection(word):
            raise TypeError(f"most_similar takes one word, got a {type(word).__name__}")
        k, row = whole_number("k", k, 0), self._row(word)
        if row is None:
            warn(_no_vector(word))
            return Table((), SimilarWord._fields)
        lengths = self.vectors.norm(dim=1).clamp(min=1e-12)
        cosines = (self.vectors @ self.vectors[row] / (lengths * lengths[row])).clamp(-1, 1)
        cosines[row] = -2
        best, rows = cosines.topk(min(k, len(self) - 1))
        words = map(self.words.__getitem__, rows.tolist())
        return Table(map(SimilarWord, words, best.tolist()), SimilarWord._fields)

    def save_word2vec(self, path: PathLike, *, binary: bool | None = None) -> None:
        """Write the vectors in word2vec's format, which gensim and `WordVectors` read.

        Args:
            path: The file. A suffix such as ".gz" compresses it. A space in a word becomes "_".
            binary: Whether to write the binary form. By default, only if the name ends in ".bin".
        """
        binary = format_suffix(str(path)).lstrip(".") == "bin" if binary is None else binary
        vectors, dim = self.vectors.cpu().numpy(), self.vectors.shape[1]
        numbers = b" ".join([b"%.7g"] * dim)
        with atomic_write(path) as file:
            if binary and file.isatty():
                raise ValueError("binary vectors are not written to a terminal")
            file.write(b"%d %d\n" % (len(self), dim))
            for word, row in zip(self.words, vectors, strict=True):
                values = row.astype("<f4").tobytes() if binary else numbers % tuple(row.tolist())
                file.write(b"%b %b\n" % (re.sub(r"\s", "_", word).encode(), values))

    def _row(self, word: Word) -> int | None:
        (text,) = composed([str(word)])
        forms = (text, text.lower(), text.replace("’", "'"), text.replace("’", "'").lower())
        return next((self._rows[form] for form in forms if form in self._rows), None)

    def __getitem__(self, word: Word) -> Tensor:
        row = self._row(word)
        if row is None:
            raise KeyError(_no_vector(word))
        return self.vectors[row].clone()

    def __contains__(self, word: Word) -> bool:
        return self._row(word) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __len__(self) -> int:
        return len(self.words)

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        """Rebuild it from what `load` has read.

        Args:
            state: What `to_state` gave.
            device: Where it is to live.
            **given: The other options of `load`, which it does not need.
        """
        return cls(state["words"], state["vectors"].to(device))

    def summary(self) -> dict[str, str | int | float]:
        """Tell the number of words and the length of a vector.

        Returns:
            The facts by name, as `phsic info` shows them.
        """
        return {"words": len(self), "dim": self.vectors.shape[1]}


def _no_vector(word: Word) -> str:
    return f"{word!r} has no vector: it was not counted, or is too rare"


def counted_vectors(stream: StreamCounts, dim: int, max_words: int | None) -> CountedVectors:
    """The work of `StreamingPMI.word_vectors`."""
    dim = whole_number("`dim=`", dim, 1)
    max_words = None if max_words is None else whole_number("`max_words=`", max_words, 1)
    pairs = stream.table.stored_keys()
    ids = factorising.frequent_words(stream, max_words)
    if not len(ids):
        raise ValueError("word vectors need pairs, and none has been counted")
    if dim > len(ids):
        raise ValueError(f"`dim=` can be at most the number of words, {len(ids):,}, got {dim:,}")
    matrix_bytes = _BYTES_PER_PAIR * min(pairs, len(ids) ** 2 // 2)
    needed, remedy = matrix_bytes + 24 * dim * len(ids), "give a smaller `max_words=` or `dim=`"
    require_memory(needed, stream.device, "factorising these counts", remedy)
    vectors = factorising.word_vectors(stream, ids, dim)
    placed = vectors.any(dim=1)
    if not placed.any():
        raise ValueError("word vectors need pairs that are more frequent than chance, and none is")
    words = stream.vocabulary.words.at(ids[placed].tolist())
    return CountedVectors(list(map(str, words)), vectors[placed])
