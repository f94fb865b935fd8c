"""Excel and OpenDocument workbooks, read as the CSV that one of their sheets would be saved as."""

import csv
import datetime
from pathlib import Path
from typing import Any

from phsic_torch.errors import InputError
from phsic_torch.io.options import excerpt
from phsic_torch.io.sources import Source

WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Sheet(Source):
    """The first visible sheet of a workbook that holds a table, or else any cells."""

    def __init__(self, workbook: Source) -> None:
        super().__init__(workbook.path)
        self._workbook = workbook
        self.guesses: list[str] = []

    def _open(self) -> Any:
        if self._copy is None:
            rows, copy = self._rows(), self._temporary_file()
            with Path(copy).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_text, row) for row in rows)
            self._copy = copy
        return Path(self._copy).open("rb")

    def _rows(self) -> list[list[Any]]:
        import python_calamine as calamine

        try:
            with Path(self._workbook.plain_file()).open("rb") as file:
                book = calamine.CalamineWorkbook.from_filelike(file)
            shown = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
                and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            ]
            chosen: tuple[str, list[list[Any]]] = ("", [])
            for name in shown:
                rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                is_table = sum(len(row) - row.count("") > 1 for row in rows) > 1  # no cover page
                if is_table or not chosen[1]:
                    chosen = name, rows
                if is_table:
                    break
        except BaseException as error:
            # A panic in Rust is no `Exception`, and has no importable name.
            if (
                not isinstance(error, calamine.CalamineError)
                and "Panic" not in type(error).__name__
            ):
                raise
            raise InputError(
                f"{self.name} is an office document but no workbook, or is damaged or locked by "
                f"a password ({str(error)[:100]}). Save it as CSV"
            ) from None
        if len(shown) > 1:
            self.guesses.append(
                f"of {len(shown)} sheets only {excerpt(chosen[0])} is read "
                "(to read another, save it as CSV)"
            )
        return chosen[1]


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # the digits that a spreadsheet keeps
    return cell.isoformat(" ") if isinstance(cell, datetime.datetime) else str(cell)
