"""JSON whose numbers stay as they were written, and whose nesting is bounded."""

import itertools
import json
import re
from typing import Any

from phsic_torch.io.reports import RowError
from phsic_torch.io.settings import MAX_JSON_DEPTH

TOO_DEEP = f"the JSON is nested over {MAX_JSON_DEPTH} levels deep (--format text skips parsing)"
_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{}]+', re.S)


class Number(str):
    """A JSON number in its own spelling, so that `1e5` and `1.50` survive."""

    __slots__ = ()


VERBATIM = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=Number, strict=False
)
NATIVE = json.JSONDecoder(strict=False)


def parse(text: str, decoder: json.JSONDecoder = VERBATIM) -> Any:
    check_depth(text)
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(broken(error, error.colno)) from None
    except ValueError:
        raise RowError("a JSON number has too many digits") from None


def broken(error: json.JSONDecodeError, column: int | None = None) -> str:
    where = f", column {column}" if column else ""
    return f"the JSON is broken ({error.msg.removesuffix(' at')}{where})"


def check_depth(text: str) -> None:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    steps = (1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text))
    if max(itertools.accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise RowError(TOO_DEEP)


def compose(value: Any) -> str:
    """The JSON text of what `parse` returned."""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{compose(k)}: {compose(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(compose, value)) + "]"
    # Half of a surrogate pair has no UTF-8 form, so it goes back to being an escape.
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace").decode()
