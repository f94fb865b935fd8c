"""Running a sentence-transformers model in batches of even token count."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.encoders.base import Side
from phsic_kernels.probe import PROBE_TEXTS, probe_values
from phsic_kernels.products import FastLinearLayers

_BATCH_TOKENS = {"cpu": 768, "cuda": 32_768}  # on a CPU, activations should stay in its cache
_PROMPT_NAMES = {"x": ("query",), "y": ("document", "passage", "corpus")}
# The e5 models were trained with these, but their files do not record them.
_E5_NAME = re.compile(r"(^|[/\\-])e5-(small|base|large)(-v2|-unsupervised)?$")
_E5_PROMPTS = {"x": "query: ", "y": "passage: "}


def load_model(name: str) -> Any:
    """A model from a folder, from the local hub cache, or failing those from the hub."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise OSError(f"the sentence model's folder {name} does not exist")
    from sentence_transformers import SentenceTransformer

    with _quiet_loading(), suppress(OSError, ValueError, TypeError):
        return SentenceTransformer(name, device="cpu", local_files_only=True)
    try:
        if not Path(name).is_dir():
            _ask_hub_once()
        return SentenceTransformer(name, device="cpu")
    except Exception as error:  # the hub, its HTTP client and the loaders share no error class
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"cannot load the sentence model {name!r} ({reason}). Check the name and the "
            "network, or use the hashed encoder, which needs no download"
        ) from error


def _ask_hub_once() -> None:
    """Fail at once with no network; the loader would retry each of its files for a minute."""
    import huggingface_hub

    huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)


@contextmanager
def _quiet_loading() -> Iterator[None]:
    from transformers.utils import logging

    bars: Any = logging
    was_shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            bars.enable_progress_bar()


class SentenceModel:
    """A loaded model, giving each text's embedding and the mean of its middle layer."""

    def __init__(self, model: Any, name: str | None, precision: str, *, movable: bool) -> None:
        self.model, self.name, self.movable = model, name, movable
        self.tokenizer: Any = getattr(model[0], "tokenizer", None)
        self.max_tokens = model.max_seq_length if callable(self.tokenizer) else None
        self.is_routed = any(type(module).__name__ == "Router" for module in model)
        self.middle_layer = _middle_layer(model[0])
        probe = self._forward(PROBE_TEXTS, "", "x")
        self.width = probe.shape[1]
        self.embedding_width = self.width - self._inner_width()
        self.digest = self._digest()
        self.probe = probe_values(probe[:, : self.embedding_width])
        if precision != "float32":
            self.model = (model if movable else copy.deepcopy(model)).to(getattr(torch, precision))
            self.middle_layer = _middle_layer(self.model[0])
            self.tokenizer = getattr(self.model[0], "tokenizer", None)

    def default_prompt(self, side: Side) -> str:
        prompts = self.model.prompts
        for name in (*_PROMPT_NAMES[side], self.model.default_prompt_name):
            if prompts.get(name):
                return str(prompts[name])
        return _E5_PROMPTS[side] if _E5_NAME.search(self.name or "") else ""

    def configuration(self) -> str:
        """What decides the embeddings besides the weights: pooling, normalising and the like."""
        modules = [
            (type(module).__name__, hasattr(module, "get_config_dict") and module.get_config_dict())
            for module in self.model
        ]
        return repr((modules, self.width))

    def embed(
        self, texts: list[str], prompt: str, side: Side, keep: str, device: torch.device
    ) -> tuple[Tensor, list[bool]]:
        """Float32 rows on the CPU, and which of the texts were truncated."""
        if self.movable and self.model.device != device:
            self.model.to(device)
        counts = self._token_counts(texts, prompt)
        limit = self.max_tokens or max(counts)
        order = sorted(range(len(texts)), key=counts.__getitem__, reverse=True)
        budget = _BATCH_TOKENS["cuda" if self.max_tokens is None else device.type]
        batches, start = [], 0
        with self._keeping(keep):
            while start < len(order):
                size = max(1, budget // min(counts[order[start]], limit))
                batch = [texts[row] for row in order[start : start + size]]
                batches.append(self._forward(batch, prompt, side))
                start += size
        places = torch.tensor(order, device="cpu").argsort()
        return torch.cat(batches).cpu()[places], [count > limit for count in counts]

    def _token_counts(self, texts: list[str], prompt: str) -> list[int]:
        if self.max_tokens is None or self.tokenizer is None:
            return [len(text) // 4 + 1 for text in texts]
        prompted = [prompt + text for text in texts]
        tokens = self.tokenizer(prompted, truncation=False, verbose=False)["input_ids"]
        return [max(len(ids), 1) for ids in tokens]

    @contextmanager
    def _keeping(self, keep: str) -> Iterator[None]:
        with ExitStack() as stack:
            if keep == "end" and self.max_tokens and self.tokenizer is not None:
                before = self.tokenizer.truncation_side
                stack.callback(setattr, self.tokenizer, "truncation_side", before)
                self.tokenizer.truncation_side = "left"
            yield

    def _forward(self, texts: list[str], prompt: str, side: Side) -> Tensor:
        task = {"task": "query" if side == "x" else "document"} if self.is_routed else {}
        device = self.model.device
        inner: list[Tensor] = []
        with ExitStack() as stack, torch.no_grad(), torch.device(device):
            features = self.model.preprocess(texts, prompt=prompt or None, **task)
            features = {
                k: v.to(device) if isinstance(v, Tensor) else v for k, v in features.items()
            }
            stack.enter_context(torch.autocast(device.type, enabled=False))
            if self.model.training:
                stack.callback(self.model.train)
                self.model.eval()
            if self.middle_layer is not None:
                hook = self.middle_layer.register_forward_hook(
                    lambda _, __, out: inner.append(out if isinstance(out, Tensor) else out[0])
                )
                stack.callback(hook.remove)
            with FastLinearLayers():
                output = self.model(features, **task)
        embeddings: Tensor = output["sentence_embedding"][:, : self.model.truncate_dim].float()
        if self.middle_layer is None:
            return embeddings
        pooled = (inner[0].float() * features["attention_mask"][..., None]).sum(dim=1)
        return torch.cat([embeddings, normalize(pooled, dim=1)], dim=1)

    def _inner_width(self) -> int:
        return 0 if self.middle_layer is None else int(self.model[0].auto_model.config.hidden_size)

    def _digest(self) -> str:
        """A hash of the weights and vocabulary, whatever a library's version calls them."""
        parts = sorted(
            xxhash.xxh3_128_hexdigest(weights.detach().cpu().float().contiguous().numpy())
            for name, weights in self.model.named_parameters()
            if ".pooler."
            not in name  # unused, and made up at each load where a checkpoint has none
        )
        vocabulary = self.tokenizer.get_vocab() if hasattr(self.tokenizer, "get_vocab") else {}
        parts += [*sorted(vocabulary, key=vocabulary.__getitem__), str(self.max_tokens)]
        return xxhash.xxh3_128_hexdigest("\n".join(parts).encode())


def _middle_layer(first_module: Any) -> Any:
    """The transformer's middle block, or None where the model has no such stack."""
    transformer = getattr(first_module, "auto_model", None)
    config = getattr(transformer, "config", None)
    depth = getattr(config, "num_hidden_layers", 0)
    is_unpadded = "flash" in str(getattr(config, "_attn_implementation", ""))
    if transformer is None or depth < 2 or is_unpadded:
        return None
    lists = (m for m in transformer.modules() if isinstance(m, torch.nn.ModuleList))
    return next((blocks[depth // 2 - 1] for blocks in lists if len(blocks) == depth), None)


def resolved_precision(precision: str, device: torch.device) -> str:
    """What "auto" stands for: a half type only where the hardware has instructions for it."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "float16" if torch.cuda.get_device_capability(device) >= (7, 0) else "float32"
    has_instructions = torch.cpu._is_avx512_bf16_supported()
    backends: Any = torch.backends
    is_used = backends.mkldnn.is_available() and backends.mkldnn.enabled
    return "bfloat16" if has_instructions and is_used else "float32"
