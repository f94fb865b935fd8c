import gzip
import json
import pickle

import pandas as pd
import pytest

from phsic_torch import InputError
from phsic_torch.io import read_baskets

from .samples import json_lines, parquet, spreadsheet, tsv
from .test_formats import workbook

BASKETS = [["tea"], ["oat milk", "rye bread", "salt, coarse"], ["007", "crème"], ["jam", "tea"]]
PADDED = [basket + [""] * (3 - len(basket)) for basket in BASKETS]
FILES = {
    "a.csv": lambda: spreadsheet(BASKETS, None),
    "no-suffix": lambda: spreadsheet(BASKETS, None),
    "padded.csv": lambda: spreadsheet([[], *PADDED, ["", ""]], None).encode("utf-8-sig"),
    "semicolons.csv": lambda: spreadsheet(BASKETS, None, delimiter=";").encode("cp1252"),
    "declared.csv": lambda: "sep=|\n" + spreadsheet(BASKETS, None, delimiter="|"),
    "typed.csv": lambda: 'tea\noat milk, rye bread, "salt, coarse"\n007 ,crème\njam,,tea',
    "a.txt": lambda: tsv(BASKETS),
    "a.xlsx": lambda: workbook(BASKETS),
    "lists.jsonl": lambda: json_lines([*BASKETS, []]),
    "lists.json": lambda: json.dumps(BASKETS),
    "a.parquet": lambda: parquet([{"id": n, "items": b} for n, b in enumerate(BASKETS)]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_row_is_the_list_of_its_filled_cells(write, name):
    assert list(read_baskets(write(name, FILES[name]()))) == BASKETS


def test_so_is_a_row_of_a_frame():
    assert list(read_baskets(pd.DataFrame(PADDED).replace("", None))) == BASKETS


def test_spaces_divide_items_only_where_nothing_else_does(write):
    assert list(read_baskets(write("a.dat", "1 2 \n3\n"))) == [["1", "2"], ["3"]]
    assert list(read_baskets(write("a.csv", "oat milk\ntea\n"))) == [["oat milk"], ["tea"]]


def test_a_stray_tab_divides_nothing_and_a_no_break_space_is_a_space(write):
    path = write("a.csv", "oat\xa0milk,tea\ntea,a\tb\njam,tea\n")
    assert list(read_baskets(path)) == [["oat milk", "tea"], ["tea", "a\tb"], ["jam", "tea"]]
    assert list(read_baskets(write("a.tsv", "a,b\n" * 3 + "c\td\n"))) == [["a,b"]] * 3 + [
        ["c", "d"]
    ]


def test_a_header_is_passed_over_only_on_request(write):
    path = write("a.csv", spreadsheet(BASKETS, ["first", "second"]))
    assert list(read_baskets(path)) == [["first", "second"], *BASKETS]
    baskets = read_baskets(path, header=True)
    assert list(baskets) == BASKETS
    assert baskets.account == f"{path}: CSV with a header; 4 baskets"


def test_one_of_two_lists_must_be_named(write):
    path = write("a.jsonl", json_lines([{"items": ["tea"], "prices": [2]}]))
    with pytest.raises(InputError, match=r"line 1: .*`field=`"):
        list(read_baskets(path))
    assert list(read_baskets(path, field="items")) == [["tea"]]


def test_shards_give_each_basket_once_as_arrow_lists(write, small_blocks):
    shards = read_baskets(write("a.csv", spreadsheet(BASKETS * 90, None))).shards(3)
    batches = (b for s in pickle.loads(pickle.dumps(shards)) for b in s.batches(50, arrow=True))
    assert [basket for batch in batches for basket in batch.to_pylist()] == BASKETS * 90


def test_real_baskets(data):
    lines = gzip.decompress((path := data / "tables/groceries.csv.gz").read_bytes()).splitlines()
    expected = [[cell.strip() for cell in line.decode().split(",")] for line in lines]
    assert list(read_baskets(path)) == expected
