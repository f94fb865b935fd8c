"""Which fields hold x and y, or the text."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import Preview
from phsic_torch.io.options import Field, ReadChoices, excerpt

# In order of preference, spelled as `name_key` spells them.
USUAL_PAIRS = [
    ("instruction", "response"),
    ("context", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("input", "output"),
    ("query", "document"),
    ("query", "passage"),
    ("context", "reply"),
    ("context", "utterance"),
    ("context", "groundtruthutterance"),
    ("prompt", "chosen"),
    ("anchor", "positive"),
    ("premise", "hypothesi"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("word1", "word2"),
    ("x", "y"),
]
X_NAMES = list(dict.fromkeys(x for x, _ in USUAL_PAIRS))
Y_NAMES = list(dict.fromkeys(y for _, y in USUAL_PAIRS))
TEXT_NAMES = ["text", "sentence", "content", "body", "candidate", *Y_NAMES]
TURN_TEXT_NAMES = ["text", "utterance", "content", "message", "body", "value", "part", "line"]
TURN_TEXT_NAMES += ["messagetext", "msg", "dialogue", "dialog", "sentence", "transcript"]
ID_NAME = re.compile(
    r"(.*[\W_])?(id|idx|index|uid|uuid)|.*(?-i:[a-z](Id|ID))|unnamed: \d+|__index_level_\d+__"
    r"|(s[rl]?[. ]*)?(no|nr|num)\.|nr|#|№",
    re.I,
)
# These three match what `name_key` gives.
CONVERSATION_NAME = re.compile(
    r"(conv|convo|conversation|dialog|dialogue|chat|session|thread|ticket|call|episode|scene)"
    r"(id|idx|index|no|num|number|key|uuid)?"
)
SPEAKER_NAME = re.compile(r"(speaker|sender|participant)(id|idx|name|role|type)?|role|from|who")
AUTHOR_NAME = re.compile(r"(author|user|character|actor)(id|name|role|type)?|name")
TIME_NAME = re.compile(r"(created|updated|sent)(at|date|time)?|date|time|datetime|timestamp")
_SPEAKERS = re.compile(
    r"(user|usr|human|customer|client|caller|visitor|prompter|patient|student|agent|assistant|bot"
    r"|chatbot|ai|gpt|model|system|sy|operator|support|doctor|teacher|tool|speaker[ab]?|person)\d?"
)
_NUMBER = re.compile(r"\s*[-+]?(\d[\d,]*(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")


def name_key(name: str) -> str:
    """A name without its case, spacing, punctuation or plural."""
    return _name_key(name[:1000])  # any cell may be tried as a name


@functools.lru_cache(maxsize=4096)
def _name_key(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\W_]+", "", folded).removesuffix("s")


def is_number(text: str) -> bool:
    return len(text) < 100 and _NUMBER.fullmatch(text) is not None


def kind_of(texts: Iterable[str]) -> str:
    filled = [text for text in texts if text.strip()]
    if not filled:
        return "empty"
    return "number" if all(map(is_number, filled)) else "text"


def has_shaped_names(names: Sequence[str]) -> bool:
    """Whether these name a turn and whose it is, or a chosen and a rejected reply."""
    keys = {name_key(name) for name in names if not re.search(r"[.?!]", name)}
    whose = any(CONVERSATION_NAME.fullmatch(key) for key in keys) and any(
        map(SPEAKER_NAME.fullmatch, keys)
    )
    return {"chosen", "rejected"} <= keys or (whose and not keys.isdisjoint(TURN_TEXT_NAMES))


def are_speakers(values: Iterable[Any]) -> bool:
    """Whether a field holds only words like `user` and `agent`, and more than one of them."""
    keys = {name_key(str(value)[:20]) for value in values if value}
    return len(keys) > 1 and all(map(_SPEAKERS.fullmatch, keys))


def wordy_fields(preview: Preview) -> list[int]:
    """The fields that could hold what someone wrote: no numbers, ids or times."""
    texts = (index for index, kind in enumerate(preview.kinds) if kind == "text")
    return [
        i for i in texts if not _is_id(preview, i) and not TIME_NAME.fullmatch(_key(preview, i))
    ]


def usual_pair(names: Sequence[str]) -> tuple[int, int] | None:
    """The positions of x and y, where their names are usual ones."""
    keys = [name_key(name) for name in names]
    for x, y in USUAL_PAIRS:
        if keys.count(x) == keys.count(y) == 1:
            return keys.index(x), keys.index(y)
    xs = [index for index, key in enumerate(keys) if key in X_NAMES]
    ys = [index for index, key in enumerate(keys) if key in Y_NAMES]
    return (xs[0], ys[0]) if len(xs) == len(ys) == 1 else None


def choose_pair(name: str, preview: Preview, choices: ReadChoices) -> tuple[list[int], list[str]]:
    """The indices of x, y and any weight, and what was guessed."""
    x = find_field(name, preview, choices.x, "`x=`")
    y = find_field(name, preview, choices.y, "`y=`")
    weight = find_field(name, preview, choices.weight, "`weight=`")
    weights = [] if weight is None else [weight]
    if x is not None and y is not None:
        return [x, y, *weights], []

    free = [index for index in range(len(preview.kinds)) if index not in (x, y, weight)]
    usual = usual_pair(preview.names or [])
    if x is None and y is None:
        found = list(usual) if usual else _likeliest(preview, free, 2)
        if not usual and len(found) == 2:
            first, second = (_key(preview, index) for index in found)
            if first in Y_NAMES or second in X_NAMES:
                found.reverse()
    else:
        rest = _named(preview, free, Y_NAMES if y is None else X_NAMES)
        rest = rest or _likeliest(preview, free, 1)
        found = [index for index in (x, *rest, y) if index is not None]
    if len(found) != 2:
        raise InputError(
            f"{name}: cannot tell which two fields make the pair, among {_listed(preview)}. "
            "Choose them with `x=` and `y=`, or give a second, aligned file"
        )
    for index, other in itertools.permutations(found):
        if index not in (x, y, *(usual or ())) and (role := _mere_tag(preview, index, other)):
            raise InputError(
                f"{name} has one field of text, {field_label(preview, other)}, since "
                f"{field_label(preview, index)} looks like {role}. If they are the pair, name them "
                "with `x=` and `y=`. For a turn in each row, head the columns conversation_id, "
                "speaker and text"
            )
    if (usual or preview.names is None) and len(preview.kinds) == 2 + len(weights):
        return [*found, *weights], []
    x_label, y_label = (field_label(preview, index) for index in found)
    return [*found, *weights], [f"x is {x_label} and y is {y_label} (`x=` and `y=` override)"]


def choose_text(name: str, preview: Preview, choices: ReadChoices) -> tuple[list[int], list[str]]:
    """The index of the one field to read, and what was guessed."""
    chosen = find_field(name, preview, choices.field, "`field=`")
    if chosen is not None or len(preview.kinds) == 1:
        return [chosen or 0], []
    every = list(range(len(preview.kinds)))
    found = _named(preview, every, TEXT_NAMES) or _likeliest(preview, every, 1)
    if not found and preview.names is None:
        found = _likeliest(preview, every, 2)[1:]
    if not found:
        raise InputError(
            f"{name}: cannot tell which field holds the text, among {_listed(preview)}. "
            "Choose it with `field=`, or read whole lines with `format='text'`"
        )
    guess = f"the text is {field_label(preview, found[0])} (`field=` or `format='text'` overrides)"
    return found, [guess]


def find_field(name: str, preview: Preview, field: Field, flag: str) -> int | None:
    if field is None:
        return None
    names = preview.names or []
    if isinstance(field, str):
        matches = [index for index, known in enumerate(names) if known == field]
        if not matches and not field.isdecimal():
            matches = [i for i, known in enumerate(names) if name_key(known) == name_key(field)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{name}: several fields are named {field!r}. Give {flag} a number")
    if str(field).isdecimal() and 1 <= int(field) <= len(preview.kinds):
        return int(field) - 1
    raise InputError(
        f"{name} has no field {field!r} for {flag}: it has {_listed(preview)}, numbered from 1"
    )


def _key(preview: Preview, index: int) -> str:
    return name_key(preview.names[index]) if preview.names else ""


def _is_id(preview: Preview, index: int) -> bool:
    return bool(preview.names and ID_NAME.fullmatch(preview.names[index].strip() or "id"))


def _mere_tag(preview: Preview, index: int, other: int) -> str | None:
    """What a field looks like, if it only says whose or which the text in `other` is."""
    key, values = _key(preview, index), preview.values(index)
    texts = [text for text in preview.values(other) if isinstance(text, str)]
    is_prose = 2 * sum(bool(re.search(r"\w \w|\w[.?!。]$", text[:200])) for text in texts) > len(
        texts
    )
    is_named = _key(preview, other) in (*TEXT_NAMES, *TURN_TEXT_NAMES, *X_NAMES)
    if key.startswith(("rejected", "negative")):
        return "a wrong reply"
    if not (is_named or is_prose or (SPEAKER_NAME.fullmatch(key) and are_speakers(values))):
        return None  # pairs of ids or words, as counting takes
    is_author = is_named and AUTHOR_NAME.fullmatch(key) and not holds_sentences(values)
    if (
        (SPEAKER_NAME.fullmatch(key) and not holds_sentences(values))
        or is_author
        or are_speakers(values)
    ):
        return "a speaker"
    if _is_id(preview, index) or _is_numbering(values):
        return "an id"
    return "a time" if TIME_NAME.fullmatch(key) else None


def holds_sentences(values: list[Any]) -> bool:
    return any(re.search(r"[?!]|\w{2}\.$|( \w+){3}", str(value)[:200]) for value in values)


def _is_numbering(values: list[Any]) -> bool:
    texts = [str(value).strip() for value in values]
    return len(texts) > 1 and any(
        texts == [str(first + at) for at in range(len(texts))] for first in (0, 1)
    )


def _named(preview: Preview, free: list[int], wanted: list[str]) -> list[int]:
    by_key = {_key(preview, index): index for index in free}
    return [by_key[key] for key in wanted if key in by_key][:1]


def _likeliest(preview: Preview, free: list[int], count: int) -> list[int]:
    """Set empty fields, ids and numbers aside in turn, until `count` are left."""
    filled = [i for i in free if preview.kinds[i] != "empty"]
    unlike_ids = [i for i in filled if not _is_id(preview, i)]
    wordy = [i for i in unlike_ids if preview.kinds[i] != "number"]
    vectors = [i for i in wordy if preview.kinds[i] == "vector"]
    if len(free) == count:
        return free
    for indices in (filled, unlike_ids, wordy, vectors):
        numbers = sum(preview.kinds[i] == "number" for i in indices)
        if len(indices) == count and numbers in (0, count):  # a text and its rating are no pair
            return indices
    return []


def field_label(preview: Preview, index: int) -> str:
    return excerpt(preview.names[index]) if preview.names else f"column {index + 1}"


def _listed(preview: Preview) -> str:
    count = len(preview.kinds)
    if not preview.names:
        return f"{count} unnamed column{'' if count == 1 else 's'}"
    return ", ".join(map(excerpt, preview.names[:12])) + (", ..." if count > 12 else "")
