"""Files and pipes as bytes, and those as lines of UTF-8."""

import codecs
import collections
import contextlib
import glob
import io
import os
import re
import select
import sys
import tempfile
import time
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io.options import BadRows, Paths, ReadChoices

Position = tuple[int, int]  # where reading can start: an offset, and the number of the line there

BLOCK_BYTES = 2**20

# An output is compressed by its suffix, and an input by its start. The names are fsspec's.
COMPRESSIONS = {
    ".gz": ("gzip", rb"\x1f\x8b"),
    ".bz2": ("bz2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    ".xz": ("xz", rb"\xfd7zXZ\x00"),
    ".zst": ("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    ".lz4": ("lz4", rb"\x04\x22\x4d\x18"),
    ".zip": ("zip", rb"PK\x03\x04"),
}
_NOT_TEXT = {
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
_LITTER = re.compile(r"~\$.*|_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini")
# Those that have a byte-order mark. UTF-32's starts like UTF-16's, so it comes first.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
# Given every encoding, chardet takes a few Western accents for Baltic or Central European ones.
_GUESSABLE = """utf-16-le utf-16-be cp1252 cp1251 koi8-r cp866 cp1253 cp1255 cp1256 cp874
    cp932 euc-jp gb18030 big5 cp949"""

# A lone surrogate is invalid in UTF-8, so undecodable bytes of any encoding spoil just their line.
codecs.register_error("phsic-spoil-line", lambda error: ("\udcff", getattr(error, "end", 0)))


class BrokenStream(InputError):
    """The rest of a file cannot be read."""


def open_sources(paths: Paths) -> list["Source"]:
    return [Source(p) if p != "-" and Path(p).is_file() else Pipe(p) for p in expand_globs(paths)]


def expand_globs(paths: Paths) -> list[str]:
    """The files named. Those of a glob or a folder come in the order of their names."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    names = [name for path in given for name in _expanded(os.fspath(path))]
    if not names:
        raise ValueError("no input file was given")
    if names.count("-") > 1:
        raise ValueError("standard input (-) can stand for one file only")
    return names


def _expanded(pattern: str) -> list[str]:
    """A folder means its files at any depth, less the hidden ones and what programs leave there."""
    is_folder = pattern not in ("-", "") and Path(pattern).is_dir()
    if not is_folder and (pattern == "-" or os.path.lexists(pattern)):
        return [pattern]
    wanted = os.path.join(glob.escape(pattern), "**") if is_folder else os.path.expanduser(pattern)  # noqa: PTH111, PTH118
    files = [name for name in glob.glob(wanted, recursive=True) if not Path(name).is_dir()]  # noqa: PTH207
    if is_folder:
        files = [n for n in files if Path(n).is_file() and not _LITTER.fullmatch(Path(n).name)]
    if not files:
        missing = "no file matches" if re.search(r"[*?[]", pattern) else "no such file"
        raise InputError(f"{pattern}: {'the folder holds no files' if is_folder else missing}")
    return sorted(files)


def codec(kind: str, file: Any, mode: str) -> Any:
    from fsspec.compression import compr

    return compr[kind](file, mode=mode)


def format_suffix(path: str) -> str:
    """The suffix under that of any compression: `.tsv` for `A.TSV.gz`."""
    name = Path(path.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


class Source:
    """A regular file."""

    stalled = False  # whether the last piece was handed over because no more had arrived
    patience = 0.25  # seconds to wait for more of a piece
    is_last_pass = False  # a promise, so that a pipe need not be kept

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == "-" else path
        self.suffix = format_suffix(path)
        self._location = str(Path(path).absolute())  # a cluster worker has another folder
        self._copy: Any = None  # a temporary one, which another process makes afresh
        self.guesses: list[str] = []  # about how to read it

    def pieces(self, offset: int = 0) -> Iterator[bytes]:
        """The decompressed contents from `offset` on. What precedes a BrokenStream still comes."""
        with self._open() as raw:
            kind, held, deadline = _compression_of(raw), bytearray(), 0.0
            try:
                file = self._decompressed(raw, kind)
                if offset:
                    file.seek(offset)
                while piece := file.read1(BLOCK_BYTES):
                    deadline = deadline if held else time.monotonic() + self.patience
                    held += piece
                    if self._stalls(raw, deadline) or len(held) >= BLOCK_BYTES:
                        yield bytes(held)
                        held.clear()
            except (InputError, MemoryError):
                raise
            except Exception as error:  # each codec has errors of its own
                yield bytes(held)
                problem = f"the {kind or 'stored'} data is cut off or damaged ({error})"
                raise BrokenStream(problem) from None
            yield bytes(held)

    def plain_file(self) -> str:
        """The path of the contents as an uncompressed file, for formats that seek."""
        with self._open() as raw:
            if not _compression_of(raw):
                return self._location
        self._copy = self._copy or Pipe(self._location)
        return str(self._copy.plain_file())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None}

    def _open(self) -> Any:
        if self.path == "-":
            if sys.stdin is None:
                raise InputError("standard input is closed")
            given: Any = sys.stdin.buffer
            given = given if hasattr(given, "peek") else io.BufferedReader(given)
            return contextlib.nullcontext(given)
        try:
            return Path(self._location).open("rb")
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from None

    def _stalls(self, raw: Any, deadline: float) -> bool:
        """Whether a pipe has nothing more by the deadline."""
        if not raw.seekable():
            self.stalled = True
            with contextlib.suppress(OSError):  # Windows cannot wait for a pipe
                wait = max(deadline - time.monotonic(), 0)
                self.stalled = not select.select([raw], [], [], wait)[0]
        return self.stalled

    def _decompressed(self, raw: Any, kind: str | None) -> Any:
        if kind != "zip":
            return codec(kind, raw, "rb") if kind else raw
        if not raw.seekable():
            raise InputError(f"{self.name}: a zip archive or a workbook needs a path, not a pipe")
        archive = zipfile.ZipFile(raw)
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if "[Content_Types].xml" in names or "mimetype" in names:
            raw.seek(0)
            return raw  # an office document, which is read whole
        if len(names) != 1:
            raise InputError(f"{self.name}: the zip archive holds {len(names)} files. Unpack it")
        return archive.open(names[0])


class Pipe(Source):
    """Bytes that go by once. What is read goes to a temporary file, for later passes."""

    def __init__(self, path: str, arrivals: Iterator[bytes] | None = None) -> None:
        super().__init__(path)
        self._arrivals = super().pieces() if arrivals is None else arrivals
        self._spool = temporary_file(self)
        self._failure: BaseException | None = None
        self._is_incomplete = False

    def pieces(self, offset: int = 0) -> Iterator[bytes]:
        if self._is_incomplete:
            raise InputError(f"{self.name} was streamed and cannot be read again")
        with Path(self._spool).open("rb", buffering=0) as spool:
            spool.seek(offset)
            while True:
                if not (piece := spool.read(2 * BLOCK_BYTES)):
                    if not (piece := self._receive()):
                        return
                    spool.seek(0, os.SEEK_END)
                yield piece

    def plain_file(self) -> str:
        self.is_last_pass = False
        try:
            collections.deque(self.pieces(), maxlen=0)
        except BrokenStream as error:
            raise InputError(f"{self.name}: {error}") from None
        return self._spool

    def __getstate__(self) -> dict[str, Any]:
        self.plain_file()
        return {**vars(self), "_arrivals": iter(())}

    def _receive(self) -> bytes:
        if self._failure:  # or a later pass would take it for the end
            raise self._failure
        try:
            piece = next(filter(None, self._arrivals), b"")
            if self.is_last_pass:
                self._is_incomplete |= bool(piece)
            else:
                with Path(self._spool).open("ab") as spool:
                    spool.write(piece)
        except BaseException as error:
            self._failure = error
            raise
        return piece


def _compression_of(raw: Any) -> str | None:
    return next((k for k, magic in COMPRESSIONS.values() if re.match(magic, raw.peek(10))), None)


def temporary_file(owner: object) -> str:
    """The path of a new, private file, which is removed with `owner`."""
    descriptor, path = tempfile.mkstemp(prefix="phsic-")
    os.close(descriptor)
    weakref.finalize(owner, _remove_own, path, os.getpid())
    return path


def _remove_own(path: str, process: int) -> None:
    if os.getpid() == process:  # and not a fork of it
        Path(path).unlink(missing_ok=True)


def first_piece(pieces: Iterator[bytes]) -> bytes:
    with contextlib.suppress(BrokenStream):  # reading proper reports it, with the line
        return next(filter(None, pieces), b"")
    return b""


class Text:
    """A source in UTF-8, with line feeds. An ASCII start leaves the encoding open."""

    def __init__(self, source: Source, choices: ReadChoices) -> None:
        self.source, self.choices = source, choices
        start = first_piece(source.pieces())
        for magic, description in _NOT_TEXT.items():
            if re.match(magic, start):
                raise InputError(f"{source.name} is {description}")
        marked = next((name for name in _MARKED if start.startswith("\ufeff".encode(name))), None)
        self.mark = "\ufeff".encode(marked) if marked else b""
        self.encoding = marked or choices.encoding
        if self.encoding in ("utf-16", "utf-32"):  # or each piece written back would get a mark
            self.encoding += "-le"
        if self.encoding is None and (re.match(rb"\0|.\0.\0", start) or _is_legacy(start)):
            self._detect(start)
        self.ends_with_return = False
        head = first_piece(self.pieces())
        self.ends_with_return = b"\r" in head[:-1] and b"\n" not in head
        self.head = head.replace(b"\r", b"\n") if self.ends_with_return else head

    @property
    def undecodable(self) -> str:
        return f"the text is not valid {self.encoding} (`encoding=` names another encoding)"

    def pieces(self, offset: int = 0) -> Iterator[bytes]:
        """The text from `offset` on, cut anywhere."""
        skipped = 0 if self.encoding in (None, "utf-8") else offset  # since it cannot be sought
        decoder, before = None, b""
        for piece in self.source.pieces(len(self.mark) + offset - skipped):
            if self.encoding is None and _is_legacy(piece):
                self._detect(before[-4096:] + piece)  # a first accent needs some text around it
            elif self.encoding is None and not piece.isascii():
                self.encoding = "utf-8"
            before = piece
            if self.encoding and self.encoding != "utf-8":
                decoder = decoder or codecs.getincrementaldecoder(self.encoding)("phsic-spoil-line")
                piece = decoder.decode(piece).encode("utf-8", "surrogatepass")
            piece, skipped = piece[skipped:], max(skipped - len(piece), 0)
            if self.ends_with_return and b"\n" in piece:
                raise InputError(f"{self.source.name} mixes CR and LF line ends. Save it with one")
            yield piece.replace(b"\r", b"\n") if self.ends_with_return else piece
        if decoder:
            yield decoder.decode(b"", final=True).encode("utf-8", "surrogatepass")

    def original(self, data: bytes) -> bytes:
        """Lines from `pieces` as they stood in the file."""
        data = data.replace(b"\n", b"\r") if self.ends_with_return else data
        if self.encoding is None or self.encoding == "utf-8":
            return data
        return data.decode("utf-8", "replace").encode(self.encoding, "replace")

    def _detect(self, sample: bytes) -> None:
        import chardet

        known = _GUESSABLE.split() + ["mac-roman"] * (b"\r" in sample and b"\n" not in sample)
        found = chardet.detect(sample, max_bytes=len(sample), include_encodings=known)["encoding"]
        if found is None:
            name = self.source.name
            raise InputError(f"{name} is not UTF-8 text. If it is text, name its `encoding=`")
        self.encoding = codecs.lookup(found).name
        self.source.guesses.append(f"not UTF-8, so read as {self.encoding} (`encoding=` overrides)")


def _is_legacy(data: bytes) -> bool:
    """Text that is mostly UTF-8 is UTF-8: chardet would let one bad byte garble every row."""
    text = "" if data.isascii() else codecs.utf_8_decode(data, "replace", False)[0]
    spoilt = text.count("\ufffd") - data.count("\ufffd".encode())
    return 2 * spoilt > len(text) - len(text.encode("ascii", "ignore"))


class LineReader:
    """One pass over a text, in blocks of whole lines that each end in a line feed."""

    def __init__(self, text: Text, bad: BadRows, start: Position = (0, 1)) -> None:
        self.offset, self.line = start
        self._text, self._bad = text, bad
        self._pieces = text.pieces(self.offset)
        self._rest = b""

    def __iter__(self) -> Iterator[tuple[Position, bytes]]:
        while (found := ((self.offset, self.line), self.read()))[1]:
            yield found

    def read(self) -> bytes:
        """The next block. Empty at the end."""
        held, piece, choices = io.BytesIO(), self._rest, self._text.choices
        self._rest, place = b"", f"{self._text.source.name}, line {self.line}"
        while True:
            end = piece.rfind(b"\n") + 1
            if held.tell() + (piece.find(b"\n") if end else len(piece)) > choices.max_record_bytes:
                raise InputError(f"{place}: {choices.too_long}")
            held.write(piece[: end or None])
            if end:
                self._rest = piece[end:]
                return self._passed(held.getvalue(), 1)
            try:
                piece = next(filter(None, self._pieces), b"\n" * bool(held.tell()))
            except BrokenStream as error:
                self._bad.report(place, error)
                return b""
            if not piece:
                return b""

    def unread(self, lines: bytes) -> None:
        self._rest = self._passed(lines, -1) + self._rest

    def _passed(self, data: bytes, sign: int) -> bytes:
        self.offset += sign * len(data)
        self.line += sign * int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        return data
