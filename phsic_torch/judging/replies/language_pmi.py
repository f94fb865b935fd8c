"""`LanguageModelPMI`: how much likelier a context makes a reply, to a pretrained language model."""

import itertools
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phsic_kernels.devices import DeviceLike, resolve_device, upload
from phsic_kernels.encoders.base import is_blank
from phsic_torch.data.columns import Contexts, Texts, as_contexts, as_replies
from phsic_torch.judging.replies.causal_model import DEFAULT_MODEL, CausalModel, Run, causal_model
from phsic_torch.judging.replies.scorer import ReplyScorer
from phsic_torch.scoring.space import Tally

_PAIRS_AT_ONCE = 2**12


class LanguageModelPMI(ReplyScorer["LanguageModel"]):
    """Scores a reply by log P(reply | context) - log P(reply), in nats. It needs no fit.

    This is the plain measure, which favours long replies and echoes. To pick a reply, use
    `Reranker(language_model=True)`, which is built on it.

    The model reads the last four turns as lines of "A:" and "B:", up to 256 tokens, and then the
    first 256 tokens of the reply and a line feed. For P(reply) it reads "B:" alone. Texts get the
    capitals and the last stop that they lack.

    Args:
        model: The name or folder of a causal model for `transformers`. None is
            HuggingFaceTB/SmolLM2-135M, which reads English and is a download of 270 MB.
        device: "cpu" (the default) or "cuda".

    Example:
        >>> from phsic_torch import LanguageModelPMI
        >>> replies = ["Fry it in olive oil.", "At ten, from platform one."]
        >>> LanguageModelPMI().rank("When is the last train?", replies)[0]["corpus_id"]
        1
    """

    kind = "language-model"

    def __init__(
        self, model: str | os.PathLike[str] | None = None, device: DeviceLike = None
    ) -> None:
        self._device = resolve_device(device)
        self._fitted = LanguageModel.named(model, self._device)

    def __repr__(self) -> str:
        return f"LanguageModelPMI({self.fitted().name!r})"

    def summary(self) -> dict[str, str | int | float]:
        """The facts that Jupyter shows."""
        return {"language model": self.fitted().name}


class Likelihoods(NamedTuple):
    """Of replies after their contexts, in nats."""

    pmi: Tensor
    given: Tensor  # log P(reply | context)
    copied: Tensor  # what the tokens that the context has too add to the PMI
    tokens: Tensor


@dataclass(frozen=True)
class LanguageModel:
    """Only a name, which is cheap to copy and to send. The weights load at their first use."""

    name: str
    device: torch.device
    count = 0  # of training pairs

    @classmethod
    def named(cls, model: object, device: torch.device) -> "LanguageModel":
        if model is None or model is True:
            return cls(DEFAULT_MODEL, device)
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
            raise TypeError(f"a language model must be a name or a folder, got {model!r:.40}")
        return cls(str(Path(name).resolve()) if Path(name).is_dir() else name, device)

    def to(self, device: torch.device) -> "LanguageModel":
        return replace(self, device=device)

    def loaded(self) -> CausalModel:
        return causal_model(self.name, self.device)

    def logits(self, contexts: Any, replies: Any, rows: Tensor | None, tally: Tally) -> Tensor:
        """The PMI of n contexts, each with the m replies that `rows` picks, or with all."""
        contexts, replies = as_contexts(contexts), as_replies(replies)
        pmi = self.likelihoods(contexts, replies, picked(rows, contexts, replies)).pmi
        tally.count(pmi.numel(), ~pmi.isnan())
        return pmi

    def likelihoods(self, contexts: Contexts, replies: Texts, rows: Tensor) -> Likelihoods:
        """NaN where `rows`, which is on the CPU, has -1, or where a side is blank.

        Each distinct pair is run once, and each distinct reply once more with no context.
        """
        wanted = usable(contexts, replies, rows)
        found = torch.full((4, *rows.shape), math.nan, dtype=torch.float32, device=self.device)
        if not wanted.any():
            return Likelihoods(*found)
        (contexts, xs), (replies, ys) = contexts.distinct(), replies.distinct()
        keys = (xs[:, None] * len(replies) + ys[rows])[wanted]
        keys, places = torch.unique(keys, return_inverse=True)
        used, ys = torch.unique(keys % len(replies), return_inverse=True)
        model = self.loaded()
        tokens = model.reply_tokens(replies[used.numpy()].values)
        values = _summed(model, contexts, tokens, (keys // len(replies)).tolist(), ys.tolist())
        found[:, upload(wanted, self.device)] = values[:, upload(places, self.device)]
        return Likelihoods(*found)


def _summed(
    model: CausalModel, contexts: Contexts, replies: list[list[int]], xs: list[int], ys: list[int]
) -> Tensor:
    """The rows of `Likelihoods`, for pairs in which those of one context are neighbours."""
    parts, sizes = [], list(map(len, replies))
    alone = torch.split(
        model.log_probabilities([Run(model.context_tokens([()])[0], replies)]), sizes
    )
    for at in range(0, len(xs), _PAIRS_AT_ONCE):
        some = ys[chunk := slice(at, at + _PAIRS_AT_ONCE)]
        groups = itertools.groupby(zip(xs[chunk], some, strict=True), key=lambda pair: pair[0])
        after = {x: [replies[y] for _, y in group] for x, group in groups}
        prompts = model.context_tokens([contexts.turns[x] for x in after])
        runs = list(map(Run, prompts, after.values()))
        logs = model.log_probabilities(runs)
        gains = logs - torch.cat([alone[y] for y in some])
        is_copy = [token in run.context for run in runs for y in run.replies for token in y]
        copied = gains.clamp(min=0) * logs.new_tensor(is_copy)
        tokens = torch.tensor([sizes[y] for y in some], dtype=torch.long, device=logs.device)
        totals = torch.stack([gains, logs, copied, torch.ones_like(logs)]).double().cumsum(1)
        totals = totals[:, tokens.cumsum(0) - 1]
        parts.append(totals.diff(prepend=totals.new_zeros(4, 1)).float())
    return torch.cat(parts, dim=1)


def picked(rows: Tensor | None, contexts: Contexts, replies: Texts) -> Tensor:
    """On the CPU. None picks every reply for every context."""
    every = torch.arange(len(replies), device="cpu").expand(len(contexts), -1)
    return every if rows is None else rows.cpu()


def usable(contexts: Contexts, replies: Texts, rows: Tensor) -> Tensor:
    """Which of `rows` are not -1, and have no blank side."""
    sides = (list(map(is_blank, side.values)) for side in (contexts, replies))
    x, y = (torch.tensor(blank, dtype=torch.bool, device="cpu") for blank in sides)
    return ~(x[:, None] | y[rows]) & (rows >= 0)
