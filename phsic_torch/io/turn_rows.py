"""The record shape of exports that give each turn of a conversation a row of its own."""

import copy
import datetime
import math
import re
from collections import OrderedDict
from typing import Any, NamedTuple, Self

from phsic_torch.errors import InputError
from phsic_torch.io.examples import Example, RecordShape, Sample
from phsic_torch.io.fields import (
    AUTHOR_NAME,
    CONVERSATION_NAME,
    SPEAKER_NAME,
    TIME_NAME,
    TURN_TEXT_NAMES,
    Y_NAMES,
    are_speakers,
    holds_sentences,
    is_number,
    name_key,
    usual_pair,
    wordy_fields,
)
from phsic_torch.io.nested import optional, text_of, value_at
from phsic_torch.io.options import RowError, excerpt
from phsic_torch.io.turns import MAX_HISTORY, content_text, is_unspoken

MAX_OPEN_CONVERSATIONS = 100_000  # remembered at once, where their rows are interleaved

_ORDER_NAME = re.compile(r"(turn|utterance)(id|idx|index|no|num|number)?|(message)(idx|index)")
_PARENT_NAME = re.compile(r"parent(message)?id|(in)?replyto(id)?")
_OWN_ID_NAME = re.compile(r"(message|utterance|comment)?id")


class _Columns(NamedTuple):
    text: str
    conversation: str | None  # in a tree of replies, the message's own id
    speaker: str | None
    order: str | None
    parent: str | None


class _SoFar(NamedTuple):
    turns: tuple[str, ...] = ()
    row: int = 0  # of the last turn
    order: float = -math.inf


class RowPerTurn(RecordShape):
    """Each row answers the one before it in its conversation, or the one that it names."""

    spans_records = True

    def __init__(self, sample: Sample, columns: _Columns) -> None:
        super().__init__(sample, columns)
        self._columns = columns
        speakers = sample.preview.top_values(columns.speaker) if columns.speaker else []
        voices = {name_key(str(speaker)) for speaker in speakers}
        # Task-oriented corpora call the assistant "system".
        self._system_speaks = "system" in voices and len(voices) == 2
        self._open: OrderedDict[str | None, _SoFar] = OrderedDict()
        self._key = ""

    @classmethod
    def find(cls, sample: Sample) -> Self | None:
        twice = sample.chosen_twice()
        if not sample.preview.names or not (twice or sample.is_open):
            return None
        columns = _columns(sample, twice)
        if columns is None or (twice and not (columns.conversation or columns.speaker)):
            return None
        if not twice and (usual := usual_pair(sample.preview.names)):
            x, y = (sample.preview.top_name(index) for index in usual)
            if not _is_fixed_within(sample, x, columns):
                return None
            raise _fits_two(sample, x, y, columns)
        if not twice and (other := _second_text(sample, columns)):
            raise _fits_two(sample, columns.text, other, columns)
        answered = "the row before it"
        if columns.parent:
            answered = f"the row that {excerpt(columns.parent)} names"
        elif columns.conversation:
            answered += f" with the same {excerpt(columns.conversation)}"
        sample.guesses.append(
            f"{excerpt(columns.text)} is a turn, which answers {answered} (`x=` and `y=` override)"
        )
        return cls(sample, columns)

    def for_one_pass(self) -> Self:
        fresh = copy.copy(self)
        fresh._open = OrderedDict()
        return fresh

    def pairs(self, record: Any) -> list[Example]:
        columns = self._columns
        if columns.conversation:  # a spreadsheet may give it in a conversation's first row only
            self._key = text_of(value_at(record, [columns.conversation])).strip() or self._key
        before, row, last = self._open.get(self._answered(record), _SoFar())
        place = text_of(optional(record, columns.order)) if columns.order else ""
        order = _rank(place, last)
        if order < last:
            raise RowError(
                f"the turn at {excerpt(place)} follows a later one, so the rows need sorting"
            )
        text = content_text(optional(record, columns.text)) if self._speaks(record) else ""
        turns = (*before[1 - MAX_HISTORY :], text) if text else before
        self._open[self._key] = _SoFar(turns, self.records_read if text else row, order)
        self._open.move_to_end(self._key)
        if len(self._open) > MAX_OPEN_CONVERSATIONS:
            self._open.popitem(last=False)
        return (
            [Example(before[-1], text, before, rows=(row, self.records_read))]
            if before and text
            else []
        )

    def _answered(self, record: Any) -> str | None:
        if self._columns.parent is None:
            return self._key
        parent = text_of(optional(record, self._columns.parent)).strip()
        parent = parent if parent in self._open else parent.removesuffix(".0")  # as pandas writes
        if parent and parent not in self._open:
            raise RowError(f"it answers {excerpt(parent)}, which is not among the rows before it")
        return parent or None

    def _speaks(self, record: Any) -> bool:
        speaker = optional(record, self._columns.speaker) if self._columns.speaker else None
        return not is_unspoken(speaker) or (
            self._system_speaks and name_key(str(speaker)) == "system"
        )


def _rank(place: str, default: float) -> float:
    """A turn's number or time, to check the order by."""
    if is_number(place):
        return float(place.replace(",", ""))
    try:
        moment = datetime.datetime.fromisoformat(place)
    except ValueError:
        return default
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _columns(sample: Sample, text: str | None) -> _Columns | None:
    preview = sample.preview

    def named(pattern: re.Pattern[str]) -> str | None:
        """A field of such a name, unless it holds what was said, as `user` or `ticket` may."""
        alike = (name for name in preview.top_names if pattern.fullmatch(name_key(name)))
        return next((n for n in alike if not holds_sentences(preview.top_values(n))), None)

    def repeats(name: str | None) -> bool:
        values = list(map(str, preview.top_values(name))) if name else []
        return len(set(values)) < len(values)

    own, parent, conversation = named(_OWN_ID_NAME), named(_PARENT_NAME), named(CONVERSATION_NAME)
    parent = parent if own else None
    conversation = own if parent else conversation or (own if repeats(own) else None)
    speaker = named(SPEAKER_NAME) or next(
        (name for name in preview.top_names if are_speakers(preview.top_values(name))), None
    )
    wordy = [preview.top_name(index) for index in wordy_fields(preview)]
    wordy = [name for name in dict.fromkeys(wordy) if name not in (conversation, speaker, parent)]
    by_key = {name_key(name): name for name in wordy}
    usual = next((by_key[key] for key in TURN_TEXT_NAMES if key in by_key), None)
    is_thread = bool(parent) or (conversation != own and repeats(conversation))
    author = named(AUTHOR_NAME) if usual and is_thread else None
    others = [name for name in wordy if name not in (usual, author)]
    if text is None and not any(name_key(name) in Y_NAMES and usual for name in others):
        if speaker and conversation:
            text = usual or (wordy[0] if len(wordy) == 1 else None)
        elif speaker or parent or (is_thread and (author or not others)):
            text = usual
    speaker = speaker or author
    if text is None or text in (conversation, speaker):
        return None
    order = None if parent or not conversation else named(_ORDER_NAME) or named(TIME_NAME)
    return _Columns(text, conversation, speaker, None if order == text else order, parent)


def _fits_two(sample: Sample, x: str, y: str, columns: _Columns) -> InputError:
    return InputError(
        f"{sample.name} may hold pairs of {excerpt(x)} and {excerpt(y)}, or a turn in each row. "
        f"Name the pair's fields, or give {excerpt(columns.text)} as both `x=` and `y=`"
    )


def _second_text(sample: Sample, columns: _Columns) -> str | None:
    """Another field with a new sentence in most rows, such as each turn's translation."""
    preview = sample.preview
    for index in wordy_fields(preview):
        name, values = preview.top_name(index), preview.top_values(preview.top_name(index))
        plain = {v for v in values if isinstance(v, str) and not v.startswith(("[", "{"))}
        is_varied = 2 * sum(holds_sentences([text]) for text in plain) > len(values)
        if is_varied and name not in columns and not _is_fixed_within(sample, name, columns):
            return name
    return None


def _is_fixed_within(sample: Sample, name: str, columns: _Columns) -> bool:
    """Whether a field describes whole conversations, such as their topic, rather than turns."""
    if columns.conversation is None or columns.speaker is None or name == columns.text:
        return False
    ids, values = (map(str, sample.preview.top_values(n)) for n in (columns.conversation, name))
    rows = list(zip(ids, values, strict=True))
    return len(set(rows)) == len(dict(rows)) < len(rows)
