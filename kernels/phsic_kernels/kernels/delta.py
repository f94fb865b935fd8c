"""The kernel under which scoring is counting, with one feature per distinct value."""

from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from phsic_kernels.encoders.base import composed, is_blank
from phsic_kernels.features import FeatureMap, Inputs
from phsic_kernels.kernels.base import Kernel
from phsic_kernels.scaling import Fields
from phsic_kernels.subclasses import Given

MAX_CATEGORIES = 8192


class Delta(Kernel):
    """Compares labels, words or ids, which are either the same or not.

        k(u, v) = 1 if u equals v, else 0

    It takes no arguments and no encoder. It keeps one exact feature for each distinct value, up to
    8,192 of them, and fitting reads the pairs twice. For more values, use `StreamingPMI`.

    Example:
        >>> from phsic_torch import PHSIC, Delta
        >>> model = PHSIC(Delta()).fit(["cat", "cat", "dog", "dog"], ["mew", "mew", "woof", "woof"])
        >>> model.score(["cat", "cat"], ["mew", "woof"]).tolist()
        [0.25, -0.25]
    """

    _kind = "delta"
    has_exact_features = True
    takes_vectors = False
    features_grow = True

    def __init__(self) -> None:
        """It has no settings."""

    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Tell which rows of `a` equal which rows of `b`.

        Args:
            a: An (n, d) tensor.
            b: An (m, d) tensor.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """
        rows: Tensor = torch.unique(torch.cat([a, b]).detach(), dim=0, return_inverse=True)[1]
        return (rows[: len(a), None] == rows[len(a) :]).to(a.dtype)

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        return cls()

    def fit_features(self, sample: Inputs, seed: int) -> "CategoryMap":
        return CategoryMap(torch.zeros(0, dtype=torch.long, device=sample.device))

    def restore_features(self, state: dict[str, Any]) -> "CategoryMap":
        return CategoryMap(state["keys"], bool(state.get("is_closed")))


class CategoryMap(FeatureMap):
    """One-hot features over the sorted 64-bit hashes of the values seen in training.

    Any other value has features of zero or, if the map `is_closed`, is unscorable.
    """

    def __init__(self, keys: Tensor, is_closed: bool = False) -> None:
        if keys.dtype != torch.long or keys.ndim != 1 or (keys[1:] <= keys[:-1]).any():
            raise ValueError("the categories are not sorted 64-bit keys")
        if len(keys) > MAX_CATEGORIES:
            raise ValueError(
                f"Delta keeps a column per distinct value, and there are over {MAX_CATEGORIES:,}: "
                "count such pairs with StreamingPMI (phsic pmi --pairs)"
            )
        self.keys, self.width, self.is_closed = keys, len(keys), is_closed

    def __call__(self, inputs: Inputs) -> Tensor:
        matches = _keys_of(inputs)[:, None] == self.keys
        if self.is_closed:
            inputs.leave_out(~matches.any(dim=1))
        return matches.to(inputs.dtype)

    def to_state(self) -> dict[str, Any]:
        return {"keys": self.keys} | ({"is_closed": True} if self.is_closed else {})

    def covering(self, inputs: Inputs) -> Self:
        return self._with(_keys_of(inputs)[inputs.usable])

    def union(self, other: Self) -> Self:
        return self._with(other.keys.to(self.keys.device))

    def columns_in(self, union: Self, device: torch.device) -> Tensor:
        return torch.searchsorted(union.keys.to(device), self.keys.to(device))

    def _with(self, keys: Tensor) -> Self:
        return type(self)(torch.unique(torch.cat([self.keys, keys])), self.is_closed)


def _keys_of(inputs: Inputs) -> Tensor:
    if isinstance(inputs.values, Tensor):
        distinct, rows = torch.unique(inputs.values.detach(), dim=0, return_inverse=True)
        # Python's numbers spell 3 and 3.0 alike once whole ones are made integers.
        spelt = [
            repr([int(number) if number == int(number) else number for number in row])
            for row in distinct.tolist()
        ]
        return _hashes(spelt, inputs.device)[rows]
    if isinstance(inputs.values, Fields):
        raise ValueError(inputs.values.refusal(inputs.side))
    blanks = [is_blank(text) for text in inputs.values]
    inputs.leave_out(torch.tensor(blanks, dtype=torch.bool, device=inputs.device))
    return _hashes(composed(inputs.values), inputs.device)


def _hashes(texts: list[str], device: torch.device) -> Tensor:
    digests = (xxhash.xxh3_64_digest(text.encode(errors="surrogatepass")) for text in texts)
    return torch.from_numpy(np.frombuffer(bytearray().join(digests), dtype="<i8")).to(device)
