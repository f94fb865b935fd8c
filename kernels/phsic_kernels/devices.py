"""Where and how torch computes: the device, precise products, and none of the caller's modes.

A GPU works ahead of Python until a value is read back from it, so loops over batches look at
values only on a CPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

DeviceLike = str | torch.device | None

CPU = torch.device("cpu")


def resolve_device(device: DeviceLike) -> torch.device:
    """The device asked for, checked to exist. None is the CPU."""
    try:
        resolved = torch.device("cpu" if device is None else device)
    except RuntimeError:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}") from None
    if is_cpu(resolved):
        return CPU
    if resolved.type != "cuda":
        raise ValueError(f"device must be 'cpu' or 'cuda' (float64 is needed), got {device!r}")
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        raise ValueError(
            f"device {str(resolved)!r} is not available: torch {torch.__version__} sees "
            f"{count} CUDA devices. Use device 'cpu', or install a CUDA build of torch"
        )
    # A bare "cuda" means the current device, which differs between threads.
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    return torch.device("cuda", index)


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. From pinned memory, the copy queues up behind the work in hand."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        # Pinning keeps strides: it fails on an expanded view, and pins all that a slice spans.
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def on_device(state: Any, device: Any) -> Any:
    """A saved state with its tensors moved."""
    if isinstance(state, dict):
        return {key: on_device(value, device) for key, value in state.items()}
    if isinstance(state, list):
        return [on_device(value, device) for value in state]
    return state.to(device) if isinstance(state, Tensor) else state


@contextmanager
def plain_mode() -> Iterator[None]:
    """On this thread, undo inference mode and autocast.

    The default dtype and device stay as the caller set them, so name both for each new tensor.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


# A decorator for every public entry point, and every worker's task.
in_plain_mode = plain_mode()


def precise_products(rows: Tensor, others: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ others.T + bias` where terms cancel, as in distances: TF32 would ruin them."""
    backends: Any = torch.backends
    allowed = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
    if allowed.isdisjoint(("tf32", "bf16")):
        return linear(rows, others, bias)
    wide = linear(rows.double(), others.double(), None if bias is None else bias.double())
    return wide.to(rows.dtype)


def add_rows(target: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """`target.index_add_(0, index, rows)`, which on a GPU would add in another order each time."""
    if is_cpu(target.device):
        return target.index_add_(0, index, rows)
    return target.index_put_((index,), rows, accumulate=True)
