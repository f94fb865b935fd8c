"""What the caller says about a file, and what the reader says back: errors and bad rows."""

import codecs
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypedDict

from phsic_kernels.checks import warn
from phsic_torch.errors import InputError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Field = str | int | None

FORMATS = ("tsv", "csv", "jsonl", "json", "parquet", "npy", "text")
MAX_RECORD_MB = 128
MAX_JSON_DEPTH = 100
MAX_COLUMNS = 100_000
TURN_ROLES = ("text", "speaker", "conversation", "parent", "id", "order")

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

log = logging.getLogger("phsic_torch")


class FileOptions(TypedDict, total=False):
    """The keywords that every reader takes. None leaves the choice to the reader."""

    format: str | None
    header: bool | None
    separator: str | None
    encoding: str | None
    skip_bad_rows: bool
    max_record_mb: int


@dataclass
class ReadChoices:
    """The caller's options, checked and in their normal form."""

    x: Field = None
    y: Field = None
    weight: Field = None
    label: Field = None
    field: Field = None
    text: Field = None
    speaker: Field = None
    conversation: Field = None
    parent: Field = None
    id: Field = None
    order: Field = None
    format: str | None = None
    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    max_record_mb: int = MAX_RECORD_MB

    def __post_init__(self) -> None:
        self.told: set[str] = set()  # the guesses that have been logged, for any file of the set
        self.format = self.format and self.format.lower()
        if self.format not in (None, *FORMATS):
            _refuse("format", f"one of {', '.join(FORMATS)}", self.format)
        if (given := self.separator) is not None:
            self.separator = _SEPARATOR_NAMES.get(given.lower(), given)
            if not given or set(given) & set('"\r\n'):
                _refuse("separator", "'tab', 'space' or text without quotes and line ends", given)
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)  # unlike a look-up, this refuses codecs such as base64
            except (LookupError, ValueError):
                _refuse("encoding", "a name like utf-8 or cp1252", self.encoding)
            self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")
        if self.max_record_mb < 1:
            _refuse("max_record_mb", "at least 1", self.max_record_mb)

    @property
    def max_record_bytes(self) -> int:
        return self.max_record_mb * 2**20

    @property
    def fields(self) -> list[Field]:
        """Those of pairs and turns."""
        return [self.x, self.y, self.weight, self.label, *self.turn_fields.values()]

    @property
    def field_names(self) -> list[str]:
        """The fields that were asked for by name rather than by number."""
        fields = [*self.fields, self.field]
        return [f for f in fields if isinstance(f, str) and not f.isdecimal() and f != "none"]

    @property
    def turn_fields(self) -> dict[str, Field]:
        """The fields that were named for rows of turns, by role."""
        return {role: field for role in TURN_ROLES if (field := getattr(self, role)) is not None}

    @property
    def too_long(self) -> str:
        return f"the record is longer than {self.max_record_mb} MB (`max_record_mb=` allows more)"


def _refuse(option: str, allowed: str, given: object) -> NoReturn:
    raise ValueError(f"`{option}=` must be {allowed}, got {given!r}") from None


def checked_choices(caller: str, options: Mapping[str, Any], **fields: Any) -> ReadChoices:
    """The keywords that were given to the public function `caller`."""
    if unknown := options.keys() - ReadChoices.__annotations__:
        raise TypeError(
            f"{caller}() got an unexpected keyword argument {min(unknown)!r}. "
            f"Its options for reading are {', '.join([*fields, *FileOptions.__annotations__])}"
        )
    return ReadChoices(**{**fields, **options})


class RowError(Exception):
    """One record is unreadable. Whoever catches this knows the file and the line."""


class BadRows:
    """Stops at the first bad row, or counts the rows that were skipped."""

    def __init__(self, skip: bool) -> None:
        self._skip, self._count, self._first = skip, 0, ""

    def report(self, place: str, problem: object) -> None:
        if not self._skip:
            raise InputError(f"{place}: {problem}. Mend it, or pass `skip_bad_rows=True`")
        self._count += 1
        self._first = self._first or f"{place}: {problem}"

    @property
    def summary(self) -> str:
        """Empty if no row was skipped."""
        skipped = counted(self._count, "bad row")
        return self._first and f"skipped {skipped}; the first is {self._first}"

    def warn(self) -> None:
        if self._count:
            warn(self.summary)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def excerpt(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")
