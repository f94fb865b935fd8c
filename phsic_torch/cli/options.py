"""How options are declared, alone or as a dataclass, and those that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from phsic_torch.errors import import_extra


def option(metavar: str | None, help: str, *flags: str, default: Any = None, **more: Any) -> Any:
    """An option whose value is shown as `metavar`. Its flag is its name, unless `flags` differ."""
    return typer.Option(default, *flags, help=help, metavar=metavar, **more)


def argument(help: str, default: Any = ...) -> Any:
    """An argument, which must be given unless it has a default."""
    return typer.Argument(default, help=help)


def flag(name: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(False, name, help=help, rich_help_panel=panel)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter, and hand the command the dataclass."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
        else:
            parameters.append(parameter)
    for group in groups.values():
        parameters.extend(inspect.signature(group).parameters.values())

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            values[name] = group(**fields)
        command(**values)

    keywords = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in keywords}
    return expanded


_CLUSTER = "Run on this Dask cluster. Its workers must see the same files."
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help=_CLUSTER)]


@contextmanager
def connect(address: str | None) -> Iterator[Any]:
    """A `distributed.Client` for the address, or None where there is no address."""
    if address is None:
        yield None
        return
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except OSError as error:
        raise OSError(
            f"no Dask scheduler answers at {address}: start one with `dask scheduler`, "
            "or leave out --scheduler"
        ) from error
    with client:
        yield client


PairsFile = Annotated[
    str, typer.Argument(help="A table of pairs, or the x side of two aligned files.")
]
YFile = Annotated[str | None, typer.Argument(help="The y side of two aligned files.")]
TEXT_FILES = "Text with a document a line, CoNLL-U, tables or folders. - is standard input."
TextFiles = Annotated[list[str], typer.Argument(help=TEXT_FILES)]
_TABLE = "Write the table here: as TSV, unless the suffix names CSV, JSON, JSON Lines or Parquet."
TableOutput = Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help=_TABLE)]
