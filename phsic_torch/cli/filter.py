"""`phsic filter`."""

from dataclasses import replace
from typing import Any

import phsic_torch as phsic
from phsic_torch.cli.console import say
from phsic_torch.cli.model_options import FitOptions, RunOptions
from phsic_torch.cli.options import PairsFile, Scheduler, YFile, connect, flag, option
from phsic_torch.cli.read_options import ReadOptions

_SHOWN_CHARACTERS = 70
_TRANSLATION_OPTIONS = ("encoder", "seed", "prompt_x", "prompt_y", "keep_end", "precision")
_REJECTED = {
    "low_score": "for a low score",
    "length": "for a low score: length",
    "numbers_differ": "as their numbers differ",
    "refusal": "as refusal (--allow refusal keeps them)",
    "unscorable": "as unscorable: a blank side, or no known word",
}


def filter_records(
    pairs: PairsFile,
    y_file: YFile = None,
    *,
    translations: bool = flag(
        "--translations", "Each y should translate its x. Needs no download."
    ),
    languages: str | None = option("X,Y", "Their codes, such as en,de. By default the commonest."),
    keep: float | None = option("FRACTION", "Keep this share, from 0 to 1."),
    threshold: float | None = option("T", "Keep the pairs that score at least T."),
    drop_duplicates: bool = flag("--drop-duplicates", "Reject a pair that came before."),
    drop_near_duplicates: bool = flag("--drop-near-duplicates", "Keep one pair of a template."),
    allow: str | None = option("FAULTS", "Keep any of refusal,placeholder,echo,loop,cut_off."),
    output: list[str] | None = option(  # noqa: B008
        "KEPT",
        "For the kept records, instead of standard output. Twice for aligned files.",
        "--output",
        "-o",
    ),
    rejected: list[str] | None = option("FILE", "For the other records. Twice for aligned files."),  # noqa: B008
    scores: str | None = option("FILE", "For one score a record, with no header."),
    reasons: str | None = option("FILE", "For each record: kept, or why not. No header."),
    save: str | None = option("FILE", "For what --translations learnt, to use as --model."),
    model: str | None = option("FILE", "Score with this model; fit nothing."),
    scheduler: Scheduler = None,
    run: RunOptions,
    options: FitOptions,
    reading: ReadOptions,
) -> None:
    """Keep the pairs that fit the rest of their corpus best.

    With neither --keep nor --threshold, it chooses the cut. Conversations stay whole.
    """
    from phsic_torch.io import all_or_none, atomic_write, check_outputs, score_text

    translations = translations or languages is not None
    if save and (model or not translations):
        raise ValueError(
            "--save needs --translations, and no --model. For other pairs use phsic fit"
        )
    if model and options.given:
        raise ValueError("--model brings its own settings: leave out the options of fit")
    kept, rejected = output or ["-"], rejected or []
    sides = 2 if y_file else 1
    if len(kept) != sides or len(rejected) not in (0, sides):
        raise ValueError(
            "aligned files need -o (and any --rejected) twice: for x, then for y"
            if y_file
            else "one table takes -o and --rejected once each"
        )
    data = phsic.read_pairs(pairs, y_file, **reading.given)
    check_outputs(
        [*kept, *rejected, scores, reasons, save], [*data.paths, *options.input_files, model]
    )
    scoring = _scoring(model, translations, run, options, data)
    if scoring["model"].kind == "reranker":
        data = phsic.read_conversations(pairs, y_file, **reading.given)
    with connect(scheduler) as client:
        result = phsic.filter_pairs(
            data,
            keep=keep,
            threshold=threshold,
            client=client,
            translations=translations,
            languages=languages,
            drop_duplicates="near" if drop_near_duplicates else drop_duplicates,
            allow=allow or (),
            **scoring,
        )
    score_lines = map(score_text, result.scores.numpy())
    reason_lines = (reason or "kept" for reason in result.reasons) if reasons else ()
    with all_or_none():  # the records come last, since what is printed cannot be taken back
        if save:
            phsic.save(result.model, save)
        for path, lines in (scores, score_lines), (reasons, reason_lines):
            if path is not None:
                with atomic_write(path) as file:
                    file.writelines(f"{line}\n".encode() for line in lines)
        result.write(kept, rejected)
    _summarise(result)


def _scoring(
    model: str | None,
    translations: bool,
    run: RunOptions,
    options: FitOptions,
    data: "phsic.PairFile",
) -> dict[str, Any]:
    """The arguments of `filter_pairs` that say how to score."""
    from phsic_torch.filter import translation_kernel

    if model:
        return {"model": run.load(model, "translations", "kernel-pmi", "phsic", "reranker")}
    if not translations:
        return {"model": options.scorer(run, data)}
    for name in options.given:
        if name not in _TRANSLATION_OPTIONS:
            raise ValueError(f"--{name.replace('_', '-')} does not apply with --translations")
    encoder = replace(options, encoder=options.encoder or "hashed").encoders(run, data)["x"]
    say("measure: translations")
    return {"model": translation_kernel(run.device, options.seed), "encoder": encoder}


def _summarise(result: "phsic.FilterResult") -> None:
    counts = result.counts
    if isinstance(result.model, phsic.TranslationScorer):
        say("languages: x should be {}, and y {}".format(*result.model.languages))
    if result.bad_share is not None:
        say(f"an estimated {result.bad_share:.1%} of the {result.unit}s are bad")
    kept = counts.pop("kept")
    cut = f", those scoring {result.cut:.4g} or more" if kept else ""
    say(f"kept {kept:,} of {len(result.kept):,} {result.unit}s{cut}")
    for reason, count in counts.items():
        if count or reason == "low_score":
            say(f"rejected {count:,} {_REJECTED.get(reason, 'as ' + reason.replace('_', ' '))}")
    if result.near_cut:
        say("near the cut:")
    for example in result.near_cut:
        sides = " | ".join(_shortened(str(side)) for side in (example.x, example.y))
        verdict = "kept" if example.kept else "rejected"
        say(f"  {verdict:8} {example.score:9.4g}  row {example.row}: {sides}")


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 1] + "…"
