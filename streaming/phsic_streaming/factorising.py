"""Word vectors from pair counts: a randomised SVD of smoothed positive PMI.

The settings are those of Levy, Goldberg and Dagan (2015): contexts smoothed by the power 0.75, no
shift, and singular vectors that are not weighted by their singular values.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import both_orders, concatenate, join, select, split, sum_by_key
from phsic_streaming.measures import SMOOTHING

_COVERAGE = 0.98  # of all pairs: about what words seen five times or more make up in a small corpus
_LEAST_WORDS = 5000
_OVERSAMPLING = 20
_POWER_STEPS = 6
_ROUNDING = 1e-5  # bits, under which a float32 PMI cannot be told from zero

Product = Callable[[Tensor], Tensor]  # of a sparse square matrix with a dense one


def _positive_part(xs: Tensor, ys: Tensor, values: Tensor, size: int) -> Product:
    """A weighted bag of rows is this product, and is faster than torch's sparse one."""
    kept = (values > _ROUNDING).nonzero()[:, 0]
    xs, ys, values = (entries.index_select(0, kept) for entries in (xs, ys, values))
    starts = torch.searchsorted(xs, torch.arange(size, device=xs.device))
    return lambda dense: embedding_bag(ys, dense, starts, mode="sum", per_sample_weights=values)


def frequent_words(stream: StreamCounts, max_words: int | None) -> Tensor:
    """The ids of the words that get a vector, most frequent first."""
    totals, order = stream.word_totals().sort(descending=True, stable=True)
    if max_words is None and len(totals):
        covering = int((totals.cumsum(0).double() < _COVERAGE * 2 * stream.marginals.total).sum())
        return order[totals >= totals[min(max(covering, _LEAST_WORDS), len(totals) - 1)].clamp(1)]
    return order[totals > 0][:max_words]


def word_vectors(stream: StreamCounts, words: Tensor, dim: int) -> Tensor:
    """A float32 row for each of the word ids: of length 1, or 0 if it has no associate."""
    keys, counts = _both_ways(stream, words)
    xs, ys = split(keys)
    totals = stream.word_totals()[words].double()
    contexts = totals**SMOOTHING
    # The measure "smoothed-pmi", with the terms of single words worked out once.
    as_word, as_context = totals.log2().float(), (contexts / contexts.sum()).log2().float()
    joint = counts.float().log2_()
    matrix, transposed = (
        _positive_part(xs, ys, joint - x.index_select(0, xs) - y.index_select(0, ys), len(words))
        for x, y in ((as_word, as_context), (as_context, as_word))
    )
    shape = len(words), min(dim + _OVERSAMPLING, len(words))
    seeded = torch.Generator().manual_seed(stream.settings.seed)  # a CPU's, for every device
    basis = torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu")
    return normalize(_singular_vectors(matrix, transposed, basis.to(words.device), dim), dim=1)


def _both_ways(stream: StreamCounts, words: Tensor) -> tuple[Tensor, Tensor]:
    """c(x,y) + c(y,x) among these words, in order, by keys made of their places in `words`."""
    places = torch.full_like(stream.marginals.left, -1)
    places[words] = torch.arange(len(words), device=words.device)
    kept = [(words[:0], words[:0])]
    for keys, counts in stream.table.chunks():
        xs, ys = (places.index_select(0, side) for side in split(keys))
        kept.append(select((join(xs, ys), counts), xs | ys >= 0))
    keys, counts = concatenate(kept)
    twice = True if stream.symmetric else torch.eq(*split(keys))
    return sum_by_key(*both_orders(keys, counts + counts * twice))


def _singular_vectors(matrix: Product, transposed: Product, basis: Tensor, dim: int) -> Tensor:
    """The left singular vectors U of the `dim` largest singular values, by subspace iteration."""
    for _ in range(_POWER_STEPS + 1):
        basis = torch.linalg.qr(transposed(matrix(basis))).Q.contiguous()
    projected = matrix(basis)  # U S, but for a rotation
    squares, rotation = torch.linalg.eigh(projected.double().T @ projected.double())
    squares, rotation = squares.flip(0)[:dim], rotation.flip(1)[:, :dim]
    weights = torch.where(squares > 1e-10 * squares[0], squares.rsqrt(), 0)
    vectors: Tensor = projected @ (rotation * weights).float()
    # A singular vector's sign is arbitrary, so fix it.
    return vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
