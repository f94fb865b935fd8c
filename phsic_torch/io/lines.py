"""A text file as blocks of whole lines in UTF-8, whatever its encoding and line ends."""

import codecs
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io import encodings
from phsic_torch.io.compression import BrokenStream
from phsic_torch.io.reports import BadRows
from phsic_torch.io.settings import Settings
from phsic_torch.io.sources import Source, without_first

HEAD_BYTES = 2**16
_LINE_FEED_SEARCH_BYTES = 2**23


class Position(NamedTuple):
    """The start of a line: its offset in the UTF-8 text, and its number."""

    offset: int = 0
    line: int = 1

    def after(self, data: bytes) -> "Position":
        feeds = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))  # beats bytes.count
        return Position(self.offset + len(data), self.line + int(feeds))


START = Position()


class Block(NamedTuple):
    """Whole lines, each ending in a line feed."""

    data: bytes
    position: Position


class Lines:
    """The lines of a source. An ASCII start leaves the encoding open until it matters."""

    def __init__(self, source: Source, settings: Settings, head: bytes) -> None:
        self.source = source
        self.settings = settings
        self.guesses: list[str] = []
        self.ends_with_return = False
        self.mark, marked = encodings.byte_order_mark(head)
        self.encoding = marked or settings.encoding
        if self.encoding in ("utf-16", "utf-32"):
            self.encoding = encodings.unmarked_utf16(head) or f"{self.encoding}-le"
        if self.encoding is None and (wide := encodings.unmarked_utf16(head)):
            self._guessed(wide)

    def place(self, line: int) -> str:
        return f"{self.source.name}, line {line}"

    @property
    def undecodable(self) -> str:
        return f"the text is not valid {self.encoding} (--encoding names another encoding)"

    def head(self) -> Block:
        """The first lines, from the first that is not blank. Empty if there is none."""
        for data, position in self.blocks(BadRows(self.settings.skip_bad_rows)):
            if found := re.search(rb"\S", data):
                start = data.rfind(b"\n", 0, found.start()) + 1
                end = data.find(b"\n", found.start() + HEAD_BYTES) + 1 or len(data)
                return Block(data[start:end], position.after(data[:start]))
        return Block(b"", START)

    def blocks(self, bad: BadRows, start: Position = START) -> Iterator[Block]:
        position = start
        held: list[bytes] = []
        size = 0
        try:
            for piece in self.pieces(start.offset):
                end = piece.rfind(b"\n") + 1
                size += piece.find(b"\n") if end else len(piece)
                if size > self.settings.max_record_bytes:
                    raise InputError(f"{self.place(position.line)}: {self.settings.too_long}")
                if end:
                    data = b"".join([*held, memoryview(piece)[:end]])
                    yield Block(data, position)
                    position = position.after(data)
                    held, size = [], len(piece) - end
                held.append(piece[end:])
        except BrokenStream as error:
            bad.report(self.place(position.line), error)
            return
        if size:
            yield Block(b"".join([*held, b"\n"]), position)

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
        decoder = None
        for piece in pieces:
            if self.encoding is None and not piece.isascii():
                if piece[:-4].isascii() and not piece.endswith(b"\n"):
                    try:
                        piece += next(pieces, b"")  # the first odd character may be cut in two
                    except BrokenStream:
                        yield piece[:-4]
                        raise
                self._guessed(encodings.guess_encoding(piece))
            if self.encoding is None or self.encoding == "utf-8":
                yield piece
                continue
            decoder = decoder or codecs.getincrementaldecoder(self.encoding)(encodings.SPOIL)
            yield decoder.decode(piece).encode("utf-8", "surrogatepass")
        if decoder:
            yield decoder.decode(b"", True).encode("utf-8", "surrogatepass")

    def _guessed(self, encoding: str | None) -> None:
        if encoding is None:
            raise InputError(
                f"{self.source.name} is not UTF-8 text. If it is text, name its --encoding"
            )
        self.encoding = encoding
        if encoding != "utf-8":
            self.guesses.append(f"not UTF-8, so read as {encoding} (--encoding overrides)")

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


def is_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def undecodable_lines(data: bytes) -> list[int]:
    """The indices of a block's lines that are not UTF-8."""
    if is_utf8(data):
        return []
    return [index for index, line in enumerate(data.split(b"\n")) if not is_utf8(line)]
