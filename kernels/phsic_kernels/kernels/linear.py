"""The two kernels whose features are the vectors themselves."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from phsic_kernels.checks import warn, whole_number
from phsic_kernels.devices import in_plain_mode, is_cpu
from phsic_kernels.features import Inputs, VectorMap
from phsic_kernels.kernels.base import EncoderLike, Kernel, as_encoder


class IdentityMap(VectorMap):
    def __call__(self, inputs: Inputs) -> Tensor:
        if inputs.is_extreme:
            inputs.dtype = torch.float64
        return self.vectors(inputs)


class UnitMap(IdentityMap):
    def __call__(self, inputs: Inputs) -> Tensor:
        vectors = self.vectors(inputs)
        is_widened = not inputs.is_text and vectors.dtype != torch.float64
        if is_widened:
            # Given vectors may differ only far down their digits, which float32 would round away.
            vectors = vectors.double()
        unit, is_zero = _directions(vectors, is_widened)
        inputs.leave_out(is_zero)
        return unit


def _directions(vectors: Tensor, squares_fit: bool = False) -> tuple[Tensor, Tensor]:
    """The rows at length 1, and which of them are zero."""
    lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    if not squares_fit and is_cpu(vectors.device):
        squares_fit = bool(((lengths > 1e-15) & (lengths < 1e15)).all())
    if not squares_fit:
        largest = torch.linalg.vector_norm(vectors.detach(), torch.inf, dim=1, keepdim=True)
        vectors = vectors / largest.masked_fill(largest == 0, 1)
        lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    is_zero = lengths == 0
    return vectors / lengths.masked_fill(is_zero, 1), is_zero[:, 0]


class _ExactKernel(Kernel):
    _kind = "exact"
    has_exact_features = True
    _map: ClassVar[type[IdentityMap]]

    def __init__(self, encoder: EncoderLike | None = None) -> None:
        self.encoder = None if encoder is None else as_encoder(encoder)

    def fit_features(self, sample: Inputs, seed: int) -> IdentityMap:
        return self._map(self.encoder, sample.vectors(self.encoder).shape[1])

    def restore_features(self, state: dict[str, Any]) -> IdentityMap:
        return self._map(self.encoder, whole_number("input_width", state["input_width"]))


class Linear(_ExactKernel):
    """Compares vectors by their inner product, so that their lengths count.

        k(u, v) = u . v

    Its features are the vectors themselves, so it is exact.

    Args:
        encoder: What turns texts into vectors: an `Encoder`, a function, "hashed" or the name of
            a sentence model. By default a small English one. Given vectors bypass it.

    Example:
        >>> import torch
        >>> from phsic_torch import Linear
        >>> Linear().similarity(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]]))
        tensor([[11.]])
    """

    _kind = "linear"
    _map = IdentityMap

    @in_plain_mode
    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Take the inner product of every row of `a` with every row of `b`.

        Args:
            a: An (n, d) tensor.
            b: An (m, d) tensor.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """
        return a @ b.T


class Cosine(_ExactKernel):
    """Compares vectors by their directions alone: the usual choice for embeddings.

        k(u, v) = u . v / (|u| |v|)

    Its features are the vectors at length 1, so it is exact. A zero vector has no direction, and
    is unscorable.

    Args:
        encoder: What turns texts into vectors: an `Encoder`, a function, "hashed" or the name of
            a sentence model. By default a small English one. Given vectors bypass it.

    Example:
        >>> import torch
        >>> from phsic_torch import Cosine
        >>> Cosine().similarity(torch.tensor([[2.0, 0.0]]), torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000]])
    """

    _kind = "cosine"
    _map = UnitMap

    @in_plain_mode
    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Take the cosine of every row of `a` with every row of `b`. A zero row gives 0.

        Args:
            a: An (n, d) tensor.
            b: An (m, d) tensor.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """
        return _directions(a)[0] @ _directions(b)[0].T

    def fit_features(self, sample: Inputs, seed: int) -> IdentityMap:
        fitted = super().fit_features(sample, seed)
        if fitted.width == 1:
            warn(
                f"{sample.side} has one number a row, of which Cosine keeps only the sign: "
                "use Linear() or Gaussian() for numbers, or Delta() for labels"
            )
        return fitted
