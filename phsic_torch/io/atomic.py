"""Writes that either finish or leave the earlier file as it was."""

import contextlib
import gzip
import io
import os
import re
import secrets
import shutil
import stat
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from phsic_torch.io.options import PathLike
from phsic_torch.io.sources import COMPRESSIONS, codec, format_suffix

_DESCRIPTOR_PATH = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/fd/\d+")
_renames: ContextVar[contextlib.ExitStack | None] = ContextVar("renames", default=None)


@contextlib.contextmanager
def atomic_write(path: PathLike, *, compress: bool = True) -> Iterator[BinaryIO]:
    """A binary stream that replaces `path` once the block ends without an error.

    `-` is standard output. Pipes and devices are written directly. A suffix such as `.gz`
    compresses, unless `compress` is false.
    """
    with atomic_writes([path], compress=compress) as (stream,):
        yield stream


@contextlib.contextmanager
def atomic_writes(paths: Sequence[PathLike], *, compress: bool = True) -> Iterator[list[BinaryIO]]:
    """As `atomic_write`, but no file is replaced until all of them are on the disk."""
    with contextlib.ExitStack() as files, contextlib.ExitStack() as streams:
        names = [os.fspath(path) for path in paths]
        opened = ((files.enter_context(_stand_in(name)), name) for name in names)
        yield [streams.enter_context(_stream(f, Path(n if compress else ""))) for f, n in opened]
        streams.close()  # every file is complete before any is renamed
        if (put_off := _renames.get()) is not None:
            put_off.push(files.pop_all())


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """No atomic write within the block replaces its file until the block ends without an error."""
    with contextlib.ExitStack() as renames:
        renames.callback(_renames.reset, _renames.set(renames))
        yield


def is_stream(path: PathLike) -> bool:
    """Whether the path is a pipe or a device, whose bytes cannot be taken back."""
    name = os.fspath(path)
    if name == "-" or _DESCRIPTOR_PATH.fullmatch(name):
        return True
    return Path(name).exists() and not (Path(name).is_file() or Path(name).is_dir())


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Refuse outputs that are inputs, that coincide, or that cannot be written. None is skipped."""
    read = {_identity(os.fspath(path), sys.stdin) for path in inputs if path is not None}
    written = set()
    for name in (os.fspath(path) for path in outputs if path is not None):
        identity = _identity(name, sys.stdout)
        if identity is not None and identity in read:
            shown = "standard output" if name == "-" else name
            raise ValueError(f"{shown} is both an input and an output. Write to another file")
        if name == "-":
            identity = identity or name
        if identity is not None and identity in written:
            raise ValueError(f"{name} is named for two outputs. Give each its own file")
        written.add(identity)
        if not is_stream(name):
            _check_writable(name)


def _identity(name: str, standard: Any) -> object:
    """The same for every name of one regular file. None for pipes and devices."""
    try:
        status = os.fstat(standard.fileno()) if name == "-" else Path(name).stat()
    except (OSError, ValueError, AttributeError):
        return None if name == "-" else os.path.realpath(name)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _check_writable(name: str) -> None:
    if format_suffix(name) in (".xlsx", ".xlsm", ".xlsb", ".ods"):
        raise ValueError(f"{name}: workbooks are not written. Name a .csv file, which Excel opens")
    target = Path(os.path.realpath(name))
    if target.is_dir() or name.endswith(os.sep):
        raise IsADirectoryError(f"{name} is a folder. Name a file to write")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{name} cannot be written: its folder does not exist")
    if not all(os.access(path, os.W_OK) for path in (target.parent, target) if path.exists()):
        raise PermissionError(f"{name} cannot be written: permission denied")


class _Output(io.FileIO):
    """A file whose errors say which output it is."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None


@contextlib.contextmanager
def _stand_in(name: str) -> Iterator[_Output | None]:
    """A hidden file that takes the place of `name` in the end. None is standard output."""
    if is_stream(name):
        yield None if name == "-" else _Output(name, "ab")
        return
    _check_writable(name)
    target = Path(os.path.realpath(name))  # a symbolic link keeps pointing at the file
    hidden = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    file = _Output(hidden, "xb")
    try:
        file.name = name
        with contextlib.suppress(OSError):  # no earlier file, or a disk without modes
            shutil.copymode(target, hidden)
        yield file
        hidden.replace(target)
    finally:
        hidden.unlink(missing_ok=True)


@contextlib.contextmanager
def _stream(file: _Output | None, path: Path) -> Iterator[BinaryIO]:
    """Writes to `file`, compressed as the suffix of `path` says, and syncs and closes it."""
    if file is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    *compressors, buffered = layers = _layers(io.BufferedWriter(file, 2**16), path)
    try:
        yield layers[0]
        for compressor in compressors:
            compressor.close()
        buffered.flush()
        if not is_stream(file.name):
            os.fsync(file.fileno())
    finally:
        file.close()  # first, since an archive's trailer would make a failure look complete
        for layer in layers:
            with contextlib.suppress(OSError, ValueError):
                layer.close()


def _layers(file: Any, path: Path) -> list[Any]:
    """The streams down to `file`, outermost first. No date is stored, so that runs repeat."""
    kind, _ = COMPRESSIONS.get(path.suffix.lower(), (None, None))
    if kind == "gzip":  # fsspec's choice of gzip library decides which levels there are
        return [gzip.GzipFile("", "wb", 6, file, mtime=0), file]
    if kind == "zip":
        archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED)
        return [archive.open(path.stem, "w", force_zip64=True), archive, file]
    return [codec(kind, file, "wb"), file] if kind else [file]
