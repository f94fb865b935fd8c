"""Records of a known shape, as pairs or as single texts."""

import contextlib
import datetime
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from phsic_torch.errors import InputError
from phsic_torch.io.names import are_times, is_number
from phsic_torch.io.options import BadRows, RowError, excerpt
from phsic_torch.io.shapes import SampledField, Shape, children_of, unnested
from phsic_torch.io.tables import Cells, Chunk, RecordTable, Start, by_name, strings, take
from phsic_torch.io.turns import (
    Number,
    Turn,
    as_list,
    chained,
    context_turns,
    replies_in,
    reply_text,
    role_of,
    said,
    silent_roles,
    text_of,
    turns_in,
)

ITEM_GAP = "\x1f"  # between the items of a basket, which travels as one text
_NUMBERED = re.compile(r"([^\d-]\D{0,19})(\d{1,30})")  # such as turn-3
_CLOCK = re.compile(r"\W?\d\d?:\d[\d:.]*[^\d]{0,6}")
_CLOCK_REACH = 6 * 3600  # half the way round a clock of twelve hours
_MOST_ITEMS = 8192  # at a time, however many one record holds


@dataclass(slots=True, eq=False)
class Pair:
    """A pair that is more than two cells."""

    x: Any
    y: Any
    context: Turn | None = None  # its last turn, where that is not simply x
    reply: Turn | None = None  # y as a turn, where it is one of a conversation
    wrong: Sequence[str] = ()
    answer: int = 0  # the place of y among the wrong replies, as candidates
    is_true: bool = True
    is_last: bool = True  # of its record, whose label and wrong replies therefore concern it
    weight: str = ""
    record: int = 0  # the place in the file of the one that holds y, from 0


@dataclass
class Items:
    """Some of a file's pairs or texts."""

    cells: list[Cells]  # x, y and any weights; or the texts
    records: Any  # the place in the file of the record that holds each y or text, from 0
    pairs: Any  # a `Pair` or None for each
    is_true: Any
    chunk: Chunk | None = None  # the records, unless the items span several chunks
    conversations: int = 0  # how many start here

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Any) -> "Items":
        flat = {name: getattr(self, name)[rows] for name in ("records", "pairs", "is_true")}
        return replace(self, cells=[take(column, rows) for column in self.cells], **flat)


def read_items(
    table: RecordTable, shape: Shape, bad: BadRows, start: Start, whole: bool
) -> Iterator[Items]:
    """With `whole`, the chunks hold their records' unused fields too."""
    fields = [*shape.roles.values(), *shape.groups, *shape.wrong]
    is_flat = all(field.path for field in fields) and not (shape.is_nested or whole)
    keys = list({str(field.path[0]): None for field in fields}) if is_flat else None
    chunks = table.chunks(bad, start, keys)
    if shape.kind == "turns":  # all rows are held, since the last may belong first
        rows = [pair for chunk in chunks for pair in _singly(table, shape, chunk, bad)]
        pairs = _linked(table, shape, rows)
        yield from (_checked(items, table, bad) for items in _as_items(shape, pairs))
        return
    for chunk in chunks:
        for items in _in_bulk(shape, chunk) or _as_items(shape, _singly(table, shape, chunk, bad)):
            yield _checked(replace(items, chunk=chunk), table, bad)


def _in_bulk(shape: Shape, chunk: Chunk) -> list[Items]:
    """Columns of strings, integers or whole vectors, without a Python object each. Or nothing."""
    label, count = shape.roles.get("label"), len(chunk)
    if not shape.is_plain or any(len(field.path) != 1 for field in shape.roles.values()):
        return []
    fields = [shape.roles[role] for role in ("x", "y", "text", "weight") if role in shape.roles]
    cells = [_plain(chunk.column(field.path[0]), field) for field in fields]
    written: Any = chunk.column(label.path[0]) if label else []
    if any(column is None for column in (*cells, written)):
        return []
    is_true = np.ones(count, dtype=bool)
    if label:
        is_true = np.array([shape.means_true(value) for value in written.tolist()], dtype=bool)
    no_pairs = np.broadcast_to(np.array(None), count)
    return [Items(cells, np.arange(count) + chunk.first, no_pairs, is_true)]


def _plain(column: Any, field: SampledField) -> Cells | None:
    if column is None or isinstance(column, np.ndarray):
        return column
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if field.width:
        is_whole = pa.types.is_nested(column.type) and not column.null_count
        if not is_whole or (np.asarray(column.value_lengths()) != field.width).any():
            return None
        vectors = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, field.width)
        return vectors.astype(np.result_type(vectors.dtype, np.float32))
    if column.type == pa.string() or pa.types.is_integer(column.type):
        column = column.cast(pa.large_string())
    if column.type != pa.large_string():
        return None
    return column.fill_null("") if column.null_count else column


def _checked(items: Items, table: RecordTable, bad: BadRows) -> Items:
    """With the weights as numbers, and without bad lines and unusable vectors and weights."""
    chunk, is_good = items.chunk, np.ones(len(items), dtype=bool)
    if chunk and chunk.is_bad is not None:
        is_good = ~chunk.is_bad[items.records - chunk.first]

    def mark(are_good: Any, problem: str) -> None:
        for record in items.records[is_good & ~are_good].tolist():
            bad.report(table.place_of(record, chunk), problem)
        is_good[~are_good] = False

    for column in items.cells[:2]:
        if isinstance(column, np.ndarray):
            mark(np.isfinite(column).all(axis=1), "a vector holds NaN or infinity")
    if len(items.cells) == 3:
        try:
            weights = np.array(items.cells[2].cast("float64").to_numpy())
        except ValueError:
            texts = items.cells[2].to_pylist()
            weights = np.array([float(t) if is_number(t) and "," not in t else -1.0 for t in texts])
        mark(np.isfinite(weights) & (weights >= 0), "the weight is not a number of at least 0")
        items.cells[2] = weights
    return items if is_good.all() else items[np.flatnonzero(is_good)]


def _singly(table: RecordTable, shape: Shape, chunk: Chunk, bad: BadRows) -> list[Pair]:
    pairs: list[Pair] = []
    is_row = shape.kind in ("pair", "text") and isinstance(table.sample[0], list)
    for row, record in enumerate(chunk.records()):
        try:
            if is_row and isinstance(record, list) and len(record) != len(table.sample[0]):
                raise RowError(f"the list's length is {len(record)}, not {len(table.sample[0])}")
            found: list[Pair] = []
            for inner in unnested(record) if shape.is_nested else (record,):
                found += _judged(shape, inner, _pairs_in(shape, inner))
        except RowError as error:
            bad.report(table.place(chunk.numbers[row]), error)
            continue
        for pair in found:
            pair.record = chunk.first + row
        pairs += found
    return pairs


def _as_items(shape: Shape, pairs: list[Pair]) -> Iterator[Items]:
    def column(values: list[Any], *roles: str) -> Cells:
        width = max(shape.roles[role].width if role in shape.roles else 0 for role in roles)
        return np.array(values) if width else strings([value.encode() for value in values])

    are_rows = shape.kind == "turns"
    firsts = {p.reply.conversation[0] if are_rows else p.record for p in pairs if p.reply}
    for at in range(0, len(pairs), _MOST_ITEMS):
        some = pairs[at : at + _MOST_ITEMS]
        cells = [] if shape.as_texts else [column([pair.x for pair in some], "x")]
        cells.append(column([pair.y for pair in some], "y", "text"))
        cells += [strings([p.weight.encode() for p in some])] if "weight" in shape.roles else []
        records, is_true = np.array([p.record for p in some]), np.array([p.is_true for p in some])
        count = 0 if at else len(firsts)
        yield Items(cells, records, np.fromiter(some, object), is_true, conversations=count)


def _judged(shape: Shape, record: Any, pairs: list[Pair]) -> list[Pair]:
    """The record's label and wrong replies concern its pairs, or the last of a conversation."""
    label, weight = shape.roles.get("label"), shape.roles.get("weight")
    if shape.wrong or label:
        wrong = [text for field in shape.wrong for text in replies_in(field.of(record))]
        for pair in pairs:
            pair.is_last = pair.reply is None or pair is pairs[-1]
            if pair.is_last:
                pair.wrong = pair.wrong or wrong
                pair.is_true = not label or shape.means_true(label.of(record))
    for pair in pairs if weight else ():
        pair.weight = text_of(shape.roles["weight"].of(record, required=True))
    return pairs


def _pairs_in(shape: Shape, record: Any) -> list[Pair]:
    """A single text is a y with no x. So is a turn in a row, until `_linked` finds its x."""
    roles = shape.roles
    if shape.kind == "text":
        return [Pair("", _cell(roles["text"], record, text_of))]
    if shape.kind == "basket":
        items = _basket(roles["text"].of(record, required=True))
        return [Pair("", ITEM_GAP.join(items))] if items else []
    if shape.kind == "turns":
        return [Pair("", "", reply=_row(shape, record))]
    if shape.kind not in ("pair", "choice"):
        turns = [turn for turn in _turns_in(shape, record) if turn.text]
        if shape.as_texts:
            return [Pair("", turn.text, reply=turn) for turn in turns]
        return [Pair(t.before.text, t.text, t.before, t) for t in turns if t.before]
    x, value = _cell(roles["x"], record, text_of), roles["x"].of(record)
    if "input" in roles:
        extra = text_of(roles["input"].of(record))
        if extra.strip() and not re.fullmatch(r"\W*no\W?input\W*", extra[:20], re.I):
            value = x = "\n".join(filter(None, [x, extra]))
    turns = []
    if "history" in roles and (earlier := as_list(roles["history"].of(record))):
        if isinstance(earlier, list) and not any(map(role_of, earlier)):  # of [question, answer]
            earlier = [t for one in earlier for t in (one if isinstance(one, list) else [one])]
        turns = turns_in(earlier)
    has_turns = turns or (isinstance(value, list | dict) and not roles["x"].width)
    context = chained(turns + context_turns(value or ""))[-1] if has_turns else None
    if shape.kind == "choice":
        wrong, answer = _candidates(roles["candidates"].of(record), roles["answer"].of(record))
        return [Pair(x, wrong.pop(answer), context, wrong=wrong, answer=answer)]
    if shape.has_many_ys:
        ys = dict.fromkeys(replies_in(roles["y"].of(record, required=True)))
        return [Pair(x, y, context) for y in ys]
    return [Pair(x, _cell(roles["y"], record, reply_text), context)]


def _basket(record: Any) -> list[str]:
    """The filled cells of a record, or those of the one list among its fields."""
    cells = list(by_name(as_list(record)).values())
    lists = [cell for cell in cells if isinstance(cell, list)]
    if len(lists) > 1:
        raise RowError("the record holds several lists (`field=` names the one of items)")
    return [item for cell in (lists[0] if lists else cells) if (item := text_of(cell).strip())]


def _cell(field: SampledField, record: Any, as_text: Callable[[Any], str]) -> Any:
    value = field.of(record, required=True)
    if not field.width:
        return as_text(value)
    kinds = set(map(type, value)) if isinstance(value, list) else {str}
    if not kinds <= {Number, int, float} or len(value) != field.width:
        raise RowError(f"a list of {field.width} numbers is expected, got {excerpt(value)}")
    return np.fromiter(map(float, value), np.float64, field.width)


def _candidates(listed: Any, right: Any) -> tuple[list[str], int]:
    """The candidates, and which is right: given by its text, its letter or its index."""
    letters = list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    if isinstance(listed := as_list(listed), dict):  # by letter, or as lists of labels and texts
        letters, listed = listed.get("label", list(listed)), listed.get("text", [*listed.values()])
    if not isinstance(listed, list) or len(listed) < 2 or not isinstance(letters, list):
        raise RowError("the candidates are not a list of two or more")
    candidates, text = list(map(text_of, listed)), text_of(right)
    for known in ([] if type(right) in (Number, int, float) else candidates, letters):
        if text in known[: len(candidates)]:
            return candidates, known.index(text)
    if re.fullmatch(r"\d{1,9}(\.0)?", text) and float(text) < len(candidates):
        return candidates, int(float(text))
    places = f"its letter or index from 0 to {len(candidates) - 1}"
    raise RowError(f"the answer {excerpt(text)} is neither a candidate, nor {places}")


def _turns_in(shape: Shape, record: Any) -> list[Turn]:
    """The turns of a conversation that lies in one record, each linked to what it answers."""
    roles = shape.roles
    value = roles[shape.kind].of(record, required=True)
    if shape.kind == "chat":
        if not isinstance(as_list(value) or [], list if shape.messages else list | str):
            raise RowError(f"{excerpt(roles['chat'].name)} is not a list")
        if named := shape.messages:
            return _threaded(named, [_row(named, one, one) for one in as_list(value) or []])
        turns = turns_in(value or None)
        reply = reply_text(roles["reply"].of(record)) if "reply" in roles else ""
        if reply.strip() and not (len(turns) > 1 and turns[-1].text == reply):
            turns.append(Turn(reply))
        prompt = text_of(roles["prompt"].of(record)) if "prompt" in roles else ""
        if len(turns) == 1 and prompt.strip() and prompt != turns[0].text:  # the reply stood alone
            turns.insert(0, Turn(prompt))
        return chained(turns)
    if shape.kind == "tree":
        roots = value if isinstance(value, list) else [value]
        nodes = [(root, str(at), "") for at, root in enumerate(roots)]
        for message, own, _ in nodes:  # which grow
            if not isinstance(children := children_of(message), list):
                raise RowError("the replies to a message are not a list")
            nodes += [(child, str(at), own) for at, child in enumerate(children, len(nodes))]
    elif isinstance(value, dict) and all(isinstance(node, dict) for node in value.values()):
        nodes = [(v.get("message"), key, str(v.get("parent"))) for key, v in value.items()]
    else:
        raise RowError("the mapping is not an object of messages")
    rows = [
        _Row(said(one, role_of(one), []), one, speaker=role_of(one), id=own, parent=parent)
        for one, own, parent in nodes
    ]
    return _by_parent(_silenced(rows, False))


@dataclass(slots=True, eq=False, repr=False)
class _Row(Turn):
    """A turn, with what its row says of its place."""

    speaker: str = ""
    id: str = ""
    parent: str = ""
    order: str = ""
    group: tuple[str, ...] = ()


def _row(shape: Shape, record: Any, message: Any = None) -> _Row:
    def cell(role: str) -> str:
        return text_of(shape.roles[role].of(record)).strip() if role in shape.roles else ""

    content = shape.roles["text"].of(record)
    content = reply_text(content) if isinstance(content, list) else content
    row = _Row(said([content], cell("speaker"), []), message, speaker=cell("speaker"))
    # pandas writes whole numbers with a point, in a column that has gaps.
    row.id, row.parent = (cell(role).removesuffix(".0") for role in ("id", "parent"))
    row.order = f"{cell('order')} {cell('clock')}".strip()
    row.group = tuple(text_of(field.of(record)).strip() for field in shape.groups)
    return row


def _linked(table: RecordTable, shape: Shape, rows: list[Any]) -> list[Pair]:
    """Those of the rows' pairs whose turn answers another, which becomes their x."""
    pairs = {pair.reply: pair for pair in rows}
    for turn, pair in pairs.items():
        turn.record = pair.record
    try:
        turns = _threaded(shape, list(pairs))
    except RowError as error:
        raise InputError(f"{table.name}: {error}") from None
    for turn, pair in pairs.items():
        pair.x, pair.y, pair.context = turn.before and turn.before.text, turn.text, turn.before
    return [pairs[turn] for turn in turns if turn.before and turn.text]


def _silenced(rows: list[_Row], system_may_speak: bool) -> list[_Row]:
    speakers = {row.speaker for row in rows}
    silent = silent_roles(speakers)
    if system_may_speak and len(speakers) == 2:  # task-oriented corpora call the assistant so
        silent = {speaker for speaker in silent if speaker.lower() != "system"}
    for row in rows:
        row.text = "" if row.speaker in silent else row.text
    return rows


def _threaded(shape: Shape, rows: list[_Row]) -> list[Turn]:
    """The turns, linked. Each conversation's fill its rows' places, in their true order."""
    named = [row.group for row in _silenced(rows, True) if any(row.group)]
    if rows and any(rows[0].group) and len(set(named)) == len(named):
        for above, row in itertools.pairwise(rows):  # a spreadsheet may name it in one row only
            row.group = row.group if any(row.group) else above.group
    if any(row.parent for row in rows):
        return _by_parent(rows)
    groups: dict[tuple[str, ...], list[int]] = {}
    for at, row in enumerate(rows):
        groups.setdefault(row.group, []).append(at)
    orders = list(groups.values())
    if field := shape.roles.get("order"):
        try:
            values = [row.order for row in rows]
            reach = _CLOCK_REACH if all(map(_CLOCK.fullmatch, filter(None, values))) else np.inf
            orders, *others = (_sorted(orders, ranks, reach) for ranks in _ranks(values))
            if others not in ([], [orders]):
                raise RowError("its dates may have the day or the month first")
        except RowError as error:
            raise RowError(
                f"the turns cannot be put in order of {excerpt(field.name)}, since {error}. "
                "Name another field with `order=`, or keep the rows' order with `order='none'`"
            ) from None
    turns = list[Turn](rows)
    for places, order in zip(groups.values(), orders, strict=True):
        records = [rows[at].record for at in places]
        chained([rows[at] for at in order if rows[at].text])
        for place, at in zip(places, order, strict=True):
            turns[place], rows[at].conversation = rows[at], records
    return turns


def _sorted(groups: list[list[int]], ranks: list[Any], reach: float) -> list[list[int]]:
    """Equal ranks keep their order, or its reverse where the newest come first.

    A fall of more than `reach` from one row to the next may be a clock that has started again.
    """
    steps = [(ranks[a], ranks[b]) for group in groups for a, b in itertools.pairwise(group)]
    if any(a - b > reach for a, b in steps):
        raise RowError("its times have no dates, and may run past noon or midnight")
    is_backwards = any(a > b for a, b in steps) and not any(a < b for a, b in steps)
    orders = []
    for group in (group[::-1] if is_backwards else group for group in groups):
        orders.append(sorted(group, key=ranks.__getitem__))
        if orders[-1] != group and len({ranks[at] for at in group}) < len(group):
            raise RowError("rows that are out of order share a value (is `conversation=` right?)")
    return orders


def _ranks(values: list[str]) -> list[list[Any]]:
    """The values as numbers, once for each way to read their dates. A blank is the one above."""
    days = [found for value in values if (found := re.match(r"\W?(\d\d?)\W(\d\d?)\W", value))]
    ways = [way for way in (True, False) if all(int(day[1 + way]) <= 12 for day in days)]
    for at in range(1, len(values)):
        values[at] = values[at] or values[at - 1]
    if len({found and found[1] for found in map(_NUMBERED.fullmatch, filter(None, values))}) == 1:
        values = [found[2] if (found := _NUMBERED.fullmatch(v)) else v for v in values]
    readings = []
    for day_first in (ways or [True]) if days else [False]:
        known = {value: _rank(value, day_first) for value in dict.fromkeys(values) if value}
        readings.append([known.get(value, -np.inf) for value in values])
    return readings


def _rank(value: str, day_first: bool) -> Any:
    if re.fullmatch(r"-?\d{1,30}", value):
        return int(value)
    if is_number(value):
        return float(value.replace(",", "." if re.fullmatch(r"\d+,\d+", value) else ""))
    moment = None
    with contextlib.suppress(ValueError):
        moment = datetime.datetime.fromisoformat(value)
    if moment is None and are_times([value]):
        from dateutil import parser

        with (
            contextlib.suppress(ValueError, OverflowError),
            warnings.catch_warnings(action="ignore"),
        ):
            moment = parser.parse(value.strip("[]"), dayfirst=day_first)
    if moment is None:
        raise RowError(f"{excerpt(value)} is no number or time")
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _by_parent(rows: list[_Row]) -> list[Turn]:
    """The turns, each linked to its nearest spoken ancestor. An absent parent starts a thread."""
    by_id: dict[tuple[tuple[str, ...], str], _Row] = {}
    for row in rows:
        if row.id and by_id.setdefault((row.group, row.id), row) is not row:
            raise RowError(f"two turns have the id {excerpt(row.id)}. Check `id=`")
    children: dict[Turn | None, list[Turn]] = {}
    for row in rows:
        spellings = row.parent, re.sub(r"^t[13]_", "", row.parent)  # as Reddit has it
        parent = next(filter(None, (by_id.get((row.group, s)) for s in spellings)), row)
        children.setdefault(None if parent is row else parent, []).append(row)
    for root in children.pop(None, []):
        thread = [root]
        for turn in thread:  # which grows
            for child in children.pop(turn, []):
                child.before = turn if turn.text else turn.before
                child.number = turn.number + bool(turn.text)
                thread.append(child)
        records = sorted(turn.record for turn in thread)
        for turn in thread:
            turn.conversation = records
    if children:
        raise RowError("some turns answer each other in a circle. Check `id=` and `parent=`")
    return list(rows)
