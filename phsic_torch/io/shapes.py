"""The shape of a file's records: which of their fields play which role.

It is told from the first records, by the names in `names`. What fits no shape is refused.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any, NoReturn

from phsic_torch.errors import InputError
from phsic_torch.io import names
from phsic_torch.io.names import ID_NAME, is_sentence, name_key, rank, same_name
from phsic_torch.io.options import MAX_COLUMNS, TURN_ROLES, Field, RowError, excerpt
from phsic_torch.io.tables import SAMPLE_RECORDS, RecordTable
from phsic_torch.io.turns import (
    Number,
    as_list,
    has_end_marks,
    is_conversation,
    is_message,
    is_transcript,
    turns_in,
)

FieldPath = tuple[str | int, ...]

# The kind of shape, the roles that a file must have, and those that it may. The first fit is used.
# `a=b` fills the role a with a field that has one of b's names.
SHAPES = [
    ("tree", "tree", ""),
    ("mapping", "mapping", ""),
    ("chat", "chat=chosen_chat", "prompt"),
    ("chat", "chat reply=chosen", ""),
    ("choice", "x=context candidates answer", ""),
    ("pair", "x=instruction input y=output", "history"),
    ("pair", "x=usual_x y=usual_y", "history"),
    ("chat", "chat", "reply"),
    ("turns", "text parent", ""),
    ("turns", "text speaker", ""),
    ("turns", "text author order", ""),
    ("turns", "text conversation", ""),
    ("turns", "text place", ""),
    ("chat", "chat=unnamed_chat", "reply"),
]
_TRUE, _FALSE = ("1", "true", "yes", ""), ("0", "false", "no", "-1")  # as labels

_MAX_FIELD_DEPTH = 3
_HANDFUL = 10


@dataclass(eq=False)
class SampledField:
    """A field, with its value in each of the first records."""

    name: str
    path: FieldPath
    values: list[Any]

    def of(self, record: Any, required: bool = False) -> Any:
        """Its value in a record. What lies inside a null is null."""
        for step in self.path:
            if isinstance(record, dict) and step not in record:
                step = next((key for key in record if same_name(key, step)), step)
            is_in_list = type(record) is list and type(step) is int and step < len(record)
            if not is_in_list and not (type(record) is dict and step in record):
                if required:
                    raise RowError(f"the record has no field {excerpt(self.name)}")
                return None
            record = record[step]
            if record is None:
                break
        return record

    @functools.cached_property
    def filled(self) -> list[Any]:
        return [
            v for v in self.values if (v.strip() if isinstance(v, str) else v not in (None, []))
        ]

    @functools.cached_property
    def texts(self) -> list[str]:
        """The starts of the values that are not lists or objects."""
        plain = (value for value in self.filled if not isinstance(value, list | dict))
        return [str(int(v) if isinstance(v, bool) else v)[:200].strip() for v in plain]

    @functools.cached_property
    def width(self) -> int:
        """That of its vectors, or 0."""
        first = self.filled[0] if self.filled else None
        is_vector = isinstance(first, list) and any(type(v) in (Number, int, float) for v in first)
        return len(self.filled[0]) if is_vector else 0

    @property
    def holds_numbers(self) -> bool:
        return bool(self.width) or names.are_numbers(self.texts)

    @property
    def holds_sentences(self) -> bool:
        return any(map(is_sentence, self.texts))

    @property
    def holds_turns(self) -> bool:
        count = sum(isinstance(as_list(v), list) or is_transcript(v) for v in self.filled)
        return not self.width and 2 * count > len(self.filled)

    @property
    def holds_objects(self) -> bool:
        return any(isinstance(value, dict) for value in self.values)

    @property
    def repeats(self) -> bool:
        return len(set(self.texts)) < len(self.texts)


@dataclass
class Shape:
    """How one file is read."""

    kind: str  # "pair", "choice", "chat", "tree", "mapping", "turns", "text" or "basket"
    roles: dict[str, SampledField]
    groups: list[SampledField] = field(default_factory=list)  # say a row's conversation
    wrong: list[SampledField] = field(default_factory=list)  # hold wrong replies
    messages: "Shape | None" = None  # of a chat's messages, where they must be read as rows
    as_texts: bool = False  # each turn of a chat is a text, and not a reply
    is_nested: bool = False  # the records that count lie in lists inside those of the file
    first_labels: frozenset[str] = frozenset()  # of the sample, if the label was not named

    def means_true(self, label: Any) -> bool:
        return _means_true(str(label), self.first_labels)

    @functools.cached_property
    def has_many_ys(self) -> bool:
        y = self.roles.get("y")
        if y is None or not (rank("positives", y.name) and y.holds_turns):
            return False
        # Bare texts under `answers` may be ranked rivals, while objects cite where each was found.
        return name_key(y.name) != "answers" or str(y.filled[0]).startswith("[{")

    @property
    def is_plain(self) -> bool:
        """Whether each record is one pair or text, in cells that stand for themselves."""
        has_more = self.wrong or self.is_nested or self.has_many_ys
        is_bare = self.roles.keys() <= {"x", "y", "text", "weight", "label"}
        return self.kind in ("pair", "text") and is_bare and not has_more


def unnested(record: Any) -> Iterator[Any]:
    """The records inside one such as SQuAD's, each with the fields around it."""
    for name, value in record.items() if isinstance(record, dict) else ():
        if rank("nested", name) and isinstance(value, list) and set(map(type, value)) <= {dict}:
            for inner in value:
                yield from unnested({k: v for k, v in record.items() if k != name} | inner)
            return
    yield record


def children_of(message: Any) -> Any:
    named = (v for k, v in message.items() if rank("children", k)) if type(message) is dict else ()
    return next((value for value in named if value and not isinstance(value, Number | int)), [])


def _spelled_label(value: Any) -> str:
    text = str("" if value is None else value).strip().lower()
    with contextlib.suppress(ValueError):
        text = f"{float(text.replace(',', '.')) + 0:g}"
    return text


def _are_classes(labels: Set[str]) -> bool:
    """Another number is another class, while a rare "n/a" is only a gap."""
    return {"0", "-1"} <= labels or any(map(names.is_number, labels - {*_TRUE, *_FALSE}))


@functools.lru_cache(maxsize=64)
def _means_true(label: str, first_labels: frozenset[str]) -> bool:
    if first_labels and _are_classes(first_labels | {_spelled_label(label)}):
        raise InputError(
            f"the first records' labels seemed to mark false pairs, but a later one is "
            f"{excerpt(label)}. If they are classes, pass `label='none'`. If not, name their field"
        )
    return _spelled_label(label) not in _FALSE


def _leaves(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    is_open = isinstance(value, dict) and len(path) < _MAX_FIELD_DEPTH
    if is_open and path:
        is_open = not (rank("mapping", path[-1]) or rank("candidates", path[-1]))
        is_open = is_open and not (is_message(value) or _is_tree(value))
    if is_open:
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(value, list) and not path and not is_conversation(value):
        yield from (((index,), child) for index, child in enumerate(value))
    else:
        yield path, value


def _is_tree(value: Any) -> bool:
    """Whether it is a message that holds its replies, or a list with such messages."""
    if isinstance(value, list):
        return any(_is_tree(root) for root in value if isinstance(root, dict))
    children = children_of(value)
    nodes = [value, *children] if children and isinstance(children, list) else [None]
    return all(isinstance(node, dict) and any(rank("text", k) for k in node) for node in nodes)


def _is_exchange(value: Any) -> bool:
    try:
        return is_conversation(value) and len(turns_in(value)) > 1
    except RowError:
        return False


class ShapeFinder:
    """The fields of some records of `table`, and what can be told from them."""

    def __init__(self, table: RecordTable, records: list[Any], is_named: bool) -> None:
        self._table, self._choices, self._is_named = table, table.choices, is_named
        self._count = len(records)
        self._named = functools.cache(self._with_names_of)
        found: dict[tuple[str, ...], SampledField] = {}
        for row, record in enumerate(records):
            leaves = dict(_leaves(record)) if type(record) is type(records[0]) else {}
            for path in list(leaves)[: len(records[0]) if isinstance(record, list) else None]:
                key = tuple(map(name_key, path))  # since records may spell a name differently
                if key in found and found[key].path != path and found[key].path in leaves:
                    key = tuple(map(repr, path))
                if key not in found:
                    name = ".".join(map(str, path)) if is_named else f"column {len(found) + 1}"
                    found[key] = SampledField(name, path, [None] * len(records))
                found[key].values[row] = leaves[path]
                if len(found) > MAX_COLUMNS:
                    raise InputError(f"{table.source.name} has over {MAX_COLUMNS:,} fields")
        outer = {f.path[:depth] for f in found.values() for depth in range(1, len(f.path))}
        self.fields = [one for one in found.values() if one.path not in outer]
        self._whole = SampledField("the record", (), records)

    def for_pairs(self, is_test: bool) -> Shape:
        """With `is_test`, candidates are what they are called, whatever they hold."""
        x, y, weight = map(self._chosen, ("x", "y", "weight"))
        if x and x is y:  # it holds the turns
            shape = Shape("chat", {"chat": x}) if x.holds_turns else self.of_turns(x)
        elif self._choices.turn_fields and not (x or y):
            shape = self._matched(None, None, False, ("chat",)) or self.of_turns(None)
        else:
            shape = self._matched(x, y, is_test) or self._by_elimination(x, y, weight)
        if shape.kind == "chat":
            shape.messages = self._of_messages(shape.roles["chat"])
        if shape.kind == "pair" and not (x or y):
            self._check_is_pair(shape)
        shape.roles |= {"weight": weight} if weight else {}
        rest = [one for one in self.fields if one not in (*shape.roles.values(), *shape.groups)]
        if not any(shape.roles[side].width for side in shape.roles.keys() & {"x", "y"}):
            shape.wrong = [f for f in self._named("wrong") if f in rest and not f.holds_numbers]
        label = self._label(rest)
        shape.roles |= {"label": label} if label else {}
        if label and self._choices.label is None:
            shape.first_labels = frozenset(map(_spelled_label, label.values))
        return shape

    def for_texts(self) -> Shape:
        """Single texts are one field of any file but a chat."""
        chosen = self._chosen("field") or self._chosen("text")
        if not chosen and not any(name_key(one.name) == "text" for one in self.fields):
            shape = self._matched(None, None, False, ("tree", "mapping", "chat", "pair"))
            chat = shape.roles.get("chat") if shape else None
            is_prose = chat and is_transcript(chat.filled[0]) and not has_end_marks(chat.filled[0])
            if shape and shape.kind != "pair" and not is_prose:
                return shape
        found = [chosen] if chosen else self.fields
        if len(found) > 1:
            wordy = self._wordy(found)
            found = self._named("document")[:1] or wordy[not self._is_named and len(wordy) == 2 :]
            found = found if len(found) == 1 else self._named("text")[:1]
        if not found:
            self._refuse(
                "cannot tell which field holds the text",
                "Choose it with `field=`, or read whole lines with `format='text'`",
            )
        return Shape("text", {"text": found[0]})

    def for_baskets(self) -> Shape:
        return Shape("basket", {"text": self._chosen("field") or self._whole})

    def of_turns(self, text: SampledField | None) -> Shape:
        """A turn in each row."""
        given = {role: self._chosen(role) for role in self._choices.turn_fields}
        given |= {"text": text} if text else {}
        roles = {role: one for role, one in given.items() if one}
        is_settled = "text" in roles

        def free(role: str) -> list[SampledField]:
            return [one for one in self._holding(role) if one not in roles.values()]

        later = ("id", "order") if free("parent") or "parent" in roles else ("order", "id")
        for role in ("text", "speaker", "parent", *later):
            if role not in given and role not in roles:
                found = free(role) or (free("author") if role == "speaker" else [])
                roles |= {role: found[0]} if found else {}
        if "order" in roles and name_key(roles["order"].name) == "date" and free("clock"):
            roles["clock"] = free("clock")[0]
        groups = [roles.pop("conversation")] if "conversation" in roles else []
        if "conversation" not in given:
            groups = free("conversation")[:1] or free("place")
            if not groups and "id" in roles and roles["id"].repeats and "parent" not in roles:
                groups = [roles.pop("id")]
        if "text" not in roles:
            self._refuse("cannot tell which field holds each turn", "Name it with `text=`")
        if "parent" in roles and "id" not in roles:
            problem = f"cannot tell which field {excerpt(roles['parent'].name)} refers to"
            self._refuse(problem, "Name it with `id=`, or pass `parent='none'`")
        shape = Shape("turns", roles, groups)
        for one in self.fields:
            if one not in (*roles.values(), *groups) or one is roles.get("id"):
                self._check_is_harmless(one, shape, is_settled)
        return shape

    def _matched(
        self,
        x: SampledField | None,
        y: SampledField | None,
        is_test: bool,
        kinds: tuple[str, ...] = (),
    ) -> Shape | None:
        for kind, needed, optional in SHAPES:
            is_ruled_out = (x or y) and kind not in ("pair", "choice")
            if is_ruled_out or (kinds and kind not in kinds) or (x and "instruction" in needed):
                continue
            given = {"x": x, "answer" if kind == "choice" else "y": y}
            roles = {role: one for role, one in given.items() if one}
            for entry in (*needed.split(), *optional.split()):
                role, _, source = entry.partition("=")
                if role not in roles:
                    found = [f for f in self._holding(source or role) if f not in roles.values()]
                    roles |= {role: found[0]} if found else {}
                if role not in roles and entry in needed.split():
                    break
            else:
                if kind != "choice" or is_test or _is_choice(roles):
                    return self.of_turns(None) if kind == "turns" else Shape(kind, roles)
        return None

    def _with_names_of(self, role: str) -> list[SampledField]:
        ranks = {one: rank(role, one.name) or 0 for one in self.fields if self._is_named}
        return sorted(filter(ranks.get, ranks), key=ranks.__getitem__)

    def _holding(self, role: str) -> list[SampledField]:
        """The fields that have a role's names, and hold what it should."""
        match role:
            case "usual_x" | "usual_y":
                usual = names.usual_pair([one.name for one in self.fields])
                if self._choices.x is not None or self._choices.y is not None:
                    return self._named(role[-1])
                return [self.fields[usual[role == "usual_y"]]] if usual else []
            case "tree":
                return [f for f in (self._whole, *self.fields) if any(map(_is_tree, f.filled))]
            case "mapping":
                return [one for one in self._named(role) if one.holds_objects]
            case "chosen_chat":
                return [f for f in self._named("chosen") if any(map(_is_exchange, f.values))]
            case "unnamed_chat":
                return self._unnamed_chats()
            case "chat" | "history":
                return [one for one in self._named(role) if one.holds_turns]
            case "chosen" | "text":
                return [f for f in self._named(role) if not f.holds_numbers]
            case "speaker":
                by_value = [one for one in self.fields if names.are_speakers(one.texts)]
                return [f for f in self._named(role) + by_value if not f.holds_sentences]
            case "author" | "conversation" | "place" | "id" | "parent" | "order":
                found = (one for one in self._named(role) if one.texts or role == "parent")
                return [f for f in found if not (f.holds_sentences or names.are_speakers(f.texts))]
        return self._named(role)

    def _unnamed_chats(self) -> list[SampledField]:
        wordy = [f for f in self._wordy(self.fields) if name_key(f.name) not in ("system", "tools")]
        if len(wordy) == 1 and wordy[0] in self._named("other chat") and wordy[0].holds_turns:
            return wordy
        chats = [f for f in wordy if any(map(_is_exchange, f.values))]
        if len(wordy) > 1:  # a transcript beside another text is a context
            chats = [] if self._named("y") else [f for f in chats if not is_transcript(f.filled[0])]
        if len(chats) > 1:
            both = " and ".join(excerpt(chat.name) for chat in chats[:4])
            self._refuse(f"has a chat in each of {both}", "Give one's name as both `x=` and `y=`")
        return chats

    def _of_messages(self, chat: SampledField) -> Shape | None:
        """Messages are rows where their fields are named, or say that the list is not the order."""
        lists = [value for value in map(as_list, chat.filled) if isinstance(value, list)]
        messages = [one for value in lists for one in value if isinstance(one, dict)]
        inner = ShapeFinder(self._table, messages[:SAMPLE_RECORDS], True)
        is_linked = any(parent.filled for parent in inner._holding("parent"))
        for order in inner._holding("order")[:1]:
            ends = ([str(order.of(value[at])) for at in (0, -1)] for value in lists if value)
            is_linked |= any((len(first), first) > (len(last), last) for first, last in ends)
        for group in inner._holding("conversation") + inner._holding("place"):
            is_linked |= any(len({str(group.of(one)) for one in value}) > 1 for value in lists)
        is_named = messages and self._choices.turn_fields
        return inner.of_turns(None) if is_linked or is_named else None

    def _by_elimination(self, *chosen: SampledField | None) -> Shape:
        """Two columns, or two fields of text beside numbers, unless one only tags the other."""
        x, y, _ = chosen
        found, wanted = [one for one in self.fields if one not in chosen], 2 - bool(x or y)
        found = found if len(found) == wanted else [one for one in found if one.filled]
        is_all = len(found) == wanted
        found = found if is_all else self._wordy(found)
        advice = (
            "Name the pair with `x=` and `y=`. For a turn in each row, name `text=`, and any of "
            "`speaker=`, `conversation=`, `order=`, `id=` and `parent=`"
        )
        if len(found) != wanted:
            self._refuse("cannot tell which two fields make the pair", advice)
        if wanted == 2 and (found[0] in self._named("y") or found[1] in self._named("x")):
            found.reverse()
        pair = [one for one in (x, *found, y) if one]
        for one, other in (pair, pair[::-1]):
            if one in found and (tag := self._tag(one, other, is_all)):
                self._refuse(f"holds no pairs, since {excerpt(one.name)} looks like {tag}", advice)
        return Shape("pair", {"x": pair[0], "y": pair[1]})

    def _wordy(self, fields: list[SampledField]) -> list[SampledField]:
        """Those that hold texts or vectors, and not numbers or ids."""
        filled = (one for one in fields if one.width or (one.filled and not one.holds_numbers))
        found = [one for one in filled if not ID_NAME.fullmatch(one.name)]
        vectors = [one for one in found if one.width]
        return vectors if len(vectors) == 2 else found

    def _tag(self, one: SampledField, other: SampledField, is_all: bool) -> str | None:
        """What a field looks like, if it only says whose, which or when the text in `other` is."""
        texts, distinct = one.texts, len(set(one.texts))
        is_prose = 2 * sum(" " in t or is_sentence(t) for t in other.texts) > len(other.texts)
        is_prose |= any(other in self._named(role) for role in ("text", "document", "x"))
        if one in self._named("wrong"):
            return "a wrong reply"
        if is_all and (other.holds_numbers or not is_prose):
            return None  # pairs of ids or words, as counting takes
        if names.are_times(texts[1:] or texts) or one in self._holding("order"):
            return "a time"
        if one in self._holding("speaker") + self._holding("author"):
            return "a speaker"
        numberings = ([str(at + first) for at in range(len(texts))] for first in (0, 1))
        if ID_NAME.fullmatch(one.name) or (len(texts) > 1 and texts in numberings):
            return "an id"
        if is_all and (not self._is_named or one.holds_numbers or one in self._named("class")):
            return None
        is_few = 0 < distinct <= _HANDFUL and 3 * distinct <= 2 * len(texts)
        return "a category" if is_few and not one.holds_sentences else None

    def _check_is_pair(self, shape: Shape) -> None:
        """A context that never changes within a conversation is its topic. A letter is no reply."""
        x, y, groups = shape.roles["x"], shape.roles["y"], self._holding("conversation")
        if groups and groups[0].repeats and self._holding("speaker") and _follows(x, groups[0]):
            self._refuse_as_either(x, y)
        if len(set(self._named("option")) - {x, y}) > 1 and all(len(text) == 1 for text in y.texts):
            self._refuse("has each candidate in a field of its own", "List them under `options`")

    def _refuse_as_either(self, x: SampledField, y: SampledField) -> NoReturn:
        self._refuse(
            f"may hold pairs of {excerpt(x.name)} and {excerpt(y.name)}, or a turn in each row",
            "Name the pair with `x=` and `y=`, or the turn with `text=`",
        )

    def _check_is_harmless(self, one: SampledField, shape: Shape, is_settled: bool) -> None:
        """Ask about a field beside turns that might pair, link, group or order them."""
        roles, given, texts = shape.roles, self._choices.turn_fields, one.texts
        name, distinct = excerpt(one.name), len(set(texts))
        is_new = 2 * sum(is_sentence(t) and t[0] not in "[{" for t in set(texts)) > self._count
        is_topic = any(group.repeats and _follows(one, group) for group in shape.groups)
        if (is_new or one in self._named("y")) and not (is_settled or is_topic):
            self._refuse_as_either(roles["text"], one)
        is_linked = "parent" in roles and roles["parent"].filled
        if is_linked or not texts or one in self._named("aside"):
            return
        speaker, is_id = roles.get("speaker"), bool(ID_NAME.fullmatch(one.name))
        if speaker and speaker.repeats and _follows(one, speaker) and _follows(speaker, one):
            return
        ids = roles.get("id")
        is_sparse, is_rare = len(texts) < self._count, 2 * len(texts) <= self._count
        refers = ids and is_sparse and {t.removesuffix(".0") for t in texts} <= set(ids.texts)
        # In a long file, an id may repeat only after the first records.
        recurs = 1 < distinct < len(texts) or (is_id and self._count == SAMPLE_RECORDS)
        might = {
            "parent": refers and one is not ids,
            "conversation": recurs and one is not ids and not (shape.groups or is_rare),
            "order": "order" not in roles and not is_sparse and _might_order(one, shape.groups),
        }
        for role in (role for role in might if might[role] and role not in given):
            self._refuse(
                f"has a turn in each row, and {name} might give its {role}",
                f"If so, pass `{role}={one.name!r}`. If not, name the field, or `{role}='none'`",
            )

    def _label(self, rest: list[SampledField]) -> SampledField | None:
        """The label that the caller names, or a field of a usual name that holds yes and no."""
        if self._choices.label is not None:
            return self._chosen("label")
        guesses = self._table.source.guesses
        for one in (f for f in rest if f in self._named("label") or not self._is_named):
            values = list(map(_spelled_label, one.values))
            seen, odd = set(values), [value for value in values if value not in _TRUE + _FALSE]
            if not self._is_named:
                if seen == {"0", "1"} and self._count > 2:
                    flag = f"`label={self.fields.index(one) + 1}`"
                    guesses.append(f"if 0 in {one.name} marks a false pair, pass {flag}")
            elif not _are_classes(seen) and 4 * len(odd) < len(values):
                return one
            elif seen & set(_FALSE):
                name = excerpt(one.name)
                guesses.append(f"{name} holds more than 0 and 1, so every pair counts as true")
        return None

    def _chosen(self, option: str) -> SampledField | None:
        """The field that the caller names."""
        wanted: Field = getattr(self._choices, option)
        if wanted is None or (wanted == "none" and option in ("label", *TURN_ROLES[1:])):
            return None
        found = [one for one in self.fields if one.name == wanted]
        if not found and str(wanted).isdecimal():
            found = self.fields[int(wanted) - 1 : int(wanted)] if int(wanted) else []
        found = found or [one for one in self.fields if same_name(one.name, wanted)]
        if len(found) != 1:
            self._refuse(
                f"has no field {wanted!r} for `{option}=`", "Give a name, or a number from 1"
            )
        return found[0]

    def _refuse(self, problem: str, advice: str) -> NoReturn:
        listed = [f"{excerpt(f.name)} ({excerpt((f.filled or [''])[0])})" for f in self.fields[:20]]
        name = self._table.source.name + ":" * problem.startswith("cannot")
        fields = ", ".join(listed + ["..."] * (len(self.fields) > 20)) or "none"
        raise InputError(f"{name} {problem}. Its fields are {fields}. {advice}")


def _follows(one: SampledField, other: SampledField) -> bool:
    """Whether each value of `other` comes with just one value of `one`."""
    rows = list(zip(map(str, other.values), map(str, one.values), strict=True))
    return len(set(rows)) == len(dict(rows))


def _might_order(one: SampledField, groups: list[SampledField]) -> bool:
    """Whether sorting by these times, or by these distinct numbers, could move a turn."""
    if not one.holds_numbers:
        return names.are_times(one.texts) and len(set(one.texts)) > 1
    numbers: dict[str, list[float]] = {}
    for row, text in enumerate(one.texts):
        key = str([group.values[row] for group in groups])
        numbers.setdefault(key, []).append(float(text.replace(",", "")))
    are_distinct = all(len(set(some)) == len(some) for some in numbers.values())
    return are_distinct and any(some != sorted(some) for some in numbers.values())


def _is_choice(roles: dict[str, SampledField]) -> bool:
    """Whether the answer picks a candidate, and is not a reply beside some others."""
    answer, listed = roles["answer"].values[0], as_list(roles["candidates"].values[0])
    return isinstance(listed, list | dict) and (answer in listed or len(str(answer)) <= 3)


def find_shape(table: RecordTable, use: str) -> Shape | None:
    """None where the table holds no record."""
    as_texts = use in ("texts", "baskets")
    inner = (one for record in table.sample for one in unnested(record))
    records = table.sample if as_texts else list(itertools.islice(inner, SAMPLE_RECORDS))
    if not records:
        return None
    finder = ShapeFinder(table, records, table.is_named)
    find = finder.for_baskets if use == "baskets" else finder.for_texts
    shape = find() if as_texts else finder.for_pairs(use == "test")
    shape.as_texts, shape.is_nested = as_texts, records[0] is not table.sample[0]
    return shape
