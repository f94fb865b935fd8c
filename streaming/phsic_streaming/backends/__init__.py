"""The two ways to work: a CPU's small steps and compiled loops, or a GPU's few large operations."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")

# Starting numba takes about as long as this many items take without it, so small jobs never do.
_items_before_compiling = 4_000_000

# The keys in a GPU's buffer, in a block of its tables and in a step of its work.
GPU_KEYS = 2**24
_cpu_as_gpu = False


def is_gpu(device: torch.device) -> bool:
    """Whether work on this device takes a GPU's path."""
    return _cpu_as_gpu or device.type != "cpu"


@contextmanager
def gpu_path() -> Iterator[None]:
    """Make the CPU take a GPU's path and sizes in every thread, for tests and benchmarks."""
    global _cpu_as_gpu
    before, _cpu_as_gpu = _cpu_as_gpu, True
    try:
        yield
    finally:
        _cpu_as_gpu = before


def sized(usual: int, large: bool) -> int:
    """A number of keys: the `usual` one, which suits a CPU, or a GPU's."""
    return GPU_KEYS if large else usual


def uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    """The array on the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made in another thread while the one before it is used."""
    with ThreadPoolExecutor(1) as worker:
        coming = worker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = worker.submit(next, items, None)
            yield item


def host_loops(items: int) -> Any:
    """The compiled loops if they should handle this many items more, or None."""
    global _items_before_compiling
    _items_before_compiling -= items
    return _loops() if _items_before_compiling < 0 else None


def compiled_loops(tensor: Tensor, items: int | None = None) -> Any:
    """As `host_loops`, for a tensor that may be on another device."""
    if is_gpu(tensor.device):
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
