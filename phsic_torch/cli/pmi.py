"""`phsic pmi`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from phsic_torch.cli.cluster_options import Scheduler, connect
from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.pmi_options import CountOptions, PairingOptions, ShowOptions, option
from phsic_torch.cli.read_options import ReadOptions

if TYPE_CHECKING:
    from phsic_torch.counting.streaming_pmi import StreamingPMI

_ROWS_ON_A_TERMINAL = 100


def pmi(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            help="Text with a document a line, CoNLL-U, or tables. - is standard input."
        ),
    ] = None,
    *,
    save: Annotated[
        str | None, option("Saving", "FILE", "Save at intervals, on Ctrl-C and at the end.")
    ] = None,
    resume: Annotated[
        str | None,
        option(
            "Saving", "FILE", "Go on from a saved count, skipping the records that it has seen."
        ),
    ] = None,
    checkpoint_every: Annotated[
        float, option("Saving", "SECONDS", "The time between saves (default 300).")
    ] = 300,
    device: Annotated[str | None, option("Counting", "NAME", "cpu (default) or cuda.")] = None,
    scheduler: Scheduler = None,
    pairing: PairingOptions,
    counting: CountOptions,
    show: ShowOptions,
    reading: ReadOptions,
) -> None:
    """List the strongest associates of every word, from one pass over text or pairs."""
    if not files and not resume:
        raise ValueError("give the files to count, - for standard input, or --resume FILE")
    if save == "-":
        raise ValueError("--save needs a file, since the lists go to standard output")
    show.check()
    from phsic_torch import saving
    from phsic_torch.writing import check_outputs

    check_outputs([save, "-"], [counting.stop_words])
    model = counting.resumed(resume, device) if resume else counting.fresh(device)
    if files:
        options = {name: value for name, value in asdict(reading).items() if value is not None}
        options |= pairing.keywords(model._tally.pairings)
        try:
            with connect(scheduler) as client, _sigterm_as_ctrl_c():
                model.update_files(
                    files,
                    checkpoint=save,
                    checkpoint_every=checkpoint_every,
                    client=client,
                    **options,
                )
        except KeyboardInterrupt:
            say("interrupted" + (f": what was counted is saved in {save}" if save else ""))
            _report(model, show)
            raise
    elif save:
        saving.save(model, save)
    _report(model, show)


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _report(model: "StreamingPMI", show: ShowOptions) -> None:
    facts = model._summary()
    say(f"counted {facts['pairs']:,} pairs of {facts['words']:,} words ({facts['pairing']})")
    if show.health:
        information = model.mutual_information()
        label = "mutual_information" if information.exact else "estimated_mutual_information"
        report = model.health()._asdict() | {label: information.bits}
        print_table(["property", "value"], report.items())
        return
    rows = _rows(model, show)
    if not rows:
        say(f"no pair to list was seen {facts['min_count']} times or more (--min-count)")
    if sys.stdout.isatty() and len(rows) > _ROWS_ON_A_TERMINAL and not (show.word or show.best):
        say(f"showing {_ROWS_ON_A_TERMINAL} of {len(rows):,} rows: redirect the output for all")
        rows = rows[:_ROWS_ON_A_TERMINAL]
    print_table(["x", "y", "pmi" if show.cue else str(facts["measure"]), "count"], rows)


def _rows(model: "StreamingPMI", show: ShowOptions) -> list[tuple[object, ...]]:
    for word in show.word or show.cue or ():
        if model._id(word) < 0:
            say(f"warning: {word!r} was not counted")
    if show.word:
        return [(word, *row) for word in show.word for row in model.top(word)]
    if show.cue:
        return [(" ".join(show.cue), *row) for row in model.top_for_cues(show.cue)]
    return list(model.lists() if show.best is None else model.best_pairs(show.best))
