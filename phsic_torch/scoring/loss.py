"""HSIC of one batch, as a loss to train a network with."""

from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import require_memory
from phsic_kernels.devices import in_plain_mode
from phsic_kernels.encoders.base import Side
from phsic_kernels.features import Inputs
from phsic_kernels.kernels.base import Kernel, converted, replaced
from phsic_kernels.kernels.stationary import Gaussian, StationaryKernel
from phsic_torch.data.columns import Column, whole_column
from phsic_torch.scoring.independence import off_diagonal

_MATRICES_AT_ONCE = 6


@in_plain_mode
def hsic(
    x: Any,
    y: Any,
    kernel: Kernel | None = None,
    kernel_y: Kernel | None = None,
    unbiased: bool = False,
) -> Tensor:
    """Measure how dependent two batches are, as a loss through which gradients flow.

    It is the biased estimate tr(K H L H) / n^2, with the exact n x n kernel matrices K and L and
    the centring matrix H. Gradients also flow through a bandwidth that a rule finds from the
    batch, so a network cannot lower the loss by merely shrinking its outputs.

    Args:
        x: An (n, d) or (n,) tensor or array, or n texts.
        y: The same, with as many rows.
        kernel: Any `Kernel`. None is `Gaussian()`, with the median distance as its bandwidth.
        kernel_y: The same for y. None uses that of x.
        unbiased: Whether to leave out each row's likeness to itself (Song et al., 2012).
            Its mean is then 0 for independent batches, so it may be negative. It needs 4 rows.

    Returns:
        A tensor of one number, near 0 if x and y are independent.

    Example:
        >>> import torch
        >>> from phsic_torch import Linear, hsic
        >>> x = torch.tensor([-1.0, 1.0], requires_grad=True)
        >>> loss = hsic(x, torch.tensor([-3.0, 3.0]), Linear())
        >>> loss.backward()
        >>> loss.item(), x.grad.tolist()
        (9.0, [-9.0, 9.0])
    """
    kernel = Gaussian() if kernel is None else kernel
    kernel_y = kernel if kernel_y is None else kernel_y
    for given in (kernel, kernel_y):
        if not isinstance(given, Kernel):
            raise TypeError(f"kernel must be a Kernel, such as Gaussian(), got {given!r}")
    xs, ys = whole_column(x), whole_column(y)
    if len(xs) != len(ys) or not len(xs):
        raise ValueError(f"x has {len(xs):,} rows and y has {len(ys):,}: they must pair up")
    if unbiased and len(xs) < 4:
        raise ValueError(f"`unbiased=True` needs at least 4 rows, got {len(xs)}")
    devices = [side.values.device for side in (xs, ys) if isinstance(side.values, Tensor)]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    what = f"the kernel matrices of {len(xs):,} rows"
    remedy = "use smaller batches, or PHSIC(kernel).fit(x, y).hsic() if you need no gradient"
    require_memory(4 * _MATRICES_AT_ONCE * len(xs) ** 2, device, what, remedy)
    of_x, of_y = _centred(kernel, xs, "x", device), _centred(kernel_y, ys, "y", device)
    if unbiased:
        return (off_diagonal(of_x) * off_diagonal(of_y)).sum() / (len(xs) * (len(xs) - 3))
    return (of_x * of_y).mean()


def _centred(kernel: Kernel, column: Column, side: Side, device: torch.device) -> Tensor:
    """H K H."""
    inputs = Inputs(column.values, side, device)
    terms = (kernel.for_text() if inputs.is_text else kernel).weighted_terms()
    first, *others = (weight * _gram(term, column, inputs) for weight, term in terms)
    gram = sum(others, first)
    gram = gram - gram.mean(dim=0)
    return gram - gram.mean(dim=1, keepdim=True)


def _gram(kernel: Kernel, column: Column, inputs: Inputs) -> Tensor:
    if not kernel.takes_vectors:  # it compares values as they are, so their numbers will do
        labels = column.distinct()[1].to(inputs.device, inputs.dtype)[:, None]
        return kernel.similarity(labels, labels).to(inputs.dtype)
    vectors = inputs.vectors(kernel.encoder)
    if isinstance(kernel, StationaryKernel) and isinstance(kernel.bandwidth, str):
        vectors = (vectors - vectors.detach().mean(dim=0)) / _bandwidth(kernel, vectors)
        kernel = replaced(kernel, bandwidth=1.0, bandwidth_scale=1.0)
    if not any(getattr(value, "requires_grad", False) for value in vars(kernel).values()):
        kernel = converted(kernel, vectors)
    return kernel.similarity(vectors, vectors)


def _bandwidth(kernel: StationaryKernel, vectors: Tensor) -> Tensor | float:
    """The kernel's rule, as a differentiable function of the rows."""
    if not (vectors != vectors[0]).any():
        return 1.0
    if kernel.bandwidth == "median":
        distances = torch.pdist(vectors, p=kernel.norm_order)
        return kernel.bandwidth_scale * distances[distances > 0].median()
    varying = vectors[:, (vectors != vectors[0]).any(dim=0)]
    spread: Tensor = varying.std(dim=0, correction=0).norm(kernel.norm_order)
    return kernel.bandwidth_for(vectors.detach()) * spread / spread.detach()
