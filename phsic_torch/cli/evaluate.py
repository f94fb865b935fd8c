"""`phsic evaluate`."""

import json
import sys
from typing import Annotated, Any

import typer

from phsic_torch.cli.console import print_table
from phsic_torch.cli.model_options import FitOptions, RunOptions
from phsic_torch.cli.read_options import ReadOptions

_HEADINGS = {"recall_at_1": "Recall@1", "recall_at_2": "Recall@2", "mrr": "MRR", "roc_auc": "AUC"}


def evaluate(
    train: Annotated[str, typer.Argument(help="Pairs to fit on.")],
    test: Annotated[str, typer.Argument(help="Other pairs, or contexts with their candidates.")],
    *,
    train_y: Annotated[
        str | None, typer.Option(metavar="FILE", help="The y side, if TRAIN holds only x.")
    ] = None,
    test_y: Annotated[
        str | None, typer.Option(metavar="FILE", help="The y side, if TEST holds only x.")
    ] = None,
    candidates: Annotated[
        int, typer.Option(metavar="N", help="The true response and N-1 from other test rows.")
    ] = 10,
    model: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add a row for this saved model.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of rows.")] = False,
    run: RunOptions,
    options: FitOptions,
    reading: ReadOptions,
) -> None:
    """Compare chance, cosine, PHSIC and KernelPMI at picking the true response."""
    from phsic_torch.evaluation import evaluate as evaluation

    pairs = reading.pairs(train, train_y)
    encoders = options.encoders(run, pairs)
    measures = [options.measure] if options.measure else ["phsic", "kernel-pmi"]
    models = {measure: options.scorer_of(measure, encoders, run) for measure in measures}
    rows = evaluation.evaluate(
        pairs,
        reading.test_file(test, test_y),
        encoder=encoders["x"],
        models=models | ({"saved": run.scorer(model)} if model else {}),
        candidates=candidates,
        seed=options.seed,
        device=run.device,
    )
    if as_json:
        print(json.dumps(rows, indent=2))
    elif sys.stdout.isatty():
        print_table(["scorer", *_HEADINGS.values(), "fit"], map(_for_people, rows))
    else:
        print_table(list(rows[0]), (list(row.values()) for row in rows))


def _for_people(row: dict[str, Any]) -> list[str]:
    cells = [
        f"{row[name]:.3f} ±{(row[f'{name}_high'] - row[f'{name}_low']) / 2:.3f}"
        for name in _HEADINGS
    ]
    return [row["scorer"], *cells, f"{row['fit_seconds']:.1f} s"]
