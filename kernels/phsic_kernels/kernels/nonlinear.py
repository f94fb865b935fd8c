"""What the kernels share whose features must be approximated."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from phsic_kernels.checks import MAX_WIDTH, one_of, positive_number, whole_number
from phsic_kernels.features import FeatureMap
from phsic_kernels.inputs import Inputs
from phsic_kernels.kernels.base import EncoderLike, VectorKernel
from phsic_kernels.kernels.landmarks import (
    LandmarkMap,
    SimilarityTo,
    greedy_pivots,
    random_pivots,
    whitening_for,
)

DEFAULT_RANK = 512
_ICD_ROWS = 100_000
_LEAST_SAMPLE = 2048


class NonlinearKernel(VectorKernel):
    """A kernel known by its values, with up to `rank` features from landmarks."""

    _methods: ClassVar[tuple[str, ...]] = ("landmarks", "icd")

    def __init__(self, encoder: EncoderLike | None, rank: int, method: str) -> None:
        super().__init__(encoder)
        self.rank = whole_number("rank", rank, most=MAX_WIDTH)
        self.method = one_of("method", method, self._methods)

    @abstractmethod
    def _similarity_to(self, landmarks: Tensor, bandwidth: Any) -> Callable[[Tensor], Tensor]:
        """The function from (n, d) vectors to k(vectors, landmarks)."""

    def _bandwidth_for(self, vectors: Tensor) -> float | None:
        return None

    def _diagonal(self, vectors: Tensor) -> Tensor:
        return vectors.new_ones(len(vectors))

    def _refined(self, landmarks: Tensor, vectors: Tensor) -> Tensor:
        return landmarks

    def _settings(self) -> dict[str, Any]:
        return {"rank": self.rank, "method": self.method}

    def _sample_size(self) -> int:
        return _ICD_ROWS if self.method == "icd" else max(_LEAST_SAMPLE, 3 * self.rank)

    def _usable_vectors(self, sample: Inputs) -> Tensor:
        vectors = sample.vectors(self.encoder).detach()[sample.usable][: self._sample_size()]
        if not len(vectors):
            raise ValueError(f"every {sample.side} is blank or has no known word: nothing to fit")
        return vectors

    def _fit(self, sample: Inputs, seed: int) -> FeatureMap:
        vectors = self._usable_vectors(sample)
        bandwidth = self._bandwidth_for(vectors)
        similarity_to, diagonal = self._bound(bandwidth), self._diagonal(vectors)
        if self.method == "icd":
            landmarks = greedy_pivots(similarity_to, vectors, diagonal, self.rank)
        else:
            generator = torch.Generator().manual_seed(seed)
            landmarks = random_pivots(similarity_to, vectors, diagonal, self.rank, generator)
            landmarks = self._refined(landmarks, vectors)
        whitening = whitening_for(similarity_to, landmarks)
        return LandmarkMap(self.encoder, similarity_to, landmarks, whitening, bandwidth)

    def _restore(self, state: dict[str, Any]) -> FeatureMap:
        has_bandwidth = "bandwidth" in self._settings()
        bandwidth = positive_number("bandwidth", state["bandwidth"]) if has_bandwidth else None
        return LandmarkMap(
            self.encoder, self._bound(bandwidth), state["landmarks"], state["whitening"], bandwidth
        )

    def _bound(self, bandwidth: float | None) -> SimilarityTo:
        return functools.partial(self._similarity_to, bandwidth=bandwidth)
