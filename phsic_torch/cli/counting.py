"""`phsic pmi`. An option that is None was not given, so a resumed count keeps its own."""

import functools
import signal
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phsic_kernels.checks import whole_number
from phsic_torch.cli.console import is_on_terminal, print_table, say, screenful
from phsic_torch.cli.model_options import load_of_kind
from phsic_torch.cli.options import TEXT_FILES, Scheduler, TableOutput, connect, flag, option
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.cli.start_up import start_quickly, without_blas

if TYPE_CHECKING:
    from phsic_torch.counting.streaming_pmi import StreamingPMI

_MEASURES = (
    "pmi (default), ppmi, smoothed-pmi, npmi, log-dice, t-score, log-likelihood, "
    "signed-log-likelihood, average-mi"
)
_UNSIGNED_MEASURES = ("log-likelihood", "average-mi")

# Options that --help lists together.
_pairs, _lists, _counting, _words, _saving = (
    functools.partial(option, rich_help_panel=panel)
    for panel in ("Pairs", "Lists", "Counting", "Words", "Saving")
)


@dataclass(frozen=True)
class PairingOptions:
    documents: bool = flag("--documents", "Pair all the words of a document (default).", "Pairs")
    window: int | None = _pairs("N", "Pair a word with the next N.")
    two_sided: bool = flag("--two-sided", "And with the N before it.", "Pairs")
    sentences: bool = flag("--sentences", "No pair spans a sentence's end.", "Pairs")
    paragraphs: bool = flag("--paragraphs", "Join wrapped lines up to each blank one.", "Pairs")
    pairs: bool = flag("--pairs", "Each record is a pair.", "Pairs")
    baskets: bool = flag("--baskets", "Each row's cells are its items, however many.", "Pairs")
    weight: str | None = _pairs("FIELD", "With --pairs, the field of each pair's count.")
    pos: str | None = _pairs("TAGS", "In CoNLL-U, keep these tags, such as VERB,NOUN.")
    lemmas: bool = flag("--lemmas", "In CoNLL-U, count lemmas.", "Pairs")

    def keywords(self, earlier: list[Any]) -> dict[str, Any]:
        """For `update_files`. A resumed count pairs its words as it did before."""
        chosen = self.documents + (self.window is not None) + self.pairs
        if chosen > 1:
            raise ValueError("give only one of --documents, --window and --pairs")
        keywords = {name: value for name, value in asdict(self).items() if name != "documents"}
        if earlier:
            unit = ("window", "two_sided", "pairs") if chosen or self.two_sided else ()
            cuts = ("sentences", "paragraphs", "baskets")
            within = (name for name in cuts if keywords[name] or self.pairs)
            asked = replace(earlier[-1], **{name: keywords[name] for name in (*unit, *within)})
            if asked not in earlier:
                raise ValueError(f"the resumed count is of {earlier[-1]}, not {asked}")
            keywords |= asdict(asked) | {"pos": self.pos, "lemmas": self.lemmas}
        return keywords


@dataclass(frozen=True)
class CountOptions:
    top_k: int | None = _lists("K", "The length of a list (default 10).")
    min_count: int | None = _lists("M", "Leave out rarer pairs (default 6).")
    measure: str | None = _lists("NAME", f"{_MEASURES}.")
    memory: str | None = _counting("SIZE", "The budget for pair counts (default 256MB).")
    counter: str | None = _counting("NAME", "compact (default), exact, count-min or tomb.")
    candidates: int | None = _counting("N", "The buffered algorithm, with N pairs a word.")
    buffer: int | None = _counting("N", "The most records to gather before counting them.")
    seed: int | None = _counting("N", "Of the hashes (default 0).")
    tokenizer: str | None = _words("NAME", "words (default) or whitespace.")
    lowercase: bool = flag("--lowercase", "Lower-case every word.", "Words")
    stop_words: str | None = _words("FILE", "Words to leave out, one a line.")

    def counter_for(self, path: str | None, device: str | None) -> "StreamingPMI":
        """A new counter, or the one saved at `path`."""
        from phsic_streaming.settings import parse_size
        from phsic_torch.counting.streaming_pmi import StreamingPMI
        from phsic_torch.io import read_texts

        given = {name: v for name, v in asdict(self).items() if v is not None and v is not False}
        if self.stop_words is not None:
            words = {line.strip() for line in read_texts(self.stop_words, format="text")}
            given["stop_words"] = tuple(sorted(words - {""}))
        if not path:
            return StreamingPMI(**given, device=device)
        model: StreamingPMI = load_of_kind(path, ["streaming-pmi"], device=device)
        model.relist(**{name: given.pop(name, None) for name in ("top_k", "min_count", "measure")})
        if callable((settings := model.ledger.stream.settings).measure):
            raise ValueError(
                f"{path} was listed by a Python function, and a file holds no code: name a "
                "measure with --measure, or load it in Python and call relist(measure=...)"
            )
        for name, value in given.items():
            if (parse_size(value) if name == "memory" else value) != getattr(settings, name):
                raise ValueError(f"{path} was counted with another `{name}=`: leave it out")
        return model


@dataclass(frozen=True)
class ShowOptions:
    word: list[str] | None = _lists("WORD", "Only this word's list. May be repeated.")  # noqa: RUF009
    cue: list[str] | None = _lists("WORD", "Repeat for one list by PMI summed over cues.")  # noqa: RUF009
    best: int | None = _lists("N", "Only the N best pairs overall.")
    direction: bool = flag("--direction", "Add a column that says attracts or avoids.", "Lists")
    health: bool = flag("--health", "Only the health report and mutual information.", "Lists")
    output: TableOutput = None


def pmi(
    files: Annotated[list[str] | None, typer.Argument(help=TEXT_FILES)] = None,
    *,
    save: str | None = _saving("FILE", "Save at intervals, on Ctrl-C and at the end."),
    resume: str | None = _saving("FILE", "Go on from a count, skipping what it has seen."),
    checkpoint_every: float = _saving("SECONDS", "Between saves.", default=300),
    device: str | None = _counting("NAME", "cpu (default) or cuda."),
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
    if bool(show.word) + bool(show.cue) + (show.best is not None) + show.health > 1:
        raise ValueError("give only one of --word, --cue, --best and --health")
    whole_number("--best", 1 if show.best is None else show.best)
    start_quickly()
    from phsic_torch import saving
    from phsic_torch.counting.checkpoints import handling, sole_writer
    from phsic_torch.io import check_outputs, expand_globs

    check_outputs([save, show.output or "-"], [counting.stop_words])
    if show.output:
        check_outputs([show.output], [resume, *(expand_globs(files) if files else ())])
    # The lock comes before the load, so that a run that has waited goes on from the other's counts.
    with sole_writer(save, wait=True):
        model = counting.counter_for(resume, device)
        if files:
            options = reading.given | pairing.keywords(model.ledger.stream.pairings)
            options |= {"checkpoint": save, "checkpoint_every": checkpoint_every}
            sigterm_as_ctrl_c = handling([signal.SIGTERM], signal.default_int_handler)
            try:
                with connect(scheduler) as client, without_blas(), sigterm_as_ctrl_c:
                    model.update_files(files, client=client, **options)
            except KeyboardInterrupt:
                say("interrupted" + (f": what was counted is saved in {save}" if save else ""))
                _report(model, show)
                raise
        elif save:
            saving.save(model, save)
    _report(model, show)


def _report(model: "StreamingPMI", show: ShowOptions) -> None:
    with model.ledger.changing() as stream:
        stream.flush()  # nothing more is counted, and reading beside a buffer takes more memory
    facts = model.summary()
    say(f"counted {facts['pairs']:,} pairs of {facts['words']:,} words ({facts['pairing']})")
    if show.health:
        information = model.mutual_information()
        label = "mutual_information" if information.exact else "estimated_mutual_information"
        report = model.health()._asdict() | {label: information.bits}
        print_table(["property", "value"], report.items(), show.output)
        return
    rows = _rows(model, show)
    if not rows and not facts["pairs"]:
        say("there is no pair to list: no record has two words to pair")
    elif not rows:
        say(f"no pair to list was seen {facts['min_count']} times or more (--min-count)")
    rows = rows if show.word or show.best else list(screenful(rows, show.output))
    columns = ["x", "y", "pmi" if show.cue else str(facts["measure"]), "count", "direction"]
    hidden = sum(row[-1] == "avoids" for row in rows) if columns[2] in _UNSIGNED_MEASURES else 0
    if not (show.direction or (hidden and is_on_terminal(show.output))):
        columns, rows = columns[:-1], [row[:-1] for row in rows]
        if hidden:
            say(f"{hidden:,} of these rows are of words that avoid each other: see --direction")
    print_table(columns, rows, show.output)


def _rows(model: "StreamingPMI", show: ShowOptions) -> list[tuple[object, ...]]:
    unknown = [word for word in show.word or show.cue or () if model.ledger.stream.id_of(word) < 0]
    for word in unknown:
        say(f"warning: {word!r} was not counted")

    def cells(row: Any) -> tuple[object, ...]:
        return *row, "avoids" if row.avoids else "attracts"

    if show.word:
        return [(x, *cells(row)) for x in show.word if x not in unknown for row in model.top(x)]
    if show.cue:
        return [(" ".join(show.cue), *cells(row)) for row in model.top_for_cues(show.cue)]
    return list(map(cells, model.lists() if show.best is None else model.best_pairs(show.best)))
