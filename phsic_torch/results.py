"""What people see of the work: tables of results, and progress bars."""

import html
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from phsic_torch.errors import import_extra

Row = TypeVar("Row")

SHOWN_ROWS = 50
# Controls, line breaks and all that reorders text. Joiners stay: scripts and emoji need them.
_STEERING = (
    *(*range(32), *range(127, 160), 0x061C, 0x200E, 0x200F),
    *(*range(0x2028, 0x202F), *range(0x2066, 0x2070), *range(0xFFF9, 0xFFFC)),
)
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _STEERING}
_LINE_ESCAPES = {c: spelt for c, spelt in _ESCAPES.items() if c < 160 or c in (0x2028, 0x2029)}


def visible(text: str) -> str:
    """Spell out control characters, so that no text can steer a terminal or break a row."""
    return text.translate(_ESCAPES)


def on_one_line(text: str) -> str:
    """For another program to read: marks of direction are part of the text, and stay."""
    return text if text.isprintable() else text.translate(_LINE_ESCAPES)


def plain_text(value: object) -> str:
    """A value for another program to read: seven digits, or all those of a whole number."""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e18 else f"{value:.7g}"
    return str(value)


def cell_text(value: object) -> str:
    """A value as people read it in a table."""
    return f"{value:.4g}" if isinstance(value, float) else visible(str(value))


def html_table(columns: Sequence[str], rows: Iterable[Iterable[object]], caption: str = "") -> str:
    """An HTML table in which every cell is text."""

    def cells(tag: str, values: Iterable[object]) -> str:
        return "<tr>" + "".join(_html_cell(tag, value) for value in values) + "</tr>"

    head = f"<thead>{cells('th', columns)}</thead>" if columns else ""
    body = "".join(cells("td", row) for row in rows)
    # The two classes keep MathJax 2 and 3 away from dollar signs.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<caption>{html.escape(caption)}</caption>{head}<tbody>{body}</tbody></table>"
    )


def _html_cell(tag: str, value: object) -> str:
    align = "left" if isinstance(value, str) else "right"
    return f'<{tag} style="text-align:{align}">{html.escape(cell_text(value))}</{tag}>'


class Summarised:
    """Shows its `summary` as a table in Jupyter."""

    def _repr_html_(self: Any) -> str:
        return html_table([], self.summary().items(), type(self).__name__)


class Table(list[Row]):
    """Holds the rows of a result: a plain list that also converts to pandas and shows in Jupyter.

    Args:
        rows: Dicts with the same keys, or named tuples.
        columns: The names of the columns, for when there are no rows.

    Example:
        >>> from phsic_torch import Table
        >>> Table([{"corpus_id": 0, "score": 2.5}]).to_pandas().shape
        (1, 2)
    """

    def __init__(self, rows: Iterable[Row] = (), columns: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self._columns_if_empty = list(columns)

    def to_pandas(self) -> Any:
        """The rows as a `pandas.DataFrame`."""
        pandas = import_extra("pandas", "pandas")
        return pandas.DataFrame([_fields(row) for row in self], columns=self._columns())

    def _columns(self) -> list[str]:
        return list(_fields(self[0])) if self else self._columns_if_empty

    def _repr_html_(self) -> str:
        caption = f"first {SHOWN_ROWS} of {len(self):,} rows" if len(self) > SHOWN_ROWS else ""
        rows = (_fields(row).values() for row in self[:SHOWN_ROWS])
        return html_table(self._columns(), rows, caption)


def _fields(row: Any) -> Mapping[str, object]:
    fields: Mapping[str, object] = row if isinstance(row, Mapping) else row._asdict()
    return fields


def progress_bar(description: str, total: int | None = None, unit: str = " rows") -> Any:
    """A tqdm bar that appears only once the work has lasted two seconds."""
    from tqdm.auto import tqdm

    # None leaves the choice to tqdm, which draws only where standard error is a terminal.
    shown = {} if "ipykernel" in sys.modules else {"disable": None}
    return tqdm(
        desc=description, total=total, unit=unit, unit_scale=True, delay=2, leave=False, **shown
    )


Hits = Table[dict[str, Any]]


def as_hits(ids: Iterable[int], scores: Iterable[float], text: Callable[[int], Any] | None) -> Hits:
    hits = [{"corpus_id": i, "score": score} for i, score in zip(ids, scores, strict=True)]
    if text:
        hits = [hit | {"text": text(int(hit["corpus_id"]))} for hit in hits]
    return Table(hits, ["corpus_id", "score", *(["text"] if text else [])])
