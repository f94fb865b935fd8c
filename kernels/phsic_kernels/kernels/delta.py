"""The kernel under which scoring is counting."""

from typing import Any

import torch

from phsic_kernels.inputs import Inputs
from phsic_kernels.kernels.base import Kernel
from phsic_kernels.maps.categories import CategoryMap


class Delta(Kernel):
    """k(u, v) = 1 if u equals v, else 0: for labels, words or ids, up to 8,192 of them."""

    _kind = "delta"
    _grows = True

    def _fit(self, sample: Inputs, seed: int) -> CategoryMap:
        return CategoryMap(torch.zeros(0, dtype=torch.long, device=sample.device))

    def _restore(self, state: dict[str, Any]) -> CategoryMap:
        return CategoryMap(state["keys"])
