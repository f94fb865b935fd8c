"""One column of whatever type, as the two kinds that kernels take: texts or (n, d) tensors."""

from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.inputs import Values
from phsic_torch.data import memory as columns
from phsic_torch.io import TextFile


def value_batches(column: Any, size: int) -> Iterator[Values]:
    batches = (
        column.batches(size) if isinstance(column, TextFile) else columns.batches(column, size)
    )
    return map(as_values, batches)


def all_values(column: Any) -> Values:
    return joined(list(value_batches(column, 2**20)))


def as_values(batch: Any) -> Values:
    """Numbers in one dimension are a column: one number for each row."""
    if isinstance(batch, list):
        kinds = set(map(type, batch))
        if all(issubclass(kind, str) for kind in kinds):
            return batch
        if not all(issubclass(kind, Number) for kind in kinds):
            odd = next(value for value in batch if not isinstance(value, str))
            raise TypeError(
                f"a column must hold only texts or only vectors, got {str(odd)[:40]} of type "
                f"{type(odd).__name__}: convert it, for instance with str()"
            )
        batch = np.asarray(batch)
    if isinstance(batch, np.ndarray):
        if batch.dtype.kind not in "fiub":
            raise TypeError(f"vectors must hold real numbers, got dtype {batch.dtype}")
        floats = np.float64 if batch.itemsize > 4 else np.float32
        dtype = floats if batch.dtype.kind == "f" else np.int64
        batch = torch.from_numpy(np.require(batch, dtype, ["C", "W"]))
    vectors: Tensor = batch[:, None] if batch.ndim == 1 else batch
    if vectors.ndim != 2 or vectors.shape[1] == 0 or vectors.is_complex():
        raise ValueError(f"vectors must be real and of shape (n, d), got {tuple(batch.shape)}")
    return vectors


def as_one_row_if_flat(column: Any, width: int) -> Any:
    """Where a model reads vectors of several numbers, a flat list of numbers is one of them."""
    if width > 1 and isinstance(column, list | tuple) and column and isinstance(column[0], Number):
        return [column]
    if width > 1 and isinstance(column, np.ndarray | Tensor) and column.ndim == 1 and len(column):
        is_numeric = isinstance(column, Tensor) or column.dtype.kind in "fiub"
        return column[None] if is_numeric else column
    return column


def picked(values: Values, rows: Any) -> Values:
    """The rows at a numpy array of positions."""
    if isinstance(values, Tensor):
        return values[torch.from_numpy(rows)]
    return [values[row] for row in rows.tolist()]


def joined(batches: Sequence[Values]) -> Values:
    tensors = [batch for batch in batches if isinstance(batch, Tensor)]
    if not tensors:
        return [text for batch in batches for text in batch if isinstance(text, str)]
    if len(tensors) < len(batches) or len({tensor.shape[1] for tensor in tensors}) > 1:
        raise ValueError("a column must hold only texts, or only vectors of one width")
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def listed(values: Values) -> list[Any]:
    """Texts, numbers or lists of numbers, for showing to people."""
    return values.squeeze(1).tolist() if isinstance(values, Tensor) else values
