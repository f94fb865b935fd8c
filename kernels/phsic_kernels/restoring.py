"""Kernels and encoders from their saved settings."""

import json
import pkgutil
from collections.abc import Callable
from importlib import import_module
from inspect import isabstract
from typing import Any

import torch
import xxhash
from torch import Tensor

from phsic_kernels import encoders, kernels
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.kernels.base import Kernel
from phsic_kernels.subclasses import (
    USERS_KIND,
    Given,
    defined_classes,
    is_ours,
    owner,
    restore_users,
)

# Defining a class makes it known, so a new file in either folder needs no entry here.
for _package in (encoders, kernels):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        import_module(_module.name)


def _our_classes(role: str) -> dict[str, Any]:
    return {c._kind: c for c in defined_classes(role) if is_ours(c) and not isabstract(c)}


# By name, the kernels that are made from an encoder and settings alone.
VECTOR_KERNELS: dict[str, Callable[..., Kernel]] = {
    kind: cls for kind, cls in _our_classes("kernel").items() if owner(cls, "_from_state") is Kernel
}


class Restorer:
    """Rebuilds the kernels of one file, in which equal encoders become one object.

    A file holds no code, so the user hands back an `encoder` or `similarity` of their own:
    one for both sides, a pair, or a dict by name.
    """

    def __init__(self, encoder: Any = None, similarity: Any = None, cache: Any = None) -> None:
        self._given_encoder, self._given_similarity, self._cache = encoder, similarity, cache
        self._encoders: dict[tuple[str, int], Encoder] = {}

    def kernel(self, state: dict[str, Any], side: Side) -> Kernel:
        kernel: Kernel = self._new("kernel", state, side)
        return kernel

    def encoder(self, state: dict[str, Any], side: Side) -> Encoder:
        settings = json.dumps(state | {"inner_layer": False}, sort_keys=True, default=_digest)
        key = (settings, id(_chosen(self._given_encoder, side, state.get("name"))))
        if key not in self._encoders:
            self._encoders[key] = self._new("encoder", state, side)
        if "inner_layer" in state:
            return self._encoders[key].with_inner_layer(bool(state["inner_layer"]))
        return self._encoders[key]

    def _new(self, role: str, state: dict[str, Any], side: Side) -> Any:
        def part(role: str, state: dict[str, Any] | None) -> Kernel | Encoder | None:
            restore = self.kernel if role == "kernel" else self.encoder
            return None if state is None else restore(state, side)

        encoder = _chosen(self._given_encoder, side, state.get("name"))
        similarity = _chosen(self._given_similarity, side, state.get("similarity"))
        given = Given(encoder, similarity, self._cache, part)
        kind, ours = state["kind"], _our_classes(role)
        if kind == USERS_KIND:
            return restore_users(role, state, given)
        if kind not in ours:
            raise ValueError(f"unknown {role} {kind!r}: install a newer phsic-torch")
        return ours[kind]._from_state(state, given)


def _chosen(given: Any, side: Side, name: str | None) -> Any:
    if isinstance(given, dict):
        return given.get(name)
    return given["xy".index(side)] if isinstance(given, tuple) else given


def _digest(tensor: Tensor) -> str:
    data = tensor.cpu().flatten().view(torch.uint8).numpy().data if tensor.numel() else b""
    return f"{tensor.dtype} {tensor.shape} {xxhash.xxh3_128_hexdigest(data)}"
