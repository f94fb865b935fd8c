"""Embedding many texts, while a second thread tokenises the next ones and caches the last.

In the cache a row is its embedding and one more number, which says if its text was truncated.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.encoders.base import Side
from phsic_kernels.encoders.sentence_model import SentenceModel

_CHUNK_TEXTS = 4096

Store = Callable[[dict[bytes, bytes]], None]


class Job(NamedTuple):
    """A model, and how it is to be run."""

    model: SentenceModel
    prompt: str
    side: Side
    keep: str
    precision: str
    device: torch.device

    def run(self, texts: dict[bytes, str], store: Store) -> tuple[Tensor, list[bool]] | None:
        """The texts' rows, still on the device, and which were truncated. None if any has a NaN."""
        starts = range(0, len(texts), _CHUNK_TEXTS)
        all_keys, all_texts = list(texts), list(texts.values())
        chunks = [all_texts[at : at + _CHUNK_TEXTS] for at in starts]
        blocks, cut, writes = [], [], []
        tokens = self.model.tokens(chunks[0], self.prompt, self.side)
        with ThreadPoolExecutor(1) as helper:  # its thread starts only if there is a second chunk
            for at, chunk, following in zip(starts, chunks, [*chunks[1:], None], strict=True):
                ahead = following and helper.submit(
                    self.model.tokens, following, self.prompt, self.side
                )
                vectors, is_cut = self.model.embed(chunk, tokens, *self[1:])
                blocks.append(vectors)
                cut += is_cut
                done = all_keys[at : at + _CHUNK_TEXTS], vectors, is_cut, store
                if ahead:
                    writes.append(helper.submit(_stored, *done))
                    tokens = ahead.result()
        are_finite = [*(write.result() for write in writes), _stored(*done)]
        return (torch.cat(blocks), cut) if all(are_finite) else None


def _stored(keys: list[bytes], vectors: Tensor, cut: list[bool], store: Store) -> bool:
    """Whether the rows were fit to store."""
    rows = np.column_stack([vectors.numpy(force=True), cut]).astype("<f4")
    if not np.isfinite(rows).all():
        return False
    store({key: row.tobytes() for key, row in zip(keys, rows, strict=True)})
    return True


def cached_rows(values: list[bytes], width: int) -> tuple[Tensor, list[bool]]:
    """The embeddings in the cache's values, and then one of zeros; and which were truncated."""
    joined = bytearray().join([*values, bytes(4 * (width + 1))])
    table = np.frombuffer(joined, dtype="<f4").reshape(-1, width + 1)
    return torch.from_numpy(table[:, :-1]), (table[:, -1] > 0).tolist()
