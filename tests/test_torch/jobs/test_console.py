import errno
import json
import logging
import os
import subprocess
import sys
import warnings

import pytest
import torch
import typer

from phsic_torch import PHSIC, Linear, StreamingPMI, load, save
from phsic_torch.cli.console import print_table, reported
from tests.run_cli import run_cli
from tests.test_torch.files.samples import tsv


def counted(path, rows, **options):
    model = StreamingPMI(min_count=1, **{"counter": "exact", **options})
    model.update(*zip(*rows, strict=True))
    save(model, path)
    return path


def test_merge_adds_the_counts(tmp_path):
    counted(tmp_path / "part-1", [("a", "b"), ("c", "d")])
    counted(tmp_path / "part-2", [("c", "d"), ("c", "d")])
    assert run_cli("merge", tmp_path / "part-*", "-o", tmp_path / "all").code == 0
    assert load(tmp_path / "all").pmi("a", "b") == pytest.approx(2)


def test_merge_refuses_what_does_not_fit(tmp_path):
    a = counted(tmp_path / "a", [("a", "b")])
    b = counted(tmp_path / "b", [("a", "b")], counter="count-min", memory="64KB")
    for arguments, message in [
        ((a, b, "-o", tmp_path / "all"), "b cannot be merged with"),
        ((a, b, "-o", a), "both an input and an output"),
        ((a, "-o", tmp_path / "all"), "at least two"),
    ]:
        result = run_cli("merge", *arguments)
        assert (result.code, result.err.count("\n")) == (1, 1)
        assert message in result.err
    assert not (tmp_path / "all").exists()


def test_info_as_a_table_and_as_json(tmp_path):
    path = counted(tmp_path / "a", [("a", "b"), ("c", "d")])
    assert "kind\tstreaming-pmi\npairs\t2\n" in run_cli("info", path).out
    facts = json.loads(run_cli("info", "-", "--json", stdin=path.read_bytes()).out)
    assert (facts["kind"], facts["pairs"]) == ("streaming-pmi", 2)


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (ValueError("bad\n  value \x1b[2J"), 1, "error: bad value \\x1b[2J\n"),
        (TypeError("bad type"), 1, "error: bad type\n"),
        (OSError(errno.ENOSPC, "Disk full", "out"), 1, "error: out: Disk full\n"),
        (ImportError("needs dask"), 1, "error: needs dask\n"),
        (MemoryError(), 1, "error: out of memory.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_end_in_one_line(capsys, error, code, line):
    def fail():
        raise error

    with pytest.raises(typer.Exit) as end:
        reported(fail)()
    assert (end.value.exit_code, capsys.readouterr().err) == (code, line)


def test_warnings_and_notices_are_said_once(capsys):
    def grumble():
        warnings.simplefilter("always")
        for _ in range(2):
            warnings.warn("two\nlines", stacklevel=1)
            logging.getLogger("phsic_torch").warning("a guess")

    reported(grumble)()
    assert capsys.readouterr().err == "warning: two lines\nnote: a guess\n"


@pytest.mark.parametrize("terminal", [True, False])
def test_tables_show_text_as_text(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "dumb")
    print_table(["text", "n"], [("[bold]:smile:\x1b[2J\t\n", 12345678.0)])
    out = capsys.readouterr().out
    assert "[bold]:smile:\\x1b[2J\\t\\n" in out
    assert "12345678" in out.replace(",", "")
    assert "\x1b" not in out


def test_joined_phrases_cannot_steer_a_terminal(write):
    pty = pytest.importorskip("pty")
    screen, terminal = pty.openpty()
    text = write("a.txt", "New York\x1b[2J\nIn New York\n")
    assert run_cli("phrases", text, "--min-count", 2, "-o", os.ttyname(terminal)).code == 0
    assert os.read(screen, 14) == b"New_York\\x1b[2"
    os.close(screen)
    os.close(terminal)


def test_a_closed_pipe_ends_quietly_and_output_is_utf8_in_any_locale(write):
    path = write("a.tsv", tsv([(f"é{n}", f"ß{n}") for n in range(20_000)]))
    command = [sys.executable, "-c", "from phsic_torch.cli.app import main; main()", "pmi", path]
    command += ["--pairs", "--no-header", "--min-count", "1", "--counter", "exact"]
    ascii_locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ascii_locale
    ) as process:
        process.stdout.readline()
        assert process.stdout.readline().decode().startswith("é")
        process.stdout.close()
        complaints = process.stderr.read().decode()
    assert process.returncode == 141
    assert "error" not in complaints.lower()


def test_merged_scorers_score_as_one_fit(tmp_path):
    xs, ys = torch.randn(2, 40, 3, generator=torch.Generator().manual_seed(0))
    for name, rows in (("a", slice(0, 15)), ("b", slice(15, 40))):
        save(PHSIC(Linear()).fit(xs[rows], ys[rows]), tmp_path / name)
    assert run_cli("merge", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "all").code == 0
    xs_c, ys_c = xs - xs.mean(0), ys - ys.mean(0)
    expected = ((xs_c @ xs_c.T) * (ys_c @ ys_c.T)).mean(1)
    assert load(tmp_path / "all").score(xs, ys).tolist() == pytest.approx(
        expected.tolist(), abs=1e-4
    )
    other_kind = run_cli("merge", tmp_path / "a", counted(tmp_path / "c", [("a", "b")]), "-o", "-")
    assert "is of kind phsic but" in other_kind.err


def test_arguments_in_a_message_become_the_flags_of_the_command(capsys):
    def command(**_):
        raise ValueError("pass `header=False`, `x=`, `keep='end'` or `format='text'`, not `a=1`")

    with pytest.raises(typer.Exit):
        reported(command)(header=None, x=None, keep_end=False, format=None)
    expected = "error: pass --no-header, --x, --keep-end or --format text, not `a=1`\n"
    assert capsys.readouterr().err == expected
