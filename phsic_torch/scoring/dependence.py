"""How strongly two sides depend on each other, over all their pairs."""

import math
from typing import Any, NamedTuple

import torch

from phsic_kernels.devices import DeviceLike, in_plain_mode
from phsic_kernels.features import VectorMap, joint_mask
from phsic_kernels.scaling import Fields
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes
from phsic_torch.scoring.held_out import LEAST_PAIRS
from phsic_torch.scoring.independence import debiased_cka
from phsic_torch.scoring.scorer import KernelLike, KernelPMI
from phsic_torch.scoring.space import LEFT_OUT, Space

_ERRORS = 1.96  # either side of a 95% interval
_SETTINGS_TRIED = 1000  # about; any of them might have looked good by chance
_CKA_ROWS, _CKA_CELLS = 2048, 2**23


class Dependence(NamedTuple):
    """What `dependence` found.

    Attributes:
        bits: The mutual information, as far as the model can find it.
        low: The lower end of its 95% interval.
        high: The upper end.
        p_value: The chance of so strong a dependence if the sides were unrelated.
        cka: The debiased centred kernel alignment: about 0 if unrelated, and 1 for twins.

    Example:
        >>> from phsic_torch import dependence
        >>> found = dependence([0, 1, 2, 3] * 100, ["low", "low", "high", "high"] * 100)
        >>> round(found.bits, 1), found.p_value < 0.01
        (1.0, True)
    """

    bits: float
    low: float
    high: float
    p_value: float
    cka: float


@in_plain_mode
@torch.no_grad()
def dependence(
    xs: Any,
    ys: Any = None,
    *,
    kernel: KernelLike = None,
    kernel_y: KernelLike = None,
    device: DeviceLike = None,
    seed: int = 0,
) -> Dependence:
    """Measure how much x tells about y, and test whether it tells anything.

    Args:
        xs: Vectors, labels, texts, or a data frame of numbers, categories and texts. With no
            `ys`, the pairs themselves, as `KernelPMI.fit` takes them.
        ys: The other side, with as many rows.
        kernel: A kernel or an encoder, as `KernelPMI` takes it. None chooses one.
        kernel_y: The same for y. None uses the settings of x.
        device: "cpu" (the default) or "cuda".
        seed: For the sample that is held out.

    Returns:
        A `Dependence`, with `bits`, `low`, `high`, `p_value` and `cka`.

    Example:
        >>> import numpy as np
        >>> from phsic_torch import dependence
        >>> coins = np.random.default_rng(0).integers(2, size=500)
        >>> round(dependence(coins, 1 - coins).bits, 1)
        1.0
    """
    passes = Passes(as_pairs(xs, ys).true_ones())
    passes.count()  # so that the fit may look for copies
    fitted, tally, found = KernelPMI(kernel, kernel_y, device, seed=seed).first_fit(passes)
    if not (found := found or fitted.calibrated()):
        raise ValueError(
            f"dependence needs at least {LEAST_PAIRS} usable pairs that are unlike each other, and "
            f"these {tally.rows:,} have fewer. For a test alone, use KernelPMI's p_value"
        )
    tally.warn(LEFT_OUT)
    _, bits, error = found
    # HSIC can miss a dependence along slight directions, which the held-out bits then show.
    held_out = math.erfc(bits / error / math.sqrt(2)) / 2 * _SETTINGS_TRIED
    low, high = bits - _ERRORS * error, bits + _ERRORS * error
    p_value, cka = min(fitted.p_value(), held_out), _cka(fitted.space, passes, seed)
    return Dependence(max(bits, 0.0), max(low, 0.0), max(high, 0.0), p_value, cka)


def _cka(space: Space, passes: Passes, seed: int) -> float:
    """Linear, on vectors as they are and on a table's scaled columns. Otherwise of the features."""
    width = max(max(each.input_width, each.width) for each in space.maps.values())
    rows, sample = passes.sample(max(_CKA_ROWS, _CKA_CELLS // width), seed)
    sides, features = space.inputs((rows, *sample)), {}
    for inputs in sides:
        side, main = inputs.side, space.maps[inputs.side].parts[0]
        if isinstance(main, VectorMap) and main.scaling:
            is_table = isinstance(inputs.values, Fields)
            features[side] = (main.vectors(inputs) if is_table else inputs.vectors(None)).double()
        else:
            features[side] = space.maps[side](inputs)[:, : space.kernel_width(side)].double()
    usable = joint_mask(*sides)
    for side, each in features.items():
        each = each if usable is None else each[usable]
        each = each / (each.abs().max() or 1)
        # Where there are more columns than rows, fewer have the same inner products.
        features[side] = torch.linalg.qr(each.T, "r").R.T if each.shape[1] > len(each) else each
    return debiased_cka(*features.values())
