"""Evaluation files that bring their own candidates."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Unpack

from phsic_torch.errors import InputError
from phsic_torch.io.fields import X_NAMES, Y_NAMES, name_key
from phsic_torch.io.files import PairFile, make_parts, read_pairs
from phsic_torch.io.json_values import Number
from phsic_torch.io.objects import text_of, utf8
from phsic_torch.io.parts import Side
from phsic_torch.io.reports import BadRows, RowError, excerpt
from phsic_torch.io.settings import Field, FileOptions, Paths, Settings
from phsic_torch.io.sources import open_sources

_LIST_NAMES = ["candidate", "option", "choice"]
_INDEX_NAMES = ["label", "index", "answerindex", "correctindex", "correct", "gold"]
_RIGHT_NAMES = ["groundtruthutterance", "groundtruth", "trueresponse", *Y_NAMES]
_DISTRACTOR = re.compile(r"(distractor|negative)(response)?\d*")


class Question(NamedTuple):
    context: str
    candidates: list[str]
    answer: int  # the index of the right candidate


class CandidateFile:
    """Contexts with their candidates, read afresh on each pass. Iterating gives a `Question`."""

    def __init__(self, sides: list[Side]) -> None:
        self._sides = sides
        self.paths = [side.source.path for side in sides]

    def __iter__(self) -> Iterator[Question]:
        settings = self._sides[0].settings
        bad = BadRows(settings.skip_bad_rows)
        found = False
        for side in self._sides:
            for number, record in side.table.objects(bad):
                side.notices.say(side.source.name, side.table.guesses)
                try:
                    question = _question(record, settings)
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
    """Open contexts that come with candidates, as `(context, candidates, right index)`.

    A record has `candidates` and the right one's index from 0 or its text; or it has the right
    response and `distractor` fields. `x` and `y` name the context and the right one.
    """
    parts = make_parts([open_sources(path)], Settings(x=x, y=y, **options), "pairs")
    return CandidateFile([part.sides[0] for part in parts])


def read_test_file(
    path: Paths,
    y_path: Paths | None = None,
    *,
    x: Field = None,
    y: Field = None,
    **options: Unpack[FileOptions],
) -> PairFile | CandidateFile:
    """As `read_candidates` where the file has candidates or distractors, else as `read_pairs`."""
    pairs = read_pairs(path, y_path, x=x, y=y, **options)
    sides = [part.sides[0] for part in pairs._parts]
    preview = sides[0].table.preview
    keys = map(name_key, (preview and preview.names) or [])
    if any(key in _LIST_NAMES or _DISTRACTOR.fullmatch(key) for key in keys):
        return CandidateFile(sides)
    return pairs


def _question(record: Any, settings: Settings) -> Question:
    if not isinstance(record, dict):
        raise RowError("the record has no named fields")
    fields = {name_key(key): value for key, value in record.items()}
    context = _text(_pick(record, fields, settings.x, X_NAMES, "context (--x names it)"))
    listed = next((fields[name] for name in _LIST_NAMES if name in fields), None)
    wanted = _RIGHT_NAMES if listed is None else _INDEX_NAMES + _RIGHT_NAMES
    right = _pick(record, fields, settings.y, wanted, "right answer (--y names it)")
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
    return Question(context, candidates, answer)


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
