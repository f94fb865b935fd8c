"""The Gaussian kernel."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from phsic_kernels.devices import in_plain_mode
from phsic_kernels.kernels.landmarks import SimilarityTo
from phsic_kernels.kernels.spread import FARTHEST, centre_of
from phsic_kernels.kernels.stationary import StationaryKernel
from phsic_kernels.products import inner_products

_LEAST_EXPONENT = -40.0  # further down, products become subnormal numbers, which are very slow
# The bandwidths from the centre within which an expanded square keeps about four decimals.
_FLOAT32_REACH, _FLOAT64_REACH = 30, 1e5


class Gaussian(StationaryKernel):
    """Compares vectors by their Euclidean distance, and so finds relations that are not linear.

        k(u, v) = exp(-|u - v|^2 / (2 bandwidth^2))

    It is also called the RBF kernel. A model approximates it with up to `rank` features.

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
        >>> from phsic_torch import PHSIC, Gaussian, read_pairs, sample_path
        >>> Gaussian(bandwidth=5).similarity(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
        tensor([[0.6065]])
        >>> model = PHSIC(Gaussian("hashed", rank=20)).fit(read_pairs(sample_path()))
    """

    _kind = "gaussian"
    _norm = 2

    @in_plain_mode
    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute the exact kernel between every row of `a` and every row of `b`.

        Args:
            a: An (n, d) tensor.
            b: An (m, d) tensor. If `bandwidth` is a rule, it is applied to these rows.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """
        return Gaussian._similarity_to(self, b, self._bandwidth_for(b.detach()))(a)

    def _similarity_to(self, landmarks: Tensor, bandwidth: float) -> Callable[[Tensor], Tensor]:
        # Expanding the square gives one matrix product, accurate only near the origin.
        centre = centre_of(landmarks)

        def moved(vectors: Tensor) -> Tensor:
            return (vectors - centre).div_(bandwidth).clamp_(-FARTHEST, FARTHEST)

        weights = moved(landmarks)
        squares = weights.square().sum(dim=1)
        reach = _FLOAT64_REACH if landmarks.dtype == torch.float64 else _FLOAT32_REACH
        far, bias = (squares > reach**2).nonzero()[:, 0], squares / -2
        is_remote = len(far) and squares.max() > _FLOAT64_REACH**2
        method = "donot_use_mm_for_euclid_dist" if is_remote else "use_mm_for_euclid_dist"
        far_landmarks = (landmarks[far].double() - centre) / bandwidth

        def similarity(vectors: Tensor) -> Tensor:
            rows = moved(vectors)
            exponents = inner_products(rows, weights, bias)
            exponents.sub_(torch.linalg.vecdot(rows, rows)[:, None], alpha=0.5)
            if len(far):
                wide = (vectors.double() - centre) / bandwidth
                distances = torch.cdist(wide, far_landmarks, compute_mode=method)
                exponents[:, far] = (distances.square() / -2).to(exponents.dtype)
            return exponents.clamp_(_LEAST_EXPONENT, 0).exp_()

        return similarity

    def _frequencies(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        return empty.normal_(generator=generator)

    def _refined(self, similarity_to: SimilarityTo, landmarks: Tensor, vectors: Tensor) -> Tensor:
        """One step of k-means: the centre of a few rows explains more than any one of them."""
        closeness, nearest = similarity_to(landmarks)(vectors).max(dim=1)
        is_near = closeness > 2 * math.exp(_LEAST_EXPONENT)  # an outlier would drag one away
        vectors, nearest = vectors[is_near], nearest[is_near]
        shifts = torch.zeros_like(landmarks).index_add_(0, nearest, vectors - landmarks[nearest])
        counts = torch.bincount(nearest, minlength=len(landmarks)).clamp(min=1)
        return landmarks + shifts / counts[:, None]
