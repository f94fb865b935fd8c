"""What was said in a conversation, however it is written down.

Instructions to the model, tool calls, their results and blank messages are not dialogue.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from phsic_torch.io.fields import name_key
from phsic_torch.io.nested import check_depth, text_of, utf8
from phsic_torch.io.options import RowError

MAX_HISTORY = 64  # turns, so that a long chat costs linear time and memory

_TEXT_KEYS = ("content", "text", "value", "utterance", "message", "part")
_CALL_KEYS = ("toolcall", "functioncall", "tooluse")
_UNSPOKEN = re.compile(
    r"system|developer|observation|ipython|environment|reasoning|thinking|tool|function"
    r"|\w*(tool|function|search|computer|mcp)(call|use|result|response|output)\w*"
)
_TOOL_MARKUP = re.compile(
    r"<(tool_call|tool_response|function_calls|function_results)>.*?(</\1>|\Z)"
    r"|(<functioncall>|\[TOOL_CALLS\]|<\|python_tag\|>).*",
    re.S,
)
_NAME = r"(?:### )?(Human|User|USER|Assistant|ASSISTANT|System|SYSTEM|FUNCTION RESPONSE):"
_SPEAKER = re.compile(r"(?:\A\s*|\n\n|(?=### )|\n(?=[A-Z]{2}))" + _NAME)
_SPEAKER_ON_ANY_LINE = re.compile(r"(?:\A\s*|\n)" + _NAME)
_END_MARK = re.compile(r"__(?:eou|eot|EOS)__")


class Turn(NamedTuple):
    text: str
    message: Any  # as the record has it


def spoken_turns(messages: Iterable[Any]) -> list[str]:
    """The texts of a conversation's messages, without instructions, tool traffic and blanks.

    Args:
        messages: Oldest first. Each is a text, or a dict with `role` and `content` (or `from` and
            `value`, or `role` and `parts`), whose content may be a list of parts.

    Returns:
        The spoken turns, oldest first. A message of another form raises `ValueError`.

    Example:
        >>> from phsic_torch.io import spoken_turns
        >>> spoken_turns([{"role": "system", "content": "Be kind."}, "Tea?"])
        ['Tea?']
    """
    try:
        return [turn.text for turn in _spoken(messages)]
    except RowError as error:
        raise ValueError(f"a context cannot be read: {error}") from None


def turns_in(value: Any) -> list[Turn]:
    """The turns of a list of messages, of such a list as JSON text, or of a transcript."""
    if isinstance(value, str):
        if (listed := _parsed_list(value)) is not None:
            return _spoken(listed)
        return _marked_turns(value) if has_end_marks(value) else _transcript_turns(value)
    return _spoken(value if isinstance(value, list) else [value])


def written_like(value: Any, turns: Iterable[Turn]) -> Any:
    """Some of the turns of `value`, in its form."""
    messages = [turn.message for turn in turns]
    if not isinstance(value, str):
        return messages
    if _parsed_list(value) is not None:
        return json.dumps(messages, ensure_ascii=False)
    return "".join(messages).strip(" ")


def context_turns(value: Any) -> list[str]:
    """A context of any form as its newest turns. There is always one, if only the empty text."""
    if isinstance(value, str) and not (is_transcript(value) or _parsed_list(value)):
        return [value]
    return [turn.text for turn in turns_in(value)[-MAX_HISTORY:]] or [""]


def context_text(value: Any) -> str:
    """A context as one text, in which turns are joined by line feeds."""
    if isinstance(value, list) and is_conversation(value):
        return "\n".join(turn.text for turn in _spoken(value))
    return _valid(text_of(value))


def reply_text(value: Any) -> str:
    """A reply, which may be given as the whole conversation that it ends."""
    if is_message(value) or (isinstance(value, list) and is_conversation(value)):
        return "".join(turn.text for turn in turns_in(value)[-1:])
    return _valid(text_of(value))


def without_end_marks(text: str) -> str:
    if not has_end_marks(text):
        return text
    return " ".join(filter(None, map(str.strip, _END_MARK.split(text))))


def has_end_marks(text: str) -> bool:
    """Whether turns end in `__eou__` or the like, as in DailyDialog and the Ubuntu corpus."""
    return "__eou__" in text or "__eot__" in text or "__EOS__" in text


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and (has_end_marks(value) or bool(_SPEAKER.match(value)))


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


def is_conversation(value: Any) -> bool:
    """Whether the value, by its form alone, is a list of messages or a transcript."""
    if isinstance(value, str):
        return is_transcript(value) or is_conversation(_parsed_list(value))
    return isinstance(value, list) and any(map(is_message, value))


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_parsed_list(value)))


def is_unspoken(role: Any) -> bool:
    return isinstance(role, str) and _UNSPOKEN.fullmatch(name_key(role)) is not None


def content_text(content: Any) -> str:
    """What a message's content says aloud. Empty if that is nothing."""
    text = _valid(_content(content, []))
    return text if text.strip() else ""


def _spoken(messages: Iterable[Any]) -> list[Turn]:
    turns: list[Turn] = []
    caller = None  # who spoke the last turn, if that turn only led up to a tool call
    for message in messages:
        role = None
        calls: list[Any] = []
        if isinstance(message, Mapping):
            role = _role(message)
            if is_unspoken(role):
                continue
        text = _valid(_content(message, calls, is_part=False))
        if not text.strip():
            continue
        if role is not None and role == caller:  # "Let me look that up" gives way to the answer
            turns.pop()
        turns.append(Turn(text, message))
        caller = role if calls else None
    return turns


def _role(message: Mapping[str, Any]) -> Any:
    # Not `speaker`: task-oriented corpora call the assistant SYSTEM there.
    role = message.get("role") or message.get("from") or message.get("author")
    return role.get("role") if isinstance(role, Mapping) else role or message.get("type")


def _content(value: Any, calls: list[Any], is_part: bool = True) -> str:
    """The text of a message or of a part of one. Tool calls that are met go into `calls`."""
    if isinstance(value, str):
        if ("<" in value or "[TOOL" in value) and _TOOL_MARKUP.search(value):
            calls.append(value)
            return _TOOL_MARKUP.sub("", value).strip()
        return value
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, (_content(part, calls) for part in value)))
    if not isinstance(value, Mapping):
        return text_of(value)
    fields = {name_key(str(key)): content for key, content in value.items()}
    if any(fields.get(key) for key in _CALL_KEYS) or fields.get("type") == "tool_use":
        calls.append(value)
    if is_part and (is_unspoken(fields.get("type")) or fields.get("thought") is True):
        return ""
    present = [key for key in _TEXT_KEYS if key in fields]
    if not (present or is_part or calls or "type" in fields or _is_bare(fields)):
        raise RowError("an object without 'content' or 'text' stands where text is expected")
    return _content(next((fields[key] for key in present if fields[key] is not None), None), calls)


def _is_bare(fields: dict[str, Any]) -> bool:
    """Whether a message has a role and no text under any name, as where nulls were dropped."""
    texts = [key for key, value in fields.items() if isinstance(value, str)]
    return bool(texts) and set(texts) <= {"role", "from", "name", "id"}


def _marked_turns(text: str) -> list[Turn]:
    """Where turns have a mark of their own, `__eou__` only divides the utterances of one."""
    mark = next(mark for mark in ("__eot__", "__EOS__", "__eou__") if mark in text)
    turns = (Turn(_valid(without_end_marks(p).strip()), p + mark) for p in text.split(mark))
    return [turn for turn in turns if turn.text]


def _transcript_turns(text: str) -> list[Turn]:
    starts = list(_SPEAKER.finditer(text))
    if len(starts) == 1:
        starts = list(_SPEAKER_ON_ANY_LINE.finditer(text))
    if not starts or starts[0].start():
        return _spoken([text])
    ends = [found.start() for found in starts[1:]] + [len(text)]
    messages = [
        {
            "role": found[1],
            "content": text[found.end() : end].strip().removesuffix("<|endoftext|>").rstrip(),
            "written": text[found.start() : end],
        }
        for found, end in zip(starts, ends, strict=True)
    ]
    return [Turn(turn.text, turn.message["written"]) for turn in _spoken(messages)]


def _parsed_list(text: str) -> list[Any] | None:
    """The list that a cell holds as JSON, as a table that was saved as CSV has it."""
    if not text.startswith(('[{"', '["')) or not text.endswith("]"):
        return None
    try:
        check_depth(text)
        listed: list[Any] = json.loads(text)
    except (ValueError, RowError):
        return None
    return listed


def _valid(text: str) -> str:
    return text if text.isascii() and type(text) is str else utf8(text).decode()
