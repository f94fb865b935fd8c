"""`phsic info`."""

import json
import math
from typing import Annotated

import typer

from phsic_torch.cli.console import print_table


def info(
    file: Annotated[str, typer.Argument(help="A saved model, index or count.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check a saved file, and show what it holds."""
    from phsic_torch.saving import kind_of, load

    model = load(file)
    facts = {"kind": kind_of(model), **model._summary()}
    if as_json:
        unknown = [k for k, v in facts.items() if isinstance(v, float) and not math.isfinite(v)]
        print(json.dumps({**facts, **dict.fromkeys(unknown)}))
    else:
        print_table(["property", "value"], facts.items())
