"""A text file as runs of whole lines in UTF-8, and plain text, whose records are its lines."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.chunks import (
    PREVIEW_ROWS,
    START,
    Chunk,
    FileTable,
    Position,
    Preview,
    is_utf8,
    places_of,
    spans,
)
from phsic_torch.io.options import BadRows, ReadChoices
from phsic_torch.io.sources import BrokenStream, Source, without_first

HEAD_BYTES = 2**16
_LINE_FEED_SEARCH_BYTES = 2**23
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0|PK\x03\x04": "a workbook or an office document. Save it as text",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"%PDF-\d": "a PDF document. Save its text",
    rb"SQLite format 3\0": "a database. Export the table as CSV",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    rb"\x80[\x02-\x05]": "a pickle, which is never opened. Save the data as Parquet",
    rb'(?s).{8}\{"__metadata__"': (
        "a saved model, not data. Check the order of the arguments, or give a count to `resume=`"
    ),
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # starts like UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Given every encoding, chardet takes a few Western accents for Baltic or Central European ones.
_GUESSABLE = """utf-16-le utf-16-be cp1252 cp1251 koi8-r cp866 cp1253 cp1255 cp1256 cp874
    cp932 euc-jp gb18030 big5 cp949"""

# A lone surrogate is invalid in UTF-8, so undecodable bytes of any encoding spoil just their line.
SPOIL = "phsic-spoil-line"
codecs.register_error(SPOIL, lambda error: ("\udcff", getattr(error, "end", 0)))


class LineRun(NamedTuple):
    """Whole lines, each ending in a line feed."""

    data: bytes
    position: Position


class Lines:
    """The lines of a source. An ASCII start leaves the encoding open until it matters."""

    def __init__(self, source: Source, choices: ReadChoices, head: bytes) -> None:
        for magic, description in _FOREIGN.items():
            if re.match(magic, head):
                raise InputError(f"{source.name} is {description}")
        self.source = source
        self.choices = choices
        self.guesses: list[str] = []
        self.ends_with_return = False
        self.mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        self.encoding = _MARKS.get(self.mark, choices.encoding)
        if self.encoding in ("utf-16", "utf-32"):  # or each piece written back would get a mark
            self.encoding += "-le"
        first = head.partition(b"\n")[0]
        if self.encoding is None and b"\0" in first and (first.isascii() or not is_utf8(first)):
            self._guess_encoding(head)  # UTF-16 has such bytes

    def place(self, line: int) -> str:
        return f"{self.source.name}, line {line}"

    @property
    def undecodable(self) -> str:
        return f"the text is not valid {self.encoding} (`encoding=` names another encoding)"

    def head(self) -> LineRun:
        """The first lines, from the first that is not blank. Empty if there is none."""
        for data, position in self.blocks(BadRows(self.choices.skip_bad_rows)):
            if found := re.search(rb"\S", data):
                start = data.rfind(b"\n", 0, found.start()) + 1
                end = data.find(b"\n", found.start() + HEAD_BYTES) + 1 or len(data)
                return LineRun(data[start:end], position.after(data[:start]))
        return LineRun(b"", START)

    def blocks(self, bad: BadRows, start: Position = START) -> Iterator[LineRun]:
        position = start
        held = (
            io.BytesIO()
        )  # it grows in place and hands over its bytes, so a long line is held once
        try:
            for piece in self.pieces(start.offset):
                end = piece.rfind(b"\n") + 1
                size = held.tell() + (piece.find(b"\n") if end else len(piece))
                if size > self.choices.max_record_bytes:
                    raise InputError(f"{self.place(position.line)}: {self.choices.too_long}")
                if end:
                    held.write(memoryview(piece)[:end])
                    data, held = held.getvalue(), io.BytesIO()
                    yield LineRun(data, position)
                    position = position.after(data)
                held.write(piece[end:])
        except BrokenStream as error:
            bad.report(self.place(position.line), error)
            return
        if held.tell():
            held.write(b"\n")
            yield LineRun(held.getvalue(), position)

    def pieces(self, offset: int = 0) -> Iterator[bytes]:
        """The text in UTF-8 from `offset` on, cut anywhere."""
        if self.encoding in (None, "utf-8"):
            pieces = self._in_utf8(self.source.blocks(len(self.mark) + offset))
        else:
            pieces = without_first(offset, self._in_utf8(self.source.blocks(len(self.mark))))
        return self._with_line_feeds(pieces, at_start=offset == 0)

    def original(self, data: bytes) -> bytes:
        """Lines from `blocks` as they stood in the file."""
        if self.ends_with_return:
            data = data.replace(b"\n", b"\r")
        if self.encoding is None or self.encoding == "utf-8":
            return data
        return data.decode("utf-8", "replace").encode(self.encoding, "replace")

    def _in_utf8(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        before = b""  # chardet needs some text around a first accent
        for piece in pieces:
            if self.encoding is None and not piece.isascii():
                if piece[:-4].isascii() and not piece.endswith(b"\n"):
                    try:
                        piece += next(pieces, b"")  # the first odd character may be cut in two
                    except BrokenStream:
                        yield piece[:-4]
                        raise
                self._settle_encoding(before[-4096:] + piece)
            if self.encoding is None or self.encoding == "utf-8":
                yield (before := piece)
            else:  # takes all the other pieces
                texts = codecs.iterdecode(itertools.chain([piece], pieces), self.encoding, SPOIL)
                yield from (text.encode("utf-8", "surrogatepass") for text in texts)

    def _settle_encoding(self, piece: bytes) -> None:
        """Text that is mostly UTF-8 is UTF-8: chardet would let one bad byte garble every row."""
        text = piece.decode("utf-8", "surrogateescape")
        spoilt = len(text) - len(text.encode("utf-8", "ignore").decode())
        if 2 * spoilt <= len(text) - len(text.encode("ascii", "ignore")):
            self.encoding = "utf-8"
        else:
            self._guess_encoding(piece)

    def _guess_encoding(self, sample: bytes) -> None:
        import chardet

        old_mac = ["mac-roman"] if b"\r" in sample and b"\n" not in sample else []
        known = _GUESSABLE.split() + old_mac
        found = chardet.detect(sample, max_bytes=len(sample), include_encodings=known)["encoding"]
        if found is None:
            raise InputError(
                f"{self.source.name} is not UTF-8 text. If it is text, name its `encoding=`"
            )
        self.encoding = codecs.lookup(found).name
        self.guesses.append(f"not UTF-8, so read as {self.encoding} (`encoding=` overrides)")

    def _with_line_feeds(self, pieces: Iterator[bytes], at_start: bool) -> Iterator[bytes]:
        """A carriage return ends a line only in a file without a single line feed."""
        if at_start:
            searched = bytearray()
            for piece in pieces:
                searched += piece
                if b"\n" in piece or len(searched) > _LINE_FEED_SEARCH_BYTES:
                    break
            self.ends_with_return = b"\r" in searched and b"\n" not in searched
            pieces = itertools.chain([bytes(searched)], pieces)
        for piece in pieces:
            if self.ends_with_return and b"\n" in piece:
                raise InputError(
                    f"{self.source.name} changes from CR to LF line ends. Save it with one kind"
                )
            yield piece.replace(b"\r", b"\n") if self.ends_with_return else piece


def undecodable_lines(data: bytes) -> list[int]:
    """The indices of a block's lines that are not UTF-8."""
    if is_utf8(data):
        return []
    return [index for index, line in enumerate(data.split(b"\n")) if not is_utf8(line)]


class PlainText(FileTable):
    format = "text"

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.source = lines.source
        self.preview = Preview(None, ["text"])
        self.guesses = lines.guesses
        self.preamble = b""
        self._body = START
        if lines.choices.header:
            first = next(lines.blocks(BadRows(lines.choices.skip_bad_rows)), None)
            self.preamble = first.data[: first.data.index(b"\n") + 1] if first else b""
            self._body = START.after(self.preamble)

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for data, position in self.lines.blocks(bad, start or self._body):
            raw = np.frombuffer(data, np.uint8)
            feeds = places_of(data, ord("\n"))
            starts = np.concatenate([[0], feeds[:-1] + 1])
            ends = feeds - (raw[feeds - 1] == ord("\r"))
            skipped = np.zeros(len(feeds), dtype=bool)
            for index in undecodable_lines(data):
                bad.report(self.place(position.line + index), self.lines.undecodable)
                skipped[index] = True
            numbers = np.arange(len(feeds)) + position.line
            kept = [spans(data, starts, feeds + 1)] if records else []
            yield Chunk([spans(data, starts, ends)], numbers, kept, position, skipped)


class MarkedDialogues(PlainText):
    """A conversation a line, with `__eou__` after each turn."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        first = lines.head().data.decode("utf-8", "replace").split("\n")[:PREVIEW_ROWS]
        self.preview = Preview.flat(["dialogue"], ["text"], [[line] for line in first])

    def composed(self, record: Any) -> str:
        return f"{record['dialogue']}\n"


class Blank(PlainText):
    """A file that should hold a table and holds only white space, if anything."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        self.preview = None

    def chunks(
        self, fields: list[int], bad: BadRows, start: Position | None, records: bool
    ) -> Iterator[Chunk]:
        for _ in self.lines.blocks(bad):  # a cut-off archive looks blank too
            pass
        yield from ()
