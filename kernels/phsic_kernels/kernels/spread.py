"""Where rows lie and how far apart, unmoved by outliers, near-copies and extreme scales."""

import torch
from torch import Tensor

from phsic_kernels.checks import warn

FARTHEST = 1e15  # in units; the squares of many such numbers still add up within float32
_CENTRE_ROWS = 128
_MEDIAN_ROWS = 512  # 130,000 distances
_OUTLYING = 20  # times the median distance from the centre
_CLUMP = 3  # a clump ends at this many times that distance
_LEAST_OTHERS = 16
_TOO_MANY_FOR_OUTLIERS = 0.2


def centre_of(rows: Tensor) -> Tensor:
    """The median of each coordinate, over enough of the rows."""
    return _quantile(rows.detach()[:: max(1, len(rows) // _CENTRE_ROWS)], 0.5)


def median_distance(vectors: Tensor, norm: int) -> float:
    """The median of the positive distances, since repeated rows would pull it to zero."""
    rows, unit = _standardised(vectors)
    distances = torch.pdist(rows[:_MEDIAN_ROWS], p=norm)
    if not distances.any():
        distances = (rows - rows[0]).norm(norm, dim=1)
    return _positive_median(distances) * unit


def deviation(vectors: Tensor, norm: int) -> float:
    """The norm of the coordinates' standard deviations, among the rows that are no outliers."""
    rows, unit = _standardised(vectors)
    radii = rows.norm(dim=1)
    usual = rows[radii <= _OUTLYING * _positive_median(radii)]
    return float(usual.double().std(dim=0, correction=0).norm(norm)) * unit


def _standardised(vectors: Tensor) -> tuple[Tensor, float]:
    """The rows about their centre, with near-copies of it made exact, in a unit of their size."""
    vectors = vectors if vectors.dtype == torch.float64 else vectors.float()
    centre = centre_of(vectors)
    rows = vectors - centre
    unit = _positive_median(rows.abs().amax(dim=1))
    rows = rows.div_(unit).clamp_(-FARTHEST, FARTHEST)
    radii = rows.norm(dim=1)
    edge = _CLUMP * _positive_median(radii)
    if _surround_near_copies(rows, radii, edge, float((centre / unit).norm())):
        warn(
            "most of the vectors are near-copies of one, so the bandwidth follows the others. "
            "If those others are outliers instead, remove them, or give the kernel a bandwidth"
        )
        rows[radii <= edge] = 0
    return rows, unit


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
