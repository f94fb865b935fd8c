"""CoNLL-U, as documents of sentences of tokens."""

from collections.abc import Iterable, Iterator
from typing import Unpack

from phsic_kernels.checks import warn
from phsic_torch.errors import InputError
from phsic_torch.io.options import BadRows, FileOptions, Paths, checked_choices, counted, log
from phsic_torch.io.sources import Text, open_sources
from phsic_torch.io.tables import PlainText

Sentence = list[str | None]
Document = list[Sentence]


def read_conllu(
    paths: Paths,
    *,
    pos: str | Iterable[str] | None = None,
    lemmas: bool = False,
    **options: Unpack[FileOptions],
) -> Iterator[Document]:
    """Read a CoNLL-U treebank as documents, for counting the words that occur together.

    A document runs from one `# newdoc` line to the next. Before the first, each sentence is a
    document.

    Args:
        paths: A file, a glob, a list of them, or `"-"` for standard input. It may be compressed.
        pos: Keep only tokens with one of these universal or language-specific tags, given as a
            list or as one text such as `"NOUN,VERB"`.
        lemmas: Give each token's lemma, where it has one, instead of its form.
        encoding: The name of the text's encoding, such as `"cp1252"`. By default it is guessed.
        skip_bad_rows: Count unreadable lines in a warning, instead of raising `InputError`.
        max_record_mb: The longest line to accept, in MB. The default is 128.
        format: Taken as by the other readers, and without effect here.
        header: Likewise without effect.
        separator: Likewise without effect.

    Returns:
        An iterator of documents, good for one pass. A document is a list of sentences, and a
        sentence a list of tokens, in which None holds the place of a token that was left out.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_conllu
        >>> tokens = ["1 She she PRON _ _ 2 nsubj _ _", "2 runs run VERB _ _ 0 root _ _"]
        >>> text = "# newdoc\\n" + "\\n".join(tokens).replace(" ", "\\t")
        >>> _ = Path("tiny.conllu").write_text(text)
        >>> list(read_conllu("tiny.conllu", pos="VERB", lemmas=True))
        [[[None, 'run']]]
    """
    tags = None
    if pos is not None:
        tags = {tag.strip().upper() for tag in (pos.split(",") if isinstance(pos, str) else pos)}
    choices = checked_choices("read_conllu", {**options, "format": None, "header": None})
    files = (PlainText(Text(source, choices)) for source in open_sources(paths))
    return filter(None, _documents(files, BadRows(choices.skip_bad_rows), tags, lemmas))


def _documents(
    files: Iterator[PlainText], bad: BadRows, tags: set[str] | None, lemmas: bool
) -> Iterator[Document | None]:
    """Some are empty or None, such as the one before the first `# newdoc`."""
    unseen, sentences = set(tags or ()), 0
    name, unit = "", "each a document: no '# newdoc' line"
    for file in files:
        name, file.source.is_last_pass = name or file.name, True
        document: Document | None = None
        for sentence in _sentences(file, tags, unseen, lemmas, bad):
            sentences += sentence is not None
            if sentence is None:
                yield document
                document, unit = [], "in documents by '# newdoc'"
            elif document is None:
                yield [sentence]
            else:
                document.append(sentence)
        yield document
        file.tell_guesses()
    if not sentences:
        raise InputError(f"{name} holds no CoNLL-U sentences")
    log.info("%s: CoNLL-U; %s, %s", name, counted(sentences, "sentence"), unit)
    bad.warn()
    if unseen:
        warn(f"no token in {name} has the tag {' or '.join(sorted(unseen))}: check `pos=`")


def _sentences(
    file: PlainText, tags: set[str] | None, unseen: set[str], lemmas: bool, bad: BadRows
) -> Iterator[Sentence | None]:
    """Sentences, with None where a document starts. Tags that occur are taken out of `unseen`."""
    sentence: Sentence = []
    for chunk in file.chunks(bad):
        for row, line in enumerate(map(str.rstrip, chunk.column("1").to_pylist())):
            starts_document = line.startswith(("# newdoc", "#newdoc"))
            if sentence and (starts_document or not line):
                yield sentence
                sentence = []
            if starts_document:
                yield None
            if not line or line.startswith("#"):
                continue
            if len(cells := line.split("\t")) != 10:
                problem = f"a CoNLL-U token has 10 cells, got {counted(len(cells), 'cell')}"
                problem += " (plain text has no tags or lemmas)" * (len(cells) == 1)
                bad.report(file.place(chunk.numbers[row]), problem)
            if len(cells) != 10 or chunk.is_bad[row]:
                sentence.append(None)
            elif "-" not in cells[0] and "." not in cells[0]:  # not a range or an empty node
                form, lemma, own = cells[1], cells[2], {cells[3].upper(), cells[4].upper()}
                unseen -= own
                wanted = tags is None or tags & own
                sentence.append((lemma if lemmas and lemma != "_" else form) if wanted else None)
    if sentence:
        yield sentence
