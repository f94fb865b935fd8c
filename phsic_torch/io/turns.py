"""What a value says: as a text, as a reply, or as the turns of a conversation.

Instructions to the model, tool calls, their results and blank messages are not dialogue.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phsic_torch.io.names import name_key, rank
from phsic_torch.io.options import MAX_JSON_DEPTH, RowError

MAX_HISTORY = 64  # turns, so that a long chat costs linear time and memory
TOO_DEEP = f"the JSON is nested over {MAX_JSON_DEPTH} levels deep (`format='text'` skips parsing)"

_TEXT_KEYS = ("content", "text", "value", "utterance", "message", "parts", "body", "selftext")
_CALL_KEYS = ("toolcalls", "toolcall", "functioncall", "tooluse")
_MACHINERY = re.compile(
    r"system|tool|function"
    r"|\w*(tool|function|search|computer|mcp)(call|use|result|response|output)\w*"
)
# People go by these too, so they count only as a model's API spells them, in a chat with a model.
_API_ROLES = ("developer", "observation", "ipython", "environment", "reasoning", "thinking")
_API_VOICES = ("user", "human", "assistant", "gpt", "model")
_TAG = "(tool_call|tool_response|function_calls|function_results)"
_ALL_MARKUP = re.compile(rf"\s*<{_TAG}>.*</\1>\s*", re.S)
_TOOL_MARKUP = re.compile(
    rf"<{_TAG}>\s*[{{\[<].*?(</\1>|\Z)|(<functioncall>|\[TOOL_CALLS\])\s*[{{\[].*|<\|python_tag\|>.*",
    re.S,
)
_NAME = r"(?:### )?(Human|User|USER|Assistant|ASSISTANT|System|SYSTEM|FUNCTION RESPONSE):"
_SPEAKER = re.compile(r"(?:\A\s*|\n\n|(?=### )|\n(?=[A-Z]{2}))" + _NAME)
_SPEAKER_ON_ANY_LINE = re.compile(r"(?:\A\s*|\n)" + _NAME)
_END_MARK = re.compile(r"__(?:eou|eot|EOS)__")


class Number(str):
    """A JSON number in its own spelling, so that `1e5` and `1.50` survive."""

    __slots__ = ()


JSON = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),  # as pandas marks a gap
    strict=False,
)


def parse(text: str, decoder: json.JSONDecoder = JSON) -> Any:
    try:
        value = decoder.decode(text)
        return checked_depth(value, text) if len(text) > 2 * MAX_JSON_DEPTH else value
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RowError(broken(error)) from None
    except ValueError:
        raise RowError("a JSON number has too many digits") from None


def broken(error: json.JSONDecodeError) -> str:
    return f"the JSON is broken ({error.msg.removesuffix(' at')})"


def checked_depth(value: Any, text: str) -> Any:
    level = [value] if text.count("[") + text.count("{") > MAX_JSON_DEPTH else []
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (level := [inner for inner in level if type(inner) in (dict, list)]):
            return value
        level = [v for inner in level for v in (inner.values() if type(inner) is dict else inner)]
    raise RowError(TOO_DEEP)


@dataclass(slots=True, eq=False, repr=False)
class Turn:
    text: str  # empty if it is no dialogue
    message: Any = None  # as the record has it
    before: "Turn | None" = None  # the turn that it answers
    number: int = 0  # how many turns lead up to it
    record: int = 0  # where each turn has its own: its place in the file, from 0
    conversation: Sequence[int] = ()  # and the places of all its conversation's records

    def history(self) -> list[str]:
        """The newest turns up to this one, oldest first."""
        texts, turn = [self.text], self.before
        while turn and len(texts) < MAX_HISTORY:
            texts.append(turn.text)
            turn = turn.before
        return texts[::-1]


def chained(turns: list[Turn]) -> list[Turn]:
    for number in range(1, len(turns)):
        turns[number].before, turns[number].number = turns[number - 1], number
    return turns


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
        return [turn.text for turn in _spoken(list(messages))]
    except RowError as error:
        raise ValueError(f"a context cannot be read: {error}") from None


def turns_in(value: Any) -> list[Turn]:
    """The turns of a list of messages, of such a list as JSON text, or of a transcript."""
    if isinstance(value := as_list(value), str):
        return _marked_turns(value) if has_end_marks(value) else _transcript_turns(value)
    return _spoken(value if isinstance(value, list) else [value])


def context_turns(value: Any) -> list[Turn]:
    """A context of any form as turns. There is always one, if only the empty text."""
    if isinstance(value := as_list(value), str) and not is_transcript(value):
        return [Turn(value)]
    return turns_in(value) or [Turn("")]


def text_of(value: Any) -> str:
    """A value as one text. The turns of a list are joined by line feeds."""
    if isinstance(value, str):
        return value if value.isascii() and type(value) is str else utf8(value).decode()
    if isinstance(value, list):
        is_chat = is_conversation(value)
        return "\n".join(t.text for t in _spoken(value)) if is_chat else _content(value, [])
    if isinstance(value, dict):
        return _content(value, [], is_part=False)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RowError("a cell holds bytes that are not UTF-8") from None
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def reply_text(value: Any) -> str:
    """A reply, which may be given as the whole conversation that it ends."""
    if not isinstance(value, list):
        return text_of(value)
    if is_conversation(value):
        return "".join(turn.text for turn in _spoken(value)[-1:])
    if len(value) > 1 and not any(isinstance(part, dict) for part in value):
        raise RowError(
            "the reply is a list of texts, which may be its parts or rival replies (join the "
            "parts, or name the field 'positives' if each is right)"
        )
    return text_of(value)


def replies_in(value: Any) -> list[str]:
    """One reply, a list of them, or the end of a conversation."""
    if isinstance(value := as_list(value), list) and not is_conversation(value):
        return [text for one in value for text in replies_in(one)]
    texts = [t.text for t in turns_in(value)[-1:]] if is_transcript(value) else [reply_text(value)]
    return [text for text in texts if text.strip()]


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # half an emoji, as scraped JSON often has
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()


def as_list(value: Any) -> Any:
    """The list that a cell holds as JSON, as a table saved as CSV has it. Else the value."""
    if isinstance(value, str) and value.startswith(('[{"', '["', '[["')) and value.endswith("]"):
        try:
            return parse(value)
        except RowError:
            return value
    return value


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
    """Whether it is an object that has a speaker, or a list such as `["agent", "Tea?"]`."""
    if isinstance(value, list | tuple):
        return len(value) == 2 and bool(rank("voice", value[0]))
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


def is_conversation(value: Any) -> bool:
    """Whether the value, by its form alone, is a list of messages or a transcript."""
    value = as_list(value)
    return is_transcript(value) or (isinstance(value, list) and any(map(is_message, value)))


def role_of(message: Any) -> str:
    # Not `speaker`: task-oriented corpora call the assistant SYSTEM there.
    if not isinstance(message, Mapping):
        return str(message[0]) if is_message(message) else ""
    role = message.get("role") or message.get("from") or message.get("author")
    return str(
        (role.get("role") if isinstance(role, Mapping) else role or message.get("type")) or ""
    )


def silent_roles(roles: Iterable[str]) -> set[str]:
    """Those of a conversation's roles that are not dialogue."""
    roles = set(roles)
    has_model = not roles.isdisjoint(_API_VOICES)
    return {role for role in roles if _is_machinery(role) or (has_model and role in _API_ROLES)}


@functools.lru_cache(maxsize=1024)
def _is_machinery(role: str) -> bool:
    return _MACHINERY.fullmatch(name_key(role)) is not None


def said(message: Any, role: str, calls: list[Any]) -> str:
    """What a message says aloud, if anything. Tool calls that are met go into `calls`."""
    if type(message) is dict and len(message) == 2 and type(message.get("content")) is str:
        text = text_of(message["content"])  # the usual case, at once
    else:
        text = _content(message, calls, is_part=False)
    if "<" in text or "[TOOL" in text:
        may_call = name_key(role) in ("assistant", "gpt", "model", "ai", "bot")  # others may quote
        bare = "" if _ALL_MARKUP.fullmatch(text) else text
        if (bare := _TOOL_MARKUP.sub("", bare) if may_call else bare) != text:
            calls.append(text)
            text = bare.strip()
    return text if text.strip() else ""


def _spoken(messages: list[Any]) -> list[Turn]:
    roles = list(map(role_of, messages))
    silent = silent_roles(roles)
    turns: list[Turn] = []
    caller = None  # who spoke the last turn, if that turn only led up to a tool call
    for message, role in zip(messages, roles, strict=True):
        content = message
        if isinstance(message, list | tuple) and not any(isinstance(p, Mapping) for p in message):
            if len(message) > 1 and not role:
                raise RowError("a turn is a list of texts (give it as a role and content)")
            content = message[-1:]
        calls: list[Any] = []
        if role not in silent and (text := said(content, role, calls)):
            if role == caller:  # "Let me look that up" gives way to the answer
                turns.pop()
            turns.append(Turn(text, message))
            caller = role if role and calls else None
    return turns


def _content(value: Any, calls: list[Any], is_part: bool = True) -> str:
    """The text of a message or of a part of one."""
    if isinstance(value, list | tuple):
        kinds = {str(p.get("type", "text")) if isinstance(p, Mapping) else "" for p in value}
        are_spans = ("" in kinds and len(kinds) > 1) or kinds & {"bold", "italic", "link", "plain"}
        texts = (_content(part, calls) for part in value)
        return ("" if are_spans else "\n").join(filter(None, texts))
    if not isinstance(value, Mapping):
        return text_of(value)
    fields = {name_key(key): content for key, content in value.items()}
    kind = str(fields.get("type"))
    if kind == "tool_use" or any(map(fields.get, _CALL_KEYS)):
        calls.append(value)
    is_aside = fields.get("thought") is True or fields.get("recipient", "all") != "all"
    if (is_aside and (is_part or "author" in fields)) or (
        is_part and (_is_machinery(kind) or kind in _API_ROLES)
    ):
        return ""
    present = [key for key in _TEXT_KEYS if key in fields]
    if not (present or is_part or calls or "type" in fields):
        named = {key for key, content in fields.items() if isinstance(content, str)}
        if not named or named - {"role", "from", "name", "id"}:  # else its null text was dropped
            raise RowError("an object without 'content' or 'text' stands where text is expected")
    return _content(next((fields[key] for key in present if fields[key] is not None), None), calls)


def _marked_turns(text: str) -> list[Turn]:
    """Where turns have a mark of their own, `__eou__` only divides the utterances of one."""
    mark = next(mark for mark in ("__eot__", "__EOS__", "__eou__") if mark in text)
    turns = (Turn(text_of(without_end_marks(p).strip()), p + mark) for p in text.split(mark))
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
