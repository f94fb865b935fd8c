"""A sentence-transformers model: loading it, telling it from another, and running it fast."""

import bisect
import functools
import itertools
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import warn
from phsic_kernels.devices import CPU, is_cpu, upload
from phsic_kernels.encoders.base import PROBE_TEXTS, Side, probe_values

# The most tokens in a batch, and the padding that costs as much as one more batch. On a CPU,
# activations should stay in its cache.
_SMALL_BATCHES, _LARGE_BATCHES = (768, 96), (32_768, 32_768)
_TASKS: dict[Side, str] = {"x": "query", "y": "document"}
_PROMPT_NAMES = {"x": ("query",), "y": ("document", "passage", "corpus")}
# The e5 models were trained with these, but their files do not record them.
_E5_NAME = re.compile(r"(^|[/\\-])e5-(small|base|large)(-v2|-unsupervised)?$")
_E5_PROMPTS = {"x": "query: ", "y": "passage: "}
_WORD = regex.compile(r"[^\W\p{Han}]{1,32}|\S")
_MOST_CHARACTERS_A_TOKEN = 64
_EMBEDDING = "sentence_embedding"
_TRIAL_TEXTS = ["A b, É", " c "]

_WHOLE, _SAMPLED = 4096, 64  # a glance reads all of a small tensor, and some of a large one
_HASHING_SHARE = 0.05  # of the time that passes
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")
# The names of settings that change no vector.
_IDLE = re.compile("training|_?name_or_path|transformers_version|gradient_checkpointing|.*_file")


class RunSettings(NamedTuple):
    """How a model is to be run on some texts."""

    side: Side
    prompt: str
    keep: str
    precision: str
    device: torch.device


class Tokens(NamedTuple):
    counts: list[int]
    columns: dict[str, list[list[int]]]  # the ids and their like, whole and with no padding


class _Route(NamedTuple):
    """The way that one side takes through a model."""

    method: str
    reader: str  # the name of the module that tokenises
    limit: int | None  # in tokens
    template_tokens: int  # which a chat template puts around a text
    probe: Tensor


class SentenceModel:
    """A model that nobody else runs, giving a text's embedding and the mean of its middle layer."""

    def __init__(self, model: Any, name: str | None, hashes: dict[str, str]) -> None:
        self.model, self.name = model, name
        self._running_lock = threading.RLock()  # running it adds hooks
        self._tokenizer_lock = threading.RLock()  # each call sets its truncation and padding
        self._copies: dict[tuple[str, torch.device], Any] = {}
        self._constants = functools.lru_cache(16)(self._constant_inputs)
        self.fingerprint = _fingerprint(model, hashes)
        self.routes = {side: self._route(side) for side in _TASKS}
        x, y = self.routes.values()
        is_routed = any(type(module).__name__ == "Router" for module in model)
        self.is_sided = is_routed or x[1:4] != y[1:4] or not torch.equal(x.probe, y.probe)
        plain = self._encoded(model, "encode") if self.is_sided and not is_routed else x.probe
        probes = {"probe": plain, "probe_x": x.probe, "probe_y": y.probe}
        self.identity: dict[str, Any] = {key: probe_values(probe) for key, probe in probes.items()}
        self.identity["digest"] = _digest(model, hashes)
        if model.backend != "torch" or len(hashes) < len(model.state_dict()):
            self.fingerprint += repr(self.identity)  # it has weights that we cannot read
        uncut = sys.maxsize if _middle_layer(model) is not None else None
        with _middle_appended(model):
            both = self._encoded(model, x.method, truncate_dim=uncut)
        self.inner_width: int = both.shape[1] - x.probe.shape[1]

    @functools.cached_property
    def spare(self) -> Any:
        """A copy that is never run, so that any thread can send it to a worker."""
        with self._running_lock:
            return private_copy(self.model)

    def width(self, side: Side) -> int:
        return self.routes[side].probe.shape[1] + self.inner_width

    def default_prompt(self, side: Side) -> str:
        prompts = self.model.prompts
        names = [name for name in _PROMPT_NAMES[side] if name in prompts]
        for name in names or [self.model.default_prompt_name]:
            if prompts.get(name):
                return str(prompts[name])
        return _E5_PROMPTS[side] if _E5_NAME.search(self.name or "") else ""

    def tokens(self, texts: list[str], side: Side, prompt: str) -> Tokens:
        """What `embed` needs of these texts. Another thread may prepare it meanwhile."""
        route = self.routes[side]
        if route.limit is None:
            return Tokens([len(text) // 4 + 1 for text in texts], {})
        tokenizer = self.model.get_submodule(route.reader).tokenizer
        with self._tokenizer_lock:
            found = tokenizer([prompt + text for text in texts], truncation=False, verbose=False)
        counts = [max(len(ids), 1) + route.template_tokens for ids in found["input_ids"]]
        return Tokens(counts, dict(found))

    def embed(self, texts: list[str], tokens: Tokens, run: RunSettings) -> NDArray[np.float32]:
        """A row for each text: its embedding, and one more number that says if it was cut short."""
        side, prompt, keep, precision, device = run
        route, width, counts = self.routes[side], self.width(side), np.array(tokens.counts)
        limit = route.limit or counts.max()
        is_cut, order = counts > limit, np.argsort(-counts, kind="stable")
        sizes = _SMALL_BATCHES if route.limit and is_cpu(device) else _LARGE_BATCHES
        lengths, batches, start, cut_count = counts[order].clip(max=limit), [], 0, is_cut.sum()
        with self._running_lock, ExitStack() as stack:
            model, constants = self._copy_in(precision, device), self._constants(side, prompt)
            stack.enter_context(_middle_appended(model))
            if keep == "end" and route.limit and (prompt or route.template_tokens):
                pairs = zip(texts, is_cut, strict=True)
                texts = [self._ending(t, side, prompt, limit) if cut else t for t, cut in pairs]
            elif keep == "end" and route.limit:
                tokenizer = model.get_submodule(route.reader).tokenizer
                stack.callback(setattr, tokenizer, "truncation_side", tokenizer.truncation_side)
                tokenizer.truncation_side = "left"
            while start < len(order):
                rows = order[start : start + _batch_size(lengths[start:], *sizes)].tolist()
                if constants is not None and start >= cut_count:
                    inputs = self._padded(tokens, rows, device) | constants
                    with torch.inference_mode(), _default_device(device):
                        batches.append(model(inputs, task=_TASKS[side])[_EMBEDDING][:, :width])
                else:  # only the library knows how it cuts a text short
                    rows = rows if constants is None else rows[: cut_count - start]
                    batch = route.method, [texts[row] for row in rows], prompt
                    batches.append(self._encoded(model, *batch, truncate_dim=width))
                start += len(rows)
        # Read back on this thread, since only its stream waits for the batches.
        vectors = torch.cat([batch.float() for batch in batches]).numpy(force=True)
        return np.column_stack([vectors[np.argsort(order)], is_cut]).astype("<f4", copy=False)

    def _encoded(
        self, model: Any, method: str, texts: list[str] = PROBE_TEXTS, prompt: str = "", **more: Any
    ) -> Tensor:
        """One batch, by the library's own method."""
        options = {"batch_size": len(texts), "convert_to_tensor": True, "show_progress_bar": False}
        with self._tokenizer_lock, _default_device(model.device):
            rows: Tensor = getattr(model, method)(texts, prompt=prompt, **options, **more)
        return rows.float()

    def _padded(self, tokens: Tokens, rows: list[int], device: torch.device) -> dict[str, Any]:
        """What the library's `preprocess` would make of these rows' texts, were it to tokenise."""
        counts = np.array([len(tokens.columns["input_ids"][row]) for row in rows])
        is_token = np.arange(counts.max()) < counts[:, None]
        table = np.zeros((len(tokens.columns), *is_token.shape), np.int64)
        for plane, (name, column) in zip(table, tokens.columns.items(), strict=True):
            plane[:] = self.model.tokenizer.pad_token_id if name == "input_ids" else 0
            plane[is_token] = list(itertools.chain.from_iterable(column[row] for row in rows))
        return dict(zip(tokens.columns, upload(torch.from_numpy(table), device), strict=True))

    def _constant_inputs(self, side: Side, prompt: str) -> dict[str, Any] | None:
        """What `preprocess` adds to every batch. None if `_padded` cannot stand in for it."""
        route, first = self.routes[side], self.model[0]
        if (
            not route.limit
            or route.template_tokens
            or route.method == "encode"
            or not (_is_stock(self.model) and _is_stock(first))
            or type(first).__name__ != "Transformer"
            or first.processing_kwargs
            or getattr(first, "query_expansion", None)
            or first.tokenizer.pad_token_id is None
        ):
            return None
        with self._tokenizer_lock, _default_device(CPU):
            theirs = dict(self.model.preprocess(_TRIAL_TEXTS, prompt=prompt, task=_TASKS[side]))
        ours = self._padded(self.tokens(_TRIAL_TEXTS, side, prompt), [0, 1], CPU)
        is_same = all(np.array_equal(theirs.pop(name, None), ours[name]) for name in ours)
        return theirs if is_same and theirs.keys() <= {"modality", "prompt_length"} else None

    def _copy_in(self, precision: str, device: torch.device) -> Any:
        if (precision, device) not in self._copies:
            model, dtype = self.model, getattr(torch, precision)
            must_cast = any(p.dtype != dtype for p in model.parameters() if p.is_floating_point())
            if must_cast or model.device != device:
                model = private_copy(model).to(device, dtype if must_cast else None)
            self._copies[precision, device] = model
        return self._copies[precision, device]

    def _ending(self, text: str, side: Side, prompt: str, limit: int) -> str:
        """As many of the last words as fit behind the prompt, which the tokeniser would cut off."""
        text = text.rstrip()[-limit * _MOST_CHARACTERS_A_TOKEN :]
        starts = [word.start() for word in _WORD.finditer(text)]

        def fits(start: int) -> bool:
            return self.tokens([text[start:]], side, prompt).counts[0] <= limit

        return text[starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)] :]

    def _route(self, side: Side) -> _Route:
        """Found by watching which module runs first, since a Router has rules of its own."""
        task, ran = _TASKS[side], []
        method = f"encode_{task}"
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if name and hasattr(module, "preprocess") and not hasattr(module, "sub_modules"):
                    hook = module.register_forward_pre_hook(lambda *_, at=name: ran.append(at))
                    stack.enter_context(hook)
            try:
                probe = self._encoded(self.model, method)
            except ValueError as error:
                if "No route found" not in str(error):
                    raise
                method, probe = "encode", self._encoded(self.model, "encode")
                warn(
                    f"the sentence model has no route for the task {task!r}, so {side} takes its "
                    "default route: give its Router route_mappings to choose another"
                )
        name = ran[0] if ran else ""
        reader = self.model.get_submodule(name)
        if not callable(getattr(reader, "tokenizer", None)):
            return _Route(method, name, None, 0, probe)
        limit = (
            getattr(reader, "processing_kwargs", {}).get("text", {}).get("max_length")
            or (method != "encode" and getattr(reader, f"{task}_length", None))
            or getattr(reader, "max_seq_length", None)
        )
        template_tokens = 0
        if "message" in getattr(reader, "modality_config", ()):
            whole = reader.preprocess(["a"], task=task)["input_ids"].shape[-1]
            template_tokens = whole - len(reader.tokenizer("a")["input_ids"])
        return _Route(method, name, limit, template_tokens, probe)


def _default_device(device: torch.device) -> Any:
    """Replaces a default device that the caller has set, since the library does not expect one."""
    return nullcontext() if is_cpu(torch.get_default_device()) else device


def _is_stock(part: Any) -> bool:
    is_patched = any(name.startswith(("encode", "preprocess")) for name in vars(part))
    return type(part).__module__.startswith("sentence_transformers.") and not is_patched


def _batch_size(lengths: NDArray[np.int64], budget: int, spare: int) -> int:
    """How many of these texts, which come longest first, to run together."""
    lengths = lengths[: max(1, budget // lengths[0])]
    saved_by_a_cut = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    return int(saved_by_a_cut.argmax()) if saved_by_a_cut.max() > spare else len(lengths)


@contextmanager
def _middle_appended(model: Any) -> Iterator[None]:
    """Meanwhile an embedding ends in the mean of the middle block's vectors for its tokens."""
    block, states = _middle_layer(model), []

    def keep_states(block: Any, inputs: Any, output: Any) -> None:
        states.append(output if isinstance(output, Tensor) else output[0])

    def append_mean(whole: Any, inputs: Any, output: Any) -> dict[str, Tensor]:
        parts, mask = [output[_EMBEDDING][:, : model.truncate_dim]], inputs[0].get("attention_mask")
        if states and mask is not None:
            tokens = states[0][:, : mask.shape[1]]  # some models pad on, to fill a window
            if tokens.shape == (*mask.shape, getattr(model[0].auto_model.config, "hidden_size", 0)):
                parts.append(normalize((tokens.float() * mask[..., None]).sum(dim=1), dim=1))
        states.clear()
        return {_EMBEDDING: torch.cat(parts, dim=1)}

    with ExitStack() as hooks:
        if block is not None:
            hooks.enter_context(block.register_forward_hook(keep_states))
            hooks.enter_context(model.register_forward_hook(append_mean))
        yield


def _middle_layer(model: Any) -> Any:
    """The transformer's middle block, or None where the model has no such stack."""
    transformer = getattr(model[0], "auto_model", None)
    config = getattr(transformer, "config", None)
    depth = getattr(config, "num_hidden_layers", 0)
    is_unpadded = "flash" in str(getattr(config, "_attn_implementation", ""))
    if not isinstance(transformer, torch.nn.Module) or depth < 2 or is_unpadded:
        return None
    lists = (m for m in transformer.modules() if isinstance(m, torch.nn.ModuleList))
    return next((blocks[depth // 2 - 1] for blocks in lists if len(blocks) == depth), None)


def load_model(name: str, revision: str | None = None) -> tuple[Any, str | None]:
    """A model from a folder, the hub's cache or else the hub, and its revision on the hub."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise OSError(f"the sentence model's folder {name} does not exist")
    try:
        with _default_device(CPU), torch.random.fork_rng(devices=[]):
            return (_from_disk(name), None) if Path(name).is_dir() else _from_hub(name, revision)
    except Exception as error:  # the hub, its HTTP client and the loaders share no error class
        reason = str(error).strip().partition("\n")[0]
        remedy = "Check the name and the network, or use the hashed encoder: it needs no download"
        if "trust_remote_code" in str(error):
            remedy = (
                "Its own code is not run unless you trust it: in place of the name, pass "
                "SentenceTransformer(name, trust_remote_code=True), also to load(..., encoder=)"
            )
        raise OSError(f"cannot load the sentence model {name!r} ({reason}). {remedy}") from error


def _from_hub(name: str, revision: str | None) -> tuple[Any, str | None]:
    from huggingface_hub import file_exists, try_to_load_from_cache
    from sentence_transformers import SentenceTransformer, util

    is_whole = "/" in name or name.lower() in util.ORIGINAL_TRANSFORMER_MODELS
    name, model = name if is_whole else f"sentence-transformers/{name}", None
    folder = os.environ.get("SENTENCE_TRANSFORMERS_HOME")
    cached = functools.partial(try_to_load_from_cache, name, cache_dir=folder, revision=revision)
    # `AutoModel` caches the weights alone, and the loader would then guess at their pooling.
    if cached("modules.json"):
        with suppress(OSError, ValueError, TypeError):
            model = _from_disk(name, revision)
    if model is None:
        file_exists(name, "modules.json")  # with no network, the loader would retry for minutes
        model = SentenceTransformer(name, device="cpu", revision=revision)
    paths = cached("modules.json"), cached("config.json")
    return model, next((Path(path).parent.name for path in paths if isinstance(path, str)), None)


def _from_disk(name: str, revision: str | None = None) -> Any:
    from sentence_transformers import SentenceTransformer

    with without_progress_bars():
        return SentenceTransformer(name, device="cpu", revision=revision, local_files_only=True)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers would draw one for every model that it loads."""
    from transformers.utils import logging

    with ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def private_copy(model: Any) -> Any:
    """A model with its own modules and tokenisers, over the same memory of weights.

    It can be run, hooked, converted and moved without the original noticing.
    """
    copies: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weights in model.parameters():
        is_plain = type(weights) is torch.nn.Parameter
        copies[id(weights)] = torch.nn.Parameter(weights.detach(), False) if is_plain else weights
    card = model.model_card_data  # it may hold a trainer, with its data
    copies[id(card)] = type(card)()
    if model.backend != "torch":  # a session of another runtime cannot be copied
        copies |= {id(m.model): m.model for m in model.modules() if hasattr(m, "auto_model")}
    return deepcopy(model, copies)


def weight_hashes(model: Any) -> dict[str, str]:
    return {
        name: xxhash.xxh3_128_hexdigest(weights.cpu().float().contiguous().view(-1).numpy().data)
        for name, weights in _weights(model).items()
    }


def _weights(model: Any) -> dict[str, Tensor]:
    state = model.state_dict()
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and not v.is_quantized}


def _digest(model: Any, hashes: dict[str, str]) -> str:
    """Of the weights and vocabulary, whatever a library's version calls them. Files hold it."""
    # A pooler is seldom used, and is made up at each load where a checkpoint has none.
    names = hashes.keys() & dict(model.named_parameters())
    parts = sorted(hashes[name] for name in names if ".pooler." not in name)
    tokenizer = getattr(model[0], "tokenizer", None)
    limit = model.max_seq_length if callable(tokenizer) else None
    return xxhash.xxh3_128_hexdigest("\n".join([*parts, *_words(tokenizer), str(limit)]).encode())


def _words(tokenizer: Any) -> list[str]:
    words = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else []
    return sorted(words, key=words.__getitem__) if isinstance(words, dict) else list(words)


def _fingerprint(model: Any, hashes: dict[str, str]) -> str:
    """Of all that decides the vectors, for the cache. It may differ between library versions."""
    settings = _settings(model)
    has_pooler = "pooler_output" in settings
    parts: list[Any] = [item for item in hashes.items() if has_pooler or ".pooler." not in item[0]]
    for module in model.modules():
        config = module.auto_model.config.to_dict() if hasattr(module, "auto_model") else {}
        parts += sorted(item for item in config.items() if not _IDLE.fullmatch(item[0]))
    for tokenizer, backend in _tokenizers(model):
        rules = getattr(backend, "model", None)
        parts += [_words(tokenizer), rules and rules.__getstate__()]
    return xxhash.xxh3_128_hexdigest(repr([settings, parts]).encode())


def _settings(model: Any) -> str:
    """Those of every module and tokeniser, however deep it lies."""
    parts: list[Any] = []
    for module in model.modules():
        config = hasattr(type(module), "get_config_dict") and module.get_config_dict()
        parts += [type(module).__name__, _plain_attributes(module), config]
    for tokenizer, backend in _tokenizers(model):
        parts.append(_plain_attributes(tokenizer))
        if hasattr(backend, "normalizer"):
            steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor
            parts += [step and step.__getstate__() for step in steps]
            # A wrapper sets its backend's truncation anew for each call.
            truncation = backend is tokenizer and backend.truncation
            parts += [len(backend.get_added_tokens_decoder()), truncation]
    return repr(parts)


def _plain_attributes(holder: Any) -> list[tuple[str, Any]]:
    return sorted(
        (name, value)
        for name, value in getattr(holder, "__dict__", {}).copy().items()
        if name in _ADAPTER_SWITCHES
        or (name[0] != "_" and type(value) in (bool, int, float, str) and not _IDLE.fullmatch(name))
    )


def _tokenizers(model: Any) -> list[tuple[Any, Any]]:
    """Each one once, with its backend."""
    readers = (module for module in model.modules() if hasattr(type(module), "preprocess"))
    found = {id(one): one for m in readers if (one := getattr(m, "tokenizer", None)) is not None}
    return [(one, getattr(one, "backend_tokenizer", one)) for one in found.values()]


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
    seen = [_settings(model), dict(model.prompts), *(id(one) for one, _ in _tokenizers(model))]
    samples: dict[torch.device, list[Tensor]] = {}
    for weights in _weights(model).values():
        seen += [weights.data_ptr(), weights.is_inference() or weights._version]
        step = 1 if weights.numel() <= _WHOLE else weights.numel() // _SAMPLED + 1
        samples.setdefault(weights.device, []).append(weights.reshape(-1)[::step])
    return seen + [torch.cat(parts).float().cpu().numpy().tobytes() for parts in samples.values()]
