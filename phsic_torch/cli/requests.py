"""Answering JSON Lines requests one by one."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from phsic_torch.cli.console import say
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.errors import InputError

QUERY_NAMES = ("query", "context", "question", "prompt")


def answer_requests(
    path: str,
    reading: ReadOptions,
    answer: Callable[[dict[str, Any]], list[dict[str, Any]]],
    hint: str,
) -> None:
    """Write each request back with its `results`, as soon as it is answered."""
    name = "standard input" if path == "-" else path
    for number, value in _json_lines(path, reading, hint):
        request = value if isinstance(value, dict) else {"query": value}
        try:
            results = [_without_nan(hit) for hit in answer(request)]
        except (ValueError, TypeError) as error:
            problem = f"{name}, line {number}: {error}"
            if not reading.skip_bad_rows:
                raise ValueError(f"{problem} (--skip-bad-rows goes on past such lines)") from error
            say(f"warning: {problem}")
            _write(request | {"error": str(error)})
        else:
            _write(request | {"results": results})


def _json_lines(path: str, reading: ReadOptions, hint: str) -> Iterator[tuple[int, Any]]:
    from phsic_torch.reading import read_json_lines

    try:
        yield from read_json_lines(path, **reading.file_options)
    except InputError as error:
        raise InputError(f"{error} (requests are JSON Lines; {hint})") from error


def field_of(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The first of the named fields, in any case."""
    lowered = {name.lower(): value for name, value in record.items()}
    for name in names:
        if name.lower() in lowered:
            return lowered[name.lower()]
    raise ValueError(f"there is no field named {' or '.join(map(repr, names))}")


def as_input(value: Any) -> Any:
    """A text or a vector. A number or boolean in place of a text is read as it is spelt."""
    if isinstance(value, str) or (isinstance(value, list) and not _holds_text(value)):
        return value
    if isinstance(value, list | dict):
        raise TypeError(f"expected one text or one vector, got {json.dumps(value)[:40]}")
    return "" if value is None else json.dumps(value)


def _holds_text(values: list[Any]) -> bool:
    return any(isinstance(value, str | dict | list) for value in values)


def _without_nan(hit: dict[str, Any]) -> dict[str, Any]:
    return hit | {"score": float(f"{hit['score']:.7g}") if math.isfinite(hit["score"]) else None}


def _write(reply: dict[str, Any]) -> None:
    line = json.dumps(reply, ensure_ascii=False)
    sys.stdout.write((line if line.isprintable() else json.dumps(reply)) + "\n")
    sys.stdout.flush()
