"""Scoring a file batch by batch, as it is written out."""

from typing import Self

import torch
from torch import Tensor

from phsic_kernels.devices import in_plain_mode
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Shard
from phsic_torch.io import PairBatch
from phsic_torch.results import progress_bar
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import Tally


class ScoreStream:
    """Many batches under one progress bar, one numbering of rows and one closing warning."""

    def __init__(self, scorer: Scorer) -> None:
        self._form, self._tally = scorer._form(), Tally()
        self._bar = progress_bar("scoring")

    @in_plain_mode
    def score(self, batch: PairBatch) -> Tensor:
        shard = Shard(as_pairs(batch.xs, batch.ys), self._tally.rows, self._bar.update)
        chunks = shard.batches(self._form.space.batch_rows())
        return torch.cat([self._form.score(*chunk, self._tally) for chunk in chunks])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._bar.close()
        if error_type is None:
            self._tally.warn("their scores are nan")
