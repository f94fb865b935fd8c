"""Sentence embeddings from any sentence-transformers model."""

import functools
import json
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import one_of
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed, is_blank
from phsic_kernels.encoders.cache import EmbeddingCache
from phsic_kernels.encoders.sentence_model import SentenceModel, load_model, resolved_precision
from phsic_kernels.probe import probes_agree
from phsic_kernels.subclasses import Given, pickled_on_base

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Folder = str | os.PathLike[str] | None

# Models and tokenizers are stateful, and several encoders may hold the same one.
_model_lock = threading.RLock()


@dataclass(eq=False)
class _Shared:
    """What an encoder has in common with its variant that adds the inner layer."""

    cache: EmbeddingCache
    given_model: Any = None
    loaded: SentenceModel | None = None
    identity: dict[str, Any] | None = None  # of the weights that a saved model was fitted with
    prompts: dict[str, str | None] = field(default_factory=dict)


class SentenceEncoder(Encoder):
    """Encodes the meaning of a text with a sentence-transformers model.

    The model is loaded on first use, and downloaded if it must be. Each distinct text goes through
    it once.

    Args:
        model: A model's name on the Hugging Face hub, a folder, or a `SentenceTransformer`. By
            default all-MiniLM-L6-v2, which reads English.
        prompt_x: Text to put before each x. By default the model's own query prompt, if any.
        prompt_y: Text to put before each y. By default the model's own document prompt, if any.
        keep: What survives of a text that is too long for the model: "start" or "end".
        precision: "float32", or for speed "bfloat16" (on CPUs that have it) or "float16" (on GPUs).
        inner_layer: Whether to append the mean of the middle layer, which holds the syntax and
            style that the last layer has learnt to drop.
        cache: A folder that keeps embeddings between runs. By default the one that PHSIC_CACHE
            names, or else a temporary file.

    Example:
        >>> from phsic_torch import SentenceEncoder
        >>> rain, wet, tax = SentenceEncoder()(["It is raining.", "Wet weather.", "Pay the tax."])
        >>> rain.shape, bool(rain @ wet > rain @ tax)
        (torch.Size([384]), True)
    """

    _kind = "sentence"
    _resources = ("_shared", "name", "cache")

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        *,
        prompt_x: str | None = None,
        prompt_y: str | None = None,
        keep: str = "start",
        precision: str = "float32",
        inner_layer: bool = False,
        cache: Folder = None,
    ) -> None:
        self.keep = one_of("keep", keep, ("start", "end"))
        self.precision = one_of("precision", precision, ("float32", "auto", "bfloat16", "float16"))
        self.inner_layer = bool(inner_layer)
        folder = cache or os.environ.get("PHSIC_CACHE")
        self.cache = Path(folder).expanduser().absolute() if folder else None
        if not all(prompt is None or isinstance(prompt, str) for prompt in (prompt_x, prompt_y)):
            raise TypeError(f"prompts must be text, got {prompt_x!r} and {prompt_y!r}")
        self._shared = _Shared(EmbeddingCache(self.cache), prompts={"x": prompt_x, "y": prompt_y})
        if isinstance(model, str | os.PathLike):
            name = os.fspath(model)
        elif is_sentence_transformer(model):
            self._shared.given_model = model
            name = getattr(getattr(model[0], "tokenizer", None), "name_or_path", "")
        else:
            raise TypeError(
                "model must be a name, a folder or a SentenceTransformer, "
                f"got {type(model).__name__}"
            )
        self.name = str(Path(name).resolve()) if name and Path(name).is_dir() else name or None

    def __repr__(self) -> str:
        return f"SentenceEncoder({self.name!r}{', inner_layer=True' if self.inner_layer else ''})"

    def encode(self, texts: list[str]) -> Tensor:
        """Embed each text, with the prompt of the side that a model is encoding, or else x's.

        Args:
            texts: A list of texts.

        Returns:
            A float32 tensor on the CPU, one row a text, with zeros where nothing can be encoded.
        """
        return self._encode_as(SentenceEncoder, texts)

    @property
    def _source(self) -> object:
        return self._shared

    def _variant(self, *, inner_layer: bool) -> Self:
        variant = object.__new__(type(self))
        variant.__dict__.update(self.__dict__, inner_layer=inner_layer)
        return variant

    def _select(self, vectors: Tensor) -> Tensor:
        width = self._load().embedding_width
        if self.inner_layer:
            return torch.cat([normalize(vectors[:, :width], dim=1), vectors[:, width:]], dim=1)
        return vectors[:, :width]

    def _load(self) -> SentenceModel:
        shared = self._shared
        with _model_lock:
            if shared.loaded is None:
                movable = shared.given_model is None
                with torch.device("cpu"):
                    model = load_model(self.name or "") if movable else shared.given_model
                precision = resolved_precision(self.precision, torch.device("cpu"))
                loaded = SentenceModel(model, self.name, precision, movable=movable)
                identity = {"digest": loaded.digest, "probe": loaded.probe}
                if shared.identity and not _same_identity(shared.identity, identity):
                    raise ValueError(
                        f"the sentence model {self.name!r} has changed since this model was "
                        "fitted: restore it, pass the original as load(..., encoder=), or refit"
                    )
                for side in ("x", "y"):
                    if shared.prompts[side] is None:
                        shared.prompts[side] = loaded.default_prompt(side)
                shared.identity, shared.loaded = shared.identity or identity, loaded
            return shared.loaded

    def _encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        model = self._load()
        prompt = self._shared.prompts[side] or ""
        route = side if model.is_routed else ""
        precision = resolved_precision(self.precision, torch.device("cpu"))
        settings = (model.digest, model.configuration(), self.keep, precision, prompt, route)
        prefix = xxhash.xxh3_128_digest(repr(settings).encode())
        # A lone surrogate has no UTF-8 form, and tokenizers refuse it.
        encoded = [text.encode(errors="replace") for text in composed(texts)]
        keys = [xxhash.xxh3_128_digest(prefix + text) for text in encoded]
        wanted = {k: e for k, e, t in zip(keys, encoded, texts, strict=True) if not is_blank(t)}
        with _model_lock:
            found = self._shared.cache.get(list(wanted))
            missing = [key for key in wanted if key not in found]
            if missing:
                new_texts = [wanted[key].decode() for key in missing]
                vectors, cut = model.embed(new_texts, prompt, side, self.keep, device)
                if not vectors.isfinite().all():
                    raise ValueError(f"{self!r} gave NaN embeddings: try precision 'float32'")
                # A row is stored with one more number, which says if its text was truncated.
                rows = np.column_stack([vectors.numpy(), cut]).astype("<f4")
                new = {key: row.tobytes() for key, row in zip(missing, rows, strict=True)}
                self._shared.cache.put(new)
                found |= new
        blank = bytes(4 * (model.width + 1))
        joined = bytearray().join(found.get(key, blank) for key in keys)
        table = np.frombuffer(joined, dtype="<f4").reshape(len(texts), model.width + 1)
        vectors = torch.from_numpy(table[:, :-1]).to(device)
        return Encoded(vectors, vectors.abs().amax(dim=1) > 0, int(table[:, -1].sum()))

    def _to_state(self) -> dict[str, Any]:
        return {
            "kind": self._kind,
            "name": self.name,
            "prompt_x": self._shared.prompts["x"],
            "prompt_y": self._shared.prompts["y"],
            "keep": self.keep,
            "precision": self.precision,
            "inner_layer": self.inner_layer,
            "identity": self._shared.identity,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        """A given model stands in for the saved name. Any other encoder is for another term."""
        model, cache = given.encoder, given.cache
        is_named = isinstance(model, str | os.PathLike | SentenceEncoder)
        if not (is_named or is_sentence_transformer(model)):
            model = None
        if isinstance(model, SentenceEncoder):
            cache = cache or model.cache
            model = model.name if model._shared.given_model is None else model._shared.given_model
        if model is None and state["name"] is None:
            raise ValueError(
                "its sentence model was an object with no name: pass that object as "
                "load(..., encoder=), or save it to a folder and fit with that"
            )
        names = ("prompt_x", "prompt_y", "keep", "precision", "inner_layer")
        settings = {name: state[name] for name in names}
        encoder = cls(state["name"] if model is None else model, cache=cache, **settings)
        if saved := state["identity"]:
            size, length, *values = map(float, saved["probe"])
            probe = [size, length, *values]
            encoder._shared.identity = {"digest": str(saved["digest"]), "probe": probe}
        return encoder

    def _same_as(self, other: Encoder) -> bool:
        if type(other) is not type(self):
            return False
        mine, theirs = self._to_state(), other._to_state()
        if mine["identity"] and theirs.get("identity"):
            if not _same_identity(mine["identity"], theirs["identity"]):
                return False
            ignored = {"identity", "name"}
        else:
            ignored = {"identity"} | {k for k in ("prompt_x", "prompt_y") if mine[k] is None}
        return all(mine[key] == theirs.get(key) for key in mine.keys() - ignored)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel to a worker as settings, so that each worker loads the weights once."""
        if type(self) is not SentenceEncoder:
            return pickled_on_base(self)
        state = json.dumps(self._to_state() | {"inner_layer": False})
        return _received, (state, self._shared.given_model, self.cache, self.inner_layer)


def _received(state: str, model: Any, cache: Path | None, inner_layer: bool) -> SentenceEncoder:
    return _worker_encoder(state, model, cache)._variant(inner_layer=inner_layer)


@functools.lru_cache(maxsize=4)
def _worker_encoder(state: str, model: Any, cache: Path | None) -> SentenceEncoder:
    return SentenceEncoder._from_state(json.loads(state), Given(model, cache=cache))


def default_encoder() -> SentenceEncoder:
    """One per process, so that default models share its weights and its embeddings."""
    return _default_encoder(os.environ.get("PHSIC_CACHE"))


@functools.lru_cache(maxsize=1)
def _default_encoder(cache: str | None) -> SentenceEncoder:
    return SentenceEncoder(cache=cache)


def is_sentence_transformer(value: object) -> bool:
    # By name, since importing the class takes seconds.
    return any(base.__name__ == "SentenceTransformer" for base in type(value).__mro__)


def _same_identity(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return bool(first["digest"] == second["digest"]) and probes_agree(
        first["probe"], second["probe"]
    )
