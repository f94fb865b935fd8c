"""Sentence embeddings from any sentence-transformers model."""

import functools
import json
import os
import pickle
import sys
import threading
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import one_of, warn
from phsic_kernels.devices import in_plain_mode, upload
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed, is_blank
from phsic_kernels.encoders.cache import EmbeddingCache
from phsic_kernels.encoders.sentence_identity import (
    Identity,
    Watch,
    commit_hash,
    same_identity,
    saved_identity,
    weight_hashes,
)
from phsic_kernels.encoders.sentence_loading import load_model, load_revision, private_copy
from phsic_kernels.encoders.sentence_model import SentenceModel, resolved_precision
from phsic_kernels.encoders.sentence_rows import Job, cached_rows
from phsic_kernels.subclasses import Given, pickled_on_base

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_PRECISIONS = ("float32", "auto", "bfloat16", "float16")
Folder = str | os.PathLike[str] | None

# Models and tokenizers are stateful, and so is the library that loads them.
_model_lock = threading.RLock()


@dataclass(eq=False)
class _Shared:
    """What an encoder has in common with its variants in inner layer and precision."""

    cache: EmbeddingCache
    asked_prompts: dict[str, str | None]  # None leaves it to the model
    prompts: dict[str, str | None]
    given_model: Any = None
    watch: Watch | None = None  # on the given model
    loaded: SentenceModel | None = None
    revision: str | None = None
    identity: Identity | None = None
    is_pinned: bool = False  # whether a saved model was fitted with that identity


class SentenceEncoder(Encoder):
    """Encodes the meaning of a text with a sentence-transformers model.

    The model is loaded on first use, and downloaded if it must be. Each distinct text goes through
    it once. A `SentenceTransformer` that you pass is left as it is, and followed as you train it.

    Args:
        model: A model's name on the Hugging Face hub, a folder, or a `SentenceTransformer`. By
            default all-MiniLM-L6-v2, which reads English.
        prompt_x: Text to put before each x. By default the model's own query prompt, if any.
        prompt_y: Text to put before each y. By default the model's own document prompt, if any.
        keep: What survives of a text that is too long for the model: "start" or "end".
        precision: "float32", "bfloat16", "float16", or "auto" for the fastest of them on the
            hardware at hand.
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
        self.precision = one_of("precision", precision, _PRECISIONS)
        self.inner_layer = bool(inner_layer)
        folder = cache or os.environ.get("PHSIC_CACHE")
        self.cache = Path(folder).expanduser().absolute() if folder else None
        if not all(prompt is None or isinstance(prompt, str) for prompt in (prompt_x, prompt_y)):
            raise TypeError(f"prompts must be text, got {prompt_x!r} and {prompt_y!r}")
        prompts = {"x": prompt_x, "y": prompt_y}
        self._shared = _Shared(EmbeddingCache(self.cache), prompts, prompts)
        if isinstance(model, str | os.PathLike):
            name = os.fspath(model)
        elif is_sentence_transformer(model):
            self._shared.given_model = model
            name = getattr(getattr(model[0], "tokenizer", None), "name_or_path", "")
            self._shared.revision = commit_hash(model.model_card_data.base_model_revision)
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
        return self._shared, self.precision

    def with_inner_layer(self, inner_layer: bool) -> Self:
        variant = object.__new__(type(self))
        variant.__dict__.update(self.__dict__, inner_layer=inner_layer)
        return variant

    def _select(self, vectors: Tensor) -> Tensor:
        width = vectors.shape[1] - (self._shared.loaded or self.load_model()).inner_width
        if self.inner_layer:
            return torch.cat([normalize(vectors[:, :width], dim=1), vectors[:, width:]], dim=1)
        return vectors[:, :width]

    @in_plain_mode
    def load_model(self) -> SentenceModel:
        """The model to run: loaded once, or copied anew whenever the user's object has changed."""
        shared = self._shared
        with _model_lock:
            if shared.loaded and (shared.watch is None or shared.watch.is_unchanged()):
                return shared.loaded
            watch, revision = None, shared.revision
            if shared.given_model is None:
                name = self.name or ""
                model, revision = load_revision(name, revision) if revision else load_model(name)
            else:
                watch, model = Watch(shared.given_model), private_copy(shared.given_model)
            loaded = SentenceModel(
                model, self.name, watch.hashes if watch else weight_hashes(model)
            )
            if shared.identity and not same_identity(shared.identity, loaded.identity):
                if shared.is_pinned:
                    raise ValueError(
                        f"the sentence model {self.name!r} has changed since this model was "
                        "fitted: restore it, pass the original as load(..., encoder=), or refit"
                    )
                warn(
                    f"the sentence model of {self!r} has changed since it was last used, and so "
                    "have its vectors: fit again whatever was fitted with the old ones"
                )
            asked = shared.asked_prompts
            shared.prompts = {
                side: loaded.default_prompt(side) if asked[side] is None else asked[side]
                for side in ("x", "y")
            }
            shared.identity = shared.identity if shared.is_pinned else loaded.identity
            shared.loaded, shared.watch, shared.revision = loaded, watch, revision
            return loaded

    @in_plain_mode
    def encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        shared = self._shared
        # A lone surrogate has no UTF-8 form, and tokenizers refuse it.
        encoded = [text.encode(errors="replace") for text in composed(texts)]
        with _model_lock:
            model = self.load_model()
            runs_on = device if shared.given_model is None else model.model.device
            precision = resolved_precision(self.precision, runs_on)
            prefix = self._key_prefix(model, side, precision)
            keys = [xxhash.xxh3_128_digest(prefix + text) for text in encoded]
            wanted = {k: e for k, e, t in zip(keys, encoded, texts, strict=True) if not is_blank(t)}
            found = shared.cache.get(list(wanted))
            stored, cut = cached_rows(list(found.values()), model.width(side))
            blocks = [upload(stored, device)]
            missing = sorted((k for k in wanted if k not in found), key=lambda k: len(wanted[k]))
            if missing:
                job = Job(model, shared.prompts[side] or "", side, self.keep, precision, runs_on)
                new, new_cut = self._new_rows(job, {key: wanted[key].decode() for key in missing})
                blocks, cut = [*blocks, upload(new, device)], cut + new_cut
        places = {key: place for place, key in enumerate([*found, None, *missing])}
        rows = [places.get(key, len(found)) for key in keys]
        order = upload(torch.tensor(rows, dtype=torch.long, device="cpu"), device)
        vectors = torch.cat(blocks).index_select(0, order)
        return Encoded(vectors, vectors.abs().amax(dim=1) > 0, sum(cut[row] for row in rows))

    def _key_prefix(self, model: SentenceModel, side: Side, precision: str) -> bytes:
        prompt = self._shared.prompts[side] or ""
        settings = (self.keep, precision, prompt, side if model.is_sided else "")
        is_stock = self.name == DEFAULT_MODEL and self._shared.given_model is None
        # The default model's keys are those that existing caches hold, and last through upgrades.
        stock_key = (model.identity["digest"], model.configuration())
        model_key = stock_key if is_stock and not prompt else (model.fingerprint,)
        return xxhash.xxh3_128_digest(repr((*model_key, *settings)).encode())

    def _new_rows(self, job: Job, texts: dict[bytes, str]) -> tuple[Tensor, list[bool]]:
        """The embeddings of texts that the cache lacks, and which of the texts were truncated."""
        shared = self._shared

        def store(values: dict[bytes, bytes]) -> None:
            # Another thread may have taken a training step meanwhile.
            if shared.watch is None or shared.watch.is_untouched():
                shared.cache.put(values)

        result = job.run(texts, store)
        if result is None and self.precision == "auto" and job.precision != "float32":
            result = job._replace(precision="float32").run(texts, store)
        if result is None:
            raise ValueError(f"{self!r} gave NaN embeddings: try precision 'float32'")
        return result

    def to_state(self) -> dict[str, Any]:
        with _model_lock:
            return {
                "kind": self._kind,
                "name": self.name,
                "revision": self._shared.revision,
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
        if encoder.name == state["name"]:
            encoder._shared.revision = commit_hash(state.get("revision"))
        if saved := state["identity"]:
            encoder._shared.identity, encoder._shared.is_pinned = saved_identity(saved), True
        return encoder

    def same_as(self, other: Encoder) -> bool:
        if type(other) is not type(self):
            return False
        mine, theirs = self.to_state(), other.to_state()
        if mine["identity"] and theirs.get("identity"):
            if not same_identity(mine["identity"], theirs["identity"]):
                return False
            ignored = {"identity", "revision", "name"}
        else:
            ignored = {"identity", "revision"}
            ignored |= {name for name in ("prompt_x", "prompt_y") if mine[name] is None}
        return all(mine[key] == theirs.get(key) for key in mine.keys() - ignored)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel to a worker as settings, so that each worker loads the weights once."""
        if type(self) is not SentenceEncoder:
            return pickled_on_base(self)
        with _model_lock:
            parcel = None if self._shared.given_model is None else _Parcel.of(self.load_model())
            state = json.dumps(self.to_state() | {"inner_layer": False})
        return _received, (state, parcel, self.cache, self.inner_layer)


@dataclass(unsafe_hash=True)
class _Parcel:
    """A given model on its way to a worker, which opens it only if it has not seen its like."""

    fingerprint: str
    content: bytes = field(compare=False)

    @staticmethod
    def of(loaded: SentenceModel) -> "_Parcel":
        # Dask has imported cloudpickle, which can also send a class that a script defines.
        pickler = sys.modules.get("cloudpickle", pickle)
        parcel = _being_sent.get(loaded) or _Parcel(loaded.fingerprint, pickler.dumps(loaded.model))
        _being_sent[loaded] = parcel
        return parcel

    def opened(self) -> Any:
        content, self.content = self.content, b""  # the parcel lives on as a key
        return pickle.loads(content)


# So that a message holds one parcel, however many of its kernels have that model.
_being_sent: weakref.WeakValueDictionary[SentenceModel, _Parcel] = weakref.WeakValueDictionary()


def _received(
    state: str, parcel: _Parcel | None, cache: Path | None, inner_layer: bool
) -> SentenceEncoder:
    with _model_lock:
        encoder = _worker_encoder(state, parcel and replace(parcel), cache)
    return encoder.with_inner_layer(inner_layer)


@functools.lru_cache(maxsize=4)
@in_plain_mode
def _worker_encoder(state: str, parcel: _Parcel | None, cache: Path | None) -> SentenceEncoder:
    given = Given(parcel and parcel.opened(), cache=cache)
    return SentenceEncoder._from_state(json.loads(state), given)


def default_encoder(precision: str = "float32") -> SentenceEncoder:
    """Default models share one set of weights, and one of embeddings for each type they run in."""
    shared = _default_encoder(os.environ.get("PHSIC_CACHE"))
    if precision == shared.precision:
        return shared
    encoder = shared.with_inner_layer(False)
    encoder.precision = one_of("precision", precision, _PRECISIONS)
    return encoder


@functools.lru_cache(maxsize=1)
def _default_encoder(cache: str | None) -> SentenceEncoder:
    return SentenceEncoder(cache=cache)


def is_sentence_transformer(value: object) -> bool:
    # By name, since importing the class takes seconds.
    return any(base.__name__ == "SentenceTransformer" for base in type(value).__mro__)
