"""The options of every command that reads data."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from phsic_torch import io


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, metavar=metavar, rich_help_panel="Reading", show_default=False
    )


def _field(help: str, *names: str) -> Any:
    return _option(*names, help=help, metavar="FIELD")


@dataclass(frozen=True)
class FileReadOptions:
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

    @property
    def file_options(self) -> dict[str, Any]:
        """The options that were given. Every reader takes them, and uses those that it needs."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class ReadOptions(FileReadOptions):
    x: Annotated[str | None, _field("The field of x: a name, or a number from 1.", "--x")] = None
    y: Annotated[str | None, _field("The field of y.", "--y")] = None
    field: Annotated[str | None, _field("The field to read where single texts are needed.")] = None
    label: Annotated[str | None, _field("Where 0 or false marks a false pair, or none.")] = None
    text: Annotated[str | None, _field("With a turn in each row: what was said.")] = None
    speaker: Annotated[str | None, _field("Who said it.")] = None
    conversation: Annotated[str | None, _field("Which conversation it is in, or none.")] = None
    order: Annotated[str | None, _field("Its time or number, or none for the rows' order.")] = None
    id: Annotated[str | None, _field("Its id.")] = None
    parent: Annotated[str | None, _field("The id of the turn that it answers, or none.")] = None

    def pairs(
        self, path: "io.Paths", y_path: "io.Paths | None" = None, weight: str | None = None
    ) -> "io.PairFile":
        from phsic_torch.io import read_pairs

        return read_pairs(path, y_path, weight=weight, **self.file_options)

    def conversations(
        self, path: "io.Paths", y_path: "io.Paths | None" = None
    ) -> "io.ConversationFile":
        from phsic_torch.io import read_conversations

        return read_conversations(path, y_path, **self.file_options)

    def texts(self, paths: "io.Paths") -> "io.TextFile":
        from phsic_torch.io import read_texts

        return read_texts(paths, **self.file_options)

    def test_file(
        self, path: "io.Paths", y_path: "io.Paths | None" = None, conversations: bool = False
    ) -> "io.PairFile | io.CandidateFile":
        from phsic_torch.io import read_test_file

        return read_test_file(path, y_path, conversations=conversations, **self.file_options)
