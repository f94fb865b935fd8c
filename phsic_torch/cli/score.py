"""`phsic score`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from phsic_torch.cli.cluster_options import Scheduler, connect
from phsic_torch.cli.model_options import ModelFile, Pairs, RunOptions, YFile
from phsic_torch.cli.read_options import ReadOptions

if TYPE_CHECKING:
    from torch import Tensor

    from phsic_torch.reading import PairBatch


def score(
    model: ModelFile,
    pairs: Pairs,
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
    from phsic_torch.scoring.stream import ScoreStream
    from phsic_torch.writing import check_outputs, write_scored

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
