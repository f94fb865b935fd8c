"""`phsic concordance`, `phsic phrases` and `phsic vectors`."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from phsic_torch.cli.console import print_table, say, screenful
from phsic_torch.cli.model_options import load_of_kind
from phsic_torch.cli.options import TableOutput, TextFiles, argument, flag, option
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.cli.start_up import start_quickly

_CONNECTORS = "Words that may only stand inside a phrase, one a line (default English)."
_VECTORS = "In word2vec's format, binary if named .bin; or .phsic for load()."
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".conllu")


def concordance(
    files: TextFiles,
    *,
    word: str = option("WORD", "The word, or several in a row.", default=...),
    near: str | None = option("WORD", "Only where this is in the window, on either side."),
    window: int = option("N", "The words shown on each side.", default=5),
    lowercase: bool = flag("--lowercase", "Match in any case."),
    tokenizer: str = option("NAME", "words or whitespace.", default="words"),
    sentences: bool = flag("--sentences", "End each context with its sentence."),
    paragraphs: bool = flag("--paragraphs", "Join wrapped lines up to each blank one."),
    output: TableOutput = None,
    device: str | None = option("NAME", "cpu (default) or cuda."),
    reading: ReadOptions,
) -> None:
    """Show each occurrence of a word in its context."""
    start_quickly()
    from phsic_streaming.pairing import Pairing
    from phsic_torch.counting.concordance import Occurrence, WordSearch
    from phsic_torch.counting.inputs import Input
    from phsic_torch.io import check_outputs, counted, expand_globs

    pairing, paths = Pairing(window, False, sentences, paragraphs), expand_globs(files)
    search = WordSearch(word, near, pairing, lowercase, tokenizer, device)
    check_outputs([output], paths)
    sources = [Input(path, pairing, reading.given, len(paths) > 1).opened() for path in paths]

    def rows() -> Iterator[tuple[object, ...]]:
        found = 0
        for source in sources:
            search.documents = 0
            for columns in source.columns():
                for number, *row in search.occurrences(*source.batch(columns, search.documents)):
                    found += 1
                    yield *[source.path] * (len(sources) > 1), number + 1, *row
        hint = "" if found or lowercase else ": --lowercase matches in any case"
        say(f"found {counted(found, 'occurrence')}{hint}")

    shown = screenful(rows(), output)
    first = list(itertools.islice(shown, 1))  # so that a refusal comes before the header
    names = ["file"] * (len(sources) > 1) + list(Occurrence._fields)
    print_table(names, itertools.chain(first, shown), output)


def phrases(
    files: TextFiles,
    *,
    output: str | None = option("MERGED", "The text, phrases joined by _.", "--output", "-o"),
    lowercase: bool = flag("--lowercase", "Write that text in lower case."),
    min_count: int | None = option("M", "Leave out rarer phrases (default 5)."),
    threshold: float | None = option("NPMI", "The least score, up to 1 (default 0.4)."),
    max_words: int | None = option("N", "From 2 to 5 (the default)."),
    connectors: str | None = option("FILE", _CONNECTORS),
    save: str | None = option("FILE", "Save the phrases."),
    model: str | None = option("FILE", "Join these saved phrases, and look for no others."),
    device: str | None = option("NAME", "cpu (default) or cuda."),
    reading: ReadOptions,
) -> None:
    """Find expressions such as "secretary of state", and join their words in the text."""
    start_quickly()
    from phsic_torch import saving
    from phsic_torch.counting.phrases import Phrases
    from phsic_torch.io import check_outputs, expand_globs, format_suffix, read_texts, write_lines

    asked: dict[str, Any] = {"min_count": min_count, "threshold": threshold, "max_words": max_words}
    settings = {name: value for name, value in asked.items() if value is not None}
    if save == "-":
        raise ValueError("--save needs a file")
    if model and (settings or connectors or save or not output):
        raise ValueError("--model joins saved phrases: give it -o, and no option for finding them")
    paths = expand_globs(files)
    check_outputs([output, save], [*paths, connectors, model])
    if connectors:
        settings["connectors"] = " ".join(read_texts(connectors, format="text")).split()
    texts = _text_passes(paths, reading)
    if model:
        found = load_of_kind(model, ["phrases"], device=device)
        found.lowercase |= lowercase
    else:
        found = Phrases(**settings, lowercase=lowercase, device=device)
        found.fit(texts(last_pass=not output))
    if output:
        if format_suffix(output) in _TABLE_SUFFIXES:
            say(f"warning: {output} is written as plain text, a document a line, whatever its name")
        write_lines(output, map(found.merge, texts(last_pass=True)))
    if save:
        saving.save(found, save)
    if not model:
        _report(found, listed=output != "-")


def _text_passes(paths: list[str], reading: ReadOptions) -> Callable[..., Iterable[str]]:
    """A function that gives the documents. Those of CoNLL-U are its sentences."""
    from phsic_torch.io import format_suffix, read_conllu, read_texts

    formats = {(reading.format or format_suffix(path)).lower().lstrip(".") for path in paths}
    if "conllu" not in formats:
        file = read_texts(paths, **reading.given)
        return lambda last_pass: itertools.chain.from_iterable(file.batches(2**12, once=last_pass))
    if len(formats) > 1:
        raise ValueError("give CoNLL-U files alone, not together with other formats")
    documents = read_conllu(paths, **replace(reading, format=None).given)
    sentences = [" ".join(filter(None, words)) for document in documents for words in document]
    return lambda last_pass: sentences


def _report(found: Any, listed: bool) -> None:
    from phsic_torch.io import counted

    rows = list(found.lists())
    tokens = found.summary()["tokens"]
    say(f"found {counted(len(rows), 'phrase')} in {tokens:,} words")
    if not rows:
        say("words must stand apart by spaces; for a short text, lower --min-count or --threshold")
    if listed:
        print_table(["phrase", "npmi", "count"], screenful(rows))


def vectors(
    counts: str = argument("A count saved by phsic pmi --window 5 --save."),
    *,
    output: str | None = option("FILE", _VECTORS, "--output", "-o"),
    dim: int = option("N", "The length of a vector.", default=100),
    max_words: int | None = option("N", "The most words (default: those of 98% of pairs)."),
    word: list[str] | None = option("WORD", "Show its nearest words. May be repeated."),  # noqa: B008
    device: str | None = option("NAME", "cpu (default) or cuda."),
) -> None:
    """Make word vectors from a saved count."""
    if not output and not word:
        raise ValueError("give -o FILE for the vectors, or --word WORD to see a word's neighbours")
    if output == "-" and word:
        raise ValueError("with --word, -o needs a file, since the table goes to standard output")
    start_quickly()
    from phsic_torch import saving
    from phsic_torch.errors import InputError
    from phsic_torch.io import check_outputs

    check_outputs([output], [counts])
    try:
        model = load_of_kind(counts, ["streaming-pmi"], device=device)
    except InputError as error:
        if "not a file saved by" not in str(error):
            raise
        raise InputError(f"{error}: count it first, with phsic pmi --window 5 --save") from None
    made = model.word_vectors(dim, max_words=max_words)
    if output:
        if output.lower().endswith(".phsic"):
            saving.save(made, output)
        else:
            made.save_word2vec(output)
        say(f"wrote {len(made):,} vectors of length {dim:,}" + f" to {output}" * (output != "-"))
    if word:
        rows = [(given, *row) for given in word for row in made.most_similar(given)]
        print_table(["word", "neighbour", "similarity"], rows)
