"""A user's own similarity function as a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.encoders.base import name_of
from phsic_kernels.features import FeatureMap
from phsic_kernels.kernels.base import EncoderLike, Kernel
from phsic_kernels.kernels.landmarks import LandmarkMap
from phsic_kernels.kernels.nonlinear import DEFAULT_RANK, NonlinearKernel

_DIAGONAL_BLOCK = 128


class CustomKernel(NonlinearKernel):
    """k(u, v) = similarity(u, v), for a function from (n, d) and (m, d) tensors to (n, m).

    It should be symmetric and positive definite; any negative part is dropped.
    `method` is "landmarks" or "icd".
    """

    _kind = "custom"

    def __init__(
        self,
        similarity: Callable[[Tensor, Tensor], Any],
        encoder: EncoderLike | None = None,
        *,
        rank: int = DEFAULT_RANK,
        method: str = "landmarks",
    ) -> None:
        if not callable(similarity):
            raise TypeError(f"similarity must be a function of two tensors, got {similarity!r}")
        super().__init__(encoder, rank, method)
        self.similarity = similarity

    def _similarity_to(self, landmarks: Tensor, bandwidth: None) -> Callable[[Tensor], Tensor]:
        def similarity(vectors: Tensor) -> Tensor:
            result = self.similarity(vectors, landmarks)
            values = torch.as_tensor(result, dtype=vectors.dtype, device=vectors.device)
            shape = (len(vectors), len(landmarks))
            if values.shape != shape:
                raise ValueError(
                    f"the similarity function must compare every row with every row: expected "
                    f"shape {shape}, got {tuple(values.shape)}"
                )
            # Unscorable texts arrive as zeros, on which the function need not be defined.
            values = values.masked_fill(~vectors.any(dim=1, keepdim=True) & ~values.isfinite(), 0)
            if not values.isfinite().all():
                raise ValueError("the similarity function returned a NaN or an infinite value")
            return values

        return similarity

    def _diagonal(self, vectors: Tensor) -> Tensor:
        blocks = torch.split(vectors, _DIAGONAL_BLOCK)
        diagonal = torch.cat([self._similarity_to(b, None)(b).diagonal() for b in blocks])
        if diagonal.min() < 0 or diagonal.max() <= 0:
            raise ValueError(
                "the similarity of a vector to itself must be positive: "
                "for a distance, pass something like exp(-distance)"
            )
        return diagonal

    def _restore(self, state: dict[str, Any]) -> FeatureMap:
        restored = super()._restore(state)
        assert isinstance(restored, LandmarkMap)
        # The function that was fitted turns the landmarks' Gram matrix into the identity.
        landmarks, whitening = restored.landmarks.double(), restored.whitening[-4:].double()
        lengths = (whitening @ self._similarity_to(landmarks, None)(landmarks) * whitening).sum(1)
        if (lengths - 1).abs().max() > 0.01:
            raise ValueError("the similarity function given is not the one that was fitted")
        return restored

    def _to_state(self) -> dict[str, Any]:
        return super()._to_state() | {"similarity": name_of(self.similarity)}

    def _same_as(self, other: Kernel) -> bool:
        return super()._same_as(other) and (
            self._to_state()["similarity"] == other._to_state()["similarity"]
        )
