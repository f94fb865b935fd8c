"""Which pairs and records of a file make one conversation, to be kept or rejected whole."""

import re
from typing import Any, NamedTuple

import numpy as np

from phsic_torch.io.names import name_key
from phsic_torch.io.options import BadRows
from phsic_torch.io.pairing import Pair
from phsic_torch.io.readers import PairFile
from phsic_torch.io.turns import role_of

_USERS = ("user", "human", "prompter")
_CALL = re.compile(r"(?:tool|function)_?(?:calls?|use)\b(?!\W+None|\W+\[\])", re.I)


class Conversations(NamedTuple):
    """They are numbered from 0, in the order of their first records."""

    size: int
    noun: str  # "conversation", or "record" for one that merely holds several pairs
    of_pairs: Any  # each pair's conversation
    turns: Any  # the place of each pair's y in it, from 1
    by_user: Any  # whether a model's user spoke that y
    of_records: list[Any]  # for each file, each record's conversation
    calls: list[int]  # those that have no pair, since a tool call is the only answer


def conversations_of(pairs: PairFile) -> Conversations | None:
    """None where each record is one pair. A record that gives no pair stands alone."""
    shapes = [part.shape for part in pairs._parts if part.shape]
    are_chats = any(shape.kind not in ("pair", "choice", "text") for shape in shapes)
    if not (are_chats or any(shape.is_nested or shape.has_many_ys for shape in shapes)):
        return None
    firsts, starts, total = {}, {}, 0  # each record's conversation, by its first record's place
    for part in pairs._parts:
        count = sum(map(len, part.table.chunks(BadRows(skip=True))))
        firsts[part], starts[part], total = np.arange(total, total + count), total, total + count
    found, number, last = [], 0, None
    for part, items in pairs._items():
        for pair, record in zip(items.pairs, items.records.tolist(), strict=True):
            reply = pair and pair.reply
            number, last = number + 1 if last == (part, record) else 1, (part, record)
            rows = reply.conversation if reply and not items.chunk else [record]
            if firsts[part][rows[-1]] != (first := starts[part] + rows[0]):
                firsts[part][rows] = first
            found.append((first, reply.number + 1 if reply else number, _is_by_user(pair)))
    ids = np.unique(np.concatenate(list(firsts.values())))
    of_pairs, turns, by_user = np.array(found, np.intp).reshape(-1, 3).T
    of_records = [np.searchsorted(ids, some) for some in firsts.values()]
    noun = "conversation" if are_chats else "record"
    of_pairs = np.searchsorted(ids, of_pairs)
    is_empty, calls = np.bincount(of_pairs, minlength=len(ids)) == 0, []
    for part, owners in zip(pairs._parts, of_records, strict=True):
        if part.shape and part.shape.kind != "turns" and is_empty[owners].any():
            records = (
                r for chunk in part.table.chunks(BadRows(skip=True)) for r in chunk.records()
            )
            each = zip(owners.tolist(), records, strict=True)
            calls += [at for at, record in each if is_empty[at] and _CALL.search(repr(record))]
    return Conversations(len(ids), noun, of_pairs, turns, by_user > 0, of_records, calls)


def _is_by_user(pair: Pair | None) -> bool:
    """Where all are called "user", as in a chat among people, none is a model's."""
    if not (pair and pair.reply and pair.context):
        return False
    turns = pair.reply, pair.context
    reply, context = (name_key(getattr(t, "speaker", "") or role_of(t.message)) for t in turns)
    return reply in _USERS and context not in _USERS
