"""Workbooks, long separators, unusual Parquet columns, folders, and outputs in another format."""

import csv
import datetime
import io
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from phsic_torch import InputError, read_candidates, read_pairs, read_texts
from phsic_torch.io import write_scored, write_selected

from .samples import FORMATS, NAMES, PAIRS, json_lines, parquet, spreadsheet, tsv
from .test_writing import ALTERNATE, READERS, lengths


def workbook(*sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"  # text, even if it starts like a formula
    stream = io.BytesIO()
    book.save(stream)
    return stream.getvalue()


def test_a_workbook_is_read_as_its_csv_is(write, caplog):
    cells = [(7, "007"), (2.5, datetime.date(2031, 3, 1)), ("two\nlines", True)]
    rows = [("Our FAQ",), (), *((None, *row) for row in [("Question", "Answer"), *PAIRS, *cells])]
    path = write("faq.xlsx", workbook([("Cover",)], rows, [("notes",)]))
    expected = [*PAIRS, ("7", "007"), ("2.5", "2031-03-01"), ("two\nlines", "TRUE")]
    assert list(read_pairs(path)) == expected
    assert "of 3 sheets only" in caplog.text
    shards = pickle.loads(pickle.dumps(read_pairs(path).shards(2)))
    assert [pair for shard in shards for pair in shard] == expected
    assert list(read_texts(path)) == [y for _, y in expected]
    path = write("test", workbook([("context", "response", "distractor"), ("a", "b", "c")]))
    assert list(read_candidates(path)) == [("a", ["b", "c"], 0)]


def test_a_stray_space_far_below_a_table_is_no_row(write):
    book = pytest.importorskip("openpyxl").load_workbook(io.BytesIO(workbook([NAMES, *PAIRS])))
    book.active["Z20000"] = " "
    book.save(path := write("a.xlsx", b""))
    assert list(read_pairs(path)) == PAIRS


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_small_workbook_that_unfolds_past_the_limit_is_refused(write):
    book = pytest.importorskip("openpyxl").load_workbook(io.BytesIO(workbook([NAMES, *PAIRS])))
    book.active["XFD1048576"] = "far"
    book.save(path := write("a.xlsx", b""))
    with pytest.raises(InputError, match=r"unfolds to over 1,536 MB.*`max_record_mb=`"):
        list(read_pairs(path))


def sharing_one_string(rows):
    """A small workbook in which every row refers to the same 32,000 characters."""
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    row = '<row><c t="s"><v>0</v></c><c t="s"><v>1</v></c></row>'
    strings = f"<si><t>{'Tea?' * 8000}</t></si><si><t>Yes.</t></si>"
    with zipfile.ZipFile(io.BytesIO(workbook([NAMES]))) as book:
        files = {name: book.read(name) for name in book.namelist()}
    sheet = f"<worksheet {space}><sheetData>{row * rows}</sheetData></worksheet>"
    files["xl/worksheets/sheet1.xml"] = sheet
    files["xl/sharedStrings.xml"] = f"<sst {space}>{strings}</sst>"
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as book:
        for name, content in files.items():
            book.writestr(name, content)
    return stream.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_string_that_many_rows_share_counts_towards_the_limit(write):
    few, many = write("few.xlsx", sharing_one_string(50)), sharing_one_string(100_000)
    assert list(read_pairs(few, max_record_mb=32)) == [("Tea?" * 8000, "Yes.")] * 50
    assert len(many) < 30_000
    with pytest.raises(InputError, match=r"many\.xlsx unfolds to over 384 MB"):
        list(read_pairs(write("many.xlsx", many), max_record_mb=32))


def test_a_workbook_comes_out_as_csv_that_runs_no_formula(write, tmp_path):
    pairs = read_pairs(write("a.xlsx", workbook([NAMES, ("=1+1", "two")])))
    write_selected(pairs, np.array([True]), [tmp_path / "kept.csv"])
    assert (tmp_path / "kept.csv").read_text() == "context,response\n'=1+1,two\n"
    write_scored(pairs, lengths, tmp_path / "scored.csv")
    assert (tmp_path / "scored.csv").read_text() == "context,response,score\n'=1+1,two,-2\n"
    with pytest.raises(ValueError, match="workbooks are not written"):
        write_scored(pairs, lengths, tmp_path / "scored.xlsx")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("read", [read_pairs, read_texts])
def test_tmx_is_refused_as_tmx(write, read, encoding):
    text = '<?xml version="1.0"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx version="1.4">\n</tmx>'
    with pytest.raises(InputError, match="is TMX"):
        list(read(write("memory", text.encode(encoding))))


@pytest.mark.parametrize(
    ("gap", "separator"),
    [(" ||| ", None), ("|||", None), (" ||| ", " ||| "), (" => ", "=>"), ("→", "→")],
)
def test_a_separator_may_have_several_characters(write, tmp_path, small_blocks, gap, separator):
    rows = [("yes , please .", "ja bitte ."), ('"no , thanks', "nein")] * 50
    pairs = read_pairs(
        write("a", "".join(f"{x}{gap}{y}\r\n" for x, y in rows)), separator=separator
    )
    assert list(pairs) == [pair for shard in pairs.shards(3) for pair in shard] == rows
    write_selected(pairs, np.arange(100) == 0, [tmp_path / "kept"])
    assert (tmp_path / "kept").read_bytes() == f"yes , please .{gap}ja bitte .\r\n".encode()
    write_scored(pairs, lengths, tmp_path / "scored")
    scores = read_texts(tmp_path / "scored", field=3, separator=separator)
    assert list(scores)[:2] == ["-7", "-6"]


def test_bars_do_not_divide_a_table_that_has_its_own_separator(write):
    expected = [("a ||| b", "c"), ("d ||| e", "f")]
    assert list(read_pairs(write("a", tsv(expected)))) == expected
    content = "context,response\na ||| b,c\nd ||| e,f\n"
    assert list(read_pairs(write("b", content))) == expected
    with pytest.raises(InputError, match="line 3: the row has 1 cell"):
        list(read_pairs(write("c", "a ||| b\nc ||| d\ne\n")))


def table_bytes(**columns):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream)
    return stream.getvalue()


WITHOUT_PANDAS = """
import sys
class NoPandas:
    def find_spec(name, *rest):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas)
import numpy as np
from phsic_torch.io import read_pairs, write_selected
pairs = read_pairs(sys.argv[1])
write_selected(pairs, np.array([True]), [sys.argv[2]])
print(list(pairs))
"""


def test_nanoseconds_need_no_pandas(write, tmp_path):
    moment = pa.timestamp("ns")
    chat = [{"role": "user", "content": text} for text in "abc"]
    content = table_bytes(messages=pa.array([chat]), at=pa.array([2**60 + 1], moment))
    command = [sys.executable, "-c", WITHOUT_PANDAS, write("a", content), tmp_path / "kept"]
    assert subprocess.check_output(command, text=True) == "[('a', 'b'), ('b', 'c')]\n"
    assert pq.read_table(tmp_path / "kept")["at"].cast("int64").to_pylist() == [2**60 + 1]


def test_string_views_are_read_and_written(write, tmp_path):
    xs, ys = (pa.array(side, pa.string_view()) for side in zip(*PAIRS, strict=True))
    tags = pa.array([["a"]] * 4, pa.list_(pa.string_view()))
    path = write("a.parquet", table_bytes(context=xs, response=ys, tags=tags))
    write_selected(read_pairs(path), ALTERNATE, [tmp_path / "kept"])
    assert list(read_pairs(tmp_path / "kept")) == PAIRS[::2]
    assert pq.read_schema(tmp_path / "kept") == pq.read_schema(path)
    write_scored(read_pairs(path), lengths, tmp_path / "scored")
    assert pq.read_table(tmp_path / "scored")["score"].to_pylist()[0] == -9


@pytest.mark.parametrize("dump", [parquet, json_lines])
def test_what_lies_in_a_null_is_empty(write, dump):
    rows = [{"translation": None}, {"translation": {"de": "Geh.", "en": "Go."}}]
    assert list(read_pairs(write("a", dump(rows)))) == [("", ""), ("Geh.", "Go.")]
    assert list(read_pairs(write("b", dump([{"turns": None}, {"turns": ["a", "b"]}])))) == [
        ("a", "b")
    ]


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("kind", FORMATS)
def test_the_name_of_the_output_chooses_its_format(write, tmp_path, kind, target):
    if {kind, target} == {"json", "jsonl"}:
        target = kind  # either suffix is in use for both
    pairs, output = read_pairs(write(f"a.{kind}", FORMATS[kind](PAIRS))), tmp_path / f"o.{target}"
    write_scored(pairs, lengths, output)
    found = [(r["context"], r["response"], float(r["score"])) for r in READERS[target](output)]
    assert found == [(x, y, -len(x) / 2) for x, y in PAIRS]
    write_selected(pairs, ALTERNATE, [output])
    assert [tuple(record.values()) for record in READERS[target](output)] == PAIRS[::2]


def test_csv_from_other_formats_runs_no_formula(write, tmp_path):
    output = tmp_path / "out.csv"
    for paths in (
        [write("a.tsv", "=SUM(A1)\tb, c\n")],
        [write("x", "=SUM(A1)"), write("y", "b, c")],
    ):
        write_scored(read_pairs(*paths), lengths, output)
        assert output.read_text() == '\'=SUM(A1),"b, c",-4\n'


def test_a_late_field_is_not_dropped_from_a_table(write, tmp_path):
    rows = [{"x": "a", "y": "b"}] * 200 + [{"x": "a", "y": "b", "note": 1}]
    with pytest.raises(InputError, match="a later record has 'note'"):
        write_scored(read_pairs(write("a.jsonl", json_lines(rows))), lengths, tmp_path / "o.csv")


def test_interleaved_conversations_are_written_whole(write, tmp_path):
    rows = [("1", "user", "a"), ("2", "user", "b"), ("2", "bot", "c"), ("1", "bot", "d")]
    names = ("chat", "role", "text")
    pairs = read_pairs(write("a.csv", spreadsheet(rows, names)))
    write_selected(pairs, np.array([True, False]), [tmp_path / "kept"], [tmp_path / "rest"])
    assert (tmp_path / "kept").read_bytes().decode() == spreadsheet(rows[::3], names)
    assert (tmp_path / "rest").read_bytes().decode() == spreadsheet(rows[1:3], names)


def test_a_folder_means_the_files_in_it(tmp_path):
    folder = tmp_path / "data[1]"
    (folder / "b").mkdir(parents=True)
    for name, rows in {"b/c.tsv": PAIRS[2:], "a.tsv": PAIRS[:2], ".a.tsv": PAIRS}.items():
        (folder / name).write_text(tsv(rows), "utf-8")
    assert list(read_pairs(folder)) == PAIRS


def test_a_big_cell_leaves_the_limit_of_the_csv_module_alone(write):
    limit, rows = csv.field_size_limit(), [("a\n" * 100_000, "b")]
    assert list(read_pairs(write("a.csv", spreadsheet(rows)))) == rows
    assert csv.field_size_limit() == limit


def test_very_long_cells_do_not_mislead_the_guesses(write):
    rows = [("one, two " * 300_000, "three; four " * 300_000), ("a", "b")]
    assert list(read_pairs(write("a", tsv(rows)))) == rows


@pytest.mark.parametrize("word", ["word ", "wörd "])
def test_a_long_line_is_held_at_most_twice_over(write, word):
    path = write("a.txt", word * 5_000_000 + "\n")
    tracemalloc.start()
    (batch,) = read_texts(path).batches(9, arrow=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * batch.nbytes
