"""Kernels and encoders from their saved settings."""

import json
import os
from collections.abc import Callable
from typing import Any

from phsic_kernels.encoders.base import Encoder, FunctionEncoder, Side
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.encoders.sentence import Folder, SentenceEncoder, is_sentence_transformer
from phsic_kernels.encoders.word_vectors import WordVectors
from phsic_kernels.kernels.base import Kernel, WeightedSum
from phsic_kernels.kernels.custom import CustomKernel
from phsic_kernels.kernels.delta import Delta
from phsic_kernels.kernels.gaussian import Gaussian
from phsic_kernels.kernels.laplacian import Laplacian
from phsic_kernels.kernels.linear import Cosine, Linear

VECTOR_KERNELS: dict[str, Callable[..., Kernel]] = {
    kernel._kind: kernel for kernel in (Linear, Cosine, Gaussian, Laplacian)
}


class Restorer:
    """Rebuilds the kernels of one file, in which equal encoders become one object.

    A file holds no code, so the user hands back an `encoder` or `similarity` of their own:
    one for both sides, a pair, or a dict by name.
    """

    def __init__(self, encoder: Any = None, similarity: Any = None, cache: Folder = None) -> None:
        self._given_encoder, self._given_similarity, self._cache = encoder, similarity, cache
        self._encoders: dict[tuple[str, int], Encoder] = {}

    def kernel(self, state: dict[str, Any], side: Side) -> Kernel:
        kind = state["kind"]
        if kind == WeightedSum._kind:
            return WeightedSum([(w, self.kernel(term, side)) for w, term in state["terms"]])
        if kind == Delta._kind:
            return Delta()
        encoder = None if state["encoder"] is None else self.encoder(state["encoder"], side)
        if kind != CustomKernel._kind:
            return VECTOR_KERNELS[kind](encoder, **state["settings"])
        similarity = _chosen(self._given_similarity, side, state["similarity"])
        if similarity is None:
            raise ValueError(_hand_back("similarity", state["similarity"]))
        return CustomKernel(similarity, encoder, **state["settings"])

    def encoder(self, state: dict[str, Any], side: Side) -> Encoder:
        given = _chosen(self._given_encoder, side, state.get("name"))
        key = (json.dumps(state | {"inner_layer": False}, sort_keys=True), id(given))
        if key not in self._encoders:
            self._encoders[key] = self._new_encoder(state, given)
        encoder = self._encoders[key]
        if isinstance(encoder, SentenceEncoder):
            return encoder._variant(inner_layer=bool(state["inner_layer"]))
        return encoder

    def _new_encoder(self, state: dict[str, Any], given: Any) -> Encoder:
        """In a sum over several encoders, `given` replaces only those of its own kind."""
        is_place = isinstance(given, str | os.PathLike)
        match state["kind"]:
            case "hashed":
                settings = {name: state[name] for name in ("words", "chars", "style")}
                return HashedNgrams(state["width"], **settings)
            case "sentence":
                fits = (
                    is_place or isinstance(given, SentenceEncoder) or is_sentence_transformer(given)
                )
                return SentenceEncoder._from_state(state, given if fits else None, self._cache)
            case "word-vectors":
                fits = is_place or isinstance(given, WordVectors)
                return WordVectors._from_state(state, given if fits else None)
            case "function":
                if not callable(given):
                    raise ValueError(_hand_back("encoder", state["name"]))
                encoder = FunctionEncoder(given)
                if not encoder._matches(state["probe"]):
                    raise ValueError(
                        f"the encoder given does not behave like {state['name']}, "
                        "with which it was fitted"
                    )
                return encoder
        raise ValueError(f"unknown encoder {state['kind']!r}")


def _chosen(given: Any, side: Side, name: str | None) -> Any:
    if isinstance(given, dict):
        return given.get(name)
    return given["xy".index(side)] if isinstance(given, tuple) else given


def _hand_back(argument: str, name: str) -> str:
    return (
        f"it was fitted with your own function {name}, which a file cannot hold: "
        f"pass it as load(..., {argument}={name})"
    )
