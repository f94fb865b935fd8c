"""Refusals and warnings. An error gives the parameter, what is allowed and what came.

Importing this does not import torch, so readers and commands can use it before they need that.
"""

import math
import os
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# A covariance of this width takes 2 GB in float64, and KernelPMI keeps three.
MAX_WIDTH = 16_384

_OUR_PACKAGES = ("phsic_torch", "phsic_kernels", "phsic_streaming")
_PASSED_OVER = {*_OUR_PACKAGES, "torch", "tqdm", "contextlib", "functools"}  # which wrap our calls
_SURELY_FITS = 2**26
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if number is not None and number >= least and (most is None or number <= most):
        return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise ValueError(f"{name} must be a whole number {allowed}, got {value!r}")


def positive_number(name: str, value: object, *, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if 0 < number < math.inf or (or_zero and number == 0):
        return number
    allowed = "zero or a positive number" if or_zero else "a positive number"
    raise ValueError(f"{name} must be {allowed}, got {value!r}")


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def saved_floats(name: str, value: object, *shape: int | None) -> "torch.Tensor":
    """A finite floating-point tensor out of a file. None in `shape` stands for any size."""
    import torch

    if (
        isinstance(value, torch.Tensor)
        and value.dtype in (torch.float32, torch.float64)
        and value.ndim == len(shape)
        and all(wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True))
        and (value.sum().isfinite() or value.isfinite().all())  # the first is far quicker
    ):
        return value
    raise ValueError(f"{name} is not a finite tensor of shape {shape}")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into this library, however deep we are."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _PASSED_OVER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def require_memory(size: int, device: "torch.device", what: str, remedy: str) -> None:
    """Refuse work that needs `size` bytes at once on `device`, if they are not to be had."""
    import torch

    if size <= _SURELY_FITS:
        return
    if size <= memory_limit(device):
        with suppress(RuntimeError):
            torch.empty(size, dtype=torch.uint8, device=device)  # unwritten, so it costs nothing
            return
    where = "memory" if device.type == "cpu" else f"memory on {device}"
    raise ValueError(
        f"{what} would take {size / 2**30:,.1f} GB of {where}, which is more than this "
        f"process can have: {remedy}"
    )


def memory_limit(device: "torch.device | None" = None) -> int:
    """The bytes that a GPU has in all, or else the machine or its container."""
    if device is not None and device.type == "cuda":
        import torch

        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [2**62]
    with suppress(AttributeError, ValueError):  # Windows promises no more than it has
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limits)
