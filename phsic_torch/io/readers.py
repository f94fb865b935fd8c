"""The readers of pairs, texts and requests that users and commands call."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import START, Cells, Chunk, rebatched
from phsic_torch.io.json_files import NATIVE, parsed_lines
from phsic_torch.io.lines import Lines
from phsic_torch.io.opener import Part, make_parts
from phsic_torch.io.options import (
    BadRows,
    Field,
    FileOptions,
    Notices,
    Paths,
    ReadChoices,
    checked_choices,
)
from phsic_torch.io.sources import Pipe, open_sources
from phsic_torch.io.turns import context_turns, without_end_marks

_ITERATION_ROWS = 4096
_log = logging.getLogger("phsic_torch")


class PairBatch(NamedTuple):
    """Each side is a list of texts or a float array (n, d). Weights are float64, if asked for."""

    xs: Any
    ys: Any
    weights: Any = None


class LabelledBatch(NamedTuple):
    """Pairs with what their records say of wrong replies."""

    xs: Any
    ys: Any
    is_true: Any  # a bool array, or None if no pair of the batch is labelled false
    negatives: list[list[str]] | None  # None if no pair of the batch has any


class RecordFile:
    """What files of pairs and of texts share."""

    def __init__(self, parts: list[Part], is_shard: bool = False) -> None:
        self._parts = parts
        self._is_shard = is_shard
        self._warned = False
        self._told_of_labels = False

    @property
    def paths(self) -> list[str]:
        """The input files, with globs expanded. Standard input is `-`."""
        return [side.source.path for part in self._parts for side in part.sides]

    def shards(self, count: int) -> list[Self]:
        """Divide the records among readers that can be pickled and sent to other processes.

        Args:
            count: The most readers to make, at least 1. Dividing a file reads it once.

        Returns:
            Up to `count` readers of this kind, which together give each record once, in order.
        """
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        parts = self._parts
        if count >= 2 * len(parts):
            parts = [piece for part in parts for piece in part.split(count // len(parts))]
            if not parts:
                raise self._empty("")
        count = min(count, len(parts))
        cuts = [len(parts) * index // count for index in range(count + 1)]
        return [type(self)(parts[cuts[i] : cuts[i + 1]], is_shard=True) for i in range(count)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.paths!r})"

    def _chunks(self, records: bool = False, once: bool = False) -> Iterator[tuple[Part, Chunk]]:
        bad = BadRows(self._parts[0].sides[0].choices.skip_bad_rows)
        shapes = None
        for part in self._parts:
            if once:
                for side in part.sides:
                    side.table.source.forget_as_read()
            for chunk in part.chunks(bad, records):
                if not len(chunk):
                    continue
                found = [getattr(column, "shape", ())[1:] for column in chunk.columns]
                if found != (shapes := shapes or found):
                    raise InputError(
                        f"{part.sides[0].source.name} does not match the files before it: they "
                        "must all hold texts, or all vectors of one width"
                    )
                yield part, chunk
        if shapes is None and not self._is_shard:
            raise self._empty(bad.summary)
        if not self._warned:
            self._warned = True
            bad.warn()

    def _batches(
        self, size: int, once: bool, columns_of: Callable[[Chunk], list[Cells]]
    ) -> Iterator[list[Cells]]:
        def columns_and_pauses() -> Iterator[list[Cells] | None]:
            for part, chunk in self._chunks(once=once):
                yield columns_of(chunk)
                if once and any(side.source.stalled for side in part.sides):
                    yield None

        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}")
        yield from rebatched(columns_and_pauses(), size)

    def _empty(self, skipped: str) -> InputError:
        name = self._parts[0].sides[0].source.name
        subject = f"{name} holds" if len(self._parts) == 1 else f"{name} and the others hold"
        return InputError(f"{subject} no records" + (f": {skipped}" if skipped else ""))


def _as_python(column: Cells) -> Any:
    return column if isinstance(column, np.ndarray) else column.to_pylist()


class PairFile(RecordFile):
    """Pairs in files, which `read_pairs` returns and the scorers take in place of `xs, ys`.

    Iterating gives `(x, y)`, each a text or a NumPy vector. Every pass reads the files afresh,
    so memory does not grow with them.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_pairs
        >>> _ = Path("pairs.tsv").write_text("Tea?\\tYes, please.\\nSugar?\\tNo.\\n")
        >>> pairs = read_pairs("pairs.tsv")
        >>> [batch.xs for batch in pairs.batches(1)]
        [['Tea?'], ['Sugar?']]
        >>> [list(shard) for shard in pairs.shards(2)]
        [[('Tea?', 'Yes, please.')], [('Sugar?', 'No.')]]
    """

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for batch in self.batches(_ITERATION_ROWS):
            yield from zip(batch.xs, batch.ys, strict=True)

    def batches(self, size: int, *, once: bool = False, arrow: bool = False) -> Iterator[PairBatch]:
        """Read the pairs a batch at a time.

        Args:
            size: The pairs in a batch. The last is shorter, as is one that passes 64 MB of text.
            once: Promises that this is the last pass. A pipe is then not copied to disk, and a
                slow one yields what has arrived.
            arrow: Give texts as Arrow `large_string` arrays, which is faster than lists.

        Returns:
            An iterator of `(xs, ys, weights)`. Each side is a list of texts or a float array of
            shape (n, d). `weights` is a float64 array, or None if no `weight` field was named.
        """
        for *columns, examples in self._batches(size, once, self._columns_of_all):
            yield self._batch(columns, examples, arrow)

    def _labelled_batches(self, size: int) -> Iterator[LabelledBatch]:
        """Every pair, false ones too, for callers that heed the labels."""

        def columns_of(chunk: Chunk) -> list[Cells]:
            if len(chunk.columns) > 2:
                raise ValueError("only StreamingPMI takes weights: read the pairs without weight=")
            is_true = np.ones(len(chunk), bool) if chunk.is_true is None else chunk.is_true
            return [*chunk.columns, is_true, _examples(chunk)]

        for *columns, is_true, examples in self._batches(size, False, columns_of):
            xs, ys, _ = self._batch(columns, examples)
            negatives = None
            if any(one.negatives for one in filter(None, examples)):
                negatives = [list(one.negatives) if one else [] for one in examples]
            yield LabelledBatch(xs, ys, None if is_true.all() else is_true, negatives)

    def _batch_of(self, chunk: Chunk) -> PairBatch:
        return self._batch(chunk.columns, _examples(chunk))

    def _batch(self, columns: list[Cells], examples: Any, arrow: bool = False) -> PairBatch:
        return PairBatch(*(columns if arrow else map(_as_python, columns)))

    def _columns_of_all(self, chunk: Chunk) -> list[Cells]:
        if chunk.is_true is not None and not self._told_of_labels and not chunk.is_true.all():
            self._told_of_labels = True
            _log.warning(
                "%s: pairs that are labelled false are among those given here. To fit without "
                "them, pass the file itself rather than its pairs",
                self._parts[0].sides[0].source.name,
            )
        return [*chunk.columns, _examples(chunk)]


class ConversationFile(PairFile):
    """Replies with the turns before them, which `read_conversations` returns, for a `Reranker`.

    Iterating gives `(turns, reply)`, where `turns` lists the newest 64 turns at most, oldest
    first. In `batches`, `xs` is a list of such lists. Every pass reads the files afresh.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch.io import read_conversations
        >>> _ = Path("chats.jsonl").write_text('{"turns": ["Tea?", "Please.", "Sugar?"]}')
        >>> next(read_conversations("chats.jsonl").batches(2)).xs
        [['Tea?'], ['Tea?', 'Please.']]
    """

    def _batch(self, columns: list[Cells], examples: Any, arrow: bool = False) -> PairBatch:
        if any(isinstance(column, np.ndarray) for column in columns):
            raise InputError(f"{self.paths[0]} holds vectors, but a conversation is made of texts")
        both = zip(columns[0].to_pylist(), examples, strict=True)
        contexts = [one.context() if one else context_turns(x) for x, one in both]
        return PairBatch(contexts, list(map(without_end_marks, columns[1].to_pylist())))


def _examples(chunk: Chunk) -> Any:
    return np.empty(len(chunk), object) if chunk.examples is None else chunk.examples


class TextFile(RecordFile):
    """Single texts in files, which `read_texts` returns, for counting or indexing.

    Iterating gives each text, or a NumPy vector where the file holds vectors. A blank line is the
    empty text. Every pass reads the files afresh.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_texts
        >>> _ = Path("notes.txt").write_text("strong tea\\nheavy rain\\nhigh wind\\n")
        >>> list(read_texts("notes.txt").batches(2))
        [['strong tea', 'heavy rain'], ['high wind']]
    """

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches(_ITERATION_ROWS):
            yield from batch

    def batches(self, size: int, *, once: bool = False, arrow: bool = False) -> Iterator[Any]:
        """Read the texts a batch at a time.

        Args:
            size: The texts in a batch. The last is shorter, as is one that passes 64 MB of text.
            once: Promises that this is the last pass. A pipe is then not copied to disk, and a
                slow one yields what has arrived.
            arrow: Give Arrow `large_string` arrays, which is faster than lists.

        Returns:
            An iterator of lists of texts, or of float arrays of shape (n, d).
        """
        for (texts,) in self._batches(size, once, lambda chunk: chunk.columns):
            yield texts if arrow else _as_python(texts)


def read_pairs(
    path: Paths,
    y_path: Paths | None = None,
    *,
    x: Field = None,
    y: Field = None,
    weight: Field = None,
    label: Field = None,
    **options: Unpack[FileOptions],
) -> PairFile:
    """Open the pairs in a table, a chat log, or two aligned files of lines or `.npy` vectors.

    What is not given is guessed, and the guess is logged. A field is a name, such as `"question"`
    or `"translation.en"`, or a number from 1.

    Args:
        path: A file, a glob, a list of them, or `"-"` for standard input. It may be compressed.
        y_path: A second file, whose line n is the y of line n of `path`.
        x: The field that holds x. By default it is found by its name or its contents.
        y: The field that holds y.
        weight: A field of numbers of at least 0 that weigh the pairs.
        label: The field in which 0 or false marks a false pair, or `"none"`. By default, a field
            named `label` that holds nothing but 0 and 1. Fitting leaves false pairs out.
        format: `"tsv"`, `"csv"`, `"jsonl"`, `"json"`, `"parquet"`, `"npy"` or `"text"`.
        header: Whether the first row names the columns.
        separator: What stands between cells: such as `";"`, `"|||"`, `"tab"` or `"space"`.
        encoding: The name of the text's encoding, such as `"cp1252"`.
        skip_bad_rows: Count unreadable rows in a warning, instead of raising `InputError`.
        max_record_mb: The longest record to accept, in MB. The default is 128.

    Returns:
        A `PairFile`. Nothing is read until it is used.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_pairs
        >>> _ = Path("faq.csv").write_text('id,ask,reply\\n1,Tea?,"Yes, please."\\n')
        >>> list(read_pairs("faq.csv", x="ask", y="reply"))
        [('Tea?', 'Yes, please.')]
    """
    choices = checked_choices("read_pairs", options, x=x, y=y, weight=weight, label=label)
    return PairFile(pair_parts(path, y_path, choices))


def read_conversations(
    path: Paths,
    y_path: Paths | None = None,
    *,
    x: Field = None,
    y: Field = None,
    label: Field = None,
    **options: Unpack[FileOptions],
) -> ConversationFile:
    """Open chats as replies, each with the turns that came before it.

    It reads what `read_pairs` reads. In a file of plain pairs, each context is one turn.

    Args:
        path: A file, a glob, a list of them, or `"-"` for standard input. It may be compressed.
        y_path: A second file, whose line n is the reply to line n of `path`.
        x: The field of the context. By default it is found by its name or its contents.
        y: The field of the reply.
        label: The field in which 0 or false marks a wrong reply, or `"none"`. By default, a field
            named `label` that holds nothing but 0 and 1.
        format: `"tsv"`, `"csv"`, `"jsonl"`, `"json"`, `"parquet"` or `"text"`.
        header: Whether the first row names the columns.
        separator: What stands between cells: such as `";"`, `"|||"`, `"tab"` or `"space"`.
        encoding: The name of the text's encoding, such as `"cp1252"`.
        skip_bad_rows: Count unreadable rows in a warning, instead of raising `InputError`.
        max_record_mb: The longest record to accept, in MB. The default is 128.

    Returns:
        A `ConversationFile`. Nothing is read until it is used.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch.io import read_conversations
        >>> _ = Path("chats.jsonl").write_text('{"turns": ["Tea?", "Please.", "Sugar?"]}')
        >>> list(read_conversations("chats.jsonl"))
        [(['Tea?'], 'Please.'), (['Tea?', 'Please.'], 'Sugar?')]
    """
    choices = checked_choices("read_conversations", options, x=x, y=y, label=label)
    return ConversationFile(pair_parts(path, y_path, choices))


def pair_parts(path: Paths, y_path: Paths | None, choices: ReadChoices) -> list[Part]:
    sources = open_sources(path)
    if y_path is None:
        return make_parts([sources], choices, "pairs")
    if (choices.x, choices.y, choices.weight) != (None,) * 3 or choices.label not in (None, "none"):
        raise ValueError(
            "`x=`, `y=`, `weight=` and `label=` choose fields of one table, not of aligned files"
        )
    y_sources = open_sources(y_path)
    if len(sources) != len(y_sources):
        raise InputError(f"there are {len(sources)} files for x but {len(y_sources)} for y")
    if [source.path for source in sources + y_sources].count("-") > 1:
        raise ValueError("standard input (-) can stand for one file only")
    return make_parts([sources, y_sources], choices, "side")


def read_texts(paths: Paths, *, field: Field = None, **options: Unpack[FileOptions]) -> TextFile:
    """Open single texts: the lines of a text file, one field of a table, or the turns of chats.

    What is not given is guessed, and the guess is logged.

    Args:
        paths: A file, a glob, a list of them, or `"-"` for standard input. It may be compressed.
        field: The field of a table that holds the text: a name, or a number from 1.
        format: `"text"` for whole lines, or `"tsv"`, `"csv"`, `"jsonl"`, `"json"`, `"parquet"`
            or `"npy"`.
        header: Whether the first row names the columns.
        separator: What stands between cells: such as `";"`, `"|||"`, `"tab"` or `"space"`.
        encoding: The name of the text's encoding, such as `"cp1252"`.
        skip_bad_rows: Count unreadable rows in a warning, instead of raising `InputError`.
        max_record_mb: The longest record to accept, in MB. The default is 128.

    Returns:
        A `TextFile`. Nothing is read until it is used.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_texts
        >>> _ = Path("reviews.csv").write_text("film,review\\nUp,Good fun\\nIt,Too long\\n")
        >>> list(read_texts("reviews.csv", field="review"))
        ['Good fun', 'Too long']
    """
    choices = checked_choices("read_texts", options, field=field)
    return TextFile(make_parts([open_sources(paths)], choices, "texts"))


def read_json_lines(path: Paths, **options: Unpack[FileOptions]) -> Iterator[tuple[int, Any]]:
    """Each line's number and JSON value, as soon as the line has arrived."""
    choices = checked_choices("read_json_lines", options)
    bad, notices = BadRows(choices.skip_bad_rows), Notices()
    for source in open_sources(path):
        if isinstance(source, Pipe):
            source.patience = 0
        lines = Lines(source, choices, source.head())
        source.forget_as_read()
        for block in lines.blocks(bad):
            notices.say(source.name, lines.guesses)
            if block.position == START and block.data.partition(b"\n")[0].strip() in (b"[", b"{"):
                raise InputError(
                    f"{source.name} is indented JSON. Write one object a line, as jq -c does"
                )
            for record in parsed_lines(lines, block, bad, NATIVE):
                yield record.line, record.value
    bad.warn()
