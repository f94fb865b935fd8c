"""The options of every command that reads data."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

from phsic_torch.cli.options import flag, option

_reading = functools.partial(option, rich_help_panel="Reading")
_field = functools.partial(_reading, "FIELD")


@dataclass(frozen=True)
class FileReadOptions:
    format: str | None = _reading("NAME", "tsv, csv, jsonl, json, parquet, npy or text.")
    header: bool | None = _reading(
        None, "Whether the first row names the columns.", "--header/--no-header"
    )
    separator: str | None = _reading("TEXT", "Between cells: such as ;, |||, tab or space.")
    encoding: str | None = _reading("NAME", "Such as utf-8, cp1252 or shift_jis.")
    skip_bad_rows: bool = flag(
        "--skip-bad-rows", "Count unreadable rows instead of stopping.", "Reading"
    )
    max_record_mb: int | None = _reading("MB", "The longest record to accept. The default is 128.")

    @property
    def given(self) -> dict[str, Any]:
        """As keywords. Every reader takes them, and uses those that it needs."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class ReadOptions(FileReadOptions):
    x: str | None = _field("The field of x: a name, or a number from 1.", "--x")
    y: str | None = _field("The field of y.", "--y")
    field: str | None = _field("The field to read where single texts are needed.")
    label: str | None = _field("Where 0 or false marks a false pair, or none.")
    text: str | None = _field("With a turn in each row: what was said.")
    speaker: str | None = _field("Who said it.")
    conversation: str | None = _field("Which conversation it is in, or none.")
    order: str | None = _field("Its time or number, or none for the rows' order.")
    id: str | None = _field("Its id.")
    parent: str | None = _field("The id of the turn that it answers, or none.")
