"""`phsic pmi`. An option that is None was not given, so a resumed count keeps its own."""

import contextlib
import functools
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.options import Scheduler, connect
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.cli.start_up import start_quickly, without_blas

if TYPE_CHECKING:
    from phsic_torch.counting.streaming_pmi import StreamingPMI

_MEASURES = (
    "pmi (default), ppmi, smoothed-pmi, npmi, log-dice, t-score, log-likelihood, "
    "signed-log-likelihood, average-mi"
)
_UNSIGNED_MEASURES = ("log-likelihood", "average-mi")
ROWS_ON_A_TERMINAL = 100


def option(panel: str | None, metavar: str, text: str, *names: str) -> Any:
    """An option that takes a value, and whose help tells its own default."""
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


def _flag(panel: str, name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel, show_default=False)


@dataclass(frozen=True)
class PairingOptions:
    documents: Annotated[
        bool, _flag("Pairs", "--documents", "Pair all the words of a document (default).")
    ] = False
    window: Annotated[int | None, option("Pairs", "N", "Pair a word with the next N.")] = None
    two_sided: Annotated[bool, _flag("Pairs", "--two-sided", "And with the N before it.")] = False
    sentences: Annotated[bool, _flag("Pairs", "--sentences", "No pair spans a sentence's end.")] = (
        False
    )
    paragraphs: Annotated[
        bool, _flag("Pairs", "--paragraphs", "Join lines up to each blank one, for wrapped text.")
    ] = False
    pairs: Annotated[bool, _flag("Pairs", "--pairs", "Each record is a pair.")] = False
    weight: Annotated[
        str | None, option("Pairs", "FIELD", "With --pairs, the field of each pair's count.")
    ] = None
    pos: Annotated[
        str | None, option("Pairs", "TAGS", "In CoNLL-U, keep these tags, such as VERB,NOUN.")
    ] = None
    lemmas: Annotated[bool, _flag("Pairs", "--lemmas", "In CoNLL-U, count lemmas.")] = False

    def keywords(self, earlier: list[str]) -> dict[str, Any]:
        """For `update_files`. A resumed count pairs its words as it did before."""
        from phsic_streaming.pairing import describe_pairing, describe_units, pairing_keywords

        chosen = self.documents + (self.window is not None) + self.pairs
        if chosen > 1:
            raise ValueError("give only one of --documents, --window and --pairs")
        keywords = {name: value for name, value in asdict(self).items() if name != "documents"}
        if earlier and not self.pairs:
            before = pairing_keywords(earlier[-1])
            units = {name: keywords[name] or before[name] for name in ("sentences", "paragraphs")}
            keywords |= units if chosen or self.two_sided else before | units
        asked = describe_pairing(
            keywords["pairs"],
            keywords["window"],
            keywords["two_sided"],
            describe_units(keywords["sentences"], keywords["paragraphs"]),
        )
        if earlier and asked not in earlier:
            raise ValueError(f"the resumed count is of {earlier[-1]}, not {asked}")
        return keywords


@dataclass(frozen=True)
class CountOptions:
    top_k: Annotated[int | None, option("Lists", "K", "The length of a list (default 10).")] = None
    min_count: Annotated[int | None, option("Lists", "M", "Leave out rarer pairs (default 6).")] = (
        None
    )
    measure: Annotated[str | None, option("Lists", "NAME", f"{_MEASURES}.")] = None
    memory: Annotated[
        str | None, option("Counting", "SIZE", "The budget for pair counts (default 256MB).")
    ] = None
    counter: Annotated[
        str | None, option("Counting", "NAME", "compact (default), exact, count-min or tomb.")
    ] = None
    candidates: Annotated[
        int | None, option("Counting", "N", "Use the buffered algorithm, with N pairs a word.")
    ] = None
    buffer: Annotated[
        int | None, option("Counting", "N", "The most records to gather before counting them.")
    ] = None
    seed: Annotated[int | None, option("Counting", "N", "Of the hashes (default 0).")] = None
    tokenizer: Annotated[str | None, option("Words", "NAME", "words (default) or whitespace.")] = (
        None
    )
    lowercase: Annotated[bool, _flag("Words", "--lowercase", "Lower-case every word.")] = False
    stop_words: Annotated[
        str | None, option("Words", "FILE", "Words to leave out, one a line.")
    ] = None

    def fresh(self, device: str | None) -> "StreamingPMI":
        from phsic_torch.counting.streaming_pmi import StreamingPMI

        return StreamingPMI(**self._given(), device=device)

    def resumed(self, path: str, device: str | None) -> "StreamingPMI":
        from phsic_streaming.settings import parse_size
        from phsic_torch.counting.streaming_pmi import StreamingPMI
        from phsic_torch.saving import kind_of, load

        model = load(path, device=device)
        if not isinstance(model, StreamingPMI):
            raise ValueError(f"{path} is of kind {kind_of(model)}, not a count saved by phsic pmi")
        given = self._given()
        model.relist(**{name: given.pop(name, None) for name in ("top_k", "min_count", "measure")})
        if callable(model._ledger.stream.settings.measure):
            raise ValueError(
                f"{path} was listed by a Python function, and a file holds no code: name a "
                "measure with --measure, or load it in Python and call relist(measure=...)"
            )
        for name, value in given.items():
            wanted = parse_size(value) if name == "memory" else value
            if wanted != getattr(model._ledger.stream.settings, name):
                flag = "--" + name.replace("_", "-")
                raise ValueError(f"{path} was counted with another {flag}: leave it out to resume")
        return model

    def _given(self) -> dict[str, Any]:
        given = {name: v for name, v in asdict(self).items() if v is not None and v is not False}
        if self.stop_words is not None:
            from phsic_torch.io import read_texts

            words = {line.strip() for line in read_texts(self.stop_words, format="text")}
            given["stop_words"] = tuple(sorted(words - {""}))
        return given


@dataclass(frozen=True)
class ShowOptions:
    word: Annotated[
        list[str] | None, option("Lists", "WORD", "Only this word's list. May be repeated.")
    ] = None
    cue: Annotated[
        list[str] | None, option("Lists", "WORD", "Repeat for one list by PMI summed over cues.")
    ] = None
    best: Annotated[int | None, option("Lists", "N", "Only the N best pairs overall.")] = None
    direction: Annotated[
        bool, _flag("Lists", "--direction", "Add a column that says attracts or avoids.")
    ] = False
    health: Annotated[
        bool, _flag("Lists", "--health", "Only the health report and mutual information.")
    ] = False
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the table here: as TSV, unless the suffix names another format.",
            rich_help_panel="Lists",
            show_default=False,
        ),
    ] = None

    def check(self) -> None:
        if bool(self.word) + bool(self.cue) + (self.best is not None) + self.health > 1:
            raise ValueError("give only one of --word, --cue, --best and --health")
        if self.best is not None and self.best < 1:
            raise ValueError(f"--best must be at least 1, got {self.best}")


def pmi(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            help="Text with a document a line, CoNLL-U, tables or folders. - is standard input."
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
    start_quickly()
    from phsic_torch.counting.checkpoints import sole_writer
    from phsic_torch.io import check_outputs, expand_globs
    from phsic_torch.saving import save as save_model

    check_outputs([save, show.output or "-"], [counting.stop_words])
    if show.output:
        check_outputs([show.output], [resume, *(expand_globs(files) if files else ())])
    # The lock comes before the load, so that a run that has waited goes on from the other's counts.
    with sole_writer(save, wait=True):
        model = counting.resumed(resume, device) if resume else counting.fresh(device)
        if files:
            options = {name: value for name, value in asdict(reading).items() if value is not None}
            options |= pairing.keywords(model._ledger.stream.pairings)
            try:
                with connect(scheduler) as client, without_blas(), _sigterm_as_ctrl_c():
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
            save_model(model, save)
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
    from phsic_streaming.word_rules import SEGMENTING_HINT, lacks_spaces
    from phsic_torch.cli.table_files import write_table

    with model._ledger.changing() as stream:
        stream.flush()  # nothing more is counted, and reading beside a buffer takes more memory
    to_file = show.output not in (None, "-")
    put = functools.partial(write_table, str(show.output)) if to_file else print_table
    facts = model._summary()
    say(f"counted {facts['pairs']:,} pairs of {facts['words']:,} words ({facts['pairing']})")
    if show.health:
        information = model.mutual_information()
        label = "mutual_information" if information.exact else "estimated_mutual_information"
        report = model.health()._asdict() | {label: information.bits}
        put(["property", "value"], list(report.items()))
        return
    rows = _rows(model, show)
    if (
        not rows
        and stream.pairings != ["pairs"]
        and lacks_spaces(stream.vocabulary.words[:1000], 8)
    ):
        warnings.warn(SEGMENTING_HINT, stacklevel=1)
    elif not rows and not facts["pairs"]:
        say("there is no pair to list: no record has two words to pair")
    elif not rows:
        say(f"no pair to list was seen {facts['min_count']} times or more (--min-count)")
    on_terminal = sys.stdout.isatty() and not to_file
    if on_terminal and len(rows) > ROWS_ON_A_TERMINAL and not (show.word or show.best):
        say(f"showing {ROWS_ON_A_TERMINAL} of {len(rows):,} rows: -o FILE writes them all")
        rows = rows[:ROWS_ON_A_TERMINAL]
    columns = ["x", "y", "pmi" if show.cue else str(facts["measure"]), "count", "direction"]
    hidden = sum(row[-1] == "avoids" for row in rows) if columns[2] in _UNSIGNED_MEASURES else 0
    if show.direction or (hidden and on_terminal):
        put(columns, rows)
        return
    if hidden:
        say(f"{hidden:,} of these rows are of words that avoid each other: --direction marks them")
    put(columns[:-1], [row[:-1] for row in rows])


def _rows(model: "StreamingPMI", show: ShowOptions) -> list[tuple[object, ...]]:
    for word in show.word or show.cue or ():
        if model._id(word) < 0:
            say(f"warning: {word!r} was not counted")

    def cells(row: Any) -> tuple[object, ...]:
        return *row, "avoids" if row.avoids else "attracts"

    if show.word:
        known = [word for word in show.word if model._id(word) >= 0]
        return [(word, *cells(row)) for word in known for row in model.top(word)]
    if show.cue:
        return [(" ".join(show.cue), *cells(row)) for row in model.top_for_cues(show.cue)]
    return list(map(cells, model.lists() if show.best is None else model.best_pairs(show.best)))
