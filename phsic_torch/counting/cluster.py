"""Counting files on a Dask cluster.

Workers read their own shards and keep every pair, however rare, under their own vocabulary.
The tables merge in a tree, and the threshold and the lists apply only to the total.
"""

import itertools
import threading
import warnings
from dataclasses import replace
from typing import Any

import torch

from phsic_kernels.checks import warn
from phsic_kernels.devices import in_plain_mode
from phsic_streaming.counts import StreamCounts
from phsic_streaming.settings import CountSettings
from phsic_torch.counting.inputs import Input
from phsic_torch.counting.ledger import Ledger
from phsic_torch.counting.resume import Bookmark, Cursor, count_from
from phsic_torch.errors import import_extra

# Fixed, so that the result does not depend on the size of the cluster or on which workers live.
_SHARD_BYTES = 2**28
_MIN_SHARDS = 8
_catching = threading.Lock()  # the warnings filter is shared by all of a worker's threads

Counted = tuple[Ledger, list[str]]  # with the warnings
NewInput = tuple[Input, list[Bookmark]]  # with the bookmarks to look out for in it


def count_on_cluster(ledger: Ledger, inputs: list[NewInput], client: Any, progress: Any) -> None:
    """Add new inputs to a count, all or none."""
    distributed = import_extra("distributed", "dask")
    pieces, level, sizes, marks = -(-_MIN_SHARDS // len(inputs)), [], list[Any](), []
    # Workers make no lists, so a measure that is a function need not travel to them.
    recipe = replace(ledger.stream.settings, measure="pmi"), ledger.stream.device
    for source, sought in inputs:
        shards = source.shards(max(pieces, source.nbytes // _SHARD_BYTES))
        level += [client.submit(_count_shard, shard, *recipe, pure=False) for shard in shards]
        sizes += [client.submit(_records, shard) for shard in level[len(sizes) :]]
        marks.append(client.submit(_bookmark, source, sought, sizes[-len(shards) :], pure=False))
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        merged = [client.submit(_merged, *pair, pure=False) for pair in pairs]
        level = merged + level[2 * len(merged) :]
    try:
        for size in distributed.as_completed(sizes, loop=client.loop):
            progress(size.result())
        (total, messages), read = level[0].result(), client.gather(marks)
    except distributed.KilledWorker as error:
        raise OSError(
            "workers keep dying while counting, so their files were not counted: see their logs, "
            "and give them more memory or the count a smaller `memory=`"
        ) from error
    finally:
        client.cancel(level + sizes + marks)
    total.bookmarks = [mark for mark, _ in read if mark.records]
    ledger.merge(total)
    for message in itertools.chain(messages, *(told for _, told in read)):
        warn(message)


@in_plain_mode
def _count_shard(shard: Input, settings: CountSettings, device: torch.device) -> Counted:
    ledger = Ledger(StreamCounts(settings, device))
    messages = count_from(Cursor(shard), ledger, lambda _: None)
    ledger.stream.flush()
    return ledger, messages


def _records(shard: Counted) -> int:
    return shard[0].records_read()


def _bookmark(source: Input, sought: list[Bookmark], sizes: list[int]) -> tuple[Bookmark, Any]:
    """A file's bookmark, and the reader's warnings, which would stay in a worker's log."""
    cursor = Cursor(source)
    cursor.sought = list(sought)
    with _catching, warnings.catch_warnings(record=True, action="always") as caught:
        if first := cursor.peek(2**16):
            source.batch(first, 0)  # gives any hint about how to read the file
        cursor.skip_to(sum(sizes))  # a log may have grown since its shards were counted
        cursor.warn_of_copies()
        for _ in cursor:
            pass
    return cursor.mark, [str(w.message) for w in caught if source.path in str(w.message)]


def _merged(first: Counted, second: Counted) -> Counted:
    # A task may run again after a worker dies, so its inputs must stay as they are.
    ledger = first[0].copy()
    ledger.merge(second[0])
    return ledger, first[1] + second[1]
