"""Messages and tables, in which users' text stays text."""

import sys
from collections.abc import Iterable, Sequence

from phsic_torch.table import cell_text, visible

_ROWS_PER_WRITE = 4096


def say(line: str) -> None:
    """One line on standard error, above any progress bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(visible(line), file=sys.stderr)
    else:
        print(visible(line), file=sys.stderr, flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table for people on a terminal, and TSV under a header in a pipe."""
    if sys.stdout.isatty():
        _print_aligned(columns, rows)
        return
    lines = ["\t".join(map(_tsv_value, columns)) + "\n"]
    for row in rows:
        lines.append("\t".join(map(_tsv_value, row)) + "\n")
        if len(lines) >= _ROWS_PER_WRITE:
            sys.stdout.write("".join(lines))
            lines.clear()
    sys.stdout.write("".join(lines))
    sys.stdout.flush()


def _tsv_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e18 else f"{value:.7g}"
    text = str(value)
    return text if text.isprintable() else visible(text)


def _shown(value: object) -> str:
    is_count = isinstance(value, float) and value.is_integer()
    return _tsv_value(value) if is_count else cell_text(value)


def _print_aligned(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    listed = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, column in enumerate(columns):
        numeric = all(isinstance(row[index], int | float) for row in listed)
        table.add_column(
            Text(visible(column)), justify="right" if numeric else "left", overflow="fold"
        )
    for row in listed:
        table.add_row(*(Text(_shown(value)) for value in row))  # a Text is never read as markup
    Console(highlight=False).print(table)
