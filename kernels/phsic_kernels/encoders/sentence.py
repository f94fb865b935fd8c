"""Sentence embeddings from any sentence-transformers model, each made once and then kept."""

import functools
import json
import os
import re
import sqlite3
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import one_of, warn
from phsic_kernels.devices import in_plain_mode, is_cpu, upload
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed, is_blank, probes_agree
from phsic_kernels.encoders.sentence_model import (
    RunSettings,
    SentenceModel,
    Watch,
    load_model,
    private_copy,
    weight_hashes,
)
from phsic_kernels.subclasses import Given, pickled_on_base

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_PRECISIONS = ("float32", "auto", "bfloat16", "float16")
_PROBES = {"probe", "probe_x", "probe_y"}
_CHUNK_TEXTS = 4096
_KEYS_PER_QUERY = 500
_MEMORY_BYTES, _TEMPORARY_BYTES = 2**28, 2**33

_loading_lock = threading.RLock()  # the library changes global settings while it loads a model


class EmbeddingCache:
    """Rows of bytes by key, in an SQLite file that processes can share.

    With no folder they stay in memory, and only what outgrows that goes to a temporary file.
    Each row of a file carries a checksum, so damage reads as a miss.
    """

    def __init__(self, folder: Path | None) -> None:
        self._path = None if folder is None else folder / "embeddings.sqlite"
        self._connection: sqlite3.Connection | None = None
        self._held: dict[bytes, bytes] = {}
        self._held_bytes = self._written = 0
        self._lock = threading.Lock()

    def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        with self._lock:
            found = {key: self._held[key] for key in keys if key in self._held}
            others = [k for k in keys if k not in found] if self._path or self._written else []
            for start in range(0, len(others), _KEYS_PER_QUERY):
                part = others[start : start + _KEYS_PER_QUERY]
                query = f"SELECT * FROM embeddings WHERE key IN ({','.join('?' * len(part))})"
                for key, checksum, value in self._run(query, [part]):
                    if isinstance(value, bytes) and checksum == _checksum(key, value):
                        found[key] = value
        return found

    def put(self, values: dict[bytes, bytes]) -> None:
        with self._lock:
            self._held |= values
            self._held_bytes += sum(map(len, values.values()))
            if not self._path and self._held_bytes <= _MEMORY_BYTES:
                return
            self._written += self._held_bytes
            if not self._path and self._written > _TEMPORARY_BYTES:
                warn(
                    "8 GB of embeddings were held in a temporary file, which now starts afresh, so "
                    "some texts may be encoded again: name a cache folder to keep them all"
                )
                self._connection, self._written = None, self._held_bytes
            rows = [(key, _checksum(key, value), value) for key, value in self._held.items()]
            self._run("REPLACE INTO embeddings VALUES (?, ?, ?)", rows)
            self._held, self._held_bytes = {}, 0

    def _run(self, statement: str, parameters: list[Any]) -> list[Any]:
        """A cache only saves time, so a fault in it never stops the work."""
        try:
            self._connection = self._connection or self._connect()
            with self._connection as database:
                return [row for each in parameters for row in database.execute(statement, each)]
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            where = self._path or "in the temporary folder"
            warn(f"going on without the cache {where} ({error}): if it is damaged, delete it")
            self._path = self._connection = None
            return []

    def _connect(self) -> sqlite3.Connection:
        if self._path:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(OSError):  # a text can be told from its embedding, so they are private
                self._path.touch(0o600)
                self._path.chmod(0o600)
        connection = sqlite3.connect(self._path or "", timeout=120, check_same_thread=False)
        connection.text_factory = bytes
        columns = "key BLOB PRIMARY KEY, checksum BLOB, value BLOB"
        connection.execute(f"CREATE TABLE IF NOT EXISTS embeddings ({columns})")
        return connection


def _checksum(key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(key))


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
    identity: dict[str, Any] | None = None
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
            names. With none, they are kept as long as the encoder is.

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
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        self.keep = one_of("keep", keep, ("start", "end"))
        self.precision = one_of("precision", precision, _PRECISIONS)
        self.inner_layer = bool(inner_layer)
        self.name, self.cache = model_name(model), cache_folder(cache)
        if not all(prompt is None or isinstance(prompt, str) for prompt in (prompt_x, prompt_y)):
            raise TypeError(f"prompts must be text, got {prompt_x!r} and {prompt_y!r}")
        prompts = {"x": prompt_x, "y": prompt_y}
        self._shared = _Shared(EmbeddingCache(self.cache), prompts, prompts)
        if is_sentence_transformer(model):
            self._shared.given_model = model
            self._shared.revision = commit_hash(model.model_card_data.base_model_revision)

    def __repr__(self) -> str:
        return f"SentenceEncoder({self.name!r}{', inner_layer=True' if self.inner_layer else ''})"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Give the constructor's arguments, as scikit-learn asks for them.

        Args:
            deep: Ignored, since none of them has settings of its own.
        """
        given, prompts = self._shared.given_model, self._shared.asked_prompts
        params = {name: vars(self)[name] for name in ("keep", "precision", "inner_layer", "cache")}
        model = self.name if given is None else given
        return {"model": model, "prompt_x": prompts["x"], "prompt_y": prompts["y"], **params}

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
        if shared.loaded and shared.watch is None:
            return shared.loaded
        with _loading_lock:
            if shared.loaded and (shared.watch is None or shared.watch.is_unchanged()):
                return shared.loaded
            watch, model, revision = None, None, shared.revision
            if shared.given_model is not None:
                watch, model = Watch(shared.given_model), private_copy(shared.given_model)
            elif revision:
                with suppress(OSError):  # if it is gone, the latest may prove to be the same
                    model, _ = load_model(self.name or "", revision)
            if model is None:
                model, revision = load_model(self.name or "")
            hashes = watch.hashes if watch else weight_hashes(model)
            loaded = SentenceModel(model, self.name, hashes)
            if shared.identity and not _same_identity(shared.identity, loaded.identity):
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
            shared.watch, shared.revision, shared.loaded = watch, revision, loaded
            return loaded

    @in_plain_mode
    def encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        shared, model = self._shared, self.load_model()
        runs_on = device if shared.given_model is None else model.model.device
        precision = _fastest_type(runs_on) if self.precision == "auto" else self.precision
        run = RunSettings(side, shared.prompts[side] or "", self.keep, precision, runs_on)
        # A lone surrogate has no UTF-8 form, and tokenizers refuse it.
        spelt = [text.encode(errors="replace") for text in composed(texts)]
        prefix = _key_prefix(model, run)
        keys = [xxhash.xxh3_128_digest(prefix + text) for text in spelt]
        wanted = {k: s for k, s, text in zip(keys, spelt, texts, strict=True) if not is_blank(text)}
        rows = shared.cache.get(list(wanted))
        if missing := sorted((k for k in wanted if k not in rows), key=lambda k: len(wanted[k])):
            rows |= self._new_rows(model, run, missing, [wanted[k].decode() for k in missing])
        zeros = bytes(4 * (model.width(side) + 1))
        joined = bytearray().join([rows.get(key, zeros) for key in keys])
        table = np.frombuffer(joined, "<f4").reshape(len(keys), model.width(side) + 1)
        vectors = upload(torch.from_numpy(table[:, :-1].copy()), device)
        return Encoded(vectors, vectors.abs().amax(dim=1) > 0, int(table[:, -1].sum()))

    def _new_rows(
        self, model: SentenceModel, run: RunSettings, keys: list[bytes], texts: list[str]
    ) -> dict[bytes, bytes]:
        """Embed and cache the texts a chunk at a time, while a second thread tokenises the next."""
        rows: dict[bytes, bytes] = {}
        tokenise = functools.partial(model.tokens, side=run.side, prompt=run.prompt)
        chunks = [texts[at : at + _CHUNK_TEXTS] for at in range(0, len(texts), _CHUNK_TEXTS)]
        tokens, unused_keys = tokenise(chunks[0]), iter(keys)
        with ThreadPoolExecutor(1) as helper:  # its thread starts only if there is a second chunk
            for chunk, following in zip(chunks, [*chunks[1:], []], strict=True):
                ahead = helper.submit(tokenise, following) if following else None
                table = model.embed(chunk, tokens, run)
                if self.precision == "auto" and not np.isfinite(table).all():
                    table = model.embed(chunk, tokens, run._replace(precision="float32"))
                if not np.isfinite(table).all():
                    raise ValueError(f"{self!r} gave NaN embeddings: try precision 'float32'")
                new = {next(unused_keys): row.tobytes() for row in table}
                # Another thread may have taken a training step meanwhile.
                if self._shared.watch is None or self._shared.watch.is_untouched():
                    self._shared.cache.put(new)
                rows |= new
                tokens = ahead.result() if ahead else tokens
        return rows

    def to_state(self) -> dict[str, Any]:
        shared = self._shared
        with _loading_lock:
            prompts = {f"prompt_{side}": prompt for side, prompt in shared.prompts.items()}
            model = {"name": self.name, "revision": shared.revision, "identity": shared.identity}
        options = {"keep": self.keep, "precision": self.precision, "inner_layer": self.inner_layer}
        return {"kind": self._kind, **model, **prompts, **options}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        """A given model stands in for the saved name. Any other encoder is for another term."""
        model, cache = given.encoder, given.cache
        if isinstance(model, SentenceEncoder):
            cache = cache or model.cache
            model = model.name if model._shared.given_model is None else model._shared.given_model
        names = ("prompt_x", "prompt_y", "keep", "precision", "inner_layer")
        settings = {name: state[name] for name in names}
        encoder = cls(saved_model(state["name"], model), cache=cache, **settings)
        if encoder.name == state["name"]:
            encoder._shared.revision = commit_hash(state.get("revision"))
        if saved := state["identity"]:
            encoder._shared.identity, encoder._shared.is_pinned = _saved_identity(saved), True
        return encoder

    def same_as(self, other: Encoder) -> bool:
        if type(other) is not type(self):
            return False
        mine, theirs = self.to_state(), other.to_state()
        if mine["identity"] and theirs.get("identity"):
            if not _same_identity(mine["identity"], theirs["identity"]):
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
        given = None if self._shared.given_model is None else self.load_model()
        state = json.dumps(self.to_state() | {"inner_layer": False})
        parcel = _Parcel(state, self.cache, given and given.fingerprint, given and given.spare)
        return _received, (parcel, self.inner_layer)


def model_name(model: Any) -> str | None:
    """A model's name on the hub, or its folder's whole path. An object may have neither."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
    elif is_sentence_transformer(model):
        name = getattr(getattr(model[0], "tokenizer", None), "name_or_path", "")
    else:
        kind = type(model).__name__
        raise TypeError(f"model must be a name, a folder or a SentenceTransformer, got {kind}")
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name or None


def saved_model(name: str | None, given: Any) -> Any:
    """What `load` was given, if that is a model, or else the saved name."""
    if isinstance(given, str | os.PathLike) or is_sentence_transformer(given):
        return given
    if name is None:
        raise ValueError(
            "its sentence model was an object with no name: pass that object as "
            "load(..., encoder=), or save it to a folder and fit with that"
        )
    return name


def cache_folder(cache: str | os.PathLike[str] | None) -> Path | None:
    folder = cache or os.environ.get("PHSIC_CACHE")
    return Path(folder).expanduser().absolute() if folder else None


def _key_prefix(model: SentenceModel, run: RunSettings) -> bytes:
    """Of all that decides a row of the cache, beside its text."""
    side, prompt, keep, precision, _ = run
    settings = (model.fingerprint, keep, precision, prompt, side if model.is_sided else "")
    return xxhash.xxh3_128_digest(repr(settings).encode())


def _fastest_type(device: torch.device) -> str:
    """A half type only where the hardware has instructions for it."""
    if not is_cpu(device):
        is_fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
        return "float16" if is_fast else "float32"
    onednn: Any = torch.backends.mkldnn
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return "bfloat16" if has_bfloat16 and onednn.is_available() and onednn.enabled else "float32"


def _same_identity(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Older files have no probe for each side, and are held to what they do have."""
    agree = (probes_agree(first[name], second[name]) for name in first.keys() & second & _PROBES)
    return first["digest"] == second["digest"] and all(agree)


def _saved_identity(saved: dict[str, Any]) -> dict[str, Any]:
    identity: dict[str, Any] = {"digest": str(saved["digest"])}
    for name in {"probe"} | saved.keys() & _PROBES:
        size, length, *values = map(float, saved[name])
        identity[name] = [size, length, *values]
    return identity


def commit_hash(value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch("[0-9a-f]{40}", value) else None


@dataclass(frozen=True)
class _Parcel:
    """An encoder on its way to a worker, which builds it only if it has not seen its like."""

    state: str
    cache: Path | None
    fingerprint: Any
    given_model: Any = field(compare=False)


def _received(parcel: _Parcel, inner_layer: bool) -> SentenceEncoder:
    with _loading_lock:
        return _worker_encoder(parcel).with_inner_layer(inner_layer)


@functools.lru_cache(maxsize=4)
def _worker_encoder(parcel: _Parcel) -> SentenceEncoder:
    given = Given(parcel.given_model, cache=parcel.cache)
    return SentenceEncoder._from_state(json.loads(parcel.state), given)


def default_encoder(precision: str = "float32", texts: Sequence[str] = ()) -> SentenceEncoder:
    """The English model, or a multilingual one if that cannot read a tenth of these `texts`.

    Default models share one set of weights, and one of embeddings for each type they run in.
    """
    is_foreign = 10 * sum(map(_is_beyond_english_letters, texts)) > len(texts)
    name = MULTILINGUAL_MODEL if is_foreign else DEFAULT_MODEL
    shared = _default_encoder(name, os.environ.get("PHSIC_CACHE"))
    encoder = shared if precision == shared.precision else shared.with_inner_layer(False)
    encoder.precision = one_of("precision", precision, _PRECISIONS)
    return encoder


def _is_beyond_english_letters(text: str) -> bool:
    """The English model drops accents, and spells out or does not know other scripts."""
    letters = [] if text.isascii() else [c.isascii() for c in text[:200] if c.isalpha()]
    return 5 * letters.count(False) > len(letters)


@functools.lru_cache(maxsize=2)
def _default_encoder(name: str, cache: str | None) -> SentenceEncoder:
    return SentenceEncoder(name, cache=cache)


def is_sentence_transformer(value: object) -> bool:
    # By name, since importing the class takes seconds.
    return any(base.__name__ == "SentenceTransformer" for base in type(value).__mro__)
