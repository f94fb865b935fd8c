"""The switch between library operations and the compiled CPU loops that give the same results."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor

# Starting numba takes about as long as this many items take without it, so small jobs never do.
_items_before_compiling = 4_000_000


def host_loops(items: int) -> Any:
    """The compiled loops if they should handle this many items more, or None."""
    global _items_before_compiling
    _items_before_compiling -= items
    return _loops() if _items_before_compiling < 0 else None


def compiled_loops(tensor: Tensor, items: int | None = None) -> Any:
    """As `host_loops`, for a tensor that may be on another device."""
    if tensor.device.type != "cpu":
        return None
    return host_loops(len(tensor) if items is None else items)


@functools.cache
def _loops() -> Any:
    try:
        if import_module("numba").config.DISABLE_JIT:  # the loops use numba's own instructions
            return None
        return _Loops(import_module("phsic_streaming.backends.loops"))
    except ImportError:  # as when NumPy is newer than numba allows
        return None


class _Loops:
    """The functions of a module, which are compiled afresh if their cache on disk is damaged."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._run, getattr(self._module, name))

    def _run(self, loop: Any, *arguments: Any) -> Any:
        try:
            return loop(*arguments)
        except MemoryError:
            raise
        except Exception:  # unpickling a damaged file can raise anything; other faults come again
            for other in vars(self._module).values():
                if hasattr(other, "py_func") and (other is loop or not other.signatures):
                    other.recompile()  # empties its cache
            return loop(*arguments)
