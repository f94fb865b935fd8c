"""`phsic filter`."""

from typing import TYPE_CHECKING, Annotated

import typer

from phsic_torch.cli.console import say
from phsic_torch.cli.options import FitOptions, PairsFile, RunOptions, Scheduler, YFile, connect
from phsic_torch.cli.read_options import ReadOptions

if TYPE_CHECKING:
    from phsic_torch.filter import FilterResult

_SHOWN_CHARACTERS = 70


def filter_records(
    pairs: PairsFile,
    y_file: YFile = None,
    *,
    keep: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Keep this share, from 0 to 1.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="T", help="Keep the pairs that score at least T.")
    ] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="KEPT",
            help="For the kept records, instead of standard output. Twice for aligned files.",
        ),
    ] = None,
    rejected: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="For the other records. Twice for aligned files."),
    ] = None,
    scores: Annotated[
        str | None, typer.Option(metavar="FILE", help="For one score a record.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="FILE", help="Score with this model; fit nothing.")
    ] = None,
    scheduler: Scheduler = None,
    run: RunOptions,
    options: FitOptions,
    reading: ReadOptions,
) -> None:
    """Keep the pairs that fit the rest of their corpus best."""
    from phsic_torch.filter import filter_pairs
    from phsic_torch.io import atomic_write, check_outputs, score_text

    if (keep is None) == (threshold is None):
        raise ValueError("give either --keep FRACTION or --threshold T")
    if model and options != FitOptions():
        raise ValueError("--model brings its own settings: leave out the options of fit")
    kept, rejected = output or ["-"], rejected or []
    sides = 2 if y_file else 1
    if len(kept) != sides or len(rejected) not in (0, sides):
        raise ValueError(
            "aligned files need -o (and any --rejected) twice: for x, then for y"
            if y_file
            else "one table takes -o and --rejected once each"
        )
    data = reading.pairs(pairs, y_file)
    check_outputs([*kept, *rejected, scores], [*data.paths, *options.input_files, model])
    scorer = run.scorer(model) if model else options.scorer(run, data)
    with connect(scheduler) as client:
        result = filter_pairs(data, keep=keep, threshold=threshold, model=scorer, client=client)
    if scores is None:
        result.write(kept, rejected)
    else:
        with atomic_write(scores) as file:
            file.writelines(f"{score_text(s)}\n".encode() for s in result.scores.numpy())
            file.flush()
            result.write(kept, rejected)
    _summarise(result)


def _summarise(result: "FilterResult") -> None:
    counts = result.counts
    cut = f", those scoring {result.cut:.4g} or more" if counts["kept"] else ""
    say(f"kept {counts['kept']:,} of {len(result.kept):,} pairs{cut}")
    say(f"rejected {counts['low_score']:,} for a low score")
    if counts["unscorable"]:
        say(f"rejected {counts['unscorable']:,} as unscorable: a blank side, or no known word")
    if result.near_cut:
        say("near the cut:")
    for example in result.near_cut:
        sides = " | ".join(_shortened(str(side)) for side in (example.x, example.y))
        verdict = "kept" if example.kept else "rejected"
        say(f"  {verdict:8} {example.score:9.4g}  row {example.row}: {sides}")


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 1] + "…"
