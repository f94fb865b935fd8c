"""The table of record shapes: records that are more than two fields of text.

To add a shape, write a subclass of `RecordShape` and list it in `SHAPES`. It then serves every
format, shards and the writers. A file that has none of these shapes is read by `fields`.
"""

import itertools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import Chunk, FileTable, Position
from phsic_torch.io.examples import Example, RecordShape, Sample
from phsic_torch.io.fields import (
    X_NAMES,
    Y_NAMES,
    choose_pair,
    holds_sentences,
    name_key,
    usual_pair,
    wordy_fields,
)
from phsic_torch.io.nested import optional, value_at
from phsic_torch.io.options import BadRows, RowError, excerpt
from phsic_torch.io.turn_rows import RowPerTurn
from phsic_torch.io.turns import (
    Turn,
    context_text,
    context_turns,
    has_end_marks,
    is_conversation,
    is_list,
    is_message,
    is_transcript,
    reply_text,
    turns_in,
    written_like,
)

CHAT_NAMES = ["message", "conversation", "dialog", "dialogue", "turn"]
_OTHER_CHAT_NAMES = ["chat", "utterance", "data", "log"]  # only where nothing else is a reply
_CHOSEN_NAMES = ["chosen", "chosenresponse", "chosenanswer"]
_PROMPT_NAMES = ["prompt", "instruction", "question", "query", "context", "input", "history"]


class Chat(RecordShape):
    """A list of messages or a transcript, whose adjacent turns are the pairs.

    The last reply may stand apart, in a field of its own.
    """

    def __init__(self, sample: Sample, chat: str | None, reply: str | None = None) -> None:
        super().__init__(sample, [chat, reply])
        self._chat = chat  # None where the record itself is the list
        self._reply = reply

    @classmethod
    def find(cls, sample: Sample) -> Self | None:
        preview = sample.preview
        if name := sample.chosen_twice():
            return cls(sample, name) if _holds_turns(sample, name) else None
        names = [name for name in preview.top_names if name != "source"]  # here, of the data
        is_pair = usual_pair(names) or (_first(sample, ["source"]) and _first(sample, ["target"]))
        if not sample.is_open or is_pair or _first(sample, _CHOSEN_NAMES):
            return None
        if any(isinstance(row, list) and is_conversation(row) for row in preview.rows):
            return cls(sample, None)
        chats = _chat_fields(sample)
        if len(chats) > 1:
            raise InputError(
                f"{sample.name} has a chat in each of {' and '.join(map(excerpt, chats[:4]))}. "
                "Choose one, by giving its name as both `x=` and `y=`"
            )
        reply = _first(sample, ["response", "reply", "completion"])
        return cls(sample, chats[0], reply) if chats else None

    def pairs(self, record: Any) -> list[Example]:
        value, turns = self._turns(record)
        texts = [turn.text for turn in turns]
        whole = len(turns) == 2
        return [
            Example(a.text, b.text, texts, end, None if whole else self._cut(record, value, a, b))
            for end, (a, b) in enumerate(itertools.pairwise(turns), 1)
        ]

    def texts(self, record: Any) -> list[str]:
        return [turn.text for turn in self._turns(record)[1]]

    def _turns(self, record: Any) -> tuple[Any, list[Turn]]:
        value = record if self._chat is None else value_at(record, [self._chat])
        if not isinstance(value, list | str | None):
            raise RowError(f"{self._chat or 'the record'!r} is not a list")
        turns = turns_in(value)
        reply = reply_text(optional(record, self._reply)) if self._reply else ""
        if reply.strip() and not (len(turns) > 1 and turns[-1].text == reply):
            turns.append(Turn(reply, None))
        return value, turns

    def _cut(self, record: Any, value: Any, one: Turn, other: Turn) -> dict[str | None, Any]:
        """The changes that leave only this pair of a longer chat."""
        if other.message is None:
            return {self._chat: written_like(value, [one])}
        changes = {self._chat: written_like(value, [one, other])}
        return {**changes, self._reply: None} if self._reply else changes


class Preference(Chat):
    """A `chosen` reply beside a `rejected` one, either after a chat or as the end of one."""

    def __init__(self, sample: Sample, chat: str, reply: str | None, prompt: str | None) -> None:
        super().__init__(sample, chat, reply)
        self._prompt = prompt
        self.needed += [prompt] if prompt else []

    @classmethod
    def find(cls, sample: Sample) -> Self | None:
        chosen, preview = _first(sample, _CHOSEN_NAMES), sample.preview
        if chosen is None or not sample.is_open or preview.holds_numbers(chosen):
            return None
        prompt = _first(sample, _PROMPT_NAMES + X_NAMES)
        if any(map(_is_exchange, preview.top_values(chosen))):
            return cls(sample, chosen, None, prompt)
        if chat := _first(sample, CHAT_NAMES):
            return cls(sample, chat, chosen, None)
        others = [preview.top_name(index) for index in wordy_fields(preview)]
        others = [name for name in others if not name_key(name).startswith(("chosen", "rejected"))]
        is_asked = any(holds_sentences(preview.top_values(name)) for name in others)
        if not is_asked and prompt in (None, _first(sample, ["source"])):
            raise InputError(
                f"{sample.name} has chosen replies but no context that they answer. "
                "Add a field named 'prompt', or name the context's field with `x=`"
            )
        return None  # a prompt and its reply, which other shapes read

    def _turns(self, record: Any) -> tuple[Any, list[Turn]]:
        value, turns = super()._turns(record)
        if len(turns) == 1 and self._prompt:  # the reply alone, in this record
            prompt = context_text(optional(record, self._prompt))
            if prompt.strip() and prompt != turns[0].text:
                turns.insert(0, Turn(prompt, None))
        return value, turns


class ContextAndReply(RecordShape):
    """Two fields, where the context is a list of turns or has a `history` before it."""

    def __init__(self, sample: Sample, fields: list[int], extra: str | None = None) -> None:
        self._fields = fields
        self._extra = extra
        names = [sample.preview.top_name(index) for index in fields[:2]]
        history = _first(sample, ["history", "chathistory"])
        is_apart = history is not None and history not in names and _holds_turns(sample, history)
        self._history = history if is_apart else None
        super().__init__(sample, [*names, extra, self._history])

    @classmethod
    def find(cls, sample: Sample) -> Self | None:
        shape = cls(sample, _two_fields(sample))
        return shape if shape._has_turns() else None

    def pairs(self, record: Any) -> list[Example]:
        context, reply = (value_at(record, self.preview.paths[i]) for i in self._fields[:2])
        x = self._x(record, context)
        turns = context_turns(context if self._extra is None else x)
        if self._history and (earlier := optional(record, self._history)):
            if isinstance(earlier, list):  # perhaps of [question, answer]
                earlier = [t for one in earlier for t in (one if isinstance(one, list) else [one])]
            turns = [turn.text for turn in turns_in(earlier)] + turns
        return [Example(x, reply_text(reply), turns)]

    def _x(self, record: Any, context: Any) -> str:
        return context_text(context)

    def _has_turns(self) -> bool:
        values = (v for index in self._fields[:2] for v in self.preview.values(index))
        listed = any(isinstance(value, list) or is_message(value) for value in values)
        return self._is_text() and (listed or self._history is not None)

    def _is_text(self) -> bool:
        kinds = [self.preview.kinds[index] for index in self._fields[:2]]
        return self.preview.names is not None and "vector" not in kinds


class Instruction(ContextAndReply):
    """An instruction and the input that it is about, which together are x."""

    @classmethod
    def find(cls, sample: Sample) -> Self | None:
        names = sample.preview.names or []
        instruction, extra = _first(sample, ["instruction"]), _first(sample, ["input", "context"])
        if sample.choices.x is not None or instruction not in names or extra not in names:
            return None
        y = sample.chosen()[1]
        if y is None:
            reply = _first(sample, ["response", "output", *Y_NAMES, *_CHOSEN_NAMES])
            y = names.index(reply) if reply in names else None
        if y is None or names[y] in (instruction, extra):
            return None
        sample.guesses.append(
            f"x is {excerpt(instruction)} followed by {excerpt(extra)}, and y is "
            f"{excerpt(names[y])} (`x=` and `y=` override)"
        )
        return cls(sample, [names.index(str(instruction)), y], extra)

    def _x(self, record: Any, context: Any) -> str:
        extra = context_text(optional(record, str(self._extra)))
        if not extra.strip() or name_key(extra[:20]) == "noinput":
            return context_text(context)
        return "\n".join(filter(None, [context_text(context), extra]))


class LabelledPairs(ContextAndReply):
    """Two fields with a label that says whether they are a true pair, or with wrong replies."""

    @classmethod
    def find(cls, sample: Sample) -> Self | None:
        shape = cls(sample, _two_fields(sample))
        return shape if shape.label or (shape.negatives and shape._is_text()) else None

    def chunks(
        self, table: FileTable, bad: BadRows, start: Position | None, records: bool, pairs: bool
    ) -> Iterator[Chunk]:
        label, values = self.label, self.preview.values
        everywhere = label is not None and None not in values(label.index)
        if label is None or (self._is_text() and (self.negatives or not everywhere)):
            yield from super().chunks(table, bad, start, records, pairs)
            return
        for chunk in table.chunks([*self._fields, label.index], bad, start, records):  # in bulk
            written = chunk.columns.pop().to_pylist()
            meanings = {text: label.is_true(text) for text in dict.fromkeys(written)}
            chunk.is_true = np.fromiter(map(meanings.__getitem__, written), bool, len(written))
            yield chunk


# The first that fits a file is used. Each refuses a file that it fits in two ways.
SHAPES: list[type[RecordShape]] = [
    Preference,
    Chat,
    RowPerTurn,
    Instruction,
    ContextAndReply,
    LabelledPairs,
]


def find_shape(sample: Sample, pairs: bool) -> RecordShape | None:
    """The file's shape. Single texts are one field of any file but a chat."""
    if not pairs:
        return _chat_of_texts(sample) if sample.choices.field is None else None
    said = len(sample.guesses)
    for kind in SHAPES:
        del sample.guesses[said:]
        if shape := kind.find(sample):
            return shape
    return None


def _chat_of_texts(sample: Sample) -> RecordShape | None:
    values = (v for name in sample.preview.top_names for v in sample.preview.top_values(name))
    if not any(isinstance(v, list) or (isinstance(v, str) and has_end_marks(v)) for v in values):
        return None
    if _first(sample, ["text"]):
        return None
    return Preference.find(sample) or Chat.find(sample)


def _two_fields(sample: Sample) -> list[int]:
    fields, guesses = choose_pair(sample.name, sample.preview, sample.choices)
    sample.guesses += guesses
    return fields


def _first(sample: Sample, keys: list[str]) -> str | None:
    """The top-level field that has the earliest of these names."""
    by_key = {name_key(name): name for name in reversed(sample.preview.top_names)}
    return next((by_key[key] for key in keys if key in by_key), None)


def _holds_turns(sample: Sample, name: str) -> bool:
    values = sample.preview.top_values(name)
    is_turns = any(is_list(value) or is_transcript(value) for value in values)
    return is_turns and not sample.preview.holds_numbers(name)


def _is_exchange(value: Any) -> bool:
    """Whether a reply is given with the conversation before it."""
    try:
        return is_conversation(value) and len(turns_in(value)) > 1
    except RowError:
        return False


def _chat_fields(sample: Sample) -> list[str]:
    preview = sample.preview
    lists = [n for n in preview.top_names if any(map(is_list, preview.top_values(n)))]
    lists = [name for name in lists if not preview.holds_numbers(name)]
    if named := [name for name in lists if name_key(name) in CHAT_NAMES]:
        return named[:1]
    wordy = [preview.top_name(index) for index in wordy_fields(preview)]
    wordy = [name for name in wordy if name_key(name) not in ("system", "tool")]
    if len(wordy) == 1:
        is_named = wordy[0] in lists and name_key(wordy[0]) in _OTHER_CHAT_NAMES
        return wordy if is_named or any(map(_is_exchange, preview.top_values(wordy[0]))) else []
    if set(map(name_key, preview.top_names)) & set(Y_NAMES):
        return []
    return [name for name in lists if any(map(_is_exchange, preview.top_values(name)))]
