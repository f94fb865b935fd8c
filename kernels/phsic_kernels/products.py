"""Matrix products, by the faster of the two libraries that torch ships for CPUs."""

from typing import Any

import torch
from torch import Tensor

from phsic_kernels.devices import is_cpu

# torch sends float32 products to MKL, which leaves AVX-512 unused on AMD; oneDNN uses it.
_HAS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_LEAST_MULTIPLICATIONS = 2**23  # below this, setting oneDNN up costs more than it saves
_NARROW = 512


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
