"""Memory sizes as people write them. All units are binary: 32MB is 32 x 2^20 bytes."""

import math
import os
import re

import torch

_UNITS = ("B", "KB", "MB", "GB", "TB")
_SIZE = re.compile(r"\s*(\d{1,20}\.?\d*|\.\d+)\s*(?:([KMGT])I?)?B?\s*", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise ValueError(f"memory must be a size such as '32MB' or '1.5GB', got {size!r}")
    return int(float(match[1]) * 2 ** (10 * _UNITS.index((match[2] or "").upper() + "B")))


def format_size(size: int) -> str:
    """Rounded up, so that the size it names is always enough."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{math.ceil(size / 1024**power * 10) / 10:g}{_UNITS[power]}"


def check_budget(memory: int, device: torch.device) -> None:
    available = _device_memory(device)
    if available and memory > available:
        raise ValueError(
            f"memory is {format_size(memory)}, but this {device.type} has "
            f"{format_size(available)} in all: give a smaller budget (--memory)"
        )


def _device_memory(device: torch.device) -> int | None:
    """The bytes that the device has in all, where the system tells."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return None
