"""Checks on state that comes from a file."""

from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]


def require(holds: object, part: str) -> None:
    if not holds:
        raise ValueError(f"the saved counter is inconsistent in its {part}")


def saved_int(state: State, name: str, low: int = 0, high: int = 2**62) -> int:
    value = state[name]
    require(type(value) is int and low <= value <= high, name)
    return int(value)


def saved_vector(
    state: State,
    name: str,
    device: torch.device,
    dtype: torch.dtype = torch.int64,
    *,
    size: int | None = None,
    within: tuple[int, int] | None = None,
) -> Tensor:
    """A private copy of a one-dimensional tensor, its values in the closed range `within`."""
    value = state[name]
    require(isinstance(value, Tensor) and value.dtype == dtype and value.dim() == 1, name)
    require(size is None or len(value) == size, name)
    if within and len(value):
        require(within[0] <= int(value.min()) and int(value.max()) <= within[1], name)
    vector: Tensor = value.to(device, copy=True)
    return vector
