"""`phsic fit`, `score`, `evaluate` and `explain`."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

import phsic_torch as phsic
from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.model_options import FitOptions, LanguageOptions, RunOptions, holds_texts
from phsic_torch.cli.options import PairsFile, Scheduler, YFile, argument, connect, flag, option
from phsic_torch.cli.read_options import ReadOptions

if TYPE_CHECKING:
    from torch import Tensor

    from phsic_torch.io import PairBatch

ModelFile = Annotated[str, typer.Argument(help="A file written by phsic fit.")]


def read_for(measure: str | None, reading: ReadOptions, *paths: Any) -> "phsic.PairFile":
    """A Reranker reads each turn with its history."""
    reader: Any = phsic.read_conversations if measure == "reranker" else phsic.read_pairs
    pairs: phsic.PairFile = reader(*paths, **reading.given)
    return pairs


def fit(
    pairs: PairsFile,
    y_file: YFile = None,
    *,
    output: str = option("MODEL", "The model file.", "--output", "-o", default=...),
    like: str | None = option(
        "MODEL", "Take this model's settings and features, to merge with it later."
    ),
    compact: bool = flag("--compact", "Write a far smaller file, which can only score."),
    scheduler: Scheduler = None,
    run: RunOptions,
    options: FitOptions,
    language: LanguageOptions,
    reading: ReadOptions,
) -> None:
    """Learn from pairs that belong together, and save the model."""
    from phsic_torch.io import check_outputs, with_any_history

    if like and (options.given or language.choice):
        raise ValueError("--like takes every setting from its model: leave out the other ones")
    _check_suits(language, options)
    data = read_for("reranker" if language.choice else options.measure, reading, pairs, y_file)
    if options.suit_a_reranker and not like:
        data = with_any_history(data)
    if isinstance(data, phsic.ConversationFile):
        options = replace(options, measure="reranker")
    check_outputs([output], [*data.paths, *options.input_files, like])
    with connect(scheduler) as client:
        if like:
            empty = run.load(like, "kernel-pmi", "phsic").empty_copy()
            model = empty.partial_fit(data, client=client)
        else:
            model = options.scorer(run, data, language.choice).fit(data, client=client)
    phsic.save(model, output, compact=compact)
    say(f"fitted on {model.n_pairs:,} pairs and saved to {output}")
    if set(options.given) <= {"encoder"} and not like and holds_texts(data):
        say("for conversations or search, --measure reranker ranks better, and rejects echoes")


def _check_suits(language: LanguageOptions, options: FitOptions) -> None:
    if language.choice and not options.suit_a_reranker:
        raise ValueError(
            "--language-model applies only to a reranker, which takes no kernel option"
        )


def score(
    model: ModelFile,
    pairs: PairsFile,
    y_file: YFile = None,
    *,
    output: str = option("FILE", "- is standard output.", "--output", "-o", default="-"),
    score_only: bool = flag("--score-only", "One number a line."),
    percentile: bool = flag("--percentile", "Give each score's percentile among mismatches."),
    scheduler: Scheduler = None,
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Write each record with its score."""
    from phsic_torch.io import check_outputs, write_scored
    from phsic_torch.scoring.scorer import Scorer, batch_scorer

    scorer = run.scorer(model)
    data = read_for(scorer.kind, reading, pairs, y_file)
    check_outputs([output], [model, *data.paths])
    with connect(scheduler) as client, ExitStack() as stack:
        if client is None and isinstance(scorer, Scorer):
            scores_of = stack.enter_context(batch_scorer(scorer))
        else:
            scores_of = _in_turn(scorer.score(data, client=client))
        shown = (lambda batch: scorer.percentiles(scores_of(batch))) if percentile else scores_of
        label = "percentile" if percentile else "score"
        write_scored(data, shown, output, score_only=score_only, label=label)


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
    train: str = argument("Pairs to fit on."),
    test: str = argument("Other pairs, or contexts with their candidates."),
    *,
    train_y: str | None = option("FILE", "The y side, if TRAIN holds only x."),
    test_y: str | None = option("FILE", "The y side, if TEST holds only x."),
    candidates: int = option("N", "The true response and N-1 from other test rows.", default=10),
    model: str | None = option("FILE", "Add a row for this saved model."),
    as_json: bool = flag("--json", "Print a JSON list of rows."),
    run: RunOptions,
    options: FitOptions,
    language: LanguageOptions,
    reading: ReadOptions,
) -> None:
    """Compare chance, cosine, BM25 and the scorers at picking the true response."""
    from phsic_torch.io import read_test_file

    _check_suits(language, options)
    pairs = phsic.read_pairs(train, train_y, **reading.given)
    encoders, measures = options.encoders(run, pairs), options.measures_to_compare(pairs)
    models = {
        measure: options.scorer_of(measure, encoders, run, language.choice) for measure in measures
    }
    models |= {"saved": run.scorer(model)} if model else {}
    # The last model decides, so that a saved kernel scorer is tested as it was fitted.
    has_turns = [*models.values()][-1].kind == "reranker"
    rows = phsic.evaluate(
        phsic.read_conversations(train, train_y, **reading.given) if has_turns else pairs,
        read_test_file(test, test_y, conversations=has_turns, **reading.given),
        encoder=encoders["x"],
        models=models,
        candidates=candidates,
        seed=options.seed,
        device=run.device,
    )
    if as_json:
        print(json.dumps(rows, indent=2))
    elif sys.stdout.isatty():
        print_table(["scorer", *_HEADINGS.values(), "beats echo", "fit"], map(_for_people, rows))
    else:
        print_table(list(rows[0]), (list(row.values()) for row in rows))


def _for_people(row: dict[str, Any]) -> list[str]:
    cells = [
        f"{row[name]:.3f} ±{(row[f'{name}_high'] - row[f'{name}_low']) / 2:.3f}"
        for name in _HEADINGS
    ]
    echo = "" if row["beats_echo"] is None else f"{row['beats_echo']:.0%}"
    return [row["scorer"], *cells, echo, f"{row['fit_seconds']:.1f} s"]


def explain(
    model: ModelFile,
    train: str | None = argument(
        "The pairs that it was fitted on, unless it is a reranker.", default=None
    ),
    y_file: YFile = None,
    *,
    pair: tuple[str, str] = option("X Y", "The pair to explain.", default=...),
    history: list[str] | None = option(  # noqa: B008
        "TURN", "For a reranker, a turn before X. Repeat, oldest first."
    ),
    top_k: int = option("K", "Pairs in each direction.", "--top-k", "-k", default=5, min=1),
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Show what gave one pair its score: a reranker's signals, or the training pairs."""

    scorer = run.scorer(model)
    if isinstance(scorer, phsic.Reranker):
        context = [*(history or ()), pair[0]]
        rows = scorer.explain(context, pair[1])
        say(f"probability {float(scorer.score(context, pair[1])):.4g}")
        print_table(list(rows[0]), (list(row.values()) for row in rows))
        return
    if train is None or history:
        raise ValueError(
            f"{model} is no reranker: give the file that it was fitted on, and no --history"
        )
    found = scorer.explain(*pair, phsic.read_pairs(train, y_file, **reading.given), top_k=top_k)
    above = float(scorer.percentile(*pair))
    say(f"score {found.score:.4g}, above {above:.1f}% of mismatched pairs")
    say(f"the terms of all training pairs add up to {found.score - found.rest:.4g}")
    print_table(["row", "x", "y", "term"], [*found.raising, *found.lowering])
