"""Columns held in memory, of whatever library, in batches."""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np


def batches(column: Any, size: int) -> Iterator[Any]:
    """Batches of `size` rows: lists of texts or ids, or arrays and tensors of numbers.

    A bare string is one row. A missing text is "". Arrays and tensors are sliced, not copied.
    """
    if size < 1:
        raise ValueError(f"size must be at least 1, got {size}")
    if isinstance(column, str):
        return iter([[column]])
    if isinstance(column, bytes | Mapping | Set) or not hasattr(column, "__iter__"):
        raise TypeError(
            f"expected texts, ids or vectors in order, such as a list, got {type(column).__name__}"
        )
    if getattr(column, "ndim", None) == 0:
        return iter([[column.item()]])
    library = type(column).__module__.partition(".")[0]
    if isinstance(column, np.ndarray) or _is_tensor(column):
        return (_from_array(column[at : at + size]) for at in range(0, len(column), size))
    if library == "pandas":
        rows = getattr(column, "iloc", column)
        return (_from_pandas(rows[at : at + size]) for at in range(0, len(column), size))
    if library in ("polars", "pyarrow"):
        return (_from_arrow(column[at : at + size]) for at in range(0, len(column), size))
    values = iter(column)
    return map(_from_list, iter(lambda: list(itertools.islice(values, size)), []))


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _from_array(rows: Any) -> Any:
    if not isinstance(rows, np.ndarray) or rows.dtype.kind in "fiub":
        return rows
    if rows.ndim == 2 and rows.shape[1] == 1:
        rows = rows[:, 0]
    return _from_list(rows.tolist())


def _from_pandas(rows: Any) -> Any:
    array = rows.to_numpy()
    if array.ndim == 1 and array.dtype.kind == "f" and np.isnan(array).all():
        return [""] * len(array)  # pandas types a text column without any text as float
    return _from_array(array)


def _from_arrow(rows: Any) -> Any:
    if hasattr(rows, "columns"):
        return _from_array(np.column_stack([np.asarray(column) for column in rows.columns]))
    array = np.asarray(rows)
    if array.dtype.kind in "iub" or (array.dtype.kind == "f" and not np.isnan(array).any()):
        return array
    if array.dtype.kind == "O":
        return _from_list(array.tolist())
    return _from_list(rows.to_list() if hasattr(rows, "to_list") else rows.to_pylist())


def _from_list(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds <= {str, int}:
        return values
    first = next((value for value in values if not _is_missing(value)), "")
    if _is_tensor(first) and len(kinds) == 1:
        _check_shapes(values)
        return sys.modules["torch"].stack(values)
    if isinstance(first, list | tuple | np.ndarray) and len(first) and _is_number(first[0]):
        _check_shapes(values)
        vectors = np.asarray(values)
        return vectors if vectors.dtype.kind == "f" else vectors.astype(np.float64)
    if isinstance(first, float | np.floating) and all(map(_is_number, values)):
        return np.asarray(values, dtype=np.float64)
    return [_plain(value) for value in values]


def _check_shapes(rows: list[Any]) -> None:
    shapes = {(len(row),) if isinstance(row, list | tuple) else np.shape(row) for row in rows}
    if len(shapes) > 1:
        raise ValueError(
            f"vectors must have one width, got shapes {sorted(map(tuple, shapes))[:4]}"
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _plain(value: Any) -> Any:
    if _is_missing(value):
        return ""
    return value.item() if isinstance(value, np.generic) else value
