"""The options of every command that reads data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from phsic_torch.io import (
        CandidateFile,
        ConversationFile,
        FileOptions,
        PairFile,
        PathLike,
        TextFile,
    )


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, metavar=metavar, rich_help_panel="Reading", show_default=False
    )


@dataclass(frozen=True)
class ReadOptions:
    x: Annotated[
        str | None,
        _option("--x", metavar="FIELD", help="The field of x: a name, or a number from 1."),
    ] = None
    y: Annotated[str | None, _option("--y", metavar="FIELD", help="The field of y.")] = None
    field: Annotated[
        str | None,
        _option(metavar="FIELD", help="The field to read where single texts are needed."),
    ] = None
    label: Annotated[
        str | None,
        _option(metavar="FIELD", help="The field in which 0 or false marks a false pair, or none."),
    ] = None
    format: Annotated[
        str | None, _option(metavar="NAME", help="tsv, csv, jsonl, json, parquet, npy or text.")
    ] = None
    header: Annotated[
        bool | None,
        _option("--header/--no-header", help="Whether the first row names the columns."),
    ] = None
    separator: Annotated[
        str | None, _option(metavar="TEXT", help="Between cells: such as ;, |||, tab or space.")
    ] = None
    encoding: Annotated[
        str | None, _option(metavar="NAME", help="Such as utf-8, cp1252 or shift_jis.")
    ] = None
    skip_bad_rows: Annotated[
        bool, _option("--skip-bad-rows", help="Count unreadable rows instead of stopping.")
    ] = False
    max_record_mb: Annotated[
        int | None, _option(metavar="MB", help="The longest record to accept. The default is 128.")
    ] = None

    def pairs(
        self,
        path: "PathLike | Sequence[PathLike]",
        y_path: "PathLike | None" = None,
        weight: str | None = None,
    ) -> "PairFile":
        from phsic_torch.io import read_pairs

        return read_pairs(
            path, y_path, x=self.x, y=self.y, weight=weight, label=self.label, **self.file_options
        )

    def conversations(
        self, path: "PathLike | Sequence[PathLike]", y_path: "PathLike | None" = None
    ) -> "ConversationFile":
        from phsic_torch.io import read_conversations

        return read_conversations(
            path, y_path, x=self.x, y=self.y, label=self.label, **self.file_options
        )

    def texts(self, paths: "PathLike | Sequence[PathLike]") -> "TextFile":
        from phsic_torch.io import read_texts

        return read_texts(paths, field=self.field, **self.file_options)

    def test_file(
        self, path: "PathLike", y_path: "PathLike | None" = None, conversations: bool = False
    ) -> "PairFile | CandidateFile":
        from phsic_torch.io import read_test_file

        return read_test_file(
            path,
            y_path,
            x=self.x,
            y=self.y,
            label=self.label,
            conversations=conversations,
            **self.file_options,
        )

    @property
    def file_options(self) -> "FileOptions":
        """The keywords that every reader takes, `read_conllu` and `read_json_lines` included."""
        options: FileOptions = {
            "format": self.format,
            "header": self.header,
            "separator": self.separator,
            "encoding": self.encoding,
            "skip_bad_rows": self.skip_bad_rows,
        }
        if self.max_record_mb is not None:
            options["max_record_mb"] = self.max_record_mb
        return options
