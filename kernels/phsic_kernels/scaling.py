"""From the columns of vectors, or of a mixed table, to numbers that are all of one size."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from phsic_kernels.checks import one_of, saved_floats
from phsic_kernels.devices import upload
from phsic_kernels.encoders.base import composed

RULES = ("standardised", "normal scores", "as given")

_KNOTS, _MOST_CATEGORIES = 25, 256
_REACH = 3  # a number is clipped this many times its column's usual range beyond that range
_TEXT_LENGTH = 2  # of a text's vector, which so counts as much as four other columns


@dataclass(frozen=True, eq=False)
class Fields:
    """A table's columns by name: floats with NaN for a gap, or strings with "" for one."""

    columns: dict[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def refusal(self, side: str) -> str:
        odd = (n for n, c in self.columns.items() if c.dtype == object or np.isnan(c).any())
        return (
            f"{side} is a table with gaps or strings, in {list(odd)[:5]}. Only a PHSIC or a "
            "KernelPMI that was fitted on a table, with no kernel named, reads those"
        )


@dataclass(frozen=True, eq=False)
class Scaling:
    """Each number goes through its column's rising curve, and each category gets a column."""

    rule: str
    knots: Tensor  # a row of values for each column of numbers
    scores: Tensor  # what those values become
    names: list[str]  # the columns of a table, in order; vectors have none
    categories: dict[str, list[str]]  # for each such column, the hashes of its common values
    texts: list[str]
    gaps: list[int]  # the columns of numbers that had any, which get a second column to say so

    @classmethod
    def fit(cls, sample: Tensor | Fields, rule: str, device: torch.device) -> "Scaling":
        columns = sample.columns if isinstance(sample, Fields) else {}
        texts = text_columns(sample)
        categories = {
            name: [_hash(v) for v, n in Counter(column).most_common(_MOST_CATEGORIES) if n > 1]
            for name, column in columns.items()
            if column.dtype == object and name not in texts
        }
        numbers = _numbers(sample, [*categories, *texts]).numpy(force=True)
        present = [column[~np.isnan(column)] for column in np.sort(numbers.T)]
        gaps = [at for at, column in enumerate(present) if len(column) < len(sample)]
        curves = _curves([column if len(column) else np.zeros(1) for column in present], rule)
        knots, scores = (torch.from_numpy(each).to(device) for each in curves)
        return cls(rule, knots, scores, list(columns), categories, texts, gaps)

    def __call__(
        self, values: Any, side: str, dtype: torch.dtype, encode: Callable[[list[str]], Tensor]
    ) -> Tensor:
        """The (n, width) numbers for vectors, or for a table with the columns that were fitted."""
        values, device = self._matched(values, side), self.knots.device
        numbers = upload(_numbers(values, [*self.categories, *self.texts]), device)
        scaled = along(self.knots, self.scores, numbers.T.contiguous()).T
        blocks = [scaled.nan_to_num(0)]
        if self.gaps:
            blocks.append(numbers[:, self.gaps].isnan())
        for name, hashes in self.categories.items():
            known, strings = {h: at for at, h in enumerate(hashes)}, _strings(values.columns[name])
            places = {value: known.get(_hash(value), -1) for value in set(strings)}
            found = np.fromiter(map(places.get, strings), np.int64, len(strings))
            blocks.append(upload(torch.from_numpy(found[:, None] == np.arange(len(known))), device))
        for name in self.texts:
            vectors = encode(_strings(values.columns[name]))
            blocks.append(_TEXT_LENGTH * torch.nn.functional.normalize(vectors))
        return torch.cat([block.to(dtype) for block in blocks], dim=1)

    def _matched(self, values: Any, side: str) -> Any:
        """Vectors or a table, with the names of the columns that were fitted."""
        width = len(self.knots) + len(self.categories) + len(self.texts)
        if isinstance(values, list):
            raise ValueError(
                f"{side} is text, but the model was fitted on {self.names or 'vectors'}"
            )
        given = len(values.columns) if isinstance(values, Fields) else values.shape[1]
        if given != width:
            raise ValueError(
                f"{side} has vectors of width {given}, but the model was fitted on width {width}: "
                "pass the kind of input that it was fitted on"
            )
        if width == len(self.knots):
            return values
        columns = values.columns.values() if isinstance(values, Fields) else values.cpu().numpy().T
        return Fields(dict(zip(self.names, columns, strict=True)))

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"categories": [list(item) for item in self.categories.items()]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Scaling":
        knots = saved_floats("the knots", state["knots"], None, None).double()
        scores = saved_floats("their scores", state["scores"], *knots.shape).double()
        rule, categories = one_of("scaling", state["rule"], RULES), dict(state["categories"])
        return cls(rule, knots, scores, state["names"], categories, state["texts"], state["gaps"])


def text_columns(sample: object) -> list[str]:
    """The columns of strings that seldom repeat, and are not single words such as ids."""
    texts = []
    for name, column in sample.columns.items() if isinstance(sample, Fields) else ():
        if column.dtype == object and len(distinct := set(column)) > (column != "").sum() / 4:
            are_prose = [" " in value.strip() or not value.isascii() for value in distinct]
            texts += [name] * (2 * sum(are_prose) > len(distinct))
    return texts


def along(knots: Tensor, heights: Tensor, values: Tensor) -> Tensor:
    """The line through the knots at these values, row by row. It is level beyond its ends."""
    values = values.clamp(knots[..., :1], knots[..., -1:])
    at = torch.searchsorted(knots[..., 1:-1].contiguous(), values.detach(), right=True)
    slopes = (heights.diff() / knots.diff()).nan_to_num(0, 0, 0)
    return heights.gather(-1, at) + slopes.gather(-1, at) * (values - knots.gather(-1, at))


def _curves(columns: list[NDArray[Any]], rule: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The knots and the scores of sorted columns."""
    if not columns:
        return np.zeros((0, 2)), np.zeros((0, 2))
    if rule == "normal scores":
        knots, shares = map(np.array, zip(*map(_ranks, columns), strict=True))
        return knots, torch.special.ndtri(torch.from_numpy(shares)).numpy()
    knots, centres, spreads = map(np.array, zip(*map(_extent, columns), strict=True))
    units = spreads if rule == "standardised" else np.full_like(spreads, spreads.max())
    return knots, (knots - centres[:, None]) / np.where(units > 0, units, 1)[:, None]


def _ranks(column: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Quantiles, evenly spaced in normal scores, and the share of the column below each."""
    count = len(column)
    end = float(torch.special.ndtri(torch.from_numpy(np.array(0.5 / count))))
    shares = torch.special.ndtr(torch.from_numpy(np.linspace(end, -end, _KNOTS))).numpy()
    knots = np.interp(shares * (count - 1), np.arange(count), column)
    return knots, (column.searchsorted(knots) + column.searchsorted(knots, "right")) / (2 * count)


def _extent(column: NDArray[Any]) -> tuple[tuple[float, float], float, float]:
    """Where to clip the column, and its mean and deviation once it is clipped."""
    rare = (len(column) + 80) // 100
    low, high = column[[rare, -1 - rare] if column[rare] < column[-1 - rare] else [0, -1]]
    ends = low - _REACH * (high - low), high + _REACH * (high - low)
    moved = (column.clip(*ends) - low) / (span := high - low or 1)  # so that no square overflows
    return ends, low + span * moved.mean(), span * moved.std()


def _numbers(values: Tensor | Fields, others: list[str]) -> Tensor:
    if isinstance(values, Tensor):
        return values.double()
    columns = {name: column for name, column in values.columns.items() if name not in others}
    for name, column in columns.items():
        if column.dtype == object and column.any():
            raise ValueError(f"column {name!r} held numbers, but now holds {max(column)[:40]!r}")
    rows = [np.full(len(c), np.nan) if c.dtype == object else c for c in columns.values()]
    return torch.from_numpy(np.reshape(rows, (len(rows), len(values))).T)


def _strings(column: NDArray[Any]) -> list[str]:
    """A few rows of categories may arrive as numbers: codes, or nothing but gaps."""
    if column.dtype == object:
        return list(column)
    return ["" if np.isnan(number) else f"{number:.15g}" for number in column]


def _hash(value: str) -> str:
    return xxhash.xxh3_64_hexdigest(composed([value])[0].encode(errors="surrogatepass"))
