"""Telling whether an encoder still behaves as it did when a model was fitted."""

import math

from torch import Tensor

# Part of the saved format: a change here would make every saved model distrust its encoder.
PROBE_TEXT = "The quick answer is yes, and we can talk about it at 9 in the café."
_KEPT_VALUES = 32


def probe_values(output: Tensor) -> list[float]:
    """A few numbers that stand for an output: its size, its length and its first values."""
    flat = output.detach().flatten().double()
    return [float(len(flat)), float(flat.norm()), *flat[:_KEPT_VALUES].tolist()]


def probes_agree(first: list[float], second: list[float]) -> bool:
    """Equal, but for the rounding that differs between machines."""
    tolerance = 1e-3 * max(first[1], second[1])
    return first[0] == second[0] and all(
        math.isclose(a, b, abs_tol=tolerance) for a, b in zip(first, second, strict=False)
    )
