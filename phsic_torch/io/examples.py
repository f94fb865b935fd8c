"""What every record shape has in common: how it is found, and how its records become pairs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from phsic_torch.io.chunks import Chunk, FileTable, Position, Preview, strings
from phsic_torch.io.fields import find_field
from phsic_torch.io.labels import LabelField, find_label, negative_fields, wrong_replies
from phsic_torch.io.nested import optional, text_of, utf8, value_at
from phsic_torch.io.options import BadRows, ReadChoices, RowError
from phsic_torch.io.turns import MAX_HISTORY

_CHUNK_EXAMPLES = 8192


@dataclass(slots=True)
class Example:
    """One pair that a record holds."""

    x: str
    y: str
    turns: Sequence[str] = ()  # the context is those before `end`: a chat's pairs share one list
    end: int | None = None
    changes: dict[str | None, Any] | None = None  # to a record that holds more than this pair
    rows: tuple[int, int] | None = None  # which records of the file hold x and y, if two do
    is_true: bool = True
    negatives: Sequence[str] = ()

    def context(self) -> list[str]:
        end = len(self.turns) if self.end is None else self.end
        return list(self.turns[max(end - MAX_HISTORY, 0) : end])


@dataclass
class Sample:
    """What a shape is told by: a file's first records, and what the caller said."""

    name: str
    preview: Preview
    choices: ReadChoices
    guesses: list[str] = field(default_factory=list)

    def chosen(self) -> tuple[int | None, int | None]:
        """The fields that the caller named as x and as y."""
        x = find_field(self.name, self.preview, self.choices.x, "`x=`")
        return x, find_field(self.name, self.preview, self.choices.y, "`y=`")

    def chosen_twice(self) -> str | None:
        """The field named as both x and y, which says that it holds the turns of a dialogue."""
        x, y = self.chosen()
        return self.preview.top_name(x) if x is not None and x == y else None

    @property
    def is_open(self) -> bool:
        return self.choices.x is None and self.choices.y is None


class RecordShape(ABC):
    """One way in which records hold pairs."""

    records_read = 0
    spans_records = False  # it remembers earlier records, so reading cannot start in the middle

    def __init__(self, sample: Sample, fields: Sequence[str | None]) -> None:
        """`fields` are the top-level ones that it reads. The label and negatives are added."""
        preview = self.preview = sample.preview
        self.weight = find_field(sample.name, preview, sample.choices.weight, "`weight=`")
        used = [name for name in fields if name is not None]
        taken = [i for i in range(len(preview.kinds)) if preview.top_name(i) in used]
        taken += [] if self.weight is None else [self.weight]
        self.label: LabelField | None = find_label(
            sample.name, preview, sample.choices, taken, sample.guesses
        )
        self.negatives = [name for name in negative_fields(preview) if name not in used]
        others = [self.weight, self.label.index if self.label else None]
        used += [preview.top_name(index) for index in others if index is not None]
        self.needed = list(dict.fromkeys(used + self.negatives))

    @classmethod
    @abstractmethod
    def find(cls, sample: Sample) -> Self | None:
        """This shape, if the file has it."""

    @abstractmethod
    def pairs(self, record: Any) -> list[Example]:
        """The record's pairs, perhaps none. Raises RowError for a bad record."""

    def texts(self, record: Any) -> list[str]:
        """The record's single texts: by default, the y of each pair."""
        return [example.y for example in self.pairs(record)]

    def for_one_pass(self) -> "RecordShape":
        """A copy that remembers no records."""
        return copy.copy(self)

    def chunks(
        self, table: FileTable, bad: BadRows, start: Position | None, records: bool, pairs: bool
    ) -> Iterator[Chunk]:
        """The file's pairs, or its texts, each with the number of the record that gave it."""
        shape = self.for_one_pass()
        for objects in table.objects(self.needed, bad, start, records):
            found: list[tuple[int, Example, str]] = []
            for index, record in enumerate(objects.columns[0]):
                shape.records_read += 1
                try:
                    weight = shape._weight(record)
                    if pairs:
                        found += ((index, one, weight) for one in shape._judged(record))
                    else:
                        found += ((index, Example("", text), "") for text in shape.texts(record))
                except RowError as error:
                    bad.report(table.place(objects.numbers[index]), error)
            for at in range(0, max(len(found), 1), _CHUNK_EXAMPLES):
                chunk = self._chunk(table, objects, found[at : at + _CHUNK_EXAMPLES], pairs)
                chunk.position = None if at or self.spans_records else objects.position
                yield chunk

    def _chunk(
        self, table: FileTable, objects: Chunk, found: list[tuple[int, Example, str]], pairs: bool
    ) -> Chunk:
        origins = np.array([index for index, _, _ in found], dtype=np.intp)
        examples = [example for _, example, _ in found]
        texts = [[one.x for one in examples]] if pairs else []
        texts.append([one.y for one in examples])
        if self.weight is not None:
            texts.append([weight for _, _, weight in found])
        chunk = Chunk([strings(list(map(utf8, t))) for t in texts], objects.numbers[origins], [])
        if objects.records:
            chunk.records = [table.rewritten(objects, origins, [one.changes for one in examples])]
        chunk.examples = np.fromiter(examples, object, len(examples))
        if self.label:
            chunk.is_true = np.array([one.is_true for one in examples], dtype=bool)
        return chunk

    def _weight(self, record: Any) -> str:
        if self.weight is None:
            return ""
        return text_of(value_at(record, self.preview.paths[self.weight]))

    def _judged(self, record: Any) -> list[Example]:
        """The record's pairs. Its label and its wrong replies concern the last of them."""
        examples = self.pairs(record)
        if not examples:
            return examples
        last, cleared = examples[-1], list(self.negatives)
        wrong = (text for name in self.negatives for text in wrong_replies(optional(record, name)))
        last.negatives = [text for text in wrong if text != last.y]
        if self.label:
            last.is_true = self.label.is_true(
                optional(record, *self.preview.paths[self.label.index])
            )
            cleared += [] if last.is_true else [self.preview.top_name(self.label.index)]
        for example in examples[:-1] if cleared else ():
            example.changes = {**(example.changes or {}), **dict.fromkeys(cleared)}
        return examples
