"""Counting files on a Dask cluster.

Workers read their own shards and keep every pair, however rare, under their own vocabulary.
The tables merge in a tree, and the threshold and the lists apply only to the total.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from phsic_streaming.settings import Settings
from phsic_streaming.tally import Tally
from phsic_torch.counting.bookmarks import Bookmark, Cursor
from phsic_torch.counting.files import count_input
from phsic_torch.counting.inputs import Input
from phsic_torch.errors import import_extra

if TYPE_CHECKING:
    from phsic_torch.counting.streaming_pmi import StreamingPMI

# Fixed, so that the result does not depend on the size of the cluster or on which workers live.
_SHARD_BYTES = 2**28
_MIN_SHARDS = 8


class _Result(NamedTuple):
    model: "StreamingPMI"
    warnings: list[str]


def check_distributable(settings: Settings) -> None:
    if settings.candidates_kept:
        raise ValueError(
            "a cluster needs the compact or exact counter, without candidates: candidate lists "
            "lose the pairs that are under the threshold in every shard but over it in total"
        )


def count_on_cluster(
    model: "StreamingPMI", sources: list[Input], client: Any, counted: Callable[[int], Any]
) -> _Result:
    """A new counter of all the sources, with the settings of `model`."""
    distributed = import_extra("distributed", "dask")
    pieces = -(-_MIN_SHARDS // len(sources))
    shards = [
        shard
        for source in sources
        for shard in source.shards(max(pieces, source.nbytes // _SHARD_BYTES))
    ]
    recipe = type(model), model._tally.settings, model._tally.device
    level = [client.submit(_count_shard, shard, *recipe, pure=False) for shard in shards]
    marks = [client.submit(_bookmark, source, pure=False) for source in sources]
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        merged = [client.submit(_merged, *pair, pure=False) for pair in pairs]
        level = merged + level[2 * len(merged) :]
    try:
        for mark in distributed.as_completed(marks, loop=client.loop):
            counted(mark.result().records)
        result: _Result = level[0].result()
        result.model._bookmarks = client.gather(marks)
    finally:
        client.cancel(level + marks)
    return result


def _count_shard(
    shard: Input, kind: type["StreamingPMI"], settings: Settings, device: torch.device
) -> _Result:
    model = kind._of(Tally(settings, device))
    notes = count_input(model, Cursor(shard), None, lambda _: None)
    model._tally.flush()
    model._bookmarks = []
    return _Result(model, notes)


def _bookmark(source: Input) -> Bookmark:
    cursor = Cursor(source)
    for columns in cursor.batches:
        cursor.advance(columns)
    return cursor.mark


def _merged(first: _Result, second: _Result) -> _Result:
    # A task may run again after a worker dies, so its inputs must stay as they are.
    return _Result(first.model._copy().merge(second.model), first.warnings + second.warnings)
