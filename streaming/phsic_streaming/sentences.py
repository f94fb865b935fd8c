"""Cutting texts into sentences, and joining hard-wrapped lines into paragraphs."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from phsic_streaming.utf8 import as_texts, text_bytes

_STOPS = ".!?…।॥؟۔։።"  # these need white space after them
_WIDE_STOPS = "。！？｡"
_CLOSERS = b"(?:%s)" % b"|".join(re.escape(mark.encode()) for mark in "\"')]_*”’»」』）")
_SPACES = rb"(?:\s|\xc2\xa0)++"
# The search is in UTF-8 bytes, so that no text is copied. It starts with a plain set of bytes,
# which `re` scans for far faster than for alternatives.
_LAST_BYTES = re.escape(bytes({stop.encode()[-1] for stop in _STOPS + _WIDE_STOPS + "\n"}))
_AFTER_STOP, _AFTER_WIDE_STOP = (
    b"(?:%s)" % b"|".join(b"(?<=%s)" % re.escape(stop.encode()) for stop in stops)
    for stops in (_STOPS, _WIDE_STOPS)
)
_POSSIBLE_END = re.compile(
    rb"[%s](?:%s(?P<closers>%s{0,4})(?P<spaces>%s)|%s%s*+\s*+|(?<=\n)[ \t\r]*+\n\s*+)"
    % (_LAST_BYTES, _AFTER_STOP, _CLOSERS, _SPACES, _AFTER_WIDE_STOP, _CLOSERS)
)
_NEXT_WORD = re.compile(r"\W*(\w*)")
_INITIALS = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]")


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_NEVER_LAST = _set_of(
    "mr mrs ms messrs dr prof rev hon gov capt col lt sgt mme mlle sra vs cf viz e.g i.e z.b bzw"
)
_SELDOM_LAST = _set_of("st mt jr sr gen sen rep inc ltd co corp bros dept ave etc al approx usw")
_BEFORE_NUMBERS = _set_of(
    "no nos nr art sec ch vol fig eq p pp ca jan feb mar apr jun jul aug sep sept oct nov dec"
)
_OPENERS = _set_of(
    "A An The This That These Those There It He She We They You I In On At If But And Our His Her "
    "Their Its My As For When What Then So Yet However Now"
)


def split_sentences(texts: pa.Array) -> pa.Array:
    """Cut texts into sentences, without copying them.

    A sentence ends at a full stop, a question mark, an exclamation mark or a blank line, but not
    at the point of an initial or a usual abbreviation.

    Args:
        texts: An Arrow array of strings. A missing one is taken as empty.

    Returns:
        The sentences of all the texts, in order. Each keeps the white space after it, so that
        together they spell the texts again. An empty text gives one empty sentence.

    Example:
        >>> import pyarrow as pa
        >>> from phsic_streaming.sentences import split_sentences
        >>> split_sentences(pa.array(["Dr. Lee left. Why?", "Tea."])).to_pylist()
        ['Dr. Lee left. ', 'Why?', 'Tea.']
    """
    data, offsets = text_bytes(texts)
    return as_texts(data, np.fromiter(_bounds(data, offsets.tolist()), np.int64))


def _bounds(data: memoryview, offsets: list[int]) -> Iterator[int]:
    yield offsets[0]
    for start, stop in itertools.pairwise(offsets):
        text = data[start:stop]
        for found in _POSSIBLE_END.finditer(text):
            if found.end() < len(text) and _is_end(text, found):
                yield start + found.end()
        yield stop


def _is_end(text: memoryview, found: re.Match[bytes]) -> bool:
    if found["spaces"] is None or bytes(found["spaces"]).count(b"\n") > 1:
        return True
    at, end = found.span()
    before = str(text[max(at - 15, 0) : at + 1], "utf-8", "ignore").split()[-1]
    after = _NEXT_WORD.findall(str(text[end : end + 12], "utf-8", "ignore"))[0]
    if found["closers"] or (before.endswith(("..", "…")) and before.strip(".…")):
        return not after[:1].islower()  # as in: "Why?" she asked
    if not before.endswith("."):
        return True
    word = before[:-1].rpartition("-")[2].lstrip("\"'([_*“‘«")
    lowered = word.lower()
    if lowered in _NEVER_LAST or (lowered in _BEFORE_NUMBERS and after[:1].isdigit()):
        return False
    is_initial = len(word) == 1 and (word == "v" or (word.isupper() and word != "I"))
    if is_initial or lowered in _SELDOM_LAST or ("." in word and _INITIALS.fullmatch(word)):
        return after in _OPENERS and bytes(text[end + 1 : end + 2]) != b"."
    return True


BLANK_LINE = re.compile(r"\n\s*\n")


def paragraphs_of(batches: Iterable[list[Any]], are_lines: bool = True) -> Iterator[list[str]]:
    """For each batch of texts, the paragraphs that it completes, and then any last one.

    Lines are joined up to each blank one. Any other text is cut at its own blank lines.
    """
    lines: list[str] = []
    for texts in itertools.chain(batches, [[""]]):
        complete = []
        for text in ((text or "").rstrip() for text in texts):
            if text and are_lines and "\n" not in text:
                lines.append(text)
            else:
                complete += ["\n".join(lines), *BLANK_LINE.split(text)]
                lines = []
        yield list(filter(None, complete))


def looks_wrapped(lines: list[str]) -> bool:
    """Whether most lines stop in mid-sentence, just where their next word would not have fitted."""
    lines = [line.rstrip() for line in lines]
    pairs = [(line, after) for line, after in itertools.pairwise(lines) if line and after]
    if len(pairs) < 8:
        return False
    width = sorted(len(line) for line, _ in pairs)[len(pairs) * 9 // 10]
    broken = [after for line, after in pairs if width - 15 <= len(line) and line[-1] not in ".!?"]
    running_on = sum(after.lstrip()[0].islower() for after in broken)
    # Lists and logs may have even lines too, but no sentence ends inside them.
    with_stops = sum(". " in line or ", " in line for line, _ in pairs)
    return 40 <= width <= 132 and 2 * running_on > len(pairs) and 10 * with_stops > len(pairs)
