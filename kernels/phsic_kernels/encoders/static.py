"""A text as the mean of its tokens' rows in a sentence model's word table: no layer is run."""

import functools
import itertools
import json
import os
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from phsic_kernels.devices import in_plain_mode, upload
from phsic_kernels.encoders.base import Encoded, Encoder, Side, composed
from phsic_kernels.encoders.sentence import (
    DEFAULT_MODEL,
    EmbeddingCache,
    cache_folder,
    commit_hash,
    default_encoder,
    is_sentence_transformer,
    model_name,
    saved_model,
)
from phsic_kernels.encoders.sentence_model import load_model
from phsic_kernels.subclasses import Given

_REMEMBERED_CHARACTERS = 2**21
# What is tokenised at a time: a word, or where tokens may span spaces, a passage that ends at one.
_WORD, _PASSAGE = re.compile("[^ ]{1,4096}"), re.compile("(?s).{1,4096}(?![^ ])|.{1,4096}")


class StaticEncoder(Encoder):
    """Encodes a text as the mean of its tokens' rows in a word table, scaled to length 1.

    It runs no transformer, so it is far faster than a `SentenceEncoder`, and knows nothing of word
    order. A text of any length is read whole. The table is taken out of its model on first use and
    cached, after which no run imports `transformers`. Wherever an encoder is taken, "static"
    stands for `StaticEncoder()`, and "static:NAME" for `StaticEncoder("NAME")`.

    Args:
        model: A sentence model or a model2vec model: its name on the Hugging Face hub, its folder,
            or a `SentenceTransformer`, whose table is copied at once. None is all-MiniLM-L6-v2,
            which reads English. A fit on texts in other scripts takes a multilingual one instead.
        cache: The folder that keeps the table between runs. By default the one that PHSIC_CACHE
            names, or else Hugging Face's cache of assets.

    Example:
        >>> from phsic_torch import StaticEncoder
        >>> rain, wet, tax = StaticEncoder()(["It is raining.", "Wet weather.", "Pay the tax."])
        >>> rain.shape, bool(rain @ wet > rain @ tax)
        (torch.Size([384]), True)
    """

    _kind = "static"
    _resources = ("name", "cache", "_is_named", "_given", "_digest", "_revision")

    def __init__(self, model: Any = None, *, cache: str | os.PathLike[str] | None = None) -> None:
        self.name = model_name(DEFAULT_MODEL if model is None else model)
        self.cache, self._is_named = cache_folder(cache), model is not None
        self._given = _WordTable.of(model, None) if is_sentence_transformer(model) else None
        self._digest: str | None = None  # of the table that it has used
        self._revision: str | None = None

    def __repr__(self) -> str:
        return f"StaticEncoder({self.name!r})"

    def for_texts(self, texts: Sequence[str]) -> "StaticEncoder":
        """Give this encoder, or if no model was named, that of the default one for these texts.

        Args:
            texts: A sample of the training texts.
        """
        name = self.name if self._is_named else default_encoder(texts=texts).name
        return self if name == self.name else StaticEncoder(name, cache=self.cache)

    def encode(self, texts: list[str]) -> Tensor:
        """Average the rows of each text's tokens.

        Args:
            texts: A list of texts.

        Returns:
            A float32 tensor on the CPU, one row a text, with zeros where nothing can be encoded.
        """
        return self._encode_as(StaticEncoder, texts)

    @in_plain_mode
    def encode_side(self, texts: list[str], side: Side, device: torch.device) -> Encoded:
        vectors = normalize(self._table.sums(texts, device), dim=1)
        return Encoded(vectors, vectors.any(dim=1))

    @functools.cached_property
    def _table(self) -> "_WordTable":
        stamp = _stamp(self.name or "")
        table = self._given or _cached_table(self.name, None, stamp, self.cache)
        if self._digest not in (None, table.digest) and self._revision:
            with suppress(OSError):  # the hub has moved on, but may still hold the old one
                table = _cached_table(self.name, self._revision, stamp, self.cache)
        if self._digest not in (None, table.digest):
            raise ValueError(
                f"the word table of {self.name!r} has changed since this model was fitted: "
                "restore it, pass the original as load(..., encoder=), or refit"
            )
        self._digest, self._revision = table.digest, self._revision or table.revision
        return table

    def __getstate__(self) -> dict[str, Any]:
        """Travel to a worker as settings, so that each worker reads the table once."""
        return {name: value for name, value in vars(self).copy().items() if name != "_table"}

    def to_state(self) -> dict[str, Any]:
        table = {"digest": self._digest, "revision": self._revision}
        return {"kind": self._kind, "name": self.name, **table}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        """A given model stands in for the saved name. Any other encoder is for another term."""
        if isinstance(twin := given.encoder, StaticEncoder):
            encoder = cls(twin.name, cache=given.cache or twin.cache)
            encoder._given = twin._given
        else:
            encoder = cls(saved_model(state["name"], given.encoder), cache=given.cache)
        encoder._digest = state["digest"]
        if encoder.name == state["name"]:
            encoder._revision = commit_hash(state["revision"])
        return encoder

    def same_as(self, other: Encoder) -> bool:
        return type(other) is StaticEncoder and (
            (self._digest or self._table.digest) == (other._digest or other._table.digest)
        )


class _WordTable:
    """A tokeniser, and a row for each of its tokens."""

    def __init__(self, tokenizer: str, rows: Any, revision: str | None) -> None:
        from tokenizers import Tokenizer

        self.rows, self.revision = rows, revision
        self.tokenizer = Tokenizer.from_str(tokenizer)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        # Not of the tokeniser's file, which differs between versions of its library.
        words = ascii(sorted(self.tokenizer.get_vocab().items())).encode()
        self.digest = xxhash.xxh3_128_hexdigest(rows.data, xxhash.xxh3_64_intdigest(words))
        self._on_device = functools.cache(torch.from_numpy(rows).to)
        is_bert = type(self.tokenizer.pre_tokenizer).__name__ == "BertPreTokenizer"
        self._piece = _WORD if is_bert else _PASSAGE
        self._ids: dict[str, bytes] = {}
        self._characters = 0

    @classmethod
    def of(cls, model: Any, revision: str | None) -> Self:
        reader = next((m for m in model.modules() if hasattr(m, "auto_model")), model[0])
        tokenizer = getattr(reader.tokenizer, "backend_tokenizer", reader.tokenizer)
        if not hasattr(tokenizer, "to_str"):
            raise ValueError("a static encoder needs a model that has a tokenizer.json")
        if hasattr(reader, "auto_model"):
            rows = reader.auto_model.get_input_embeddings().weight.detach().float()
        else:
            rows = reader.embedding.weight.detach().float().clone()
            if unknown := getattr(tokenizer.model, "unk_token", None):
                rows[tokenizer.token_to_id(unknown)] = 0  # model2vec leaves it out
        return cls(tokenizer.to_str(), rows.numpy(force=True).astype("<f4"), revision)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WordTable, (self.tokenizer.to_str(), self.rows, self.revision)

    def sums(self, texts: list[str], device: torch.device) -> Tensor:
        bags = self._tokenised(texts)
        ids = np.frombuffer(b"".join(bags), np.int32).astype(np.int64)
        ends = np.cumsum([0, *map(len, bags)]) // 4
        tokens, offsets = (upload(torch.from_numpy(part), device) for part in (ids, ends[:-1]))
        return embedding_bag(tokens, self._on_device(device), offsets, mode="sum")

    def _tokenised(self, texts: list[str]) -> list[bytes]:
        """Each text's ids, as int32. This would be most of the work, so recent pieces are kept."""
        split = [self._piece.findall(text.strip()) for text in composed(texts)]
        known = self._ids  # another thread may replace it, but never takes anything out
        new = list(set(itertools.chain.from_iterable(split)).difference(known))
        # A lone surrogate has no UTF-8 form, and tokenizers refuse it.
        spelt = [piece.encode(errors="replace").decode() for piece in new]
        found = self.tokenizer.encode_batch_fast(spelt, add_special_tokens=False)
        known.update(zip(new, (array("i", each.ids).tobytes() for each in found), strict=True))
        self._characters += sum(map(len, new)) + 16 * len(new)
        if self._characters > _REMEMBERED_CHARACTERS:
            self._ids, self._characters = {}, 0
        return [b"".join(map(known.__getitem__, pieces)) for pieces in split]


def _stamp(name: str) -> str:
    """What changes when a model's folder does."""
    files = filter(Path.is_file, Path(name).rglob("*")) if Path(name).is_absolute() else []
    facts = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


@functools.lru_cache(maxsize=2)
def _cached_table(name: str, revision: str | None, stamp: str, folder: Path | None) -> _WordTable:
    if folder is None:
        from huggingface_hub.constants import HF_ASSETS_CACHE

        folder = Path(HF_ASSETS_CACHE, "phsic-torch")
    cache, key = EmbeddingCache(folder / "word-tables"), ascii((name, revision)).encode()
    head, _, body = cache.get([key]).get(key, b"{}").partition(b"\n")
    if (kept := json.loads(head)).get("stamp") == stamp:
        rows = np.frombuffer(body, "<f4").reshape(-1, kept["width"]).copy()
        return _WordTable(kept["tokenizer"], rows, kept["revision"])
    table = _WordTable.of(*load_model(name, revision))
    kept = {"stamp": stamp, "width": table.rows.shape[1], "revision": table.revision}
    head = json.dumps(kept | {"tokenizer": table.tokenizer.to_str()}).encode()
    cache.put({key: head + b"\n" + table.rows.tobytes()})
    return table


def named_static(name: str, cache: str | None = None) -> StaticEncoder | None:
    """The encoder that "static" or "static:NAME" stands for. None for any other name."""
    kind, _, model = name.partition(":")
    return StaticEncoder(model or None, cache=cache) if kind == "static" else None
