"""A causal language model: how likely each token of a reply is, after a context or after none.

Replies are laid end to end behind their context, and a mask lets each see only that context and
itself. So a context is run once for all its replies, and nothing is padded.
"""

import functools
import inspect
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import regex
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from phsic_kernels.checks import warn
from phsic_kernels.devices import upload
from phsic_kernels.encoders.sentence_model import without_progress_bars
from phsic_torch.data.columns import Turns

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

_TURNS, _TEXT_TOKENS = 4, 256  # a context's last turns; its last tokens, or a reply's first
_PACK_TOKENS = 384  # each may have a logit for every word of the vocabulary
_MOST_CHARACTERS = 16 * _TEXT_TOKENS
# As tokenised corpora have them: "i do n't know , it 's late ."
_STRAY_SPACE = regex.compile(r" (?=[.,!?;:]+(?: |$)|n't\b)| (['’]) ?(?=(?:[stmd]|re|ve|ll)\b)")
_LACKS_CAPITAL = regex.compile(r"(?<=^|[.!?] )\p{Ll}(?!\p{Ll}*\p{Lu})|(?<!\S)i(?=[ '’])")
_loading_lock = threading.Lock()


class Run(NamedTuple):
    """A context's tokens, and those of the replies that follow it in one pack."""

    context: list[int]
    replies: list[list[int]]


class CausalModel:
    """It never changes once it is made, so threads and models can share it."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.device = device
        self.tokenizer = _pretrained(AutoTokenizer, name, split_special_tokens=True)
        model = _pretrained(
            AutoModelForCausalLM, name, dtype=torch.float32, attn_implementation="sdpa"
        )
        self.model = model.requires_grad_(False).to(device)
        positions = getattr(model.config, "max_position_embeddings", 2 * _TEXT_TOKENS)
        self._most_tokens = min(_TEXT_TOKENS, positions // 2)
        is_renamed = "cache" in inspect.signature(model.forward).parameters  # in transformers 5
        self._cache_keyword = "cache" if is_renamed else "past_key_values"
        alone, beside = [Run([1, 2], [[3, 4]])], [Run([5, 6], [[7]]), Run([1, 2], [[8], [3, 4]])]
        logs = self.log_probabilities(alone)
        if not torch.allclose(logs, self.log_probabilities(beside)[-2:], atol=1e-2):
            raise ValueError("it is no causal transformer: its tokens see past their mask")
        self.probe = float(logs.sum())  # which tells it from another model

    def reply_tokens(self, replies: Sequence[str]) -> list[list[int]]:
        """Each ends with its stop and a line feed, so one that is cut off is unlikely."""
        lines = self._tokens([f" {_tidied(reply[:_MOST_CHARACTERS])}\n" for reply in replies])
        if cut := sum(len(ids) > self._most_tokens for ids in lines):
            warn(f"{cut:,} texts are longer than the language model reads, and were truncated")
        return [ids[: self._most_tokens] for ids in lines]

    def context_tokens(self, contexts: Sequence[Turns]) -> list[list[int]]:
        start = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        prompts = self._tokens(list(map(_prompt, contexts)))
        return [start + ids[len(start) - self._most_tokens :] for ids in prompts]

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    @torch.no_grad()
    def log_probabilities(self, runs: Sequence[Run]) -> Tensor:
        """That of every token of every reply, end to end."""
        from transformers import DynamicCache

        parts, cache = [], DynamicCache()
        for pack, goes_on in _packs(runs):
            cached = len(pack[0].context) - 1 if goes_on else 0
            if goes_on:
                cache.crop(cached - cache.get_seq_length())
            else:
                cache = DynamicCache()
            table = _laid_out(pack)
            kept = upload((table[3, cached:] > 0).nonzero()[:, 0], self.device)
            tokens, positions, run, reply, targets = upload(table, self.device)
            sees = (run[cached:, None] == run) & ((reply[cached:, None] == reply) | (reply == 0))
            sees &= positions[cached:, None] >= positions
            logits = self.model(
                input_ids=tokens[None, cached:],
                position_ids=positions[None, cached:],
                attention_mask=sees.float().log()[None, None],
                use_cache=True,
                logits_to_keep=kept,
                **{self._cache_keyword: cache},
            ).logits[0]
            parts.append(-cross_entropy(logits, targets[cached:][kept], reduction="none"))
        return torch.cat(parts)


def _packs(runs: Sequence[Run]) -> Iterator[tuple[list[Run], bool]]:
    """The runs of each forward pass, and whether it goes on with the context of the one before."""
    pack, size, goes_on = list[Run](), 0, False
    for context, replies in runs:
        if pack and size + len(context) + sum(map(len, replies)) > _PACK_TOKENS:
            yield pack, goes_on
            pack, size, goes_on = [], 0, False
        pack.append(Run(context, []))
        size += len(context)
        for reply in replies:
            if pack[-1].replies and size + len(reply) > _PACK_TOKENS:
                yield pack, goes_on
                pack, size, goes_on = [Run(context, [])], 0, True
            pack[-1].replies.append(reply)
            size += len(reply)
    yield pack, goes_on


def _laid_out(pack: list[Run]) -> Tensor:
    """Five rows: each token, its position, its run, its reply (0 in a context) and the next token.

    Each reply begins with its own copy of the context's last token, which predicts its first.
    """
    columns: list[tuple[int, ...]] = []
    for number, (context, replies) in enumerate(pack):
        columns += ((token, at, number, 0, 0) for at, token in enumerate(context[:-1]))
        for place, reply in enumerate(replies, 1):
            steps = enumerate(itertools.pairwise([context[-1], *reply]), len(context) - 1)
            columns += ((token, at, number, place, target) for at, (token, target) in steps)
    return torch.tensor(columns, dtype=torch.long, device="cpu").T


def _prompt(turns: Turns) -> str:
    """The last turn is always A's, and the reply B's."""
    recent = enumerate(turns[: -_TURNS - 1 : -1])
    lines = [f"{'AB'[age % 2]}: {_tidied(turn[-_MOST_CHARACTERS:])}\n" for age, turn in recent]
    return "".join(reversed(lines)) + "B:"


def characters_read(turns: Turns, replies: Sequence[str]) -> int:
    """A rough measure of the work. A reply is read twice: after its context, and alone."""
    lengths = [len(_prompt(turns)), *map(len, replies), *map(len, replies)]
    return sum(min(length, 4 * _TEXT_TOKENS) for length in lengths)


def _tidied(text: str) -> str:
    """As edited prose. The model finds "at ten" far less likely than "At ten." would be."""
    line = " ".join(text.encode(errors="replace").decode().split())
    line = _LACKS_CAPITAL.sub(lambda letter: letter[0].upper(), _STRAY_SPACE.sub(r"\1", line))
    return f"{line}." if regex.search(r"[\p{Cased}\d]$", line) else str(line)


def causal_model(name: str, device: torch.device) -> CausalModel:
    """From a folder, the hub's cache or else the hub. The last two are kept in memory."""
    with _loading_lock:
        return _loaded(name, device)


@functools.lru_cache(2)
def _loaded(name: str, device: torch.device) -> CausalModel:
    with without_progress_bars(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        try:
            return CausalModel(name, device)
        except Exception as error:  # the hub, its HTTP client and the loaders share no error class
            reason = str(error).strip().partition("\n")[0]
            raise OSError(
                f"cannot use the language model {name!r} ({reason}). Check the network, and that "
                f"this is the name or folder of a causal model, such as {DEFAULT_MODEL}"
            ) from error


def _pretrained(loader: Any, name: str, **options: Any) -> Any:
    """The hub is asked only for what is not on disk. A model's own code is never run."""
    with suppress(OSError, ValueError):
        return loader.from_pretrained(
            name, local_files_only=True, trust_remote_code=False, **options
        )
    return loader.from_pretrained(name, trust_remote_code=False, **options)
