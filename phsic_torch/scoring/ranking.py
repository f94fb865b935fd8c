"""Scores as the lists of hits that `rank` and `search` return."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.inputs import Values
from phsic_torch.results import Table

Hits = Table[dict[str, Any]]


def best_first(scores: Tensor) -> Tensor:
    """Positions by falling score. Ties keep their order, and NaN comes last."""
    lowest = scores.masked_fill(scores.isnan(), -math.inf)
    return lowest.argsort(descending=True, stable=True)


def as_hits(ids: Iterable[int], scores: Iterable[float], text: Callable[[int], Any] | None) -> Hits:
    hits = [{"corpus_id": i, "score": score} for i, score in zip(ids, scores, strict=True)]
    if text:
        hits = [hit | {"text": text(int(hit["corpus_id"]))} for hit in hits]
    return Table(hits, ["corpus_id", "score", *(["text"] if text else [])])


def distinct(values: Values) -> tuple[Values, Tensor]:
    """The distinct values, and each value's place among them.

    Scoring each once gives equal values equal scores, which rounding might otherwise spoil.
    """
    if isinstance(values, Tensor):
        if not values.isfinite().all():  # left as it is, so that the error names the right row
            return values, torch.arange(len(values), device=values.device)
        unique, places = torch.unique(values.detach(), dim=0, return_inverse=True)
        return unique, places
    seen: dict[str, int] = {}
    positions = [seen.setdefault(text, len(seen)) for text in values]
    return list(seen), torch.tensor(positions, dtype=torch.long, device="cpu")
