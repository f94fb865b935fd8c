"""Any table as batches of all its columns."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import pyarrow as pa

from phsic_torch.errors import InputError
from phsic_torch.io.names import is_number
from phsic_torch.io.opening import describe_format, make_parts, sources_of
from phsic_torch.io.options import BadRows, FileOptions, checked_choices, counted, log
from phsic_torch.io.tables import by_name, cell_text, strings


class ColumnFile:
    """Iterating gives batches, each a dict of Arrow arrays by name. Every pass starts afresh.

    Parquet and data frames keep their types. Other cells are text as written, and a gap is "".
    """

    def __init__(self, table: Any, **options: Unpack[FileOptions]) -> None:
        choices = checked_choices("associations", options)
        if fields := options.keys() - FileOptions.__annotations__:
            raise TypeError(f"associations() reads every column, and takes no `{min(fields)}=`")
        self._guesses_header, self.account = choices.header is None, ""
        choices.header = choices.header is not False
        if isinstance(table, Mapping):
            if len(set(map(len, table.values()))) > 1:
                lengths = {name: len(cells) for name, cells in table.items()}
                raise InputError(f"the columns must be of one length, got {lengths}")
            table = pa.table({str(name): _array(cells) for name, cells in table.items()})
        if hasattr(table, "select_dtypes"):  # Arrow refuses pandas' columns of mixed objects
            mixed = [name for name, kind in table.dtypes.items() if kind == "object"]
            table = table.astype(dict.fromkeys(mixed, "string")).reset_index(drop=True)
        self._frame = pa.table(table) if hasattr(table, "__arrow_c_stream__") else None
        self._files = make_parts([sources_of(table)], choices, "pairs")
        self._skips = choices.skip_bad_rows

    @functools.cached_property
    def names(self) -> list[str]:
        """Those of the columns. Columns that have none are numbered from 1."""
        if self._frame is not None:
            return list(self._frame.column_names)
        names: dict[str, Any] = {}
        for table in (file.table for file in self._files):
            if self._guesses_header and any(map(is_number, table.names or ())):
                problem = "has a number in its first row. Pass `header=True` or `header=False`"
                raise InputError(f"{table.source.name} {problem}")
            for chunk in table.chunks(BadRows(self._skips)):
                if isinstance(chunk.content, dict):
                    names |= dict.fromkeys(chunk.content)
                    break
                names |= dict.fromkeys(name for one in chunk.content for name in by_name(one))
        return list(names)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        bad, rows, first = BadRows(self._skips), 0, self._files[0]
        for columns in self._batches(bad) if self.names else ():
            rows += len(columns[0])
            if len(columns[0]):
                yield dict(zip(self.names, columns, strict=True))
        if not rows:
            raise InputError(f"{first.sources[0].name} holds no records")
        if not self.account:
            how = "a frame" if self._frame is not None else describe_format(first.table)
            size = f"{counted(len(self.names), 'column')}; {counted(rows, 'row')}"
            self.account = f"{first.sources[0].name}: {how}; {size}"
            log.info("%s", self.account)
            bad.warn()

    def _batches(self, bad: BadRows) -> Iterator[list[Any]]:
        if self._frame is not None:
            yield from (batch.columns for batch in self._frame.to_batches(2**14))
            return
        for file in self._files:
            for chunk in file.table.chunks(bad):
                file.table.tell_guesses()
                if isinstance(chunk.content, list):
                    records = list(map(by_name, chunk.content))
                    cells = ((cell_text(r.get(name)) or "" for r in records) for name in self.names)
                    yield [strings([text.encode() for text in column]) for column in cells]
                elif chunk.content.keys() == set(self.names) and file.table.format != "npy":
                    yield [chunk.content[name] for name in self.names]
                else:
                    raise InputError(f"{file.table.name} is no table of the columns {self.names}")


def _array(cells: Any) -> Any:
    cells = cells.numpy(force=True) if hasattr(cells, "is_cuda") else cells
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # as for numbers among words
        return pa.array(None if cell is None else str(cell) for cell in cells)
