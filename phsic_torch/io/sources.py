"""Files and pipes as blocks of decompressed bytes."""

import contextlib
import glob
import io
import os
import queue
import re
import stat
import sys
import tempfile
import threading
import time
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from phsic_torch.errors import InputError
from phsic_torch.io.options import Paths

BLOCK_BYTES = 2**17  # larger blocks are no faster, and fragment the heap so that memory creeps

# By suffix, under fsspec's names. An output is compressed by its suffix, an input by its start.
COMPRESSIONS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".lz4": "lz4",
    ".zip": "zip",
}
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}
_MAGIC_BYTES = 10
_LITTER = re.compile(r"~\$.*|_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini")


class BrokenStream(Exception):
    """The rest of a file cannot be read."""


def open_sources(paths: Paths) -> list["Source"]:
    return [_open_source(name) for name in expand_globs(paths)]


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
    if pattern not in ("-", "") and Path(pattern).is_dir():
        return _files_in(pattern)
    if pattern == "-" or os.path.lexists(pattern):
        return [pattern]
    found = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    files = [name for name in found if not Path(name).is_dir()]
    if not files:
        missing = "no file matches" if re.search(r"[*?[]", pattern) else "no such file"
        raise InputError(f"{pattern}: {missing}")
    return sorted(files)


def _files_in(folder: str) -> list[str]:
    """At any depth, less those that are hidden or that Office and Spark leave beside data."""
    found = glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)  # noqa: PTH118, PTH207
    files = [n for n in found if Path(n).is_file() and not _LITTER.fullmatch(Path(n).name)]
    if not files:
        raise InputError(f"{folder} is a folder without files")
    return sorted(files)


def _open_source(path: str) -> "Source":
    if path == "-":
        return Pipe(path)
    try:
        mode = Path(path).stat().st_mode
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return Source(path) if stat.S_ISREG(mode) else Pipe(path)


def format_suffix(path: str) -> str:
    """The suffix under that of any compression: `.tsv` for `A.TSV.gz`."""
    name = Path(path.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


class Source:
    """A regular file."""

    stalled = False  # whether the last block was handed over because no more had arrived

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == "-" else path
        self.suffix = format_suffix(path)
        self._location = str(Path(path).absolute())  # a cluster worker has another folder
        self._copy: str | None = None

    def blocks(self, offset: int = 0) -> Iterator[bytes]:
        """The contents from `offset` on. What precedes a BrokenStream is still delivered."""
        with self._open() as file:
            kind = _compression_of(file.read(_MAGIC_BYTES))
            file.seek(0 if kind else offset)
            yield from without_first(offset if kind else 0, _gathered(self._pieces(file, kind)))

    def head(self) -> bytes:
        with contextlib.suppress(BrokenStream):  # reading proper reports it, with the line
            return next(self.blocks(), b"")
        return b""

    def plain_file(self) -> str:
        """The path of the contents as an uncompressed file, for formats that seek."""
        with self._open() as file:
            if not _compression_of(file.read(_MAGIC_BYTES)):
                return self._location
        if self._copy is None:
            copy = self._temporary_file()
            with Path(copy).open("wb") as file, self._whole():
                file.writelines(self.blocks())
            self._copy = copy
        return self._copy

    def forget_as_read(self) -> None:
        """Promise that the next pass is the last, so that a pipe need not be kept."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None}

    def _open(self) -> Any:
        try:
            return Path(self._location).open("rb")
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from None

    def _pieces(self, file: Any, kind: str | None) -> Iterator[bytes]:
        try:
            if kind == "zip":
                file = _only_member(file, self.name)
            elif kind:
                from fsspec.compression import compr

                file = compr[kind](file, mode="rb")
            while piece := file.read1(BLOCK_BYTES):
                yield piece
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            if kind is None:
                raise InputError(f"{self.name}: {error}") from None
            raise BrokenStream(f"the {kind} data is cut off or damaged ({error})") from None

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        try:
            yield
        except BrokenStream as error:
            raise InputError(f"{self.name}: {error}") from None

    def _temporary_file(self) -> str:
        descriptor, path = tempfile.mkstemp(prefix="phsic-")
        os.close(descriptor)
        weakref.finalize(self, _remove_own, path, os.getpid())
        return path


class Pipe(Source):
    """Standard input or a FIFO. What is read goes to a temporary file, for later passes."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.patience = 0.25  # seconds to wait for more of a block
        self._spool = self._temporary_file()
        self._early = b""  # taken to learn that the pipe had not stalled
        self._keep = True
        self._incomplete = False
        self._end: Exception | None = None
        self._arrivals: queue.Queue[bytes | Exception] | None = None

    def blocks(self, offset: int = 0) -> Iterator[bytes]:
        if self._incomplete:
            raise InputError(f"{self.name} was streamed and cannot be read again")
        return without_first(offset, self._spooled_then_new())

    def plain_file(self) -> str:
        self._keep = True
        with self._whole():
            for _ in self.blocks():
                pass
        return self._spool

    def forget_as_read(self) -> None:
        self._keep = False

    def __getstate__(self) -> dict[str, Any]:
        self.plain_file()
        return {**vars(self), "_arrivals": None}

    def _spooled_then_new(self) -> Iterator[bytes]:
        with Path(self._spool).open("rb", buffering=0) as spool:
            while True:
                block = spool.read(BLOCK_BYTES)
                if not block and (block := self._receive()):
                    self._store(block)
                    spool.seek(0, os.SEEK_END)
                if not block:
                    break
                yield block
        if self._end is not None and not isinstance(self._end, StopIteration):
            raise self._end

    def _store(self, block: bytes) -> None:
        if self._keep:
            with Path(self._spool).open("ab") as spool:
                spool.write(block)
        else:
            self._incomplete = True

    def _receive(self) -> bytes:
        """A full block, or what has arrived after a short wait. Empty at the end."""
        if self._arrivals is None and self._end is None:
            self._arrivals = queue.Queue(maxsize=32)
            threading.Thread(target=self._pump, args=(self._arrivals,), daemon=True).start()
        block, self._early = bytearray(self._early), b""
        deadline = time.monotonic() + self.patience if block else 0.0
        self.stalled = False
        while self._arrivals is not None and self._end is None and not self._early:
            try:
                wait = max(deadline - time.monotonic(), 0) if block else None
                arrival = self._arrivals.get(timeout=wait)
            except queue.Empty:
                self.stalled = True
                break
            deadline = deadline or time.monotonic() + self.patience
            if isinstance(arrival, Exception):
                self._end = arrival
            elif len(block) < BLOCK_BYTES:
                block += arrival
            else:
                self._early = arrival
        return bytes(block)

    def _pump(self, arrivals: queue.Queue[bytes | Exception]) -> None:
        try:
            with self._open() as file:
                head = b""
                # A line shorter than any magic number must not wait for the next one.
                while len(head) < _MAGIC_BYTES and not head.endswith(b"\n"):
                    if not (more := file.read(_MAGIC_BYTES - len(head))):
                        break
                    head += more
                stream = io.BufferedReader(_Prefixed(head, file))
                for piece in self._pieces(stream, _compression_of(head)):
                    arrivals.put(piece)
            arrivals.put(StopIteration())
        except Exception as error:  # raised again in the reading thread
            arrivals.put(error)

    def _open(self) -> Any:
        if self.path != "-":
            return Path(self._location).open("rb", buffering=0)
        if sys.stdin is None:
            raise InputError("standard input is closed")
        # Python aborts at exit if a thread is still waiting inside the buffered stream.
        return contextlib.nullcontext(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))


def _remove_own(path: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)


def _gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    size = 0
    try:
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            if size >= BLOCK_BYTES:
                yield b"".join(held)
                held, size = [], 0
    except BrokenStream:
        if held:
            yield b"".join(held)
        raise
    if held:
        yield b"".join(held)


def without_first(count: int, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The blocks less their first `count` bytes."""
    for block in blocks:
        if count < len(block):
            yield block[count:]
        count = max(count - len(block), 0)


def _compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def _only_member(stream: Any, name: str) -> Any:
    if not stream.seekable():
        raise InputError(
            f"{name}: a zip archive or a workbook cannot be read from a pipe. Give its path"
        )
    archive = zipfile.ZipFile(stream)
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
    if "[Content_Types].xml" in names or "mimetype" in names:
        stream.seek(0)
        return stream  # an office document, which is read whole
    if len(names) != 1:
        raise InputError(
            f"{name}: the zip archive holds {len(names)} files. Unpack the one to read"
        )
    return archive.open(names[0])


class _Prefixed(io.RawIOBase):
    """Bytes already taken from a stream, and then the rest of it."""

    def __init__(self, prefix: bytes, stream: Any) -> None:
        self._prefix = prefix
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._prefix[: len(buffer)] or self._stream.read(min(len(buffer), 2**16))
        self._prefix = self._prefix[len(data) :]
        buffer[: len(data)] = data
        return len(data)
