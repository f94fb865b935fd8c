"""What the commands print: tables, one-line errors and notices, and the exit status."""

import contextlib
import functools
import io
import itertools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import typer

from phsic_torch.results import cell_text, on_one_line, plain_text, visible

_ROWS_ON_A_TERMINAL = 100


def say(line: str) -> None:
    """One line on standard error, above any progress bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(visible(line), file=sys.stderr)
    else:
        print(visible(line), file=sys.stderr, flush=True)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], output: str | None = None
) -> None:
    """A table for people on a terminal, TSV under a header in a pipe, or the file `output`."""
    if output not in (None, "-"):
        from phsic_torch.io import write_table

        write_table(str(output), columns, rows)
    elif sys.stdout.isatty():
        _print_aligned(columns, rows)
    else:
        for row in itertools.chain([columns], rows):
            cells = map(on_one_line, map(plain_text, row))
            sys.stdout.write("\t".join(cells) + "\n")
        sys.stdout.flush()


def is_on_terminal(output: str | None = None) -> bool:
    return output in (None, "-") and sys.stdout.isatty()


def screenful(rows: Iterable[Any], output: str | None = None) -> Iterator[Any]:
    """All the rows, except on a terminal."""
    for number, row in enumerate(rows):
        if number == _ROWS_ON_A_TERMINAL and is_on_terminal(output):
            say(f"showing the first {number} rows: redirect the output to a file for them all")
            return
        yield row


def _shown(value: object) -> str:
    is_count = isinstance(value, float) and value.is_integer()
    return plain_text(value) if is_count else cell_text(value)


def _print_aligned(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    listed = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, column in enumerate(columns):
        numeric = all(isinstance(row[index], int | float) for row in listed)
        # A concordance's left context stands against its word.
        justify: Any = "right" if numeric or column == "left" else "left"
        table.add_column(Text(visible(column)), justify=justify, overflow="fold")
    for row in listed:
        table.add_row(*(Text(_shown(value)) for value in row))  # a Text is never read as markup
    Console(highlight=False).print(table)


FAILED = 1
INTERRUPTED = 130  # as shells report SIGINT
PIPE_CLOSED = 141  # and SIGPIPE
_ARGUMENT = re.compile(r"`(\w+)=([^`]*)`")
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError)


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """The command, ending in one line and a status where it would end in a traceback."""

    @functools.wraps(command)
    def reporting(**values: Any) -> None:
        try:
            with _one_line_notices(values):
                command(**values)
            sys.stdout.flush()
        except BrokenPipeError:
            _drop_output()
            raise typer.Exit(PIPE_CLOSED) from None
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except Exception as error:
            expected = isinstance(error, _USER_ERRORS) or _is_out_of_memory(error)
            if not expected or os.environ.get("PHSIC_TRACEBACK"):
                raise
            say(f"error: {_one_line(_message(error), values)}")
            try:
                sys.stdout.flush()
            except OSError:
                _drop_output()
            raise typer.Exit(FAILED) from None

    return reporting


def use_utf8() -> None:
    """Write UTF-8 with plain line feeds under any locale."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def _is_out_of_memory(error: Exception) -> bool:
    from_torch = "can't allocate memory" in str(error) or "out of memory" in str(error)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and from_torch)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if _is_out_of_memory(error):
        return f"out of memory. {error}"
    return str(error) or type(error).__name__


def _one_line(message: object, options: Collection[str]) -> str:
    """The library's message, with any argument that is among `options` spelt as its flag."""

    def as_flag(found: re.Match[str]) -> str:
        name, value = found[1], found[2].strip("'\"")
        if f"{name}_{value}" in options:  # keep='end' is --keep-end
            name, value = f"{name}_{value}", ""
        if name not in options:
            return found[0]
        flag = name.replace("_", "-")
        spelt = {"": f"--{flag}", "True": f"--{flag}", "False": f"--no-{flag}"}
        return spelt.get(value, f"--{flag} {value}")

    line = " ".join(line.strip() for line in str(message).split("\n") if line.strip())
    return _ARGUMENT.sub(as_flag, line)


def _drop_output() -> None:
    """Point standard output nowhere, so that Python's last flush has nothing to complain of."""
    with contextlib.suppress(OSError, ValueError):
        descriptor = sys.stdout.fileno()
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _Once(logging.Handler):
    def __init__(self, options: Collection[str]) -> None:
        super().__init__()
        self._options, self._say_once = options, functools.cache(say)

    def emit(self, record: logging.LogRecord) -> None:
        self.say("note", record.getMessage())

    def say(self, label: str, message: object) -> None:
        self._say_once(f"{label}: {_one_line(message, self._options)}")


@contextlib.contextmanager
def _one_line_notices(options: Collection[str]) -> Iterator[None]:
    once = _Once(options)
    log = logging.getLogger("phsic_torch")
    level, propagate = log.level, log.propagate
    log.addHandler(once)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: once.say("warning", message)
            yield
    finally:
        log.removeHandler(once)
        log.setLevel(level)
        log.propagate = propagate
