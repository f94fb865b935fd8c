import gzip
import os
import pickle
import zlib

import numpy as np
import pyarrow as pa
import pytest

from phsic_torch import InputError, read_candidates, read_conllu, read_pairs, read_texts
from phsic_torch.io import read_json_lines

from .samples import COMPRESSORS, FORMATS, PAIRS, json_lines, numbered, records, tsv, zipped


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compression_is_told_from_the_contents(write, kind, compression):
    content = COMPRESSORS[compression](FORMATS[kind](PAIRS))
    assert list(read_pairs(write("pairs", content))) == PAIRS
    with pytest.raises(InputError, match=r"cut\b.*(cut off|damaged)"):
        list(read_pairs(write("cut", content[:-9])))


@pytest.mark.parametrize("odd", ["\r", "\u2028", "\u2029", "\x85", "\x0c"])
def test_only_a_line_feed_ends_an_aligned_line(write, odd):
    pairs = read_pairs(write("x", f"a{odd}b\nc\n"), write("y", "x\r\ny"))
    assert list(pairs) == [(f"a{odd}b", "x"), ("c", "y")]


def test_blank_aligned_lines_keep_their_place(write):
    pairs = read_pairs(write("x", "a\n\nc\n"), write("y", "x\ry\rz\r"))
    assert list(pairs) == [("a", "x"), ("", "y"), ("c", "z")]


def test_unequal_files_are_refused_before_the_first_pair(write, stdin):
    x, y = write("x.en", "a\nb\nc\n"), write("y.de", "x\ny\n")
    with pytest.raises(InputError, match=r"x\.en has 3 lines but .*y\.de has 2 lines"):
        next(read_pairs(x, y).batches(1))
    with pytest.raises(InputError, match=r"has 3 lines but standard input has 1 line\b"):
        list(read_pairs(x, stdin(b"x\n")))


def test_a_bad_aligned_line_is_skipped_on_both_sides(write):
    x, y = write("x", "é\nb\nç\n"), write("y", "ééé\n".encode() + b"\xff\nz\n")
    with pytest.warns(UserWarning, match="skipped 1 bad row"):
        assert list(read_pairs(x, y, skip_bad_rows=True)) == [("é", "ééé"), ("ç", "z")]


def test_two_tables_are_not_taken_for_aligned_files(write):
    with pytest.raises(InputError, match="`format='text'`"):
        list(read_pairs(write("a.tsv", tsv()), write("b.tsv", tsv())))


GOOD_LINES = json_lines(records()).splitlines(keepends=True)
BAD_THIRD_LINE = {
    "few.tsv": tsv([*PAIRS[:2], ("alone",), *PAIRS[2:]]),
    "many.tsv": tsv([*PAIRS[:2], ("a", "b", "c"), *PAIRS[2:]]),
    "bytes.tsv": tsv(PAIRS[:2]).encode() + b"a\t\xff\n" + tsv(PAIRS[2:]).encode(),
    "broken.jsonl": "".join([*GOOD_LINES[:2], '{"context": "a\n', *GOOD_LINES[2:]]),
    "keyless.jsonl": "".join([*GOOD_LINES[:2], '{"context": "a"}\n', *GOOD_LINES[2:]]),
    "deep.jsonl": "".join([*GOOD_LINES[:2], "[" * 10**5 + "\n", *GOOD_LINES[2:]]),
    "long.jsonl": json_lines([*PAIRS[:2], ["a", "b", "c"], *PAIRS[2:]]),
}


@pytest.mark.parametrize("name", BAD_THIRD_LINE)
def test_a_bad_row_is_named_or_counted(write, name):
    path = write(name, BAD_THIRD_LINE[name])
    with pytest.raises(InputError, match=rf"{name}, line 3: .*`skip_bad_rows=True`"):
        list(read_pairs(path))
    with pytest.warns(UserWarning, match=rf"skipped 1 bad row; .*{name}, line 3"):
        assert list(read_pairs(path, skip_bad_rows=True)) == PAIRS


def test_line_numbers_count_the_lines_inside_cells(write, small_blocks):
    content = FORMATS["csv"](numbered(200))
    line = content.count(b"\n") + 1
    with pytest.raises(InputError, match=f"line {line}: a quoted cell is never closed"):
        list(read_pairs(write("a.csv", content + b'a,"cut of')))


def test_a_cut_off_gzip_names_the_line_and_can_be_salvaged(write):
    rows = [(f"é{n}", str(n * n)) for n in range(3000)]
    cut = gzip.compress(tsv(rows).encode())[:9000]
    whole = zlib.decompressobj(31).decompress(cut).count(b"\n")
    with pytest.raises(InputError, match=f"a.tsv.gz, line {whole + 1}: the gzip data is cut off"):
        list(read_pairs(write("a.tsv.gz", cut)))
    with pytest.warns(UserWarning, match="skipped 1 bad row"):
        assert list(read_pairs(write("a.tsv.gz", cut), skip_bad_rows=True)) == rows[:whole]


@pytest.mark.parametrize("weight", ["-1", "nan", "many", ""])
def test_a_weight_is_a_number_of_at_least_zero(write, weight):
    with pytest.raises(InputError, match="line 2: the weight"):
        list(read_pairs(write("a.tsv", f"a\tb\t1\nc\td\t{weight}\n"), weight=3))


@pytest.mark.parametrize("suffix", [*FORMATS, "txt", "npy"])
@pytest.mark.parametrize("content", ["", "\n \n"])
def test_an_empty_file_is_an_error(write, suffix, content):
    with pytest.raises(InputError, match=rf"empty\.{suffix}"):
        list(read_pairs(write(f"empty.{suffix}", content)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped(b"", ["[Content_Types].xml", "xl/workbook.xml"]), "Save it as CSV"),
        (zipped(b"", ["a", "b"]), "holds 2 files"),
        (pickle.dumps(PAIRS), "a pickle"),
        (bytes(range(256)) * 9, "not UTF-8 text"),
        (b"Just some prose here.\nAnd more of it.\n", "`separator=`"),
    ],
    ids=["workbook", "archive", "pickle", "binary", "prose"],
)
def test_other_files_are_named_for_what_they_are(write, content, message):
    with pytest.raises(InputError, match=message):
        list(read_pairs(write("data", content)))


def test_missing_files_fail_at_once(tmp_path):
    for name, message in [("a.tsv", "no such file"), ("*.tsv", "no file matches"), ("", "folder")]:
        with pytest.raises(InputError, match=message):
            read_pairs(tmp_path / name)


@pytest.mark.parametrize(
    "option",
    [{"format": "xls"}, {"separator": "a\n"}, {"encoding": "base64"}, {"max_record_mb": 0}],
)
def test_bad_options_are_named(write, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}=` must be"):
        read_pairs(write("a.tsv", tsv()), **option)


@pytest.mark.parametrize("read", [read_pairs, read_texts, read_candidates, read_conllu])
def test_an_unknown_keyword_names_the_function(write, read):
    with pytest.raises(TypeError, match=rf"^{read.__name__}\(\) .* 'history'.*skip_bad_rows"):
        read(write("a.tsv", tsv()), history=3)


@pytest.mark.parametrize("kind", ["tsv", "csv", "jsonl", "json"])
def test_an_overlong_record_names_the_option(write, kind):
    line = "word " * 50 + (",\n" if kind == "csv" else "")
    rows = [*PAIRS, (line * 10_000, "end")]
    path = write(f"a.{kind}", FORMATS[kind](rows))
    with pytest.raises(InputError, match=r"longer than 1 MB.*`max_record_mb=`"):
        list(read_pairs(path, max_record_mb=1))
    assert list(read_pairs(path)) == rows


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_nesting_is_limited_but_brackets_in_text_are_not(write, name):
    def nested(depth):
        return f'{{"x": "{"[" * 500}", "y": "b", "z": {"[" * depth}{"]" * depth}}}\n'

    assert list(read_pairs(write(name, nested(99)))) == [("[" * 500, "b")]
    for depth in (100, 10**5):
        with pytest.raises(InputError, match="nested over 100 levels"):
            list(read_pairs(write(name, nested(depth))))


def test_too_many_columns_are_refused(write):
    with pytest.raises(InputError, match=r"over 100,000 columns.*`separator=`"):
        list(read_pairs(write("a.csv", "a," * 100_001)))


def test_the_longest_real_documents_are_within_the_limit(data):
    assert sum(1 for _ in read_texts(data / "streams/state-of-the-union.txt.gz")) == 233


def test_a_glob_reads_files_in_order_each_with_its_own_header(write, tmp_path, caplog):
    write("part-2.csv", FORMATS["csv"](PAIRS[2:]))
    write("part-1.csv", FORMATS["csv"](PAIRS[:2]))
    write("part-3.csv", "")
    caplog.set_level("INFO")
    pairs = read_pairs(tmp_path / "part-*.csv")
    assert list(pairs) == PAIRS
    assert len(pairs.paths) == 3
    assert len(caplog.messages) == 1
    assert list(read_pairs(write("odd[1].tsv", tsv()))) == PAIRS


@pytest.mark.parametrize("kind", FORMATS)
def test_batches_are_full_until_the_last(write, small_blocks, kind):
    rows = numbered(201)
    pairs = read_pairs(write(f"a.{kind}", FORMATS[kind](rows)))
    first, last = pairs.batches(200)
    assert (first.xs, last.ys) == ([x for x, _ in rows[:200]], [rows[200][1]])
    first, _ = pairs.batches(200, arrow=True)
    assert first.ys.type == pa.large_string()
    assert first.ys.to_pylist() == [y for _, y in rows[:200]]


def through_workers(shards):
    return [row for shard in shards for row in pickle.loads(pickle.dumps(shard))]


@pytest.mark.parametrize("kind", [*FORMATS, "gzip", "utf-16", "stdin"])
@pytest.mark.parametrize("count", [1, 3, 7])
def test_shards_cover_the_records_once_in_order(write, stdin, small_blocks, kind, count):
    rows = numbered(400)
    content = FORMATS.get(kind, FORMATS["csv"])(rows)
    content = gzip.compress(content) if kind == "gzip" else content
    content = content.decode().encode(kind) if kind == "utf-16" else content
    shards = read_pairs(stdin(content) if kind == "stdin" else write("a", content)).shards(count)
    assert len(shards) == count
    assert through_workers(shards) == rows


def test_shards_of_aligned_files_globs_and_tiny_files(write, tmp_path, small_blocks):
    texts = [f"line {n}" for n in range(500)]
    np.save(tmp_path / "y.npy", np.arange(500.0))
    rows = through_workers(read_pairs(write("x", "\n".join(texts)), tmp_path / "y.npy").shards(3))
    assert [(x, y[0]) for x, y in rows] == list(zip(texts, range(500), strict=True))
    for index in range(5):
        write(f"{index}.txt", "\n".join(texts[index * 100 : index * 100 + 100]))
    assert through_workers(read_texts(tmp_path / "*.txt").shards(2)) == texts
    assert len(read_pairs(write("a.tsv", tsv())).shards(99)) == len(PAIRS)


def test_the_account_is_logged_where_files_are_divided(write, caplog):
    caplog.set_level("INFO")
    paths = [write(name, tsv()) for name in ("a.tsv", "b.tsv")]
    how = "TSV with no header; x is column 1, y is column 2"
    assert through_workers(read_pairs(paths[0]).shards(3)) == PAIRS
    assert caplog.messages == [f"{paths[0]}: {how}; 4 pairs"]
    read_pairs(paths).shards(2)  # whole files, which only the workers read
    assert caplog.messages[1:] == [f"{paths[0]} and 1 more: {how}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_aligned_shards_start_below_headers_and_pass_bad_lines(write, small_blocks, encoding):
    rows = [(f"Où est le café {n} ?", "y" * (n % 9)) for n in range(900)]
    x = write("x", "\r\n".join(["en", *(x for x, _ in rows)]).encode(encoding))
    lines = [b"\xff" if n == 400 else y.encode() for n, (_, y) in enumerate(rows)]
    y = write("y", b"\n".join(["éé".encode(), *lines, b""]))
    with pytest.warns(UserWarning, match="skipped 1 bad row; .*line 402"):
        shards = read_pairs(x, y, header=True, skip_bad_rows=True).shards(7)
    assert through_workers(shards) == rows[:400] + rows[401:]


def test_standard_input_is_read_many_times_unless_streamed(stdin, small_blocks):
    rows = numbered(4000)
    pairs = read_pairs(stdin(FORMATS["csv"](rows)))
    assert list(pairs) == list(pairs) == rows
    pairs = read_pairs(stdin(FORMATS["csv"](rows)))
    assert [x for batch in pairs.batches(999, once=True) for x in batch.xs] == [x for x, _ in rows]
    with pytest.raises(InputError, match="cannot be read again"):
        list(pairs)


@pytest.fixture
def open_pipe():
    reader, writer = os.pipe()
    yield f"/dev/fd/{reader}", lambda data: os.write(writer, data)
    os.close(writer)
    os.close(reader)


def test_an_open_pipe_yields_what_has_arrived(open_pipe):
    path, send = open_pipe
    batches = read_pairs(path).batches(1000, once=True)
    send(b"a\tb\n")
    assert next(batches).xs == ["a"]
    send(b"c\td\ne\t")
    assert next(batches).xs == ["c"]


def test_requests_are_answered_before_the_pipe_closes(open_pipe):
    path, send = open_pipe
    requests = read_json_lines(path)
    for number in (1, 2):
        send(b'{"q": "\xc3\xa9"}\n')
        assert next(requests) == (number, {"q": "é"})
