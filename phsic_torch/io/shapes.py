"""The table of record shapes: records whose pairs are not simply two of their fields.

To add a shape, write a subclass of `RecordShape` and list it in `SHAPES`. It then serves every
format, shards and the writers. A file that has none of these shapes, or whose fields the caller
names, is read by `fields`.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from phsic_torch.io.chunks import Chunk, FileTable, Position, Preview, strings
from phsic_torch.io.fields import name_key, usual_pair
from phsic_torch.io.nested import child_of, text_of, utf8
from phsic_torch.io.options import BadRows, ReadChoices, RowError


class Example(NamedTuple):
    """One pair, or one text, that a record holds."""

    texts: list[str]
    record: Any = (
        None  # what a writer passes on for it, if not the record as it stands (JSON, Parquet)
    )


class RecordShape(ABC):
    """One way in which records hold pairs. Each pass over a file gets an instance of its own."""

    spans_records = False  # it remembers earlier records, so reading cannot start in the middle

    def __init__(self, needed: list[str]) -> None:
        self.needed = needed

    @staticmethod
    @abstractmethod
    def find(preview: Preview) -> list[str]:
        """The names of the fields to read, which become `needed`. Empty for another shape."""

    @abstractmethod
    def pairs(self, record: Any) -> list[Example]:
        """The record's pairs, perhaps none. Raises RowError for a bad record."""

    def texts(self, record: Any) -> list[Example]:
        """The record's single texts: by default, the y of each pair."""
        return [Example(example.texts[1:]) for example in self.pairs(record)]


class Chat(RecordShape):
    """A list of messages, whose adjacent turns are the pairs."""

    _KEYS = ("message", "conversation", "dialog", "dialogue", "turn")
    _UNSPOKEN_ROLES = ("system", "developer", "tool", "function")

    @staticmethod
    def find(preview: Preview) -> list[str]:
        if usual_pair(preview.names or []):
            return []
        return [name for name in preview.lists if name_key(name) in Chat._KEYS][:1]

    def pairs(self, record: Any) -> list[Example]:
        turns = self._turns(record)
        # Each pair of a longer chat is passed on as a chat of those two messages.
        return [
            Example([x, y], None if len(turns) == 2 else {**record, self.needed[0]: [one, other]})
            for (one, x), (other, y) in itertools.pairwise(turns)
        ]

    def texts(self, record: Any) -> list[Example]:
        return [Example([text]) for _, text in self._turns(record)]

    def _turns(self, record: Any) -> list[tuple[Any, str]]:
        messages = child_of(record, self.needed[0])
        if not isinstance(messages, list):
            raise RowError(f"{self.needed[0]!r} is not a list")
        return [(message, text_of(message)) for message in messages if self._is_spoken(message)]

    def _is_spoken(self, message: Any) -> bool:
        if not isinstance(message, dict):
            return True
        role = message.get("role") or message.get("from")
        only_calls = message.get("tool_calls") and not message.get("content")
        return str(role).lower() not in self._UNSPOKEN_ROLES and not only_calls


SHAPES: list[type[RecordShape]] = [Chat]  # the first that fits a file is used


def find_shape(preview: Preview | None, choices: ReadChoices) -> RecordShape | None:
    if preview is None or (choices.x, choices.y, choices.field) != (None, None, None):
        return None
    return next((shape(needed) for shape in SHAPES if (needed := shape.find(preview))), None)


def shaped_chunks(
    table: FileTable,
    shape: RecordShape,
    pairs: bool,
    bad: BadRows,
    start: Position | None,
    records: bool,
) -> Iterator[Chunk]:
    """A file's pairs, or its texts, each with the number of the record that gave it."""
    read = shape.pairs if pairs else shape.texts
    for objects in table.objects(shape.needed, bad, start, records):
        examples: list[Example] = []
        origins: list[int] = []
        for index, record in enumerate(objects.columns[0]):
            try:
                examples += read(record)
            except RowError as error:
                bad.report(table.place(objects.numbers[index]), error)
            origins += [index] * (len(examples) - len(origins))
        columns = [
            strings([utf8(one.texts[side]) for one in examples]) for side in range(1 + pairs)
        ]
        chunk = objects.derived(columns, origins)
        if records and any(one.record is not None for one in examples):
            chunk.records = [table.replaced(chunk.records[0], [one.record for one in examples])]
        if shape.spans_records:
            chunk.position = None
        yield chunk
