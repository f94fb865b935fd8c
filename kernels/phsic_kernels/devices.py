"""Where and how torch computes: the device, its fastest products, and none of the caller's modes.

A GPU works ahead of Python until a value is read back from it, so loops over batches look at
values only on a CPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

DeviceLike = str | torch.device | None

CPU = torch.device("cpu")
# torch sends float32 products to MKL, which leaves AVX-512 unused on AMD; oneDNN uses it.
_HAS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_LEAST_MULTIPLICATIONS = 2**23  # below this, setting oneDNN up costs more than it saves
_NARROW = 512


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


def inner_products(rows: Tensor, others: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ others.T + bias`."""
    if _suits_onednn(rows, others):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows.contiguous(), others.contiguous(), bias, "none", [], ""
        )
        return product
    return torch.nn.functional.linear(rows, others, bias)


def precise_products(rows: Tensor, others: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inner_products` for distances and whitening, whose terms cancel: TF32 would ruin them."""
    backends: Any = torch.backends
    allowed = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
    if allowed.isdisjoint(("tf32", "bf16")):
        return inner_products(rows, others, bias)
    wide = inner_products(rows.double(), others.double(), None if bias is None else bias.double())
    return wide.to(rows.dtype)


def add_rows(target: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """`target.index_add_(0, index, rows)`, which on a GPU would add in another order each time."""
    if is_cpu(target.device):
        return target.index_add_(0, index, rows)
    return target.index_put_((index,), rows, accumulate=True)


def column_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`."""
    if max(left.shape[1], right.shape[1]) <= _NARROW:  # oneDNN's copies would cost what it saves
        return left.T @ right
    return inner_products(left.T, right.T)


def transposed(rows: Tensor) -> Tensor:
    """`rows.T`, for use in several products. oneDNN would otherwise copy it for each."""
    return rows.T.contiguous() if _suits_onednn(rows.T, rows.T) else rows.T


def _suits_onednn(rows: Tensor, others: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and is_cpu(rows.device)
        and rows.dtype == others.dtype == torch.float32
        and rows.numel() * len(others) >= _LEAST_MULTIPLICATIONS
        and not (torch.is_grad_enabled() and (rows.requires_grad or others.requires_grad))
    )
