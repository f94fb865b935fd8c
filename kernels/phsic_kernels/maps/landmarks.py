"""The Nystrom map: similarities to a few landmarks, whitened."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.inputs import Inputs
from phsic_kernels.maps.base import Projection, VectorMap, by_dtype
from phsic_kernels.products import inner_products

# Given landmarks, the function from (n, d) vectors to their (n, landmarks) similarities.
SimilarityTo = Callable[[Tensor], Callable[[Tensor], Tensor]]

_BLOCK = 512  # features at a time, which skips most of a triangular whitening's zeros


class LandmarkMap(VectorMap):
    """f(u) = whitening @ k(landmarks, u), where whitening^T whitening inverts their Gram matrix."""

    def __init__(
        self,
        encoder: Encoder | None,
        similarity_to: SimilarityTo,
        landmarks: Tensor,
        whitening: Tensor,
        bandwidth: float | None,
    ) -> None:
        self.landmarks = saved_floats("landmarks", landmarks, None, None)
        self.whitening = saved_floats("whitening", whitening, None, len(landmarks))
        super().__init__(encoder, landmarks.shape[1])
        self.similarity_to, self.bandwidth, self.width = similarity_to, bandwidth, len(whitening)
        self._is_triangular = not self.whitening.triu(1).any()
        self._prepared: dict[torch.dtype, Callable[[Tensor], Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": {}}

    def __call__(self, inputs: Inputs) -> Tensor:
        similarities, whitening = self._similarities(inputs), self.whitening.to(inputs.dtype)
        if not self._is_triangular or self.width < 2 * _BLOCK:
            return inner_products(similarities, whitening)
        blocks = [
            inner_products(
                similarities[:, : at + _BLOCK], whitening[at : at + _BLOCK, : at + _BLOCK]
            )
            for at in range(0, self.width, _BLOCK)
        ]
        return torch.cat(blocks, dim=1)

    def projection(self, mean: Tensor, matrix: Tensor | None) -> Projection:
        # The whitening folds into the matrix, which saves scoring its largest product.
        whitening = self.whitening.double()
        rows = by_dtype(whitening if matrix is None else matrix.T @ whitening)
        bias = by_dtype(-mean if matrix is None else -mean @ matrix)
        return lambda inputs: inner_products(
            self._similarities(inputs), rows(inputs.dtype), bias(inputs.dtype)
        )

    def _similarities(self, inputs: Inputs) -> Tensor:
        if inputs.dtype not in self._prepared:
            self._prepared[inputs.dtype] = self.similarity_to(self.landmarks.to(inputs.dtype))
        return self._prepared[inputs.dtype](self.vectors(inputs))

    def to_state(self) -> dict[str, Any]:
        fitted = {"landmarks": self.landmarks, "whitening": self.whitening}
        return super().to_state() | fitted | {"bandwidth": self.bandwidth}
