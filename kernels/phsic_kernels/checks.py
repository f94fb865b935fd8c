"""Checks of arguments. Each error gives the parameter, what is allowed and what came."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from torch import Tensor

# A covariance of this width takes 2 GB in float64, and KernelPMI keeps three.
MAX_WIDTH = 16_384


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise ValueError(f"{name} must be a whole number {allowed}, got {value!r}")


def positive_number(name: str, value: object, *, or_zero: bool = False) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (number > 0 or (or_zero and number == 0)):
            return number
    allowed = "zero or a positive number" if or_zero else "a positive number"
    raise ValueError(f"{name} must be {allowed}, got {value!r}")


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def saved_floats(name: str, value: object, *shape: int | None) -> Tensor:
    """A finite floating-point tensor out of a file. None in `shape` stands for any size."""
    if (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.element_size() >= 4
        and value.ndim == len(shape)
        and all(wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True))
        and value.sum().isfinite()
    ):
        return value
    raise ValueError(f"{name} is not a finite tensor of shape {shape}")
