"""Compressed streams, recognised by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from typing import Any

import pyarrow as pa

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
MAGIC_BYTES = 10
STREAM_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}


class BrokenStream(Exception):
    """The rest of a file cannot be read."""


class Unsupported(Exception):
    """The file is of a kind that the reader does not open."""


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def decompressed(stream: Any, compression: str | None) -> Any:
    """A stream with `read1` over the contents."""
    match compression:
        case None:
            return stream
        case "gzip":
            return gzip.GzipFile(fileobj=stream)
        case "bzip2":
            return bz2.BZ2File(stream)
        case "xz":
            return lzma.LZMAFile(stream)
        case "zip":
            return _only_member(stream)
        case _:
            return io.BufferedReader(Prefixed(b"", pa.CompressedInputStream(stream, compression)))


def _only_member(stream: Any) -> Any:
    if not stream.seekable():
        raise Unsupported("a zip archive cannot be read from a pipe. Give its path")
    try:
        archive = zipfile.ZipFile(stream)
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise Unsupported("this is a workbook or an office document. Save it as CSV")
        if len(names) != 1:
            raise Unsupported(f"the zip archive holds {len(names)} files. Unpack the one to read")
        return archive.open(names[0])
    except (RuntimeError, ValueError, OverflowError) as error:
        raise Unsupported(f"the zip archive cannot be opened ({error})") from None


class Prefixed(io.RawIOBase):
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
