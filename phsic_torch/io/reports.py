"""What the reader tells its caller: guesses and bad rows."""

import logging
import warnings

from phsic_torch.errors import InputError

_log = logging.getLogger("phsic_torch")


class RowError(Exception):
    """One record is unreadable. Whoever catches this knows the file and the line."""


class BadRows:
    """Stops at the first bad row, or counts the rows that were skipped."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self._count = 0
        self._first = ""

    def report(self, place: str, problem: object) -> None:
        if not self._skip:
            raise InputError(f"{place}: {problem}. Mend it, or pass --skip-bad-rows")
        self._count += 1
        self._first = self._first or f"{place}: {problem}"

    @property
    def summary(self) -> str:
        if not self._count:
            return ""
        return f"skipped {counted(self._count, 'bad row')}; the first is {self._first}"

    def warn(self) -> None:
        if self._count:
            warnings.warn(self.summary, stacklevel=2)


class Notices:
    """Says each guess once, however many files of a set it holds for."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, name: str, guesses: list[str]) -> None:
        new = [guess for guess in guesses if guess not in self._said]
        if new:
            self._said.update(new)
            _log.warning("%s: %s", name, "; ".join(new))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def excerpt(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")
