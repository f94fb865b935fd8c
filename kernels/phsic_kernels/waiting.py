"""Not waiting for the device. A GPU works ahead of Python until a value is read back from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_is_imitating: ContextVar[bool] = ContextVar("is_imitating", default=False)


def reads_are_free(device: torch.device) -> bool:
    """Whether looking at a value costs no wait, so that it may choose a shortcut."""
    return device.type == "cpu" and not _is_imitating.get()


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """On this thread, a CPU takes the path and the sizes of a GPU: for tests and benchmarks."""
    token = _is_imitating.set(True)
    try:
        yield
    finally:
        _is_imitating.reset(token)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. From pinned memory, the copy queues up behind the work in hand."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)
