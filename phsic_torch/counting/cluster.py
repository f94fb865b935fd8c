"""Counting files on a Dask cluster.

Workers read their own shards and keep every pair, however rare, under their own vocabulary.
The tables merge in a tree, and the threshold and the lists apply only to the total.
"""

import itertools
import operator
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from phsic_kernels.devices import in_plain_mode
from phsic_streaming.counts import StreamCounts
from phsic_streaming.settings import CountSettings
from phsic_torch.counting.bookmarks import Bookmark, Cursor
from phsic_torch.counting.ingest import Input
from phsic_torch.counting.ledger import Ledger
from phsic_torch.counting.resume import count_input
from phsic_torch.errors import import_extra

# Fixed, so that the result does not depend on the size of the cluster or on which workers live.
_SHARD_BYTES = 2**28
_MIN_SHARDS = 8
_catching = threading.Lock()  # the warnings filter is shared by all of a worker's threads


class _Result(NamedTuple):
    ledger: Ledger
    records: int
    warnings: list[str]


def check_distributable(settings: CountSettings) -> None:
    if settings.candidates_kept:
        raise ValueError(
            "a cluster needs the compact or exact counter, without candidates: candidate lists "
            "lose the pairs that are under the threshold in every shard but over it in total"
        )


def count_on_cluster(
    like: StreamCounts, sources: list[Input], client: Any, counted: Callable[[int], Any]
) -> _Result:
    """A new count of all the sources, with the settings and device of `like`."""
    distributed = import_extra("distributed", "dask")
    pieces = -(-_MIN_SHARDS // len(sources))
    by_source = [source.shards(max(pieces, source.nbytes // _SHARD_BYTES)) for source in sources]
    shards = [shard for group in by_source for shard in group]
    # Workers make no lists, so a measure that is a function need not travel to them.
    recipe = replace(like.settings, measure="pmi"), like.device
    level = [client.submit(_count_shard, shard, *recipe, pure=False) for shard in shards]
    sizes = [client.submit(operator.attrgetter("records"), shard) for shard in level]
    ends = itertools.pairwise(itertools.accumulate(map(len, by_source), initial=0))
    marks = [
        client.submit(_bookmark, source, sizes[start:stop], pure=False)
        for source, (start, stop) in zip(sources, ends, strict=True)
    ]
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        merged = [client.submit(_merged, *pair, pure=False) for pair in pairs]
        level = merged + level[2 * len(merged) :]
    try:
        for size in distributed.as_completed(sizes, loop=client.loop):
            counted(size.result())
        result: _Result = level[0].result()
        for mark, messages in client.gather(marks):
            result.ledger.bookmarks += [mark] * bool(mark.records)
            result.warnings.extend(messages)
    except distributed.KilledWorker as error:
        raise OSError(
            "workers keep dying while counting, so their files were not counted: see their logs, "
            "and give them more memory or the count a smaller `memory=`"
        ) from error
    finally:
        client.cancel(level + sizes + marks)
    return result


@in_plain_mode
def _count_shard(shard: Input, settings: CountSettings, device: torch.device) -> _Result:
    ledger = Ledger(StreamCounts(settings, device))
    cursor = Cursor(shard)
    messages = count_input(ledger, cursor, lambda _: None)
    ledger.stream.flush()
    ledger.bookmarks = []
    return _Result(ledger, cursor.mark.records, messages)


def _bookmark(source: Input, shard_sizes: list[int]) -> tuple[Bookmark, list[str]]:
    """A file's bookmark, and the reader's warnings, which would stay in a worker's log."""
    cursor = Cursor(source)
    with _catching, warnings.catch_warnings(record=True, action="always") as caught:
        if first := cursor.peek(2**16):
            source.batch(first, 0)  # gives any hint about how to read the file
        cursor.skip_to(sum(shard_sizes))  # a log may have grown since its shards were counted
        for _ in cursor:
            pass
    messages = [str(warning.message) for warning in caught]
    return cursor.mark, [message for message in messages if source.path in message]


def _merged(first: _Result, second: _Result) -> _Result:
    # A task may run again after a worker dies, so its inputs must stay as they are.
    ledger = first.ledger.copy()
    ledger.merge(second.ledger)
    return _Result(ledger, first.records + second.records, first.warnings + second.warnings)
