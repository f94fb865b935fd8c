"""`phsic fit`."""

from typing import Annotated

import typer

from phsic_torch.cli.cluster_options import Scheduler, connect
from phsic_torch.cli.console import say
from phsic_torch.cli.model_options import FitOptions, Pairs, RunOptions, YFile
from phsic_torch.cli.read_options import ReadOptions


def fit(
    pairs: Pairs,
    y_file: YFile = None,
    *,
    output: Annotated[str, typer.Option("--output", "-o", metavar="MODEL", help="The model file.")],
    like: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Take this model's settings and features, to merge with it later."
        ),
    ] = None,
    scheduler: Scheduler = None,
    run: RunOptions,
    options: FitOptions,
    reading: ReadOptions,
) -> None:
    """Learn from pairs that belong together, and save the model."""
    from phsic_torch.saving import save
    from phsic_torch.writing import check_outputs

    if like and options != FitOptions():
        raise ValueError("--like takes every setting from its model: leave out the other ones")
    data = reading.pairs(pairs, y_file)
    check_outputs([output], [*data.paths, *options.input_files, like])
    with connect(scheduler) as client:
        if like:
            model = run.scorer(like).empty_copy().partial_fit(data, client=client)
        else:
            model = options.scorer(run, data).fit(data, client=client)
    save(model, output)
    say(f"fitted on {model.n_pairs:,} pairs and saved to {output}")
