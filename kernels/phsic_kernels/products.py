"""Matrix products, by the faster of the two libraries that torch ships for CPUs."""

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from phsic_kernels.modes import products_are_rounded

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


def column_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`."""
    is_narrow = max(left.shape[1], right.shape[1]) <= _NARROW
    if is_narrow and left.is_contiguous() and _suits_onednn(left.T, right.T):
        # As the gradient of a 1 x 1 convolution, oneDNN takes the rows without transposing them.
        grad, image = (
            rows.contiguous()[None, :, None].permute(0, 3, 1, 2) for rows in (left, right)
        )
        shape = left.shape[1], right.shape[1]
        product: Tensor = conv2d_weight(image, (*shape, 1, 1), grad)  # type: ignore[no-untyped-call]
        return product.reshape(shape)
    return inner_products(left.T, right.T)


def transposed(rows: Tensor) -> Tensor:
    """`rows.T`, for use in several products. oneDNN would otherwise copy it for each."""
    return rows.T.contiguous() if _suits_onednn(rows.T, rows.T) else rows.T


def _suits_onednn(rows: Tensor, others: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and rows.is_cpu
        and rows.dtype == others.dtype == torch.float32
        and rows.numel() * len(others) >= _LEAST_MULTIPLICATIONS
        and not (torch.is_grad_enabled() and (rows.requires_grad or others.requires_grad))
        and not products_are_rounded()
    )


class FastLinearLayers(TorchFunctionMode):
    """Within this context, on this thread, a model's linear layers use `inner_products`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        if func is torch.nn.functional.linear and not kwargs:
            return inner_products(*args)
        return func(*args, **(kwargs or {}))


def centred(features: Tensor, mean: Tensor, dtype: torch.dtype) -> Tensor:
    """`features - mean` in `dtype`, keeping the digits that a large float64 mean would cost."""
    rounded = mean.to(features.dtype)
    difference = features - rounded
    if features.dtype != mean.dtype:
        difference -= (mean - rounded).to(features.dtype)
    return difference.to(dtype)
