"""Telling whether an encoder still behaves as it did when a model was fitted.

This file is part of the saved format: a change would make saved models distrust their encoders.
"""

import math

import torch
from torch import Tensor

PROBE_TEXTS = [
    "The quick answer is yes, and we can talk about it at 9 in the café.",
    "Was ist das? Je ne sais pas. No lo sé. Я не знаю. 我不知道。 a b c 1 2 3",
]
CLASS_PROBE_TEXTS = [*PROBE_TEXTS, "Oh, no! I'm NOT going; are you?", "hello"]
_PROJECTIONS = 16


def probe_values(output: Tensor) -> list[float]:
    """A few numbers that stand for an output: its size, its length and some fixed projections."""
    flat = output.detach().flatten().double().cpu()
    places = torch.arange(len(flat), dtype=torch.float64, device="cpu")
    projections = [float(flat @ torch.cos(places * (step + 1))) for step in range(_PROJECTIONS)]
    return [float(len(flat)), float(flat.norm()), *projections]


def probes_agree(first: list[float], second: list[float]) -> bool:
    """Equal, but for the rounding that differs between machines."""
    tolerance = 0.01 * max(first[1], second[1])
    return first[0] == second[0] and all(
        math.isclose(a, b, abs_tol=tolerance) for a, b in zip(first, second, strict=False)
    )
