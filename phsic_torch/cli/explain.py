"""`phsic explain`."""

from typing import Annotated

import typer

from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.model_options import ModelFile, RunOptions, YFile
from phsic_torch.cli.read_options import ReadOptions


def explain(
    model: ModelFile,
    train: Annotated[str, typer.Argument(help="The pairs that the model was fitted on.")],
    y_file: YFile = None,
    *,
    pair: Annotated[tuple[str, str], typer.Option(metavar="X Y", help="The pair to explain.")],
    top_k: Annotated[
        int, typer.Option("--top-k", "-k", metavar="K", min=1, help="Pairs in each direction.")
    ] = 5,
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """List the training pairs that raise and lower one pair's score most."""
    scorer = run.scorer(model)
    found = scorer.explain(*pair, reading.pairs(train, y_file), top_k=top_k)
    above = float(scorer.percentile(*pair))
    say(f"score {found.score:.4g}, above {above:.1f}% of mismatched pairs")
    say(f"the terms of all training pairs add up to {found.score - found.rest:.4g}")
    print_table(["row", "x", "y", "term"], [*found.raising, *found.lowering])
