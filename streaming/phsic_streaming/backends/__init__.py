"""The two ways to work: a CPU's small steps and compiled loops, or a GPU's few large operations."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch

from phsic_kernels.devices import is_cpu, upload

Item = TypeVar("Item")

# Up to this size torch works in the calling thread. Waking its pool for each small step gains
# nothing, and is ten times slower when other programs keep the cores busy.
BLOCK_KEYS = 2**15
BUFFER_PAIRS = 2**21
STEP = 2**19  # keys per step of counting
GPU_KEYS = 2**24  # each of those three on a GPU
_LOOPS = "phsic_streaming.backends.loops"


class Backend:
    """How one job works: its device, the sizes that suit it, and whether it runs compiled loops."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        sizes = (BLOCK_KEYS, BUFFER_PAIRS, STEP) if is_cpu(device) else (GPU_KEYS,) * 3
        self.block_keys, self.buffer_pairs, self.step = sizes
        # Starting numba takes about as long as this many items take without it, so small jobs
        # never do. The results are the same either way.
        self.items_before_compiling: float = 0 if _LOOPS in sys.modules else 4_000_000

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return upload(torch.from_numpy(array), self.device)

    def host_loops(self, items: int) -> Any:
        """The compiled loops if they should handle this many items more, or None."""
        self.items_before_compiling -= items
        if self.items_before_compiling >= 0:
            return None
        try:  # the loops use numba's own instructions, so they cannot run as plain Python
            return None if import_module("numba").config.DISABLE_JIT else import_module(_LOOPS)
        except ImportError:  # as when NumPy is newer than numba allows
            self.items_before_compiling = np.inf
            return None

    def loops(self, items: int) -> Any:
        """As `host_loops`, for items that are on the device."""
        return self.host_loops(items) if is_cpu(self.device) else None


def on_arrays(loop: Any, *arguments: Any) -> tuple[Any, ...]:
    """Run a compiled loop on tensors."""
    arrays = (value.numpy() if isinstance(value, torch.Tensor) else value for value in arguments)
    return tuple(map(torch.from_numpy, loop(*arrays)))


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made in another thread while the one before it is used."""
    with ThreadPoolExecutor(1) as worker:
        coming = worker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = worker.submit(next, items, None)
            yield item
