"""A program that saves a workbook's first table as CSV: `workbook.py BOOK CSV MOST_BYTES`.

It has a process of its own because a small workbook can unfold into gigabytes, and the library
aborts when memory runs out. It prints the number of visible sheets, and the name of the one read.
"""

import contextlib
import csv
import datetime
import sys
from pathlib import Path
from typing import Any


def main(book_path: str, csv_path: str, most_bytes: str) -> None:
    import python_calamine as calamine

    with contextlib.suppress(ImportError, ValueError):  # no such limit, or a lower one already
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (int(most_bytes), int(most_bytes)))
    wanted = calamine.SheetVisibleEnum.Visible, calamine.SheetTypeEnum.WorkSheet
    chosen: tuple[str, dict[int, list[str]]] = ("", {})
    with Path(book_path).open("rb") as file:
        book = calamine.CalamineWorkbook.from_filelike(file)
    shown = [s.name for s in book.sheets_metadata if (s.visible, s.typ) == wanted]
    for name in shown:
        rows = _filled_rows(book.get_sheet_by_name(name))
        is_table = sum(len(row) - row.count("") > 1 for row in rows.values()) > 1
        chosen = (name, rows) if is_table or not chosen[1] else chosen
        if is_table:  # and no cover page
            break
    name, rows = chosen
    width = max(map(len, rows.values()), default=0)
    with Path(csv_path).open("w", encoding="utf-8", newline="") as output:
        cells = (rows.get(at, []) for at in range(max(rows, default=-1) + 1))
        padded = (row and row + [""] * (width - len(row)) for row in cells)
        csv.writer(output, quoting=csv.QUOTE_ALL).writerows(padded)
    sys.stdout.buffer.write(f"{len(shown)} {name}".encode())


def _filled_rows(sheet: Any) -> dict[int, list[str]]:
    """The rows that hold anything, by number, each up to its last filled cell."""
    rows = {}
    for number, row in enumerate(sheet.iter_rows() if sheet.start else ()):
        cells = [] if row.count("") == len(row) else list(map(_text, row))
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            rows[number] = cells
    return rows


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # the digits that a spreadsheet keeps
    return cell.isoformat(" ") if isinstance(cell, datetime.datetime) else str(cell)


if __name__ == "__main__":
    main(*sys.argv[1:])
