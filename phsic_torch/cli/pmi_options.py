"""The options of `phsic pmi`. None means not given, so that a resumed count keeps its own."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from phsic_torch.counting.streaming_pmi import StreamingPMI

_MEASURES = "pmi (default), ppmi, smoothed-pmi, npmi, log-dice, t-score, log-likelihood, average-mi"


def option(panel: str, metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def _flag(panel: str, name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel, show_default=False)


@dataclass(frozen=True)
class PairingOptions:
    documents: Annotated[
        bool, _flag("Pairs", "--documents", "Pair all the words of a document (default).")
    ] = False
    window: Annotated[int | None, option("Pairs", "N", "Pair a word with the next N.")] = None
    two_sided: Annotated[bool, _flag("Pairs", "--two-sided", "And with the N before it.")] = False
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
        from phsic_streaming.builders import describe_pairing, pairing_keywords

        chosen = self.documents + (self.window is not None) + self.pairs
        if chosen > 1:
            raise ValueError("give only one of --documents, --window and --pairs")
        keywords = {name: value for name, value in asdict(self).items() if name != "documents"}
        if earlier and not chosen and not self.two_sided:
            return keywords | pairing_keywords(earlier[-1])
        asked = describe_pairing(self.pairs, self.window, self.two_sided)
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
        from phsic_streaming.sizes import parse_size
        from phsic_torch.counting.streaming_pmi import StreamingPMI
        from phsic_torch.saving import kind_of, load

        model = load(path, device=device)
        if not isinstance(model, StreamingPMI):
            raise ValueError(f"{path} is of kind {kind_of(model)}, not a count saved by phsic pmi")
        given = self._given()
        model.relist(**{name: given.pop(name, None) for name in ("top_k", "min_count", "measure")})
        for name, value in given.items():
            wanted = parse_size(value) if name == "memory" else value
            if wanted != getattr(model._tally.settings, name):
                flag = "--" + name.replace("_", "-")
                raise ValueError(f"{path} was counted with another {flag}: leave it out to resume")
        return model

    def _given(self) -> dict[str, Any]:
        given = {name: v for name, v in asdict(self).items() if v is not None and v is not False}
        if self.stop_words is not None:
            from phsic_torch.reading import read_texts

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
    health: Annotated[
        bool, _flag("Lists", "--health", "Only the health report and mutual information.")
    ] = False

    def check(self) -> None:
        if bool(self.word) + bool(self.cue) + (self.best is not None) + self.health > 1:
            raise ValueError("give only one of --word, --cue, --best and --health")
        if self.best is not None and self.best < 1:
            raise ValueError(f"--best must be at least 1, got {self.best}")
