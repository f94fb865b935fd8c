"""All ordered pairs of distinct places in a document, without enumerating them.

With D the document-by-word count matrix, the pair counts are D^T D less the column sums on the
diagonal. The lower triangle is computed a few rows at a time, so no document needs much memory.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_streaming.builders.base import TokenRecords
from phsic_streaming.compiled import compiled_loops
from phsic_streaming.keys import (
    STEP,
    Chunk,
    as_chunk,
    count_keys,
    join,
    select,
    sort_keys,
    split,
)

MAX_DISTINCT_WORDS = 20_000


@dataclass
class Documents(TokenRecords):
    @property
    def pairing(self) -> str:
        return "documents"

    @property
    def symmetric(self) -> bool:
        return True

    def costs(self) -> Tensor:
        return 2 * self.lengths + 1

    def check_widths(self, first_number: int) -> None:
        """Refuse a document whose pairs, quadratic in its distinct words, would swamp the rest."""
        for index in (self.lengths > MAX_DISTINCT_WORDS).nonzero()[:, 0].tolist():
            distinct = len(count_keys(self.part(index, index + 1).ids)[0])
            if distinct > MAX_DISTINCT_WORDS:
                raise ValueError(
                    f"document {first_number + index:,} has {distinct:,} distinct words, over the "
                    f"limit of {MAX_DISTINCT_WORDS:,} for whole-document pairs. "
                    "Use a window (--window N), or split the document into lines"
                )

    def marginals(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        present = self.ids >= 0
        before = pad(present.cumsum(0), (1, 0))
        sizes = before[pad(self.lengths.cumsum(0), (1, 0))].diff()
        side = self.ids.clamp(min=0), self.per_token(sizes - 1) * present
        return side, side

    def chunks(self) -> Iterator[Chunk]:
        numbers = torch.arange(len(self), device=self.ids.device)
        cells, counts = count_keys(join(self.per_token(numbers), self.ids))
        if not len(cells):
            return
        documents, words = split(cells)
        places = torch.arange(len(cells), device=cells.device)
        starts = torch.searchsorted(documents, numbers).index_select(0, documents)
        entries = split(sort_keys(join(words, places)))[1]  # D's cells, by word

        # A row has no more pairs than it has products, nor than there are columns to its left.
        rows, row_sizes = count_keys(words)
        products = (places - starts + 1).index_select(0, entries).cumsum(0)
        row_ends = row_sizes.cumsum(0)
        bounds = torch.minimum(pad(products[row_ends - 1], (1, 0)).diff(), rows + 1).cumsum(0)
        groups = count_keys(bounds // STEP)[1].cumsum(0) - 1
        loops = compiled_loops(cells, int(products[-1]))
        start = done = 0
        for stop, bound in zip(row_ends[groups].tolist(), bounds[groups].tolist(), strict=True):
            if loops:
                arrays = (part.numpy() for part in (entries[start:stop], starts, words, counts))
                yield as_chunk(loops.product_rows(*arrays, bound - done))
            else:
                yield _product_rows(entries[start:stop], documents, words, counts)
            start, done = stop, bound


def _product_rows(entries: Tensor, documents: Tensor, words: Tensor, counts: Tensor) -> Chunk:
    """The rows of the lower triangle for the words of `entries`, which index the cells of D."""
    shape = int(documents[-1]) + 1, int(words[entries[-1]]) + 1
    left = _sparse(words[entries], documents[entries], counts[entries], shape[::-1])
    near = words < shape[1]
    right = _sparse(documents[near], words[near], counts[near], shape)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        product = torch.sparse.mm(left, right).coalesce()
    xs, ys = product.indices()
    totals = counts.new_zeros(shape[1]).index_add_(0, words[entries], counts[entries])
    sums = product.values().long() - totals[xs] * (xs == ys)
    return select((join(xs, ys), sums), (xs >= ys) & (sums > 0))


def _sparse(rows: Tensor, columns: Tensor, counts: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(
        torch.stack([rows, columns]),
        counts.double(),
        shape,
        device=counts.device,
        check_invariants=False,
        is_coalesced=True,
    )
