"""`phsic fit`, `score`, `evaluate` and `explain`."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.options import (
    FitOptions,
    ModelFile,
    PairsFile,
    RunOptions,
    Scheduler,
    YFile,
    connect,
)
from phsic_torch.cli.read_options import ReadOptions


def fit(
    pairs: PairsFile,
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
    from phsic_torch.io import check_outputs
    from phsic_torch.saving import save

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


if TYPE_CHECKING:
    from torch import Tensor

    from phsic_torch.io import PairBatch


def score(
    model: ModelFile,
    pairs: PairsFile,
    y_file: YFile = None,
    *,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="- is standard output.")
    ] = "-",
    score_only: Annotated[bool, typer.Option("--score-only", help="One number a line.")] = False,
    percentile: Annotated[
        bool, typer.Option("--percentile", help="Give each score's percentile among mismatches.")
    ] = False,
    scheduler: Scheduler = None,
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Write each record with its score."""
    from phsic_torch.io import check_outputs, write_scored
    from phsic_torch.scoring.stream import ScoreStream

    data = reading.pairs(pairs, y_file)
    check_outputs([output], [model, *data.paths])
    scorer = run.scorer(model)
    with connect(scheduler) as client, ScoreStream(scorer) as stream:
        scores_of = stream.score if client is None else _in_turn(scorer.score(data, client=client))
        convert = scorer._percentiles if percentile else lambda scores: scores
        write_scored(
            data,
            lambda batch: convert(scores_of(batch)),
            output,
            score_only=score_only,
            label="percentile" if percentile else "score",
        )


def _in_turn(scores: "Tensor") -> Callable[["PairBatch"], "Tensor"]:
    """Hands out scores that were worked out beforehand, batch by batch."""
    start = 0

    def next_scores(batch: "PairBatch") -> "Tensor":
        nonlocal start
        start += len(batch.xs)
        return scores[start - len(batch.xs) : start]

    return next_scores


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
    from phsic_torch import evaluation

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
