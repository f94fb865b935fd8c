"""A text as the sum or mean of its words' vectors."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import regex
import torch
import xxhash
from torch import Tensor

from phsic_kernels.checks import one_of, whole_number
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed
from phsic_kernels.encoders.vector_files import read_vectors

_PIECES = regex.compile(r"\p{Han}|[^\W\p{Han}]+")


class WordVectors(Encoder):
    """Word vectors from a word2vec, GloVe or fastText file, text or binary.

    `pooling` is "sum" or "mean"; `limit` keeps only the file's first words. A text is split at
    spaces. Each part is looked up as written, then in lower case, then without its punctuation.
    """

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

    def _encode(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        rows, table = self._load()
        table = table.to(device)
        self._table = rows, table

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
        vectors = torch.nn.functional.embedding_bag(words, table, offsets, mode=self.pooling)
        return Encoded(vectors, sizes > 0)

    def _to_state(self) -> dict[str, Any]:
        settings = {"path": str(self.path), "pooling": self.pooling, "limit": self.limit}
        return {"kind": "word-vectors", **settings, "digest": self._digest}

    @classmethod
    def _from_state(cls, state: dict[str, Any], moved_to: Any) -> "WordVectors":
        path = moved_to.path if isinstance(moved_to, WordVectors) else moved_to or state["path"]
        encoder = cls(path, pooling=state["pooling"], limit=state["limit"])
        encoder._digest = state["digest"]
        return encoder

    def _same_as(self, other: Encoder) -> bool:
        if not isinstance(other, WordVectors) or self.pooling != other.pooling:
            return False
        if self._digest and other._digest:
            return self._digest == other._digest
        return (self.path, self.limit) == (other.path, other.limit)

    def __reduce__(self) -> tuple[Callable[..., "WordVectors"], tuple[Any, ...]]:
        """Travel to a worker as settings, so that each worker reads the file once."""
        return _worker_encoder, (tuple(self._to_state().items()),)


@functools.lru_cache(maxsize=4)
def _worker_encoder(state: tuple[tuple[str, Any], ...]) -> WordVectors:
    return WordVectors._from_state(dict(state), None)
