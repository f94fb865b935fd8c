"""The switch between library operations and the compiled CPU loops that give the same results."""

from importlib import import_module
from typing import Any

from torch import Tensor

# Starting numba takes about as long as this many items take without it, so small jobs never do.
_items_before_compiling = 4_000_000


def host_loops(items: int) -> Any:
    """The module of compiled loops if it should handle this many items more, or None."""
    global _items_before_compiling
    _items_before_compiling -= items
    return import_module("phsic_streaming.backends.loops") if _items_before_compiling < 0 else None


def compiled_loops(tensor: Tensor, items: int | None = None) -> Any:
    """As `host_loops`, for a tensor that may be on another device."""
    if tensor.device.type != "cpu":
        return None
    return host_loops(len(tensor) if items is None else items)
