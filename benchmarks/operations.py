"""The tensor operations of some work, and the times that a GPU would keep the host waiting.

It works on any device. On the CPU every tensor is taken to be on the GPU, except one that came
from NumPy or from `.cpu()`. Only this thread's work is seen, and an operation that waits counts
once, however often it does so inside.
"""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# These give the host a value, have a result whose size depends on values, or check for errors.
_WAITING = """
    _local_scalar_dense equal is_nonzero allclose nonzero masked_select masked_scatter bincount
    histc _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive isin _coalesce
    _to_sparse _to_sparse_csr _sparse_sparse_matmul _linalg_check_errors _linalg_eigh _linalg_svd
    linalg_eig linalg_lstsq linalg_pinv
""".split()  # noqa: SIM905
_INDEXING = ("index", "index_put", "_index_put_impl")


def counted(work):
    """The number of operations of `work()`, views aside, and the number of waits."""
    operations, waits = tallied(work)
    return operations.total(), waits.total()


def tallied(work):
    """The operations and the waits of `work()`, each as a `Counter` by name."""
    operations, waits = Counter(), Counter()
    with _Copies(operations, waits), _Operations(operations, waits):
        work()
    return operations, waits


class _Operations(TorchDispatchMode):
    def __init__(self, operations, waits):
        super().__init__()
        self.operations, self.waits = operations, waits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.rstrip("_")
        if not func.is_view:
            self.operations[name] += 1
        if name in _WAITING or _is_sized_by_values(name, args, kwargs):
            self.waits[name] += 1
        return func(*args, **kwargs)


def _is_sized_by_values(name, args, kwargs):
    if name in _INDEXING:  # a mask is first turned into places
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name == "repeat_interleave" and kwargs.get("output_size") is None


class _Copies(TorchFunctionMode):
    """Blocking copies to the host and from it, which on a CPU never reach the dispatcher."""

    def __init__(self, operations, waits):
        super().__init__()
        self.operations, self.waits = operations, waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "__array__", "cpu"):
            is_copy = not _is_on_host(args[0])
        elif name == "to":
            places = [v for v in (*args[1:], kwargs.get("device")) if _is_place(v)]
            to_host = any(isinstance(place, str) and place == "cpu" for place in places)
            if args[0].is_cuda:
                to_host = any(torch.device(place).type == "cpu" for place in places)
            is_copy = bool(places) and to_host != _is_on_host(args[0])
        elif name in ("tensor", "as_tensor"):
            is_copy = kwargs.get("device") is not None and not torch.is_tensor(args[0])
        else:
            is_copy = name == "new_tensor"
        if is_copy and name in ("numpy", "__array__", "to") and args[0].is_cpu:
            # Memory that is shared with NumPy must not hide later copies of it or of its views.
            args[0].untyped_storage().on_device = True
        result = func(*args, **kwargs)
        if is_copy:
            self.operations[name] += 1
            self.waits[name] += not kwargs.get("non_blocking")
        if name == "cpu" or (name == "to" and is_copy):
            result = result.detach()  # another object, which can be marked apart from its source
            result.on_host = name == "cpu" or to_host
        return result


def _is_place(value):
    return isinstance(value, str | torch.device)


def _is_on_host(tensor):
    if not tensor.is_cpu:
        return False
    memory = tensor.untyped_storage()  # NumPy's cannot be resized
    return getattr(tensor, "on_host", not (memory.resizable() or hasattr(memory, "on_device")))
