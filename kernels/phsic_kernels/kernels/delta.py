"""The kernel under which scoring is counting, with one feature per distinct value."""

from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from phsic_kernels.encoders.base import composed, is_blank
from phsic_kernels.features import FeatureMap
from phsic_kernels.inputs import Inputs
from phsic_kernels.kernels.base import Kernel


class Delta(Kernel):
    """k(u, v) = 1 if u equals v, else 0: for labels, words or ids, up to 8,192 of them."""

    _kind = "delta"
    _grows = True

    def _fit(self, sample: Inputs, seed: int) -> "CategoryMap":
        return CategoryMap(torch.zeros(0, dtype=torch.long, device=sample.device))

    def _restore(self, state: dict[str, Any]) -> "CategoryMap":
        return CategoryMap(state["keys"])


MAX_CATEGORIES = 8192


class CategoryMap(FeatureMap):
    """One-hot features over the sorted 64-bit hashes of the values seen in training."""

    def __init__(self, keys: Tensor) -> None:
        if keys.dtype != torch.long or keys.ndim != 1 or (keys[1:] <= keys[:-1]).any():
            raise ValueError("the categories are not sorted 64-bit keys")
        if len(keys) > MAX_CATEGORIES:
            raise ValueError(
                f"Delta keeps a column per distinct value, and there are over {MAX_CATEGORIES:,}: "
                "count such pairs with StreamingPMI (phsic pmi --pairs)"
            )
        self.keys, self.width = keys, len(keys)

    def __call__(self, inputs: Inputs) -> Tensor:
        return (_keys_of(inputs)[:, None] == self.keys).to(inputs.dtype)

    def to_state(self) -> dict[str, Any]:
        return {"keys": self.keys}

    def covering(self, inputs: Inputs) -> Self:
        return self._with(_keys_of(inputs)[inputs.usable])

    def union(self, other: Self) -> Self:
        return self._with(other.keys.to(self.keys.device))

    def columns_in(self, union: Self, device: torch.device) -> Tensor:
        return torch.searchsorted(union.keys.to(device), self.keys.to(device))

    def _with(self, keys: Tensor) -> Self:
        return type(self)(torch.unique(torch.cat([self.keys, keys])))


def _keys_of(inputs: Inputs) -> Tensor:
    if isinstance(inputs.values, Tensor):
        distinct, rows = torch.unique(inputs.values.detach(), dim=0, return_inverse=True)
        # Python's numbers spell 3 and 3.0 alike once whole ones are made integers.
        spelt = [
            repr([int(number) if number == int(number) else number for number in row])
            for row in distinct.tolist()
        ]
        return _hashes(spelt, inputs.device)[rows]
    blanks = [is_blank(text) for text in inputs.values]
    inputs.leave_out(torch.tensor(blanks, dtype=torch.bool, device=inputs.device))
    return _hashes(composed(inputs.values), inputs.device)


def _hashes(texts: list[str], device: torch.device) -> Tensor:
    digests = (xxhash.xxh3_64_digest(text.encode(errors="surrogatepass")) for text in texts)
    return torch.from_numpy(np.frombuffer(bytearray().join(digests), dtype="<i8")).to(device)
