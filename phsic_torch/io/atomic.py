"""Writes that either finish or leave the earlier file as it was."""

import contextlib
import gzip
import io
import os
import re
import secrets
import stat
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from phsic_torch.io.options import PathLike
from phsic_torch.io.sources import COMPRESSIONS, format_suffix

_DESCRIPTOR_PATH = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/fd/\d+")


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
    outputs: list[_Output] = []
    try:
        for path in paths:
            outputs.append(_Output(os.fspath(path), compress))
        yield [output.stream for output in outputs]
        for output in outputs:
            output.finish()
        for output in outputs:
            output.commit()
    finally:
        for output in outputs:
            output.discard()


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
    if not os.access(target.parent, os.W_OK) or (
        target.exists() and not os.access(target, os.W_OK)
    ):
        raise PermissionError(f"{name} cannot be written: permission denied")


class _Named(io.RawIOBase):
    """Puts the output's name into errors, and passes nothing on after it is closed."""

    def __init__(self, file: Any, name: str) -> None:
        self._file = file
        self._name = name
        self._written = 0
        self.abandoned = False

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return bool(self._file.isatty())

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        done = len(view) if self.abandoned else 0
        with _naming(self._name):
            while done < len(view):
                done += self._file.write(view[done:])
            if not self.abandoned:
                self._file.flush()
        self._written += done
        return done


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, name) from None


class _Output:
    def __init__(self, name: str, compress: bool) -> None:
        self._name = name
        self._target = Path(os.path.realpath(name))  # a symbolic link keeps pointing at the file
        self._temporary: Path | None = None
        self._file: Any = self._open()
        self._sink = _Named(self._file, "standard output" if name == "-" else name)
        self._layers = _layers(self._sink, Path(name) if compress else Path())
        self.stream: BinaryIO = self._layers[0]

    def _open(self) -> Any:
        if self._name == "-":
            sys.stdout.flush()
            return sys.stdout.buffer
        if is_stream(self._name):
            return Path(self._name).open("ab", buffering=0)
        _check_writable(self._name)
        hidden = f".{self._target.name[:40]}.{secrets.token_hex(4)}.tmp"
        with _naming(self._name):
            file = self._target.with_name(hidden).open("xb", buffering=0)
        self._temporary = self._target.with_name(hidden)
        with contextlib.suppress(OSError):  # no earlier file, or a disk without modes
            self._temporary.chmod(stat.S_IMODE(self._target.stat().st_mode))
        return file

    def finish(self) -> None:
        for layer in self._layers:
            layer.close()
        if self._temporary:
            with _naming(self._name):
                os.fsync(self._file.fileno())
                self._file.close()

    def commit(self) -> None:
        if self._temporary:
            with _naming(self._name):
                self._temporary.replace(self._target)
            self._temporary = None
            with contextlib.suppress(OSError):  # not every system can sync a folder
                folder = os.open(self._target.parent, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)

    def discard(self) -> None:
        self._sink.abandoned = True  # an archive's trailer would make it look complete
        for layer in [*self._layers, *([] if self._name == "-" else [self._file])]:
            with contextlib.suppress(OSError, ValueError):
                layer.close()
        if self._temporary:
            self._temporary.unlink(missing_ok=True)


def _layers(sink: Any, path: Path) -> list[Any]:
    """The streams over `sink`, outermost first. No date is stored, so that runs repeat."""
    buffered = io.BufferedWriter(sink, 2**16)
    kind = COMPRESSIONS.get(path.suffix.lower())
    if kind is None:
        return [buffered]
    if kind == "gzip":  # fsspec's choice of gzip library decides which levels there are
        return [gzip.GzipFile("", "wb", 6, buffered, mtime=0), buffered]
    if kind == "zip":
        archive = zipfile.ZipFile(buffered, "w", zipfile.ZIP_DEFLATED)
        return [archive.open(path.stem, "w", force_zip64=True), archive, buffered]

    from fsspec.compression import compr

    return [compr[kind](buffered, mode="wb"), buffered]
