"""What the caller has said about a file, and the limits."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Field = str | int | None

FORMATS = ("tsv", "csv", "jsonl", "json", "parquet", "npy", "text")
MAX_RECORD_MB = 128
MAX_JSON_DEPTH = 100

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class FileOptions(TypedDict, total=False):
    """The keywords that every reader takes. None leaves the choice to the reader."""

    format: str | None
    header: bool | None
    separator: str | None
    encoding: str | None
    skip_bad_rows: bool
    max_record_mb: int


@dataclass
class Settings:
    """The caller's options, checked and in their normal form."""

    x: Field = None
    y: Field = None
    weight: Field = None
    field: Field = None
    format: str | None = None
    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    max_record_mb: int = MAX_RECORD_MB

    def __post_init__(self) -> None:
        if self.format is not None:
            self.format = self.format.lower()
            if self.format not in FORMATS:
                raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {self.format!r}")
        if self.separator is not None:
            self.separator = _checked_separator(self.separator)
        if self.encoding is not None:
            self.encoding = _checked_encoding(self.encoding)
        if self.max_record_mb < 1:
            raise ValueError(f"max_record_mb must be at least 1, got {self.max_record_mb}")

    @property
    def max_record_bytes(self) -> int:
        return self.max_record_mb * 2**20

    @property
    def field_names(self) -> list[str]:
        """The fields that were asked for by name rather than by number."""
        fields = (self.x, self.y, self.weight, self.field)
        return [field for field in fields if isinstance(field, str) and not field.isdecimal()]

    @property
    def too_long(self) -> str:
        return (
            f"the record is longer than {self.max_record_mb} MB. "
            "If it is meant to be, raise --max-record-mb"
        )


def _checked_separator(given: str) -> str:
    separator = _SEPARATOR_NAMES.get(given.lower(), given)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
        raise ValueError(f"separator must be 'tab', 'space' or one ASCII character, got {given!r}")
    return separator


def _checked_encoding(given: str) -> str:
    try:
        "a".encode(given)  # unlike a look-up, this refuses codecs such as base64
    except (LookupError, ValueError):
        raise ValueError(f"encoding must be a name like utf-8 or cp1252, got {given!r}") from None
    return codecs.lookup(given).name.removesuffix("-sig")
