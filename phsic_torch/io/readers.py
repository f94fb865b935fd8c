"""The readers of pairs, texts, candidates and requests that users and commands call."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import pyarrow as pa

from phsic_torch.errors import InputError
from phsic_torch.io.names import rank
from phsic_torch.io.opening import HeldRecords, Part, Use, make_parts, sources_of
from phsic_torch.io.options import BadRows, Field, FileOptions, Paths, checked_choices, counted, log
from phsic_torch.io.pairing import ITEM_GAP, Items, Pair
from phsic_torch.io.sources import LineReader, Text, open_sources
from phsic_torch.io.tables import Cells, JsonTable, Start
from phsic_torch.io.turns import chained, context_turns, without_end_marks

_ITERATION_ROWS = 4096
_MAX_BATCH_TEXT_BYTES = 2**26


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


class Question(NamedTuple):
    context: str
    candidates: list[str]
    answer: int  # the index of the right candidate


class RecordFile:
    """What files of pairs, of texts and of candidates share."""

    _noun = "pair"

    def __init__(self, parts: list[Part], is_shard: bool = False) -> None:
        self._parts, self._is_shard = parts, is_shard
        self._first = parts[0]
        self._account = ""
        self._told_of_labels = False

    @property
    def paths(self) -> list[str]:
        """The input files, with globs expanded. Standard input is `-`."""
        return [source.path for part in self._parts for source in part.sources if source.path]

    @property
    def format(self) -> str:
        """The format of the first file, such as `"csv"`, or `"text"` for whole lines."""
        return self._first.table.format

    @property
    def account(self) -> str:
        """How the files were read, in one line. Unless a pass has ended, this makes one."""
        if not self._account:
            for _ in self._items():
                pass
        return self._account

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
        if count >= 2 * len(parts) and self._first.count is None:
            parts = self._pieces(count // len(parts))
        elif count > 1 and not self._is_shard:  # each file's count will be in a worker's log
            log.info("%s", self._described())
        count = min(count, len(parts))
        cuts = [len(parts) * index // count for index in range(count + 1)]
        return [type(self)(parts[cuts[i] : cuts[i + 1]], is_shard=True) for i in range(count)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.paths!r})"

    def _pieces(self, count: int) -> list[Part]:
        totals = dict.fromkeys(self._parts, 0)
        starts: dict[Part, dict[int, Start]] = {part: {0: (None, 0)} for part in self._parts}
        last = None
        for part, items in self._items():
            if (chunk := items.chunk) and chunk is not last and chunk.position:
                starts[part][totals[part]] = chunk.position, chunk.first
            totals[part], last = totals[part] + len(items), chunk
        if not any(totals.values()):
            raise self._empty("")
        return [piece for p in self._parts for piece in p.pieces(count, totals[p], starts[p])]

    def _items(self, once: bool = False, whole: bool = False) -> Iterator[tuple[Part, Items]]:
        """One pass. With `whole`, each chunk holds its records' unused fields too."""
        bad, widths, total, conversations = BadRows(self._first.choices.skip_bad_rows), None, 0, 0
        for part in self._parts:
            for items in part.items(bad, once, whole):
                found = [getattr(cells, "shape", ())[1:] for cells in items.cells]
                if found != (widths := widths or found):
                    raise InputError(
                        f"{part.table.name} does not match the files before it: they must all "
                        "hold texts, or all vectors of one width"
                    )
                total, conversations = total + len(items), conversations + items.conversations
                yield part, items
        if not total and not self._is_shard:
            raise self._empty(bad.summary)
        if not self._account:
            self._account = f"{self._described(conversations)}; {counted(total, self._noun)}"
            if self._first.count is None:  # a piece's file has spoken for itself
                log.info("%s", self._account)
                bad.warn()

    def _described(self, conversations: int | None = None) -> str:
        others = f" and {len(self._parts) - 1:,} more" * (len(self._parts) > 1)
        return f"{self._first.table.name}{others}: {self._first.describe(conversations)}"

    def _batches(self, size: int, once: bool = False) -> Iterator[list[Cells]]:
        """The items' cells, then their pairs and whether they are true."""
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}")
        held: list[list[Cells]] = []
        rows = text_bytes = 0
        for part, items in self._items(once):
            columns = [*items.cells, items.pairs, items.is_true]
            start, is_stalled = 0, once and any(source.stalled for source in part.sources)
            while start < len(items):
                held.append([column[start : start + size - rows] for column in columns])
                start, rows = start + len(held[-1][0]), rows + len(held[-1][0])
                text_bytes += sum(c.nbytes for c in held[-1] if not isinstance(c, np.ndarray))
                if rows == size or is_stalled or text_bytes > _MAX_BATCH_TEXT_BYTES:
                    yield list(map(_concatenated, zip(*held, strict=True)))
                    held, rows, text_bytes = [], 0, 0
        if held:
            yield list(map(_concatenated, zip(*held, strict=True)))

    def _empty(self, skipped: str) -> InputError:
        name, shape = self._first.table.name, self._first.shape
        subject = f"{name} holds" if len(self._parts) == 1 else f"{name} and the others hold"
        reason = skipped or (self._first.describe() if shape else "")
        noun = f"{self._noun}s" if shape and not skipped else "records"
        return InputError(f"{subject} no {noun}" + (f": {reason}" if reason else ""))


def _concatenated(parts: tuple[Cells, ...]) -> Cells:
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], np.ndarray):
        return pa.concat_arrays(parts)
    if all(part.strides == (0,) for part in parts):  # None throughout, which takes no memory
        return np.broadcast_to(parts[0][:1], sum(map(len, parts)))
    return np.concatenate(parts)


def _as_python(column: Cells) -> Any:
    return column if isinstance(column, np.ndarray) else column.to_pylist()


def _turns_before(x: str, pair: Pair | None) -> list[str]:
    return (pair.context if pair and pair.context else chained(context_turns(x))[-1]).history()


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
        for *columns, pairs, is_true in self._batches(size, once):
            if not self._told_of_labels and not is_true.all():
                self._told_of_labels = True
                log.warning(
                    "%s: pairs that are labelled false are among those given here. To fit without "
                    "them, pass the file itself rather than its pairs",
                    self._first.table.name,
                )
            yield self._batch(columns, pairs, arrow)

    def labelled_batches(self, size: int) -> Iterator[LabelledBatch]:
        """Read every pair, false ones too, with what its record says of wrong replies.

        Args:
            size: The pairs in a batch.
        """
        if self._first.choices.weight is not None:
            raise ValueError("only StreamingPMI takes weights: read the pairs without weight=")
        for *columns, pairs, is_true in self._batches(size):
            xs, ys, _ = self._batch(columns, pairs)
            negatives = None
            if any(pair.wrong for pair in filter(None, pairs)):
                negatives = [[w for w in p.wrong if w != p.y] if p else [] for p in pairs]
            yield LabelledBatch(xs, ys, None if is_true.all() else is_true, negatives)

    def _batch(self, columns: list[Cells], pairs: Any, arrow: bool = False) -> PairBatch:
        return PairBatch(*(columns if arrow else map(_as_python, columns)))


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

    def _batch(self, columns: list[Cells], pairs: Any, arrow: bool = False) -> PairBatch:
        if any(isinstance(column, np.ndarray) for column in columns):
            name = self._first.table.name
            raise InputError(f"{name} holds vectors, but a conversation is made of texts")
        contexts = list(map(_turns_before, columns[0].to_pylist(), pairs))
        return PairBatch(contexts, list(map(without_end_marks, columns[1].to_pylist())))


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

    _noun = "text"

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
        for texts, _, _ in self._batches(size, once):
            yield texts if arrow else _as_python(texts)


class BasketFile(TextFile):
    """Rows as lists of items, which `read_baskets` returns. Every pass reads the files afresh."""

    _noun = "basket"

    def batches(self, size: int, *, once: bool = False, arrow: bool = False) -> Iterator[Any]:
        """As `TextFile.batches`, with a list of texts, or an Arrow list, for each row."""
        for baskets in map(self.items_of, super().batches(size, once=once, arrow=True)):
            yield baskets if arrow else baskets.to_pylist()

    @staticmethod
    def items_of(texts: pa.Array) -> pa.Array:
        """The lists of items in a batch of `TextFile.batches`, which has a text for each row."""
        import pyarrow.compute as pc

        texts = pc.replace_substring(texts, "\xa0", " ")  # no-break spaces, from pasted cells
        return pc.split_pattern(texts, ITEM_GAP).cast(pa.large_list(pa.large_string()))


class CandidateFile(RecordFile):
    """Contexts with their candidate responses, which `read_candidates` returns, for `evaluate`.

    Iterating gives named tuples `(context, candidates, answer)`, where `answer` is the index of
    the right candidate. Every pass reads the files afresh.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_candidates
        >>> _ = Path("test.csv").write_text("context,response,distractor\\nTea?,Please.,Paris.\\n")
        >>> [q.candidates[q.answer] for q in read_candidates("test.csv")]
        ['Please.']
    """

    _noun = "question"

    def __iter__(self) -> Iterator[Question]:
        return (question for question, _ in self._questions())

    def with_turns(self) -> Iterator[tuple[list[str], list[str], int]]:
        """As iterating, but with each context as a list of turns, oldest first."""
        for (context, candidates, answer), pair in self._questions():
            yield _turns_before(context, pair), list(map(without_end_marks, candidates)), answer

    def _questions(self) -> Iterator[tuple[Question, Pair]]:
        bad = BadRows(self._first.choices.skip_bad_rows)
        for part, items in self._items():
            for pair, record in zip(items.pairs, items.records.tolist(), strict=True):
                if pair and pair.wrong:
                    candidates = [*pair.wrong[: pair.answer], pair.y, *pair.wrong[pair.answer :]]
                    context = "\n".join(_turns_before("", pair)) if pair.reply else pair.x
                    yield Question(context, candidates, pair.answer), pair
                elif not pair or pair.is_last:
                    place = part.table.place_of(record, items.chunk)
                    bad.report(place, "the record has no candidates and no distractor")
        bad.warn()


def read_pairs(
    path: Any,
    y_path: Paths | None = None,
    *,
    x: Field = None,
    y: Field = None,
    weight: Field = None,
    label: Field = None,
    text: Field = None,
    speaker: Field = None,
    conversation: Field = None,
    parent: Field = None,
    id: Field = None,
    order: Field = None,
    **options: Unpack[FileOptions],
) -> PairFile:
    """Open the pairs in a table, a chat log, or two aligned files of lines or `.npy` vectors.

    What is not given is told from the names of the fields. A field is a name, such as `"question"`
    or `"translation.en"`, or a number from 1.

    Args:
        path: A file, a glob, a list of them, or `"-"` for standard input. It may be compressed.
            Or a data frame, a data set or a list of dicts.
        y_path: A second file, whose line n is the y of line n of `path`.
        x: The field that holds x. By default it is found by its name.
        y: The field that holds y.
        weight: A field of numbers of at least 0 that weigh the pairs.
        label: The field in which 0 or false marks a false pair, or `"none"`. By default, a field
            named `label` that holds nothing but 0 and 1. Fitting leaves false pairs out.
        text: Where each row is a turn: the field of what was said.
        speaker: The field that says who spoke it.
        conversation: The field that says which conversation it belongs to, or `"none"`.
        parent: The field that holds the id of the turn that it answers, or `"none"`.
        id: The field of that id.
        order: The field of its time or number, or `"none"` for the order of the rows.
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
    fields = {"x": x, "y": y, "weight": weight, "label": label, "text": text, "speaker": speaker}
    fields |= {"conversation": conversation, "parent": parent, "id": id, "order": order}
    return PairFile(_pair_parts(path, y_path, checked_choices("read_pairs", options, **fields)))


def read_conversations(
    path: Any,
    y_path: Paths | None = None,
    *,
    x: Field = None,
    y: Field = None,
    label: Field = None,
    text: Field = None,
    speaker: Field = None,
    conversation: Field = None,
    parent: Field = None,
    id: Field = None,
    order: Field = None,
    **options: Unpack[FileOptions],
) -> ConversationFile:
    """Open chats as replies, each with the turns that came before it.

    It reads what `read_pairs` reads. In a file of plain pairs, each context is one turn.

    Args:
        path: A file, a glob, a list of them, or `"-"` for standard input. It may be compressed.
            Or a data frame, a data set or a list of dicts.
        y_path: A second file, whose line n is the reply to line n of `path`.
        x: The field of the context. By default it is found by its name.
        y: The field of the reply.
        label: The field in which 0 or false marks a wrong reply, or `"none"`. By default, a field
            named `label` that holds nothing but 0 and 1.
        text: Where each row is a turn: the field of what was said.
        speaker: The field that says who spoke it.
        conversation: The field that says which conversation it belongs to, or `"none"`.
        parent: The field that holds the id of the turn that it answers, or `"none"`.
        id: The field of that id.
        order: The field of its time or number, or `"none"` for the order of the rows.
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
    fields = {"x": x, "y": y, "label": label, "text": text, "speaker": speaker}
    fields |= {"conversation": conversation, "parent": parent, "id": id, "order": order}
    choices = checked_choices("read_conversations", options, **fields)
    return ConversationFile(_pair_parts(path, y_path, choices))


def read_texts(paths: Any, *, field: Field = None, **options: Unpack[FileOptions]) -> TextFile:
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
    choices.x = choices.y = choices.label = None  # a command's flags may be for its pairs
    return TextFile(make_parts([sources_of(paths)], choices, "texts"))


def read_baskets(paths: Any, *, field: Field = None, **options: Unpack[FileOptions]) -> BasketFile:
    """Open rows of any length, each as the list of its filled cells, less outer spaces.

    A record that has a list among its fields gives that list. There is no header, unless `header`
    is true. The options are those of `read_texts`.
    """
    choices = checked_choices("read_baskets", options, field=field)
    return BasketFile(make_parts([sources_of(paths)], choices, "baskets"))


def read_candidates(
    path: Any, *, x: Field = None, y: Field = None, **options: Unpack[FileOptions]
) -> CandidateFile:
    """Open a test file in which each context comes with its own candidate responses.

    A record has a list of `candidates` and the right one's index from 0, letter or text. Or it has
    the right response beside `distractor` fields or a list of `negatives`.

    Args:
        path: A file, a glob, a list of them, or `"-"` for standard input. It may be compressed.
        x: The field of the context: a name, or a number from 1. By default, a usual name.
        y: The field of the right response, or of its index.
        format: `"tsv"`, `"csv"`, `"jsonl"`, `"json"` or `"parquet"`. By default it is guessed.
        header: Whether the first row names the columns.
        separator: What stands between cells: such as `";"`, `"|||"`, `"tab"` or `"space"`.
        encoding: The name of the text's encoding, such as `"cp1252"`.
        skip_bad_rows: Count unreadable rows in a warning, instead of raising `InputError`.
        max_record_mb: The longest record to accept, in MB. The default is 128.

    Returns:
        A `CandidateFile`. Nothing is read until it is used.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_candidates
        >>> record = '{"context": "Tea?", "candidates": ["Paris.", "Please."], "label": 1}'
        >>> _ = Path("test.jsonl").write_text(record)
        >>> list(read_candidates("test.jsonl"))
        [Question(context='Tea?', candidates=['Paris.', 'Please.'], answer=1)]
    """
    choices = checked_choices("read_candidates", options, x=x, y=y)
    return CandidateFile(_pair_parts(path, None, choices, "test"))


def read_test_file(
    path: Paths, y_path: Paths | None = None, *, conversations: bool = False, **options: Any
) -> PairFile | CandidateFile:
    """As `read_candidates` where the file has candidates or distractors, else as `read_pairs`.

    With `conversations`, a file of pairs is opened as `read_conversations` would.
    """
    parts = _pair_parts(path, y_path, checked_choices("read_test_file", options), "test")
    shape = parts[0].shape
    if shape and (shape.kind == "choice" or any(rank("distractor", f.name) for f in shape.wrong)):
        return CandidateFile(parts)
    return ConversationFile(parts) if conversations else PairFile(parts)


def with_any_history(pairs: PairFile) -> PairFile:
    """A `ConversationFile` of the same records if they hold conversations, or else these pairs."""
    if (shape := pairs._first.shape) is None:
        return pairs
    x = shape.roles.get("x")
    has_turns = shape.kind in ("chat", "tree", "mapping", "turns") or (x and x.holds_turns)
    return ConversationFile(pairs._parts) if has_turns else pairs


def read_held(records: Any, conversations: bool) -> tuple[PairFile, list[int] | None]:
    """A table or any iterable of dicts, as its JSON Lines would be read.

    Where its pairs are just two of its columns, their places come too.
    """
    side = Part([HeldRecords(records)], checked_choices("fit", {"format": "jsonl"}), "pairs")
    file = (ConversationFile if conversations else PairFile)([side])
    fields = list(side.shape.roles.values()) if side.shape and side.shape.is_plain else []
    if len(fields) != 2 or any(f.path[1:] or f.holds_turns or f.holds_objects for f in fields):
        return file, None
    first = side.table.sample[0]
    keys = list(first if isinstance(first, dict) else range(len(first)))
    return file, [keys.index(field.path[0]) for field in fields if field.path[0] in keys]


def _pair_parts(path: Any, y_path: Paths | None, choices: Any, use: Use = "pairs") -> list[Part]:
    sources = sources_of(path)
    if y_path is None:
        return make_parts([sources], choices, use)
    if set(choices.fields) - {None, "none"}:
        raise ValueError("`x=`, `y=` and the like choose fields of one table, not of aligned files")
    y_sources = open_sources(y_path)
    if len(sources) != len(y_sources):
        raise InputError(f"there are {len(sources)} files for x but {len(y_sources)} for y")
    if [source.path for source in sources + y_sources].count("-") > 1:
        raise ValueError("standard input (-) can stand for one file only")
    return make_parts([sources, y_sources], choices, "side")


def read_json_lines(path: Paths, **options: Unpack[FileOptions]) -> Iterator[tuple[int, Any]]:
    """Each line's number and JSON value, as soon as the line has arrived."""
    choices = checked_choices("read_json_lines", options)
    bad, decoder = BadRows(choices.skip_bad_rows), json.JSONDecoder(strict=False)
    for source in open_sources(path):
        source.patience = 0
        table = JsonTable(Text(source, choices), "jsonl")
        source.is_last_pass = True
        if table.text.head.partition(b"\n")[0].strip() in (b"[", b"{"):
            raise InputError(f"{source.name} is indented JSON. Write one object a line (jq -c)")
        for (_, first), data in LineReader(table.text, bad):
            table.tell_guesses()
            yield from ((line, value) for line, _, value in table.lines(data, first, bad, decoder))
    bad.warn()
