"""Word vectors that a saved model carries in its own file."""

from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.encoders.base import Encoded, Encoder, Side
from phsic_kernels.encoders.word_vectors import pool_words
from phsic_kernels.subclasses import Given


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

    def _encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        return pool_words(texts, self._rows, self.vectors.to(device), "mean")

    def _to_state(self) -> dict[str, Any]:
        return {"kind": StoredVectors._kind, "words": self.words, "vectors": self.vectors}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        return cls(state["words"], state["vectors"])

    def _same_as(self, other: Encoder) -> bool:
        return self is other or (
            isinstance(other, StoredVectors)
            and self.words == other.words
            and torch.equal(self.vectors.cpu(), other.vectors.cpu())
        )
