"""Computing in torch's usual way, whatever the caller has set, and with no global flag changed."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from phsic_kernels.checks import OUR_PACKAGES, first_frame_outside

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PRODUCTS = {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "addmm", "addmv", "baddbmm"),
    *("addmm_", "addmv_", "linear", "bilinear", "einsum", "tensordot", "inner", "dot", "cdist"),
    *("cov", "corrcoef", "conv1d", "conv2d", "scaled_dot_product_attention"),
}
_FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.tensor, torch.as_tensor),
    *(torch.arange, torch.linspace, torch.logspace, torch.triu_indices, torch.tril_indices),
    *(torch.rand, torch.randn, torch.randint, torch.randperm),
}
_CASTS = {"double", "half", "bfloat16"}

_this_thread = threading.local()


def in_plain_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function under `plain_mode`: for every public entry point, and every worker's task."""

    @functools.wraps(function)
    def plain(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with plain_mode():
            return function(*arguments, **keywords)

    return plain


@contextmanager
def plain_mode() -> Iterator[None]:
    """On this thread, undo inference mode, autocast, TF32 and the default dtype and device."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        modes: list[TorchFunctionMode] = [_FullProducts()] if products_are_rounded() else []
        if torch.get_default_dtype() != torch.float32 or torch.get_default_device().type != "cpu":
            modes.append(_UsualDefaults())
        # Only once: an outer mode would take the calls that an inner one passes on for our own.
        if modes and not getattr(_this_thread, "has_modes", False):
            _this_thread.has_modes = True
            stack.callback(setattr, _this_thread, "has_modes", False)
            for mode in modes:
                stack.enter_context(mode)
        yield


@contextmanager
def usual_defaults_for_libraries() -> Iterator[None]:
    """Within `plain_mode`, a library that we call gets float32 and the CPU by default too."""
    with ExitStack() as stack:
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if getattr(_this_thread, "has_modes", False):
            stack.enter_context(_AsOurOwn())
        yield


class _AsOurOwn(TorchFunctionMode):
    """Makes each call from this package, which is what `_UsualDefaults` looks for."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        return func(*args, **(kwargs or {}))


def products_are_rounded() -> bool:
    """Whether the caller lets torch multiply float32 matrices in TF32 or bfloat16."""
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv)
    return any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)


class _FullProducts(TorchFunctionMode):
    """Multiplies float32 matrices in float64, which no setting rounds."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _PRODUCTS or "out" in kwargs:
            return func(*args, **kwargs)
        dtypes = {value.dtype for value in _values(args, kwargs) if isinstance(value, Tensor)}
        if dtypes - {torch.bool} != {torch.float32}:
            return func(*args, **kwargs)
        result = func(*_widened(args), **{key: _widened(value) for key, value in kwargs.items()})
        return args[0].copy_(result) if name in ("addmm_", "addmv_") else result.float()


class _UsualDefaults(TorchFunctionMode):
    """Gives our code float32 and the CPU by default. The user's callbacks keep their defaults."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        kwargs = kwargs or {}
        if first_frame_outside(sys._getframe(1), {"torch"})[0] not in OUR_PACKAGES:
            return func(*args, **kwargs)
        if func in _FACTORIES and kwargs.get("device") is None:
            given = args[0] if args and isinstance(args[0], Tensor) else None
            kwargs = kwargs | {"device": "cpu" if given is None else given.device}
        if func in (torch.rand, torch.randn) and kwargs.get("dtype") is None:
            kwargs = kwargs | {"dtype": torch.float32}  # another dtype draws other numbers
        result = func(*args, **kwargs)
        if (
            not isinstance(result, Tensor)
            or result.dtype == torch.float32
            or result.dtype != torch.get_default_dtype()
            or getattr(func, "__name__", "") in _CASTS
            or any(map(_decides_dtype, _values(args, kwargs)))
        ):
            return result
        if func in _FACTORIES:
            return func(*args, **kwargs | {"dtype": torch.float32})
        return result.float()  # whole numbers were promoted, as by a division


def _values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, list | tuple) else [value]


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    return value.double() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def _decides_dtype(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, torch.dtype | np.ndarray)
