"""The list of commands, and the entry point."""

from collections.abc import Callable

import typer

from phsic_torch.cli.option_groups import expand_option_groups

COMMANDS: dict[str, Callable[..., None]] = {}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for name, command in COMMANDS.items():
    app.command(name)(expand_option_groups(command))


@app.callback()
def root() -> None:
    """How strongly do x and y go together? Score pairs with kernels, or count them in a stream."""


def main() -> None:
    app(prog_name="phsic")
