import pandas as pd
import pyarrow as pa
import pytest

from phsic_torch import InputError
from phsic_torch.io import ColumnFile

from .samples import json_lines, parquet, records, spreadsheet
from .test_formats import workbook

NAMES = ("colour", "size", "shape")
ROWS = [("red", 1.5, "round"), ("blue", 20.5, "flat"), ("red", 3.25, "flat")]
FILES = {
    "a.csv": lambda: spreadsheet(ROWS, NAMES),
    "a.tsv": lambda: spreadsheet(ROWS, NAMES, delimiter="\t"),
    "a.jsonl": lambda: json_lines(records(ROWS, NAMES)),
    "a.parquet": lambda: parquet(records(ROWS, NAMES)),
    "a.xlsx": lambda: workbook([NAMES, *ROWS]),
}
EXPECTED = {name: [str(row[at]) for row in ROWS] for at, name in enumerate(NAMES)}


def as_texts(file):
    batches = list(file)
    return {n: [str(v) for batch in batches for v in batch[n].to_pylist()] for n in file.names}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_all_its_columns_on_every_pass(write, caplog, name):
    caplog.set_level("INFO")
    file = ColumnFile(write(name, FILES[name]()))
    assert as_texts(file) == as_texts(file) == EXPECTED
    assert caplog.messages == [file.account]
    assert file.account.endswith("; 3 columns; 3 rows")


@pytest.mark.parametrize("make", [list, pd.DataFrame, pa.Table.from_pylist])
def test_so_does_a_table_in_memory(make):
    file = ColumnFile(make(records(ROWS, NAMES)))
    assert as_texts(file) == as_texts(file) == EXPECTED


def test_a_late_field_is_a_column_and_mixed_cells_are_text(write):
    path = write("a.jsonl", json_lines([{"a": 1}] * 300 + [{"b": True}]))
    assert as_texts(ColumnFile(path)) == {"a": ["1"] * 300 + [""], "b": [""] * 300 + ["true"]}
    assert as_texts(ColumnFile(pd.DataFrame({"a": [1, "b"]}, index=[7, 3]))) == {"a": ["1", "b"]}


def test_a_first_row_with_a_number_is_not_taken_for_names(write):
    path = write("a.csv", spreadsheet(ROWS, None))
    with pytest.raises(InputError, match="`header=False`"):
        list(ColumnFile(path))
    assert as_texts(ColumnFile(path, header=False))["2"] == EXPECTED["size"]
