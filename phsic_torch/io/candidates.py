"""Evaluation files that bring their own candidates."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Unpack

from phsic_torch.errors import InputError
from phsic_torch.io.fields import X_NAMES, Y_NAMES, name_key
from phsic_torch.io.nested import Number, text_of, utf8
from phsic_torch.io.opener import OpenedFile, make_parts
from phsic_torch.io.options import (
    BadRows,
    Field,
    FileOptions,
    Paths,
    ReadChoices,
    RowError,
    checked_choices,
    excerpt,
)
from phsic_torch.io.readers import ConversationFile, PairFile, pair_parts
from phsic_torch.io.shapes import CHAT_NAMES
from phsic_torch.io.sources import open_sources
from phsic_torch.io.turns import context_text, context_turns, without_end_marks

_LIST_NAMES = ["candidate", "option", "choice"]
_INDEX_NAMES = ["label", "index", "answerindex", "correctindex", "correct", "gold"]
_RIGHT_NAMES = ["groundtruthutterance", "groundtruth", "trueresponse", *Y_NAMES]
_CONTEXT_NAMES = [*X_NAMES, "history", *CHAT_NAMES]
_DISTRACTOR = re.compile(r"(distractor|negative)(response)?\d*")


class Question(NamedTuple):
    context: str
    candidates: list[str]
    answer: int  # the index of the right candidate


class CandidateFile:
    """Contexts with their candidate responses, which `read_candidates` returns, for `evaluate`.

    Iterating gives named tuples `(context, candidates, answer)`, where `answer` is the index of
    the right candidate. Every pass reads the files afresh.

    Attributes:
        paths: The input files, with globs expanded. Standard input is `-`.

    Example:
        >>> from pathlib import Path
        >>> from phsic_torch import read_candidates
        >>> _ = Path("test.csv").write_text("context,response,distractor\\nTea?,Please.,Paris.\\n")
        >>> [q.candidates[q.answer] for q in read_candidates("test.csv")]
        ['Please.']
    """

    def __init__(self, sides: list[OpenedFile]) -> None:
        self._sides = sides
        self.paths = [side.source.path for side in sides]

    def __iter__(self) -> Iterator[Question]:
        return (question for question, _ in self._questions())

    def _with_turns(self) -> Iterator[tuple[list[str], list[str], int]]:
        """As iterating, but with each context as a list of turns, oldest first."""
        for (_, candidates, answer), turns in self._questions():
            yield turns, list(map(without_end_marks, candidates)), answer

    def _questions(self) -> Iterator[tuple[Question, list[str]]]:
        choices = self._sides[0].choices
        bad = BadRows(choices.skip_bad_rows)
        found = False
        for side in self._sides:
            chunks = side.table.objects(None, bad, None, records=False)
            numbered = (zip(chunk.numbers, chunk.columns[0], strict=True) for chunk in chunks)
            for number, record in itertools.chain.from_iterable(numbered):
                side.notices.say(side.source.name, side.table.guesses)
                try:
                    question = _question(record, choices)
                except RowError as error:
                    bad.report(side.table.place(number), error)
                    continue
                found = True
                yield question
        if not found:
            raise InputError(f"{self._sides[0].source.name} holds no records with candidates")
        bad.warn()


def read_candidates(
    path: Paths, *, x: Field = None, y: Field = None, **options: Unpack[FileOptions]
) -> CandidateFile:
    """Open a test file in which each context comes with its own candidate responses.

    A record has a list of `candidates` and the right one's index from 0, or its text. Or it has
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
    parts = make_parts([open_sources(path)], choices, "pairs")
    return CandidateFile([part.sides[0] for part in parts])


def read_test_file(
    path: Paths,
    y_path: Paths | None = None,
    *,
    x: Field = None,
    y: Field = None,
    label: Field = None,
    conversations: bool = False,
    **options: Unpack[FileOptions],
) -> PairFile | CandidateFile:
    """As `read_candidates` where the file has candidates or distractors, else as `read_pairs`.

    With `conversations`, a file of pairs is opened as `read_conversations` would.
    """
    choices = checked_choices("read_test_file", options, x=x, y=y, label=label)
    parts = pair_parts(path, y_path, choices)
    sides = [part.sides[0] for part in parts]
    preview = sides[0].table.preview
    keys = {name_key(name) for name in (preview and preview.names) or []}
    has_others = any(key in _LIST_NAMES or _DISTRACTOR.fullmatch(key) for key in keys)
    is_plain_chat = keys & set(CHAT_NAMES) and not keys & {*X_NAMES, *_INDEX_NAMES, *_RIGHT_NAMES}
    if has_others and not is_plain_chat:
        return CandidateFile(sides)
    return ConversationFile(parts) if conversations else PairFile(parts)


def _question(record: Any, choices: ReadChoices) -> tuple[Question, list[str]]:
    if not isinstance(record, dict):
        raise RowError("the record has no named fields")
    fields = {name_key(key): value for key, value in record.items()}
    context = _pick(record, fields, choices.x, _CONTEXT_NAMES, "context (`x=` names it)")
    listed = next((fields[name] for name in _LIST_NAMES if name in fields), None)
    wanted = _RIGHT_NAMES if listed is None else _INDEX_NAMES + _RIGHT_NAMES
    right = _pick(record, fields, choices.y, wanted, "right answer (`y=` names it)")
    if listed is None:
        others = [value for key, value in fields.items() if _DISTRACTOR.fullmatch(key)]
        flat = [one for value in others for one in (value if isinstance(value, list) else [value])]
        candidates = [_text(right), *filter(None, map(_text, flat))]
        answer = 0
    elif isinstance(listed, list):
        candidates = [_text(candidate) for candidate in listed]
        answer = _answer_index(right, candidates)
    else:
        raise RowError("the candidates are not a list")
    if len(candidates) < 2:
        raise RowError("the record has fewer than two candidates or no distractor")
    return Question(context_text(context), candidates, answer), context_turns(context)


def _pick(
    record: dict[str, Any], fields: dict[str, Any], chosen: Field, usual: list[str], role: str
) -> Any:
    if str(chosen).isdecimal() and 1 <= int(str(chosen)) <= len(record):
        return list(record.values())[int(str(chosen)) - 1]
    for name in usual if chosen is None else [name_key(str(chosen))]:
        if name in fields:
            return fields[name]
    raise RowError(f"the record has no {role}")


def _answer_index(right: Any, candidates: list[str]) -> int:
    text = _text(right)
    if type(right) not in (Number, int, float) and text in candidates:
        return candidates.index(text)
    if re.fullmatch(r"\d{1,9}(\.0)?", text) and float(text) < len(candidates):
        return int(float(text))
    raise RowError(
        f"the answer {excerpt(text)} is neither a candidate nor an index "
        f"from 0 to {len(candidates) - 1}"
    )


def _text(value: Any) -> str:
    return utf8(text_of(value)).decode()
