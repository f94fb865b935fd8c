"""Telling one sentence model from another: in saved files, in the cache, and as it is trained."""

import re
import time
from typing import Any

import torch
import xxhash
from torch import Tensor

from phsic_kernels.encoders.base import probes_agree

Identity = dict[str, Any]

_WHOLE, _SAMPLED = 4096, 64  # a glance reads all of a small tensor, and some of a large one
_HASHING_SHARE = 0.05  # of the time that passes
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")
_IDLE = {
    "training",
    "name_or_path",
    "_name_or_path",
    "transformers_version",
    "gradient_checkpointing",
}


def weight_hashes(model: Any) -> dict[str, str]:
    return {
        name: xxhash.xxh3_128_hexdigest(weights.cpu().float().contiguous().view(-1).numpy().data)
        for name, weights in _weights(model).items()
    }


def _weights(model: Any) -> dict[str, Tensor]:
    state = model.state_dict()
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and not v.is_quantized}


def digest(model: Any, hashes: dict[str, str]) -> str:
    """Of the weights and vocabulary, whatever a library's version calls them. Files hold it."""
    # A pooler is seldom used, and is made up at each load where a checkpoint has none.
    parts = sorted(hashes[name] for name, _ in model.named_parameters() if _is_kept(name, hashes))
    tokenizer = getattr(model[0], "tokenizer", None)
    limit = model.max_seq_length if callable(tokenizer) else None
    return xxhash.xxh3_128_hexdigest("\n".join([*parts, *_words(tokenizer), str(limit)]).encode())


def _is_kept(name: str, hashes: dict[str, str]) -> bool:
    return ".pooler." not in name and name in hashes


def _words(tokenizer: Any) -> list[str]:
    words = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else []
    return sorted(words, key=words.__getitem__) if isinstance(words, dict) else list(words)


def same_identity(first: Identity, second: Identity) -> bool:
    """Older files have no probe for each side, and are held to what they do have."""
    names = first.keys() & second.keys() & {"probe", "probe_x", "probe_y"}
    return first["digest"] == second["digest"] and all(
        probes_agree(first[name], second[name]) for name in names
    )


def saved_identity(saved: dict[str, Any]) -> Identity:
    identity: Identity = {"digest": str(saved["digest"])}
    for name in {"probe"} | saved.keys() & {"probe_x", "probe_y"}:
        size, length, *values = map(float, saved[name])
        identity[name] = [size, length, *values]
    return identity


def commit_hash(value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch("[0-9a-f]{40}", value) else None


def fingerprint(model: Any, hashes: dict[str, str]) -> str:
    """Of all that decides the vectors, for the cache. It may differ between library versions."""
    modules = list(model.modules())
    settings = _settings(modules)
    has_pooler = "pooler_output" in settings
    parts: list[Any] = [settings]
    parts += [item for item in hashes.items() if has_pooler or ".pooler." not in item[0]]
    for module in modules:
        if hasattr(module, "auto_model"):
            config = module.auto_model.config.to_dict()
            parts.append(sorted(item for item in config.items() if item[0] not in _IDLE))
    for tokenizer in _tokenizers(modules):
        rules = getattr(_backend(tokenizer), "model", None)
        parts += [_words(tokenizer), rules and rules.__getstate__()]
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def is_opaque(model: Any) -> bool:
    """Whether it has weights that we cannot read, being quantised or in another runtime."""
    return model.backend != "torch" or len(_weights(model)) < len(model.state_dict())


def _settings(modules: list[Any]) -> str:
    """Those of every module and tokeniser, however deep it lies."""
    parts: list[Any] = []
    for module in modules:
        parts += [type(module).__name__, _plain_attributes(module)]
        if hasattr(type(module), "get_config_dict"):
            parts.append(module.get_config_dict())
    for tokenizer in _tokenizers(modules):
        backend = _backend(tokenizer)
        parts.append(_plain_attributes(tokenizer))
        if hasattr(backend, "normalizer"):
            steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor
            parts += [step and step.__getstate__() for step in steps]
            # A wrapper sets its backend's truncation anew for each call.
            parts += [
                len(backend.get_added_tokens_decoder()),
                backend is tokenizer and backend.truncation,
            ]
    return repr(parts)


def _plain_attributes(holder: Any) -> list[tuple[str, Any]]:
    return sorted(
        (name, value)
        for name, value in getattr(holder, "__dict__", {}).copy().items()
        if name in _ADAPTER_SWITCHES
        or (name[0] != "_" and type(value) in (bool, int, float, str) and name not in _IDLE)
        if not name.endswith("_file")
    )


def _tokenizers(modules: list[Any]) -> list[Any]:
    readers = (module for module in modules if hasattr(type(module), "preprocess"))
    found = (getattr(module, "tokenizer", None) for module in readers)
    return list({id(one): one for one in found if one is not None}.values())


def _backend(tokenizer: Any) -> Any:
    return getattr(tokenizer, "backend_tokenizer", tokenizer)


class Watch:
    """Notices when the user trains or alters their model, at little cost for each call."""

    def __init__(self, model: Any) -> None:
        self._model, self._seen = model, _glance(model)
        self.hashes = self._hash()

    def is_untouched(self) -> bool:
        return _glance(self._model) == self._seen

    def is_unchanged(self) -> bool:
        """Also finds a write to a few rows through `.data`, which torch does not record."""
        is_due = time.monotonic() >= self._due
        return self.is_untouched() and not (is_due and self._hash() != self.hashes)

    def _hash(self) -> dict[str, str]:
        start = time.monotonic()
        hashes = weight_hashes(self._model)
        self._due = start + (time.monotonic() - start) / _HASHING_SHARE
        return hashes


def _glance(model: Any) -> list[Any]:
    modules = list(model.modules())
    seen: list[Any] = [_settings(modules), dict(model.prompts), *map(id, _tokenizers(modules))]
    samples: dict[torch.device, list[Tensor]] = {}
    for weights in _weights(model).values():
        seen += [weights.data_ptr(), weights.is_inference() or weights._version]
        step = 1 if weights.numel() <= _WHOLE else weights.numel() // _SAMPLED + 1
        samples.setdefault(weights.device, []).append(weights.reshape(-1)[::step])
    return seen + [torch.cat(parts).float().cpu().numpy().tobytes() for parts in samples.values()]
