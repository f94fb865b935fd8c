"""The list of commands, and the entry point."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from phsic_torch.cli.associations import associations
from phsic_torch.cli.console import reported, use_utf8
from phsic_torch.cli.counting import pmi
from phsic_torch.cli.demo import demo
from phsic_torch.cli.filter import filter_records
from phsic_torch.cli.options import expand_option_groups
from phsic_torch.cli.pages import explore
from phsic_torch.cli.ranking import index, rerank, search
from phsic_torch.cli.saved import info, merge
from phsic_torch.cli.scoring import evaluate, explain, fit, score
from phsic_torch.cli.serving import serve
from phsic_torch.cli.start_up import keep_few_kernels
from phsic_torch.cli.words import concordance, phrases, vectors

_SCORING = (demo, fit, score, rerank, evaluate, filter_records, index, search, serve, explain)
_COUNTING = (pmi, concordance, phrases, vectors)
COMMANDS = (*_SCORING, *_COUNTING, associations, explore, merge, info)


class _PlainGroup(TyperGroup):
    """Lists the commands without rich, whose import is over half of the time of `phsic --help`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.rich_markup_mode = None


app = typer.Typer(
    cls=_PlainGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in COMMANDS:
    name = command.__name__.removesuffix("_records")
    summary = (command.__doc__ or "").partition("\n")[0]
    app.command(name, short_help=summary)(reported(expand_option_groups(command)))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("phsic-torch"))
        raise typer.Exit


@app.callback()
def root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """How strongly do x and y go together? Score pairs with kernels, or count them in a stream."""


def main() -> None:
    use_utf8()
    keep_few_kernels()
    app(prog_name="phsic", windows_expand_args=False)  # a quoted glob is ours to expand
