"""Refusals and warnings. An error gives the parameter, what is allowed and what came."""

import math
import os
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

# A covariance of this width takes 2 GB in float64, and KernelPMI keeps three.
MAX_WIDTH = 16_384

OUR_PACKAGES = frozenset({"phsic_torch", "phsic_kernels", "phsic_streaming"})
_WRAPPERS = {"torch", "tqdm", "contextlib", "functools"}  # they stand between our own frames
_SURELY_FITS = 2**26
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
        and (value.sum().isfinite() or value.isfinite().all())  # the first is far quicker
    ):
        return value
    raise ValueError(f"{name} is not a finite tensor of shape {shape}")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into this library, however deep we are."""
    _, depth = first_frame_outside(sys._getframe(), OUR_PACKAGES | _WRAPPERS)
    warnings.warn(message, category, stacklevel=depth + 1)


def first_frame_outside(frame: FrameType, packages: Collection[str]) -> tuple[str, int]:
    """The package of the nearest frame that is in none of `packages`, and how far up it is."""
    depth = 0
    while True:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in packages or frame.f_back is None:
            return package, depth
        frame, depth = frame.f_back, depth + 1


def require_memory(size: int, device: torch.device, what: str, remedy: str) -> None:
    """Refuse work that needs `size` bytes at once on `device`, if they are not to be had."""
    if size > _SURELY_FITS and not _fits(size, device):
        where = "memory" if device.type == "cpu" else f"memory on {device}"
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GB of {where}, which is more than this "
            f"process can have: {remedy}"
        )


def _fits(size: int, device: torch.device) -> bool:
    if size >= 2**62 or (device.type == "cpu" and size > _memory_limit()):
        return False
    try:
        torch.empty(size, dtype=torch.uint8, device=device)  # never written, so it costs nothing
    except RuntimeError:
        return False
    return True


def _memory_limit() -> float:
    """The machine's memory or its container's, past which the system would promise, then kill."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Windows promises no more than it has
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limits)
