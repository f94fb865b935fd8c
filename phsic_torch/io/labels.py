"""What a record says of wrong replies: a label on its own pair, or replies that were rejected."""

import contextlib
import re
from typing import Any

from phsic_torch.io.chunks import Preview
from phsic_torch.io.fields import field_label, find_field, is_number, name_key
from phsic_torch.io.nested import text_of
from phsic_torch.io.options import ReadChoices, excerpt
from phsic_torch.io.turns import is_conversation, is_transcript, reply_text, turns_in

_LABEL_NAMES = ("label", "ktotag", "iscorrect", "istrue")
_TRUE = ("1", "true", "yes", "")
_FALSE = ("0", "false", "no", "-1")
_NEGATIVES = re.compile(
    r"rejected(response|reply|answer)?|neg|[a-z]*(negative|distractor)(response|repl(y|ie))?\d*"
)


class LabelField:
    """The field that tells true pairs from false ones."""

    def __init__(self, index: int, name: str, guesses: list[str]) -> None:
        self.index = index
        self._name = name
        self._guesses = guesses
        self._met_other = False

    def is_true(self, value: Any) -> bool:
        text = _spelled(value)
        if text not in _TRUE and text not in _FALSE and not self._met_other:
            self._met_other = True
            self._guesses.append(
                f"{self._name} also holds {excerpt(text)}, and only 0 or false marks a false pair "
                "(`label='none'` ignores the field)"
            )
        return text not in _FALSE


def find_label(
    name: str, preview: Preview, choices: ReadChoices, taken: list[int], guesses: list[str]
) -> LabelField | None:
    """The label that the caller names, or a field of a usual name that holds only yes and no."""
    if choices.label == "none":
        return None
    if (chosen := find_field(name, preview, choices.label, "`label=`")) is not None:
        return LabelField(chosen, field_label(preview, chosen), guesses)
    for index in (i for i in range(len(preview.kinds)) if i not in taken):
        if preview.names and name_key(preview.names[index]) not in _LABEL_NAMES:
            continue
        values, label = list(map(_spelled, preview.values(index))), field_label(preview, index)
        seen, odd = set(values), [value for value in values if value not in (*_TRUE, *_FALSE)]
        # Another number is another class, while a rare "n/a" is only a gap.
        has_classes = {"0", "-1"} <= seen or any(map(is_number, odd))
        is_binary = not has_classes and 4 * len(odd) < len(values)
        if preview.names and is_binary:
            return LabelField(index, label, guesses)
        if preview.names and seen & set(_FALSE):
            guesses.append(f"{label} holds more than 0 and 1, so every pair counts as true")
        elif not preview.names and seen == {"0", "1"} and len(preview.rows) > 2:
            guesses.append(f"if 0 in {label} marks a false pair, say so with `label={index + 1}`")
    return None


def negative_fields(preview: Preview) -> list[str]:
    """The fields of wrong replies. One that holds numbers, such as a count of votes, is not."""
    named = (key for key in preview.top_names if _NEGATIVES.fullmatch(name_key(key)))
    return [key for key in named if not preview.holds_numbers(key)]


def wrong_replies(value: Any) -> list[str]:
    """The texts in such a field: one reply, a list of them, or a conversation that ends in one."""
    if isinstance(value, list) and not is_conversation(value):
        return [text for one in value for text in wrong_replies(one)]
    if is_transcript(value):
        return [turn.text for turn in turns_in(value)[-1:]]
    return [text] if (text := reply_text(value)).strip() else []


def _spelled(value: Any) -> str:
    text = (text_of(value) if isinstance(value, bool | None) else str(value)).strip().lower()
    with contextlib.suppress(ValueError):
        text = f"{float(text.replace(',', '.')) + 0:g}"
    return text
