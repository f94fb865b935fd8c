"""From a column's cells to a few levels: ranges of its numbers or dates, or its categories.

Level 0 is a gap. A random sample of the rows fixes the levels, so a table may be in any order.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow.csv import ConvertOptions

_SAMPLE_ROWS, _RANGES, _MOST_CATEGORIES, _RARE = 8192, 32, 63, 5
_GAPS = pa.array(ConvertOptions().null_values, pa.large_string())  # "", "NA", "null" and the like
_ORNAMENTS = r"[\p{Sc}\p{Zs}%'’]"  # as in "$ 1'200"

# What a cell must match, and the rewritings that then make it a plain number in the same order.
Notation = tuple[str, dict[str, str]]
_POINT: Notation = (r"^[-+]?(([1-9]\d?\d?(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$", {",": ""})
_COMMA: Notation = (
    r"^[-+]?([1-9]\d?\d?(\.\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?$",
    {r"\.": "", ",": "."},
)
_ISO_DATE: Notation = (
    r"^\d{4}-\d\d-\d\d(T?\d\d:\d\d.*)?$",
    {r"^(.{10})T?([\d:]*).*": r"\1.\2", "[-:]": ""},
)


@dataclass
class Ranges:
    """Levels in order, with about as many rows in each. `unread` counts the words among them."""

    edges: NDArray[np.float64]
    notation: Notation
    unread: int = 0

    def __len__(self) -> int:
        return len(self.edges) + 2

    def __call__(self, cells: Any) -> NDArray[Any]:
        numbers = _numbers(cells := _plain(cells), self.notation)
        gaps = np.isnan(numbers)
        self.unread += int(gaps.sum()) - cells.null_count
        return np.where(gaps, 0, 1 + np.searchsorted(self.edges, numbers, side="right"))


@dataclass
class Categories:
    """A level for each common value, after one for all the rare ones."""

    common: Any

    def __len__(self) -> int:
        return len(self.common) + 2

    def __call__(self, cells: Any) -> NDArray[Any]:
        places = pc.index_in(cells := _plain(cells), self.common).fill_null(-1)
        return np.where(cells.is_null(), 0, 2 + places.to_numpy())


Levels = Ranges | Categories


def sampled(batches: Iterable[dict[str, Any]]) -> tuple[Any, int]:
    """An Arrow table of random rows, and the number of all the rows."""
    random, lots, count, held = np.random.default_rng(0), np.empty(0), 0, list[Any]()
    for batch in map(pa.table, batches):
        new, count = random.random(len(batch)), count + len(batch)
        may_win = new < (lots[-1] if len(lots) == _SAMPLE_ROWS else 1)
        lots = np.concatenate([lots, new[may_win]])
        lowest = lots.argsort(kind="stable")[:_SAMPLE_ROWS]
        table = pa.concat_tables([*held, batch.filter(may_win)], promote_options="permissive")
        lots, held = lots[lowest], [table.take(lowest)]
    return held[0], count


def levels_of(sample: Any, rows: int) -> Levels | None:
    """None for a column of names, serial numbers, free text or lists, in a table of `rows`."""
    try:
        cells = _plain(sample).drop_null()
    except pa.ArrowException:
        return None
    distinct = cells.unique()
    # Where both notations read every cell, as with 1.200 and 950, the marks group thousands.
    notation, numbers = max(
        ((each, _numbers(distinct, each)) for each in (_POINT, _COMMA, _ISO_DATE)),
        key=lambda read: ((~np.isnan(read[1])).sum(), (read[1].round() == read[1]).sum()),
    )
    is_numeric = len(distinct) > 1 and np.isnan(numbers).mean() <= 0.2
    if is_numeric and not pa.types.is_dictionary(sample.type):
        numbers = _numbers(cells, notation)
        values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        are_serial = len(values) == len(sample) and values[-1] - values[0] < 1.1 * rows
        are_years = values[0] > 1500 and values[-1] < 2200
        if are_serial and not are_years and (values.round() == values).all():
            return None
        ranges = (counts.cumsum() - counts / 2) * _RANGES // counts.sum()
        starts = np.diff(ranges) > 0 if len(values) > _RANGES else slice(None)
        return Ranges(values[1:][starts], notation)
    values, counts = cells.value_counts().flatten()
    common = np.argsort(-counts.to_numpy(), kind="stable")[:_MOST_CATEGORIES]
    common = common[counts.to_numpy()[common] >= np.clip(len(cells) // 20, 2, _RARE)]
    if len(distinct) > 1 and (not len(common) or len(distinct) > 0.9 * len(cells)):
        return None
    return Categories(values.take(common))


def _plain(cells: Any) -> Any:
    """Floats or texts, with a null for each gap."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64(), safe=False)
        return pc.if_else(pc.is_nan(cells), None, cells)
    cells = pc.utf8_trim_whitespace(pc.utf8_normalize(cells.cast(pa.large_string()), "NFKC"))
    return pc.if_else(pc.is_in(cells, _GAPS), None, cells)


def _numbers(cells: Any, notation: Notation) -> NDArray[np.float64]:
    """NaN for a gap, and for a word."""
    if notation is _POINT or pa.types.is_floating(cells.type):
        with suppress(pa.ArrowInvalid):  # plain numbers are read ten times as fast
            return np.asarray(cells.cast(pa.float64()))
    pattern, rewritings = notation
    cells = pc.replace_substring(pc.replace_substring_regex(cells, _ORNAMENTS, ""), "−", "-")
    cells = pc.if_else(pc.match_substring_regex(cells, pattern), cells, None)
    for old, new in rewritings.items():
        cells = pc.replace_substring_regex(cells, old, new)
    return np.asarray(cells.cast(pa.float64()))
