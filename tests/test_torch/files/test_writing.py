import codecs
import csv
import gzip
import io
import json
import math
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from phsic_torch import InputError, read_pairs
from phsic_torch.io import (
    all_or_none,
    atomic_write,
    atomic_writes,
    check_outputs,
    write_scored,
    write_selected,
)

from .samples import COMPRESSORS, FORMATS, PAIRS, json_lines, numbered, parquet, spreadsheet, tsv
from .test_structured import CHATS

ALTERNATE = np.array([True, False, True, False])


def lengths(batch):
    return [-len(x) / 2 if len(x) else math.nan for x in batch.xs]


def read_csv(text, **dialect):
    return list(csv.DictReader(io.StringIO(text, newline=""), **dialect))


READERS = {
    "tsv": lambda path: read_csv(path.read_text("utf-8"), delimiter="\t"),
    "csv": lambda path: read_csv(path.read_text("utf-8")),
    "jsonl": lambda path: [json.loads(line) for line in path.read_bytes().splitlines()],
    "json": lambda path: json.loads(path.read_bytes()),
    "parquet": lambda path: pq.read_table(path).to_pylist(),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_record_gets_its_score_in_its_format(write, tmp_path, small_blocks, kind):
    rows = [*PAIRS * 50, ("", "unscorable")]
    output = tmp_path / f"out.{kind}"
    write_scored(read_pairs(write(f"a.{kind}", FORMATS[kind](rows))), lengths, output)
    *scored, last = READERS[kind](output)
    assert [(r["context"], r["response"], float(r["score"])) for r in scored] == [
        (x, y, -len(x) / 2) for x, y in rows[:-1]
    ]
    assert last["score"] is None if "json" in kind else math.isnan(float(last["score"]))


def test_an_earlier_score_is_kept(write, capsys):
    write_scored(read_pairs(write("a.csv", "context,response,Score\nab,c,9\n")), lengths)
    write_scored(read_pairs(write("a.jsonl", '{"x": "ab", "y": 1e5, "score": 9}\n')), lengths)
    assert capsys.readouterr().out.splitlines() == [
        "context,response,Score,score_2",
        "ab,c,9,-1",
        '{"x": "ab", "y": 1e5, "score": 9, "score_2": -1}',
    ]


@pytest.mark.parametrize("cell", ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =1", "\t=1"])
def test_composed_csv_cannot_run_a_formula(write, tmp_path, cell):
    pairs = read_pairs(write("a.csv", spreadsheet([(cell, "-5")])))
    write_scored(pairs, lengths, tmp_path / "scored.csv")
    (row,) = READERS["csv"](tmp_path / "scored.csv")
    assert (row["context"], row["response"]) == ("'" + cell, "-5")
    write_selected(pairs, np.array([True]), [tmp_path / "kept.csv"])
    assert (tmp_path / "kept.csv").read_bytes() == (tmp_path / "a.csv").read_bytes()


def test_composed_tsv_shows_control_characters_as_text(write, capsys):
    write_scored(read_pairs(write("x", "a\tb\n\n"), write("y", "\x1b[2J\nz\u2028\n")), lengths)
    write_scored(read_pairs(write("a.tsv", 'ab\t"c\nd"\nef\t\x1b[2J\ngh\ti\n')), lengths)
    assert capsys.readouterr().out == (
        "a\\tb\t\\x1b[2J\t-1.5\n\tz\\u2028\tnan\nab\tc\\nd\t-1\nef\t\\x1b[2J\t-1\ngh\ti\t-1\n"
    )


def test_scored_tsv_keeps_marks_of_direction(write, tmp_path):
    write_scored(read_pairs(write("a.tsv", "a\u200f b\tc\n")), lengths, tmp_path / "o.tsv")
    assert (tmp_path / "o.tsv").read_text("utf-8").startswith("a\u200f b\tc\t")


def test_kept_records_cannot_steer_a_terminal(write):
    screen, terminal = pty.openpty()
    pairs = read_pairs(write("a.tsv", "\x1b[2Jhi\tthere\n"))
    write_selected(pairs, np.array([True]), [os.ttyname(terminal)])
    assert os.read(screen, 99).rstrip() == b"\\x1b[2Jhi\tthere"
    os.close(screen)
    os.close(terminal)


def test_vectors_and_score_only_give_one_number_a_line(write, tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.ones((2, 4)))
    write_scored(read_pairs(tmp_path / "x.npy", tmp_path / "x.npy"), lengths)
    write_scored(read_pairs(write("a.csv", spreadsheet(PAIRS[:1]))), lengths, score_only=True)
    assert capsys.readouterr().out == "-2\n-2\n-9\n"


def test_nothing_is_printed_for_a_file_with_a_late_error(write, small_blocks, capsys):
    with pytest.raises(InputError, match="line 401"):
        write_scored(read_pairs(write("a.tsv", tsv(PAIRS * 100) + "alone\n")), lengths)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "cp1252"),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_selected_records_keep_their_bytes(write, tmp_path, mark, encoding, end):
    top = ["sep=;", "My title", "", "ID;Context;Response"]
    rows = ['1;"café";=b', f'2;"two{end}lines";c ', "3; d;007", '4;e;"f ""g"""']

    def encoded(lines):
        return mark + "".join(line + end for line in lines).encode(encoding)

    pairs = read_pairs(write("a.csv", encoded(top + rows)))
    write_selected(pairs, ALTERNATE, [tmp_path / "kept"], rejected=[tmp_path / "rest"])
    assert (tmp_path / "kept").read_bytes() == encoded(top + rows[::2])
    assert (tmp_path / "rest").read_bytes() == encoded(top + rows[1::2])


@pytest.mark.parametrize("kind", FORMATS)
def test_selection_in_every_format_across_files(write, tmp_path, small_blocks, kind):
    rows = numbered(300)
    write(f"in-1.{kind}", FORMATS[kind](rows[:100]).rstrip(b"\r\n"))
    write(f"in-2.{kind}", FORMATS[kind](rows[100:]))
    pairs, output = read_pairs(tmp_path / "in-*"), tmp_path / f"out.{kind}"
    write_selected(pairs, np.arange(300) % 3 == 0, [output])
    assert [tuple(record.values()) for record in READERS[kind](output)] == rows[::3]
    write_selected(pairs, np.zeros(300, dtype=bool), [output])
    assert READERS[kind](output) == []


def test_unlike_files_do_not_go_into_one_output(write, tmp_path):
    pairs = read_pairs([write("a.tsv", tsv()), write("b.csv", spreadsheet())])
    with pytest.raises(InputError, match="differ in format"):
        write_selected(pairs, np.ones(8, dtype=bool), [tmp_path / "out"])


def test_aligned_files_stay_aligned(write, tmp_path):
    vectors = np.arange(8, dtype=">i2").reshape(4, 2)
    np.save(tmp_path / "y.npy", np.asfortranarray(vectors))
    pairs = read_pairs(write("x", "a\r\nb\r\n\r\nd\r\n"), tmp_path / "y.npy")
    write_selected(pairs, ALTERNATE, [tmp_path / "x.kept", tmp_path / "kept.npy"])
    assert (tmp_path / "x.kept").read_bytes() == b"a\r\n\r\n"
    kept = np.load(tmp_path / "kept.npy")
    assert (kept.dtype, kept.tolist()) == (vectors.dtype, vectors[::2].tolist())
    with pytest.raises(ValueError, match="two outputs"):
        write_selected(pairs, ALTERNATE, [tmp_path / "one"])


@pytest.mark.parametrize(("kind", "dump"), [("jsonl", json_lines), ("parquet", parquet)])
def test_each_flag_selects_a_whole_chat(write, tmp_path, kind, dump):
    pairs = read_pairs(write(f"a.{kind}", dump(CHATS)))
    write_selected(pairs, np.array([False, False, True]), [tmp_path / "out"], [tmp_path / "rest"])
    assert READERS[kind](tmp_path / "out") == CHATS[2:]
    assert READERS[kind](tmp_path / "rest") == CHATS[:2]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_suffix_chooses_the_compression(write, tmp_path, kind, suffix):
    output = tmp_path / f"out.{kind}.{suffix}"
    write_selected(read_pairs(write("a", FORMATS[kind](PAIRS))), ALTERNATE, [output])
    assert output.read_bytes()[:2] == COMPRESSORS[suffix](b"a")[:2]
    assert list(read_pairs(output)) == PAIRS[::2]


@pytest.mark.parametrize("count", [3, 5])
def test_a_mask_of_another_length_writes_nothing(write, count):
    output = write("out.tsv", "earlier")
    with pytest.raises(InputError, match=f"4 pairs, but {count}"):
        write_selected(read_pairs(write("a.tsv", tsv())), np.ones(count, dtype=bool), [output])
    assert output.read_text() == "earlier"


def test_an_input_is_refused_as_an_output_under_any_name(write, tmp_path):
    path = write("a.tsv", tsv())
    (tmp_path / "soft").symlink_to(path)
    (tmp_path / "hard").hardlink_to(path)
    for alias in (path, tmp_path / "soft", tmp_path / "hard", f"{tmp_path}/./a.tsv"):
        with pytest.raises(ValueError, match="both an input and an output"):
            write_selected(read_pairs(path), ALTERNATE, [alias])
    assert path.read_bytes() == tsv().encode()


def test_outputs_are_checked_before_the_work(tmp_path):
    check_outputs([os.devnull, os.devnull, None, tmp_path / "new"], [None, os.devnull])
    for outputs, message in [
        ([tmp_path / "a", tmp_path / "a"], "two outputs"),
        (["-", "-"], "two outputs"),
        ([tmp_path], "is a folder"),
        ([tmp_path / "no" / "a"], "folder does not exist"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            check_outputs(outputs, [])


def test_an_error_leaves_every_earlier_file_and_no_litter(write, tmp_path):
    paths = [write("a", "earlier"), tmp_path / "b.gz"]
    with pytest.raises(KeyboardInterrupt), atomic_writes(paths) as streams:
        for stream in streams:
            stream.write(b"later")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "earlier")]


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_write_that_fails_among_others_replaces_nothing(write):
    first, second = write("a", "old"), write("b", "old")
    with all_or_none():
        with pytest.raises(KeyError), atomic_write(first) as file:
            file.write(b"half")
            raise KeyError
        with atomic_write(second) as file:
            file.write(b"new")
        assert second.read_text() == "old"
    assert (first.read_text(), second.read_text()) == ("old", "new")


def test_a_full_second_output_keeps_the_first_as_it_was(write):
    first = write("a", "earlier")
    with pytest.raises(OSError, match="No space"), atomic_writes([first, "/dev/full"]) as streams:
        for stream in streams:
            stream.write(b"later")
    assert first.read_text() == "earlier"


def test_modes_and_links_are_kept(write, tmp_path):
    private, usual = write("private", "a"), write("usual", "a")
    private.chmod(0o600)
    (tmp_path / "link").symlink_to(private)
    for name in ("link", "new"):
        with atomic_write(tmp_path / name) as stream:
            stream.write(b"b")
    assert (tmp_path / "link").is_symlink()
    assert (private.read_text(), private.stat().st_mode & 0o777) == ("b", 0o600)
    assert (tmp_path / "new").stat().st_mode == usual.stat().st_mode


def test_pipes_and_devices_are_written_in_place(tmp_path, capfd):
    fifo = tmp_path / "fifo.gz"
    os.mkfifo(fifo)
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    for path in (fifo, os.devnull, "/dev/stdout", "-"):
        with atomic_write(path) as stream:
            stream.write(b"text")
    assert gzip.decompress(os.read(reader, 99)) == b"text"
    os.close(reader)
    assert fifo.is_fifo()
    assert capfd.readouterr().out.startswith("text")


WRITER = """
import resource, signal, sys
from phsic_torch.io import atomic_write
if sys.argv[2] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
with atomic_write(sys.argv[1]) as stream:
    stream.write(b"later" * 100_000)
    print("half way", flush=True)
    sys.stdin.read()
"""


def test_a_kill_leaves_the_earlier_file_whole(write, tmp_path):
    path = write("a", "earlier")
    command = [sys.executable, "-c", WRITER, path, "kill"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"half way\n"
        writer.send_signal(signal.SIGKILL)
        assert writer.wait() == -signal.SIGKILL
    assert path.read_text() == "earlier"
    assert max(file.stat().st_size for file in tmp_path.iterdir()) == 500_000


def test_a_disk_that_fills_leaves_the_earlier_file_whole(write, tmp_path):
    path = write("a", "earlier")
    result = subprocess.run(
        [sys.executable, "-c", WRITER, path, "full"], capture_output=True, input=b""
    )
    assert f"File too large: '{path}'" in result.stderr.decode()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
