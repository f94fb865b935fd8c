"""The Laplacian kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from phsic_kernels.devices import in_plain_mode
from phsic_kernels.kernels.stationary import StationaryKernel


class Laplacian(StationaryKernel):
    """Compares vectors by the sum of their coordinates' differences.

        k(u, v) = exp(-|u - v|_1 / bandwidth)

    It has a sharper peak and longer tails than `Gaussian`. A model approximates it with up to
    `rank` features.

    Args:
        encoder: What turns texts into vectors: an `Encoder`, a function, "hashed" or the name of
            a sentence model. By default a small English one. Given vectors bypass it.
        bandwidth: The distance over which similarity fades: a positive number, or a rule that
            finds one from the training data. "median" is the median distance between rows;
            "scott" and "silverman" are the rules of density estimation.
        bandwidth_scale: A positive factor on the bandwidth.
        rank: The most features, from 1 to 16,384. More is closer to the exact kernel, and slower.
        method: How the features are made: "landmarks" (from rows drawn as far as they are
            unexplained), "icd" (from rows chosen greedily, as in the PHSIC paper) or "fourier"
            (random Fourier features, which are less accurate at equal rank).

    Example:
        >>> import torch
        >>> from phsic_torch import PHSIC, Laplacian, read_pairs, sample_path
        >>> Laplacian(bandwidth=5).similarity(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
        tensor([[0.2466]])
        >>> model = PHSIC(Laplacian("hashed", rank=20)).fit(read_pairs(sample_path()))
    """

    _kind = "laplacian"
    _norm = 1

    @in_plain_mode
    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute the exact kernel between every row of `a` and every row of `b`.

        Args:
            a: An (n, d) tensor.
            b: An (m, d) tensor. If `bandwidth` is a rule, it is applied to these rows.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """
        return Laplacian._similarity_to(self, b, self._bandwidth_for(b.detach()))(a)

    def _similarity_to(self, landmarks: Tensor, bandwidth: float) -> Callable[[Tensor], Tensor]:
        return lambda vectors: (torch.cdist(vectors, landmarks, p=1) / -bandwidth).exp()

    def _frequencies(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        return empty.cauchy_(generator=generator)
