"""Counting files on this machine."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from phsic_torch.counting.bookmarks import Bookmark, Cursor, is_regular_file
from phsic_torch.counting.feeding import Feed
from phsic_torch.counting.inputs import Columns
from phsic_torch.errors import InputError

if TYPE_CHECKING:
    from phsic_torch.counting.streaming_pmi import StreamingPMI


def count_input(
    model: "StreamingPMI", cursor: Cursor, passed: Bookmark | None, counted: Callable[[int], Any]
) -> list[str]:
    """Count the rest of an input, and give the warnings. Its bookmark moves with the counts."""
    source = cursor.source
    feed = Feed(model._tally, source.reading.window, source.reading.two_sided)
    feed.records = cursor.mark.records
    listed = False

    def advance(_: int) -> None:
        nonlocal listed
        if not listed:
            model._bookmarks = [m for m in model._bookmarks if m is not passed] + [cursor.mark]
            listed = True
        cursor.advance(columns)
        counted(len(columns[0]))

    for columns in _read_ahead(cursor.batches) if is_regular_file(source.path) else cursor.batches:
        try:
            with model._changing():
                feed.add([source.batch(columns, cursor.mark.records)], advance)
        except ValueError as error:
            raise InputError(f"{source.path}: {error}") from None
    return [f"{source.path}: {message}" for message in feed.warnings()]


def _read_ahead(batches: Iterator[Columns]) -> Iterator[Columns]:
    """Read the next batch while this one is counted. Not for pipes, whose reads may never end."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (columns := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield columns
