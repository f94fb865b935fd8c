"""Running a sentence-transformers model in batches of even token count."""

import bisect
import functools
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import warn
from phsic_kernels.devices import is_cpu, upload
from phsic_kernels.encoders.base import PROBE_TEXTS, Side, probe_values
from phsic_kernels.encoders.sentence_identity import digest, fingerprint, is_opaque
from phsic_kernels.encoders.sentence_loading import private_copy
from phsic_kernels.encoders.sentence_tokens import Padder, Tokens, tokenised, tokenizer_lock

# The most in a batch, and the padding that costs as much as one more batch. On a CPU, activations
# should stay in its cache.
_BATCH_TOKENS = {"cpu": (768, 96), "cuda": (32_768, 32_768)}
_TASKS: dict[Side, str] = {"x": "query", "y": "document"}
_PROMPT_NAMES = {"x": ("query",), "y": ("document", "passage", "corpus")}
# The e5 models were trained with these, but their files do not record them.
_E5_NAME = re.compile(r"(^|[/\\-])e5-(small|base|large)(-v2|-unsupervised)?$")
_E5_PROMPTS = {"x": "query: ", "y": "passage: "}
_WORD = regex.compile(r"[^\W\p{Han}]{1,32}|\S")
_MOST_CHARACTERS_A_TOKEN = 64
_EMBEDDING = "sentence_embedding"


class _Route(NamedTuple):
    """How a model reads one side."""

    method: str
    reader: str  # the name of the module that tokenises
    limit: int | None  # in tokens
    template_tokens: int  # which a chat template puts around a text
    probe: Tensor


class SentenceModel:
    """A model that nobody else runs, giving a text's embedding and the mean of its middle layer."""

    def __init__(self, model: Any, name: str | None, hashes: dict[str, str]) -> None:
        self.model, self.name = model, name
        self.fingerprint = fingerprint(model, hashes)
        self._variants: dict[tuple[str, torch.device], Any] = {}
        self._padders: dict[tuple[Side, str], Padder | None] = {}
        self.routes = {side: self._route(side) for side in _TASKS}
        x, y = self.routes.values()
        is_routed = any(type(module).__name__ == "Router" for module in model)
        self.is_sided = is_routed or x[1:4] != y[1:4] or not torch.equal(x.probe, y.probe)
        plain = x.probe
        if self.is_sided and not is_routed:
            plain = _probe(model, "encode")
        probes = {"probe": plain, "probe_x": x.probe, "probe_y": y.probe}
        self.identity = {"digest": digest(model, hashes)} | {
            key: probe_values(probe) for key, probe in probes.items()
        }
        if is_opaque(model):
            self.fingerprint += repr(self.identity)
        self.inner_width = self._inner_width()

    def width(self, side: Side) -> int:
        return int(self.routes[side].probe.shape[1]) + self.inner_width

    def default_prompt(self, side: Side) -> str:
        prompts = self.model.prompts
        names = [name for name in _PROMPT_NAMES[side] if name in prompts]
        for name in names or [self.model.default_prompt_name]:
            if prompts.get(name):
                return str(prompts[name])
        return _E5_PROMPTS[side] if _E5_NAME.search(self.name or "") else ""

    def configuration(self) -> str:
        """The outer modules' settings: pooling, normalising and the like."""
        modules = [
            (type(module).__name__, hasattr(module, "get_config_dict") and module.get_config_dict())
            for module in self.model
        ]
        return repr((modules, self.width("x")))

    def tokens(self, texts: list[str], prompt: str, side: Side) -> Tokens:
        """What `embed` needs of these texts. Another thread may prepare it meanwhile."""
        route = self.routes[side]
        if route.limit is None:
            return Tokens([len(text) // 4 + 1 for text in texts], {})
        tokenizer = self.model.get_submodule(route.reader).tokenizer
        return tokenised(tokenizer, texts, prompt, route.template_tokens)

    def embed(
        self,
        texts: list[str],
        tokens: Tokens,
        prompt: str,
        side: Side,
        keep: str,
        precision: str,
        device: torch.device,
    ) -> tuple[Tensor, list[bool]]:
        """Float32 rows on `device`, and which of the texts were truncated."""
        model, route, counts = self._in(precision, device), self.routes[side], tokens.counts
        limit = route.limit or max(counts)
        cut = [count > limit for count in counts]
        order = sorted(range(len(texts)), key=counts.__getitem__, reverse=True)
        sizes = _BATCH_TOKENS["cpu" if route.limit and is_cpu(device) else "cuda"]
        lengths = np.minimum(counts, limit)[order]
        run = _with_middle_layer if self.inner_width else _embeddings
        padder, batches, start, cut_count = self._padder(side, prompt), [], 0, sum(cut)
        with ExitStack() as stack:
            if keep == "end" and route.limit and (prompt or route.template_tokens):
                pairs = zip(texts, cut, strict=True)
                texts = [self._ending(t, prompt, side, limit) if long else t for t, long in pairs]
            elif keep == "end" and route.limit:
                tokenizer = model.get_submodule(route.reader).tokenizer
                stack.callback(setattr, tokenizer, "truncation_side", tokenizer.truncation_side)
                tokenizer.truncation_side = "left"
            while start < len(order):
                rows = order[start : start + _batch_size(lengths[start:], *sizes)]
                if padder and start >= cut_count:
                    inputs = padder.batch(tokens, rows, device)
                    forward = functools.partial(_forward, model, inputs, _TASKS[side])
                else:  # only the library knows how it cuts a text short
                    rows = rows[: cut_count - start] if padder else rows
                    batch = [texts[row] for row in rows]
                    forward = functools.partial(_encoded, model, route.method, batch, prompt)
                batches.append(run(model, forward))
                start += len(rows)
        places = upload(torch.from_numpy(np.argsort(order)), device)
        return torch.cat(batches).index_select(0, places), cut

    def _padder(self, side: Side, prompt: str) -> Padder | None:
        route = self.routes[side]
        if route.limit is None or route.template_tokens or route.method == "encode":
            return None
        if (side, prompt) not in self._padders:
            tokenizer = self.model.get_submodule(route.reader).tokenizer
            self._padders[side, prompt] = Padder.of(self.model, tokenizer, prompt, _TASKS[side])
        return self._padders[side, prompt]

    def _in(self, precision: str, device: torch.device) -> Any:
        """The model in that precision, on that device."""
        if (precision, device) not in self._variants:
            model, dtype = self.model, getattr(torch, precision)
            stored = {p.dtype for p in model.parameters() if p.is_floating_point()}
            if stored - {dtype}:
                model = private_copy(model).to(dtype)
            if model.device != device:
                model = (private_copy(model) if model is self.model else model).to(device)
            self._variants[precision, device] = model
        return self._variants[precision, device]

    def _ending(self, text: str, prompt: str, side: Side, limit: int) -> str:
        """As many of the last words as fit behind the prompt, which the tokeniser would cut off."""
        text = text.rstrip()[-limit * _MOST_CHARACTERS_A_TOKEN :]
        starts = [word.start() for word in _WORD.finditer(text)]

        def fits(start: int) -> bool:
            return self.tokens([text[start:]], prompt, side).counts[0] <= limit

        return text[starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)] :]

    def _inner_width(self) -> int:
        if _middle_layer(self.model) is None:
            return 0
        forward = functools.partial(_encoded, self.model, self.routes["x"].method, PROBE_TEXTS, "")
        probed = _with_middle_layer(self.model, forward)
        return int(probed.shape[1] - self.routes["x"].probe.shape[1])

    def _route(self, side: Side) -> _Route:
        """Found by watching which module runs first, since a Router has rules of its own."""
        task, ran = _TASKS[side], []
        method = f"encode_{task}"
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if name and hasattr(module, "preprocess") and not hasattr(module, "sub_modules"):
                    hook = module.register_forward_pre_hook(lambda *_, at=name: ran.append(at))
                    stack.callback(hook.remove)
            try:
                probe = _probe(self.model, method)
            except ValueError as error:
                if "No route found" not in str(error):
                    raise
                method, probe = "encode", _probe(self.model, "encode")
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


def _batch_size(lengths: NDArray[np.int64], budget: int, spare: int) -> int:
    """How many of these texts, which come longest first, to run together."""
    lengths = lengths[: max(1, budget // lengths[0])]
    saved_by_a_cut = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    return int(saved_by_a_cut.argmax()) if saved_by_a_cut.max() > spare else len(lengths)


# Runs one batch, and gives those of the model's outputs that are named.
_Forward = Callable[[tuple[str, ...]], list[Tensor]]


def _encoded(
    model: Any, method: str, texts: list[str], prompt: str, names: tuple[str, ...]
) -> list[Tensor]:
    """One batch, by the library's own method."""
    options = {"prompt": prompt, "batch_size": len(texts), "show_progress_bar": False}
    with tokenizer_lock, torch.device("cpu"):
        if names == (_EMBEDDING,):
            return [getattr(model, method)(texts, convert_to_tensor=True, **options)]
        rows = getattr(model, method)(texts, output_value=None, **options)
    return [torch.stack([row[name] for row in rows]) for name in names]


def _forward(model: Any, inputs: dict[str, Any], task: str, names: tuple[str, ...]) -> list[Tensor]:
    """One batch of tokens, as the library runs it."""
    with torch.inference_mode(), torch.device("cpu"):
        outputs = dict(model(inputs, task=task))
    outputs[_EMBEDDING] = outputs[_EMBEDDING][:, : model.truncate_dim]
    return [outputs[name] for name in names]


def _probe(model: Any, method: str) -> Tensor:
    return _embeddings(model, functools.partial(_encoded, model, method, PROBE_TEXTS, ""))


def _embeddings(model: Any, forward: _Forward) -> Tensor:
    return forward((_EMBEDDING,))[0].float()


def _with_middle_layer(model: Any, forward: _Forward) -> Tensor:
    """Each embedding, then the mean of the middle block if that gives a vector for each token."""
    hidden_size = getattr(model[0].auto_model.config, "hidden_size", None)
    states: list[Any] = []

    def keep_states(block: Any, inputs: Any, output: Any) -> None:
        states.append(output if isinstance(output, Tensor) else output[0])

    def add_mean(whole: Any, inputs: Any, output: Any) -> dict[str, Tensor]:
        # Among the outputs, since the library sorts a batch and then puts them back in order.
        embeddings, mask = output[_EMBEDDING], inputs[0].get("attention_mask")
        mean = embeddings[:, :0]
        if states and mask is not None:
            tokens = states[0][:, : mask.shape[1]]  # some models pad on, to fill a window
            if tokens.shape == (*mask.shape, hidden_size):
                mean = normalize((tokens.float() * mask[..., None]).sum(dim=1), dim=1)
        return {_EMBEDDING: embeddings, "middle": mean}

    with (
        _middle_layer(model).register_forward_hook(keep_states),
        model.register_forward_hook(add_mean),
    ):
        parts = forward((_EMBEDDING, "middle"))
    return torch.cat([part.float() for part in parts], dim=1)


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


def resolved_precision(precision: str, device: torch.device) -> str:
    """What "auto" stands for: a half type only where the hardware has instructions for it."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "float16" if torch.cuda.get_device_capability(device) >= (7, 0) else "float32"
    backends: Any = torch.backends
    has_onednn = backends.mkldnn.is_available() and backends.mkldnn.enabled
    is_fast = device.type == "cpu" and has_onednn and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_fast else "float32"
