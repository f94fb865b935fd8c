"""CoNLL-U, as documents of sentences of tokens."""

import logging
from collections.abc import Iterable, Iterator
from typing import Unpack

from phsic_torch.errors import InputError
from phsic_torch.io.options import (
    BadRows,
    FileOptions,
    Paths,
    ReadChoices,
    checked_choices,
    counted,
    warn,
)
from phsic_torch.io.sources import LineReader, Source, Text, open_sources
from phsic_torch.io.tables import refuse_foreign

Sentence = list[str | None]
Document = list[Sentence]

_log = logging.getLogger("phsic_torch")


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
    choices = checked_choices("read_conllu", {**options, "format": None})
    return _read(open_sources(paths), choices, tags, lemmas)


def _read(
    sources: list[Source], choices: ReadChoices, tags: set[str] | None, lemmas: bool
) -> Iterator[Document]:
    bad, unseen, sentences = BadRows(choices.skip_bad_rows), set(tags or ()), 0
    has_documents = False
    for source in sources:
        refuse_foreign(source)
        text = Text(source, choices)
        source.is_last_pass = True
        document: Document | None = None
        for sentence in _sentences(text, tags, unseen, lemmas, bad):
            sentences += sentence is not None
            if sentence is None:
                yield from [document] if document else []
                document, has_documents = [], True
            elif document is None:
                yield [sentence]
            else:
                document.append(sentence)
        yield from [document] if document else []
        for guess in text.guesses:
            _log.warning("%s: %s", source.name, guess)
    if not sentences:
        raise InputError(f"{sources[0].name} holds no CoNLL-U sentences")
    unit = "in documents by '# newdoc'" if has_documents else "each a document: no '# newdoc' line"
    _log.info("%s: CoNLL-U; %s, %s", sources[0].name, counted(sentences, "sentence"), unit)
    bad.warn()
    if unseen:
        missing = " or ".join(sorted(unseen))
        warn(f"no token in {sources[0].name} has the tag {missing}: check `pos=`")


def _sentences(
    text: Text, tags: set[str] | None, unseen: set[str], lemmas: bool, bad: BadRows
) -> Iterator[Sentence | None]:
    """Sentences, with None where a document starts. Tags that occur are taken out of `unseen`."""
    sentence: Sentence = []
    for data, first, _ in LineReader(text, bad):
        for number, raw in enumerate(data[:-1].split(b"\n"), first):
            starts_document = raw.startswith((b"# newdoc", b"#newdoc"))
            if sentence and (starts_document or not raw.strip()):
                yield sentence
                sentence = []
            if starts_document:
                yield None
            if not raw.strip() or raw.startswith(b"#"):
                continue
            try:
                cells = raw.decode().rstrip().split("\t")
            except UnicodeDecodeError:
                cells = []
            if len(cells) != 10:
                problem = f"a CoNLL-U token has 10 cells, got {counted(len(cells), 'cell')}"
                problem += " (plain text has no tags or lemmas)" * (len(cells) == 1)
                place = f"{text.source.name}, line {number}"
                bad.report(place, problem if cells else text.undecodable)
                sentence.append(None)
            elif "-" not in cells[0] and "." not in cells[0]:  # not a range or an empty node
                form, lemma, universal, specific = cells[1:5]
                if unseen:
                    unseen -= {universal.upper(), specific.upper()}
                wanted = tags is None or universal.upper() in tags or specific.upper() in tags
                sentence.append((lemma if lemmas and lemma != "_" else form) if wanted else None)
    if sentence:
        yield sentence
