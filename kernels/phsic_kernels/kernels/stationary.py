"""The kernels of a distance, with their bandwidth rules and random Fourier features."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from phsic_kernels.checks import one_of, positive_number, saved_floats, warn
from phsic_kernels.devices import add_rows, in_plain_mode, inner_products, precise_products
from phsic_kernels.encoders.base import Encoder
from phsic_kernels.features import FeatureMap, Inputs, VectorMap
from phsic_kernels.kernels.base import DEFAULT_RANK, EncoderLike, Kernel, SimilarityTo

_LEAST_EXPONENT = -40.0  # further down, products become subnormal numbers, which are very slow
# The bandwidths from the centre within which an expanded square keeps about four decimals.
_FLOAT32_REACH, _FLOAT64_REACH = 30, 1e5

_FARTHEST = 1e15  # in units; the squares of many such numbers still add up within float32
_CENTRE_ROWS = 128
_MEDIAN_ROWS = 512  # 130,000 distances
_OUTLYING = 20  # times the median distance from the centre
_CLUMP = 3  # a clump ends at this many times that distance
_LEAST_OTHERS = 16
_TOO_MANY_FOR_OUTLIERS = 0.2


class StationaryKernel(Kernel):
    """A kernel that falls with the distance between two vectors."""

    _kind = "stationary"
    _methods = ("landmarks", "icd", "fourier")
    norm_order: ClassVar[int]

    bandwidth: float | str = "median"
    bandwidth_scale: float = 1.0

    def __init__(
        self,
        encoder: EncoderLike | None = None,
        *,
        bandwidth: float | str = "median",
        bandwidth_scale: float = 1.0,
        rank: int = DEFAULT_RANK,
        method: str = "landmarks",
    ) -> None:
        super().__init__(encoder, rank=rank, method=method)
        self.bandwidth_scale = positive_number("bandwidth_scale", bandwidth_scale)
        self.bandwidth = (
            one_of("bandwidth, if not a number,", bandwidth, ("median", "scott", "silverman"))
            if isinstance(bandwidth, str)
            else positive_number("bandwidth", bandwidth)
        )

    @in_plain_mode
    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute the exact kernel between every row of `a` and every row of `b`.

        Args:
            a: An (n, d) tensor.
            b: An (m, d) tensor. If `bandwidth` is a rule, it is applied to these rows.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """
        return self._formula(b, self.bandwidth_for(b.detach()))(a)

    @abstractmethod
    def _formula(self, landmarks: Tensor, bandwidth: float) -> Callable[[Tensor], Tensor]:
        """The function from (n, d) vectors to k(vectors, landmarks)."""

    @abstractmethod
    def _frequencies(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        """Fill `empty` with draws from the kernel's Fourier transform at bandwidth 1."""

    def _settings(self) -> dict[str, Any]:
        scale = {} if self.bandwidth_scale == 1 else {"bandwidth_scale": self.bandwidth_scale}
        return {"bandwidth": self.bandwidth, **scale, **super()._settings()}

    def rows_to_sample(self) -> int:
        needs_none = self.method == "fourier" and not isinstance(self.bandwidth, str)
        return 0 if needs_none else super().rows_to_sample()

    def _similarity_to(self, bandwidth: Any, landmarks: Tensor) -> Callable[[Tensor], Tensor]:
        return self._formula(landmarks, bandwidth)

    def _diagonal(self, similarity_to: SimilarityTo, vectors: Tensor) -> Tensor:
        return vectors.new_ones(len(vectors))

    def bandwidth_for(self, vectors: Tensor) -> float:
        bandwidth = self.bandwidth_scale * self._unscaled_bandwidth(vectors)
        limits = torch.finfo(torch.promote_types(vectors.dtype, torch.float32))
        if not limits.tiny < bandwidth < limits.max:
            raise ValueError(
                f"a bandwidth of {bandwidth:.3g} is beyond what {limits.dtype} holds: "
                "rescale the vectors, or use float64"
            )
        return bandwidth

    def _unscaled_bandwidth(self, vectors: Tensor) -> float:
        if not isinstance(self.bandwidth, str):
            return self.bandwidth
        if self.bandwidth == "median":
            return median_distance(vectors, self.norm_order)
        count, width = vectors.shape
        # The rules scale each coordinate's spread; the norm turns those into one distance.
        spread = _deviation(vectors, self.norm_order)
        effective = count if self.bandwidth == "scott" else count * (width + 2) / 4
        return float(spread * effective ** (-1 / (width + 4))) or 1.0

    def fit_features(self, sample: Inputs, seed: int) -> FeatureMap:
        if self.method != "fourier":
            return super().fit_features(sample, seed)
        needs_rows = self.rows_to_sample() > 0
        vectors = self._usable_vectors(sample) if needs_rows else sample.vectors(self.encoder)
        # Drawn on the CPU, so that a seed gives the same features on every device.
        generator = torch.Generator().manual_seed(seed)
        empty = torch.empty(self.rank, vectors.shape[1], dtype=torch.float64, device="cpu")
        frequencies = self._frequencies(empty, generator) / self.bandwidth_for(vectors)
        phases = empty.new_empty(self.rank).uniform_(0, 2 * math.pi, generator=generator)
        return FourierMap(self.encoder, frequencies.to(sample.device), phases.to(sample.device))

    def restore_features(self, state: dict[str, Any]) -> FeatureMap:
        if self.method != "fourier":
            return super().restore_features(state)
        return FourierMap(self.encoder, state["frequencies"], state["phases"])


class FourierMap(VectorMap):
    """f(u) = sqrt(2 / width) cos(frequencies @ u + phases), after Rahimi and Recht (2007)."""

    def __init__(self, encoder: Encoder | None, frequencies: Tensor, phases: Tensor) -> None:
        self.frequencies = saved_floats("frequencies", frequencies, None, None).double()
        self.phases = saved_floats("phases", phases, len(frequencies)).double()
        super().__init__(encoder, frequencies.shape[1])
        self.width = len(frequencies)

    def __call__(self, inputs: Inputs) -> Tensor:
        # In float64: no sample says where the data lies, and far from 0 float32 loses the phase.
        angles = inner_products(self.vectors(inputs).double(), self.frequencies, self.phases)
        features: Tensor = angles.cos() * (2 / self.width) ** 0.5
        return features

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"frequencies": self.frequencies, "phases": self.phases}


class Gaussian(StationaryKernel):
    """Compares vectors by their Euclidean distance, and so finds relations that are not linear.

        k(u, v) = exp(-|u - v|^2 / (2 bandwidth^2))

    It is also called the RBF kernel. A model approximates it with up to `rank` features.

    Args:
        encoder: What turns texts into vectors: an `Encoder`, a function, "hashed" or the name of
            a sentence model. By default a small English one. Given vectors bypass it.
        bandwidth: The distance over which similarity fades: a positive number, or a rule that
            finds one from the training data. "median" is the median distance between rows;
            "scott" is s m^(-1/(d+4)), for m sampled rows of width d whose deviations have the
            norm s; "silverman" has m (d+2) / 4 in place of m.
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
    norm_order = 2

    def _formula(self, landmarks: Tensor, bandwidth: float) -> Callable[[Tensor], Tensor]:
        # Expanding the square gives one matrix product, accurate only near the origin.
        centre = _centre_of(landmarks)

        def moved(vectors: Tensor) -> Tensor:
            return (vectors - centre).div_(bandwidth).clamp_(-_FARTHEST, _FARTHEST)

        weights = moved(landmarks)
        squares = weights.square().sum(dim=1)
        reach = _FLOAT64_REACH if landmarks.dtype == torch.float64 else _FLOAT32_REACH
        far, bias = (squares > reach**2).nonzero()[:, 0], squares / -2
        is_remote = len(far) and squares.max() > _FLOAT64_REACH**2
        method = "donot_use_mm_for_euclid_dist" if is_remote else "use_mm_for_euclid_dist"
        far_landmarks = (landmarks[far].double() - centre) / bandwidth

        def similarity(vectors: Tensor) -> Tensor:
            rows = moved(vectors)
            exponents = precise_products(rows, weights, bias)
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
        shifts = add_rows(torch.zeros_like(landmarks), nearest, vectors - landmarks[nearest])
        counts = torch.bincount(nearest, minlength=len(landmarks)).clamp(min=1)
        return landmarks + shifts / counts[:, None]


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
            "scott" is s m^(-1/(d+4)), for m sampled rows of width d whose deviations have the
            norm s; "silverman" has m (d+2) / 4 in place of m.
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
    norm_order = 1

    def _formula(self, landmarks: Tensor, bandwidth: float) -> Callable[[Tensor], Tensor]:
        return lambda vectors: (torch.cdist(vectors, landmarks, p=1) / -bandwidth).exp()

    def _frequencies(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        return empty.cauchy_(generator=generator)


def _centre_of(rows: Tensor) -> Tensor:
    """The median of each coordinate, over enough of the rows."""
    return _quantile(rows.detach()[:: max(1, len(rows) // _CENTRE_ROWS)], 0.5)


def median_distance(vectors: Tensor, norm: int) -> float:
    """The median of the positive distances, since repeated rows would pull it to zero."""
    rows, unit = _standardised(vectors)
    distances = torch.pdist(rows[:_MEDIAN_ROWS], p=norm)
    if not distances.any():
        distances = (rows - rows[0]).norm(norm, dim=1)
    return _positive_median(distances) * unit


def _deviation(vectors: Tensor, norm: int) -> float:
    """The norm of the coordinates' standard deviations, among the rows that are no outliers."""
    rows, unit = _standardised(vectors)
    radii = rows.norm(dim=1)
    usual = rows[radii <= _OUTLYING * _positive_median(radii)]
    return float(usual.double().std(dim=0, correction=0).norm(norm)) * unit


def _standardised(vectors: Tensor) -> tuple[Tensor, float]:
    """The rows about their centre, with near-copies of it made exact, in a unit of their size."""
    rows, unit, crowd = _about_centre(vectors)
    if crowd.any():
        warn(
            "most of the vectors are near-copies of one, so the bandwidth follows the others. "
            "If those others are outliers instead, remove them, or give the kernel a bandwidth"
        )
    return rows.masked_fill_(crowd[:, None], 0), unit


def near_copies_of_one(vectors: Tensor) -> Tensor:
    """Which rows crowd around one, if most do."""
    return _about_centre(vectors.detach())[2]


def _about_centre(vectors: Tensor) -> tuple[Tensor, float, Tensor]:
    vectors = vectors if vectors.dtype == torch.float64 else vectors.float()
    centre = _centre_of(vectors)
    rows = vectors - centre
    unit = _positive_median(rows.abs().amax(dim=1))
    rows = rows.div_(unit).clamp_(-_FARTHEST, _FARTHEST)
    radii = rows.norm(dim=1)
    edge = _CLUMP * _positive_median(radii)
    is_crowded = _surround_near_copies(rows, radii, edge, float((centre / unit).norm()))
    return rows, unit, (radii <= edge) & is_crowded


def _surround_near_copies(rows: Tensor, radii: Tensor, edge: float, centre_length: float) -> bool:
    """Whether the rows beyond `edge` are the real data, and not outliers or a long tail."""
    is_beyond = radii > edge
    others, reach = rows[is_beyond], radii[is_beyond]
    if len(others) < _LEAST_OTHERS or _quantile(reach, 0.25) < 2 * edge:
        return False
    # A copied row is of a size with the others, while outliers dwarf the data.
    are_few = len(others) < _TOO_MANY_FOR_OUTLIERS * int(radii.count_nonzero())
    if are_few and reach.median() > 4 * centre_length:
        return False
    # Codes for missing values repeat each other, or are extreme in only a few coordinates.
    some = others[:_MEDIAN_ROWS]
    distances = torch.cdist(some, some, compute_mode="donot_use_mm_for_euclid_dist")
    distinct = some[~(distances < edge).tril(-1).any(dim=1)]
    usual_cell, their_cell = (part.abs().median() for part in (rows[~is_beyond], distinct))
    return len(distinct) >= _LEAST_OTHERS and bool(their_cell >= _CLUMP * usual_cell)


def _positive_median(values: Tensor) -> float:
    positive = values[values > 0]
    return float(positive.median()) if len(positive) else 1.0


def _quantile(values: Tensor, share: float) -> Tensor:
    return values.sort(dim=0).values[int(share * (len(values) - 1))]
