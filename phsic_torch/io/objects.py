"""Fields of nested records, as JSON and Parquet hold them, chat logs included."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from phsic_torch.io.chunks import Column, strings
from phsic_torch.io.fields import kind_of, name_key, usual_pair
from phsic_torch.io.json_values import Number
from phsic_torch.io.reports import BadRows, RowError, excerpt
from phsic_torch.io.settings import Settings
from phsic_torch.io.table import Preview

FieldPath = tuple[str | int, ...]

_CHAT_KEYS = ("message", "conversation", "dialog", "dialogue", "turn")
_CONTENT_KEYS = ("content", "text", "value", "utterance", "message")
_UNSPOKEN_ROLES = ("system", "developer", "tool", "function")
_MAX_FIELD_DEPTH = 3


class Shape:
    """Where the fields of a file's records lie, judged by its first records."""

    def __init__(self, sample: list[Any], settings: Settings, pairs: bool) -> None:
        self._pairs = pairs
        values: dict[FieldPath, list[Any]] = {}
        spellings: dict[FieldPath, FieldPath] = {}
        for record in sample:
            leaves = dict(_leaves(record, ()))
            for path, value in leaves.items():
                key = tuple(name_key(step) if isinstance(step, str) else step for step in path)
                known = spellings.setdefault(key, path)
                if type(record) is type(sample[0]):
                    values.setdefault(path if known in leaves else known, []).append(value)
        lengths = Counter(len(record) for record in sample if isinstance(record, list))
        self._length = lengths.most_common(1)[0][0] if isinstance(sample[0], list) else None
        self.paths = list(values)[: self._length]
        columns = list(values.values())[: self._length]
        self._widths = [_vector_width(column) for column in columns]
        named = isinstance(sample[0], dict)
        names = [".".join(map(str, path)) for path in self.paths] if named else None
        self.chat_key = self._find_chat(names or [], values, settings)
        if self.chat_key is None:
            self.preview = Preview(names, [_kind(column) for column in columns])
        else:
            chat_names = ["context", "response"] if pairs else ["text"]
            self.preview = Preview(chat_names, ["text"] * len(chat_names))
            self._widths = [None] * len(chat_names)

    def _find_chat(
        self, names: list[str], values: dict[FieldPath, list[Any]], settings: Settings
    ) -> str | None:
        chosen = (settings.x, settings.y, settings.field)
        if any(field is not None for field in chosen) or usual_pair(names):
            return None
        for path, column in values.items():
            is_chat = len(path) == 1 and name_key(str(path[0])) in _CHAT_KEYS
            if is_chat and any(isinstance(value, list) for value in column):
                return str(path[0])
        return None

    def vector_width(self, field: int) -> int | None:
        return self._widths[field]

    def extract(
        self,
        records: Iterable[tuple[int, Any]],
        fields: list[int],
        bad: BadRows,
        place: Callable[[int], str],
    ) -> tuple[list[Column], list[tuple[int, Any]]]:
        """The columns, and for each of their rows the index of its record and any replacement."""
        rows: list[list[Any]] = []
        origins: list[tuple[int, Any]] = []
        for index, (number, record) in enumerate(records):
            try:
                if isinstance(record, list) and self._length not in (None, len(record)):
                    raise RowError(f"the list's length is {len(record)}, not {self._length}")
                if self.chat_key is None:
                    rows.append([self._cell(record, field) for field in fields])
                    origins.append((index, None))
                    continue
                for texts, replacement in self._turns(record, self.chat_key):
                    rows.append([utf8(texts[field]) for field in fields])
                    origins.append((index, replacement))
            except RowError as error:
                bad.report(place(number), error)
        columns = []
        for at, field in enumerate(fields):
            cells = [row[at] for row in rows]
            width = self._widths[field]
            columns.append(np.array(cells).reshape(-1, width) if width else strings(cells))
        return columns, origins

    def _cell(self, record: Any, field: int) -> Any:
        path, width = self.paths[field], self._widths[field]
        value = record
        for step in path:
            value = _child(value, step)
        return _vector(value, width) if width else utf8(text_of(value))

    def _turns(self, record: Any, key: str) -> list[tuple[list[str], Any]]:
        """Adjacent turns. Each pair of a longer chat becomes a record of those two messages."""
        messages = _child(record, key)
        if not isinstance(messages, list):
            raise RowError(f"{key!r} is not a list")
        spoken = [(message, text_of(message)) for message in messages if _is_spoken(message)]
        if not self._pairs:
            return [([text], None) for _, text in spoken]
        whole = len(spoken) == 2
        return [
            ([x, y], None if whole else {**record, key: [first, second]})
            for (first, x), (second, y) in itertools.pairwise(spoken)
        ]


def text_of(value: Any) -> str:
    """A value as text. Lists of turns or of content parts are joined by line feeds."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RowError("a cell holds bytes that are not UTF-8") from None
    if isinstance(value, list):
        parts = (part for part in value if not _is_attachment(part))
        return "\n".join(map(text_of, parts))
    if isinstance(value, dict):
        by_key = {name_key(key): content for key, content in value.items()}
        for key in _CONTENT_KEYS:
            if key in by_key:
                return text_of(by_key[key])
        raise RowError("an object without 'content' or 'text' stands where text is expected")
    return str(value)


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # half an emoji, as scraped JSON often has
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()


def _is_attachment(part: Any) -> bool:
    return isinstance(part, dict) and "type" in part and not part.keys() & set(_CONTENT_KEYS)


def _is_spoken(message: Any) -> bool:
    if not isinstance(message, dict):
        return True
    role = message.get("role") or message.get("from")
    only_calls = message.get("tool_calls") and not message.get("content")
    return str(role).lower() not in _UNSPOKEN_ROLES and not only_calls


def _leaves(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if isinstance(value, dict) and len(path) < _MAX_FIELD_DEPTH and not (path and "role" in value):
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(value, list) and not path:
        yield from (((index,), child) for index, child in enumerate(value))
    else:
        yield path, value


def _child(value: Any, step: str | int) -> Any:
    if isinstance(step, int):
        if isinstance(value, list) and step < len(value):
            return value[step]
        raise RowError(f"the record is not a list of at least {step + 1} values")
    if isinstance(value, dict):
        if step in value:
            return value[step]
        for key, child in value.items():
            if name_key(key) == name_key(step):
                return child
    raise RowError(f"the record has no field {excerpt(step)}")


def _is_numeric(value: Any) -> bool:
    return type(value) in (Number, int, float)


def _vector_width(column: list[Any]) -> int | None:
    first = next((value for value in column if value not in (None, [])), None)
    return len(first) if isinstance(first, list) and any(map(_is_numeric, first)) else None


def _vector(value: Any, width: int) -> Any:
    if not isinstance(value, list) or len(value) != width or not all(map(_is_numeric, value)):
        raise RowError(f"a list of {width} numbers is expected, got {excerpt(value)}")
    return np.fromiter(map(float, value), np.float64, width)


def _kind(column: list[Any]) -> str:
    if _vector_width(column):
        return "vector"
    filled = (value for value in column if value is not None)
    return kind_of("0" if isinstance(value, bool) else str(value) for value in filled)
