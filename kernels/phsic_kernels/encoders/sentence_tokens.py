"""Tokenising texts once: the tokens that say how long a text is are those that the model reads."""

import itertools
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.devices import upload

# A tokenizer keeps its truncation and padding as state, which each call sets.
tokenizer_lock = threading.RLock()

_TRIAL_TEXTS = ["A b, É", " c "]


class Tokens(NamedTuple):
    counts: list[int]
    columns: dict[str, list[list[int]]]  # the ids and their like, whole and with no padding


def tokenised(tokenizer: Any, texts: list[str], prompt: str, added: int = 0) -> Tokens:
    """`added` is the number of tokens that a chat template will put around each text."""
    with tokenizer_lock:
        found = tokenizer([prompt + text for text in texts], truncation=False, verbose=False)
    return Tokens([max(len(ids), 1) + added for ids in found["input_ids"]], dict(found))


class Padder(NamedTuple):
    """Makes of tokens what the library's `preprocess` would make of their texts."""

    pad_id: int
    constants: dict[str, Any]  # what it adds that is the same for every batch

    @classmethod
    def of(cls, model: Any, tokenizer: Any, prompt: str, task: str) -> "Padder | None":
        """None unless the model is of the plainest kind, and a trial gives the library's result."""
        first = model[0]
        if (
            not all(_is_stock(part) for part in (model, first))
            or type(first).__name__ != "Transformer"
            or first.processing_kwargs
            or getattr(first, "query_expansion", None)
            or tokenizer.pad_token_id is None
        ):
            return None
        with tokenizer_lock, torch.device("cpu"):
            theirs = dict(model.preprocess(_TRIAL_TEXTS, prompt=prompt, task=task))
        tensors = {name: theirs.pop(name) for name in [*theirs] if torch.is_tensor(theirs[name])}
        tokens, padder = tokenised(tokenizer, _TRIAL_TEXTS, prompt), cls(tokenizer.pad_token_id, {})
        ours = padder.batch(tokens, [0, 1], torch.device("cpu"))
        is_same = ours.keys() == tensors.keys() and all(
            ours[name].tolist() == tensor.tolist() for name, tensor in tensors.items()
        )
        is_plain = theirs.keys() <= {"modality", "prompt_length"}
        return padder._replace(constants=theirs) if is_same and is_plain else None

    def batch(self, tokens: Tokens, rows: list[int], device: torch.device) -> dict[str, Any]:
        counts = np.array([len(tokens.columns["input_ids"][row]) for row in rows])
        is_token = np.arange(counts.max()) < counts[:, None]
        table = np.zeros((len(tokens.columns), *is_token.shape), np.int64)
        for plane, (name, column) in zip(table, tokens.columns.items(), strict=True):
            plane[:] = self.pad_id if name == "input_ids" else 0
            plane[is_token] = list(itertools.chain.from_iterable(column[row] for row in rows))
        planes: tuple[Tensor, ...] = upload(torch.from_numpy(table), device).unbind()
        return dict(zip(tokens.columns, planes, strict=True)) | self.constants


def _is_stock(part: Any) -> bool:
    is_patched = any(name.startswith(("encode", "preprocess")) for name in vars(part))
    return type(part).__module__.startswith("sentence_transformers.") and not is_patched
