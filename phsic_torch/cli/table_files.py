"""Writing a command's table to a file, in the format that the file's name asks for."""

import json
import math
from collections.abc import Iterator, Sequence

from phsic_torch.cli.console import _tsv_value
from phsic_torch.io import atomic_write, csv_cell, format_suffix

Rows = Sequence[Sequence[object]]


def write_table(path: str, columns: Sequence[str], rows: Rows) -> None:
    """Write CSV, JSON, JSON Lines or Parquet by the suffix, and otherwise TSV as in a pipe."""
    suffix = format_suffix(path)
    with atomic_write(path) as file:
        if suffix in (".parquet", ".pq"):
            import pyarrow as pa
            import pyarrow.parquet as pq

            cells = {name: [row[at] for row in rows] for at, name in enumerate(columns)}
            for name, values in cells.items():  # a column has one type
                if len(set(map(type, values))) > 1:
                    cells[name] = list(map(str, values))
            pq.write_table(pa.table(cells), file)
        else:
            file.writelines(line.encode() + b"\n" for line in _lines(suffix, columns, rows))


def _lines(suffix: str, columns: Sequence[str], rows: Rows) -> Iterator[str]:
    objects = (dict(zip(columns, map(_json_value, row), strict=True)) for row in rows)
    if suffix == ".json":
        yield json.dumps(list(objects), ensure_ascii=False)
    elif suffix in (".jsonl", ".ndjson"):
        yield from (json.dumps(record, ensure_ascii=False) for record in objects)
    elif suffix == ".csv":
        for row in (columns, *rows):
            yield ",".join(csv_cell(v) if isinstance(v, str) else _tsv_value(v) for v in row)
    else:
        yield from ("\t".join(map(_tsv_value, row)) for row in (columns, *rows))


def _json_value(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
