"""Columns and tables held in memory, of whatever library."""

import itertools
import math
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch

from phsic_torch.io import PairFile, read_held

_NUMBER = int | float | np.number


def sides_of(table: Any, conversations: bool = False) -> tuple[Any, Any] | PairFile:
    """The x and y columns of an array, a frame or a data set, chosen as in its CSV.

    Where its rows are more than two cells, as chats are, or are dicts, it is read as a file is.
    """
    names = getattr(table, "column_names", getattr(table, "columns", None))
    shape = tuple(getattr(table, "shape", ()))
    if names is None and len(shape) > 1:
        if shape[1] != 2:
            raise ValueError(f"an array of pairs needs two columns, x then y, got shape {shape}")
        return table[:, 0], table[:, 1]
    if shape[:1] == (0,):
        return [], []
    file, places = read_held(table, conversations)
    if names is None or not (shape and places):
        return file
    x, y = (table.iloc[:, at] if hasattr(table, "iloc") else table[names[at]] for at in places)
    return x, y


def sides_of_item(item: Any) -> tuple[Any, Any]:
    """The x and y of one item of an iterable: a pair, or a batch of them."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"with no ys, each item must be a pair (x, y), got {str(item)[:40]!r}")
    return item[0], item[1]


def batches(column: Any, size: int) -> Iterator[Any]:
    """Batches of `size` rows: lists of texts or ids, or arrays and tensors of numbers.

    A bare string is one row. A missing text is "". Arrays and tensors are sliced, not copied.
    """
    if isinstance(column, str):
        return iter([[column]])
    if isinstance(column, bytes | Mapping | Set) or not hasattr(column, "__iter__"):
        raise TypeError(
            f"expected texts, ids or vectors in order, such as a list, got {type(column).__name__}"
        )
    if getattr(column, "ndim", None) == 0:
        return iter([[column.item()]])
    library = type(column).__module__.partition(".")[0]
    if library in ("numpy", "pandas", "polars", "pyarrow") or isinstance(column, torch.Tensor):
        rows = getattr(column, "iloc", column)
        return (_from_array(rows[at : at + size]) for at in range(0, len(column), size))
    values = iter(column)
    return map(_from_list, iter(lambda: list(itertools.islice(values, size)), []))


def _from_array(rows: Any) -> Any:
    if isinstance(rows, torch.Tensor):
        return rows
    array = np.asarray(rows)
    has_gaps = array.dtype.kind == "f" and array.ndim == 1 and np.isnan(array).any()
    if has_gaps and not isinstance(rows, np.ndarray):  # which may be among integers, or texts
        return _from_list(rows.to_pylist() if hasattr(rows, "to_pylist") else rows.to_list())
    if array.dtype.kind in "fiub":
        return array
    return _from_list((array[:, 0] if array.shape[1:] == (1,) else array).tolist())


def _from_list(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds <= {str, int}:
        return values
    first = next((value for value in values if not _is_missing(value)), "")
    is_row = isinstance(first, list | tuple | np.ndarray) and len(first)
    are_tensors = isinstance(first, torch.Tensor) and len(kinds) == 1
    if are_tensors or (is_row and isinstance(first[0], _NUMBER)):
        shapes = {(len(r),) if isinstance(r, list | tuple) else tuple(np.shape(r)) for r in values}
        if len(shapes) > 1:
            raise ValueError(f"vectors must have one width, got shapes {sorted(shapes)[:4]}")
        if are_tensors:
            return torch.stack(values)
        vectors = np.asarray(values)
        return vectors if vectors.dtype.kind == "f" else vectors.astype(np.float64)
    if isinstance(first, float | np.floating) and all(issubclass(k, _NUMBER) for k in kinds):
        return np.asarray(values, dtype=np.float64)
    return ["" if _is_missing(v) else v.item() if isinstance(v, np.generic) else v for v in values]


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")
