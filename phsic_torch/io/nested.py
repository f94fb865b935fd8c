"""The fields of nested records, as JSON and Parquet hold them."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from phsic_torch.io.chunks import Chunk, FieldPath, Preview, strings
from phsic_torch.io.fields import kind_of, name_key
from phsic_torch.io.options import MAX_JSON_DEPTH, BadRows, RowError, excerpt

_CONTENT_KEYS = ("content", "text", "value", "utterance", "message")
_MAX_FIELD_DEPTH = 3
TOO_DEEP = f"the JSON is nested over {MAX_JSON_DEPTH} levels deep (`format='text'` skips parsing)"
_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{}]+', re.S)


class Number(str):
    """A JSON number in its own spelling, so that `1e5` and `1.50` survive."""

    __slots__ = ()


class NestedFields:
    """Where the fields of a file's records lie, judged by its first records."""

    def __init__(self, sample: list[Any]) -> None:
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
        for path in list(values):  # a null in place of an object is no field of its own
            for depth in range(1, len(path)):
                if all(value is None for value in values.get(path[:depth], [0])):
                    del values[path[:depth]]
        self.paths = list(values)[: self._length]
        columns = list(values.values())[: self._length]
        self.widths = [_vector_width(column) for column in columns]
        named = isinstance(sample[0], dict)
        names = [".".join(map(str, path)) for path in self.paths] if named else None
        self.preview = Preview(names, [_kind(column) for column in columns], self.paths, sample)

    def extract(
        self, objects: Chunk, fields: list[int], bad: BadRows, place: Callable[[int], str]
    ) -> Chunk:
        """These fields of a chunk of Python values, less its bad rows."""
        rows, good = [], []
        for index, record in enumerate(objects.columns[0]):
            try:
                if isinstance(record, list) and self._length not in (None, len(record)):
                    raise RowError(f"the list's length is {len(record)}, not {self._length}")
                rows.append([self._cell(record, field) for field in fields])
                good.append(index)
            except RowError as error:
                bad.report(place(objects.numbers[index]), error)
        columns = []
        for at, field in enumerate(fields):
            cells, width = [row[at] for row in rows], self.widths[field]
            columns.append(np.array(cells).reshape(-1, width) if width else strings(cells))
        return objects.derived(columns, good)

    def _cell(self, record: Any, field: int) -> Any:
        value, width = value_at(record, self.paths[field]), self.widths[field]
        return _vector(value, width) if width else utf8(text_of(value))


def check_depth(text: str) -> None:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    steps = (1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text))
    if max(itertools.accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise RowError(TOO_DEEP)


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


def _leaves(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if (
        isinstance(value, dict)
        and len(path) < _MAX_FIELD_DEPTH
        and not (path and _is_message(value))
    ):
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(value, list) and not path:
        yield from (((index,), child) for index, child in enumerate(value))
    else:
        yield path, value


def _is_message(value: dict[str, Any]) -> bool:
    return "role" in value or {"from", "value"} <= value.keys()


def value_at(record: Any, path: Iterable[str | int]) -> Any:
    """The value at the end of the path. What lies inside a null is null."""
    for step in path:
        record = child_of(record, step)
        if record is None:
            break
    return record


def optional(record: Any, *path: str | int) -> Any:
    """A field that a record may lack, which gives None."""
    try:
        return value_at(record, path)
    except RowError:
        return None


def child_of(value: Any, step: str | int) -> Any:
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
