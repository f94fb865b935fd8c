import gzip
import subprocess
import sys

import pytest

from phsic_torch import StreamingPMI, load
from tests.run_cli import run_cli
from tests.test_streaming import oracle
from tests.test_torch.counting.test_files import conllu

DOCUMENTS = oracle.zipf_documents(300)
TEXT = "".join(" ".join(words) + "\n" for words in DOCUMENTS)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)


def table(*arguments, stdin=b""):
    code, out, err = run_cli("pmi", *arguments, stdin=stdin)
    assert code == 0, err
    return [line.split("\t") for line in out.splitlines()]


@pytest.mark.parametrize(
    ("flags", "pairing"),
    [((), ()), (("--window", 2), (2,)), (("--window", 2, "--two-sided"), (2, True))],
)
def test_tsv_holds_the_true_lists(flags, pairing):
    header, *rows = table("text.txt", *flags, "--top-k", 2, "--min-count", 3)
    counts = oracle.pair_counts(DOCUMENTS, *pairing)
    scores = oracle.pmi_table(counts)
    assert header == ["x", "y", "pmi", "count"] and oracle.accuracy(rows, counts, 2, 3) == 1
    for x, y, score, count in rows:
        assert (float(score), int(count)) == (pytest.approx(scores[x, y], abs=1e-5), counts[x, y])


def test_gzip_on_standard_input():
    assert table("-", stdin=gzip.compress(TEXT.encode())) == table("text.txt")


def test_weighted_pairs_keep_their_text(tmp_path):
    (tmp_path / "p.csv").write_text('source,n,target\nNA,7,"a\tb"\n007,7,\x1b[1m\n')
    rows = table("p.csv", "--pairs", "--weight", "n", "--measure", "npmi")
    assert rows[0][2] == "npmi"
    assert rows[1:] == [["NA", "a\\tb", "1", "7"], ["007", "\\x1b[1m", "1", "7"]]


def test_baskets_count_cells_and_a_resumed_count_goes_on_so(write):
    baskets = [["oat milk", "rye bread"], ["tea"], ["rye bread", "salt, coarse", "oat milk"]]
    write("a.csv", 'oat milk,rye bread\ntea\nrye bread,"salt, coarse",oat')
    table("a.csv", "--baskets", "--save", "saved")
    write("a.csv", 'oat milk,rye bread\ntea\nrye bread,"salt, coarse",oat milk\n')
    rows = table("a.csv", write("b.csv", "tea,jam\n"), "--resume", "saved", "--min-count", 1)
    counts = {(x, y): int(count) for x, y, _, count in rows[1:]}
    assert counts == oracle.pair_counts([*baskets, ["tea", "jam"]])


def test_real_baskets(data):
    path = data / "tables/groceries.csv.gz"
    assert "--baskets" in run_cli("pmi", path).err
    assert "baskets" not in run_cli("pmi", path, "--pairs").err
    baskets = [line.split(",") for line in gzip.decompress(path.read_bytes()).decode().splitlines()]
    model = StreamingPMI().update_files(path, baskets=True)
    first, with_milk = model.frequencies()[0], [row for row in baskets if "whole milk" in row]
    assert (first.word, first.count) == ("whole milk", len(with_milk))
    assert model.count("whole milk", "curd") == sum("curd" in row for row in with_milk)


def test_lower_casing_and_stop_words(tmp_path):
    (tmp_path / "stop.txt").write_text("of\n\nthe\n")
    options = "--window", 1, "--min-count", 1, "--lowercase", "--stop-words", "stop.txt"
    assert table("-", *options, stdin="Cup of Green tea.\nThe END\n")[1:] == [
        ["green", "tea", "0", "1"]
    ]


def test_words_cues_best_pairs_and_health():
    model = StreamingPMI().update_documents(DOCUMENTS)
    for flags, expected in (
        (("--word", "w3"), model.top("w3")),
        (("--cue", "w3", "--cue", "w4"), model.top_for_cues(["w3", "w4"])),
        (("--best", 4), model.best_pairs(4)),
    ):
        assert [row[1] for row in table("text.txt", *flags)[1:]] == [row.y for row in expected]
    report = dict(table("text.txt", "--memory", "1KB", "--health"))
    assert report["reliable"] == "False" and float(report["estimated_mutual_information"]) > 0
    assert "warning: the lists are unreliable" in run_cli("pmi", "text.txt", "--memory", "1KB").err


def test_resume_keeps_the_settings_and_skips_what_it_has_seen():
    half = "".join(TEXT.splitlines(keepends=True)[:150])
    table("-", "--window", 2, "--top-k", 3, "--save", "saved", stdin=half)
    whole = table("text.txt", "--window", 2, "--top-k", 3)
    assert table("-", "--resume", "saved", stdin=TEXT) == whole
    assert table("-", "--resume", "saved", "--save", "saved", stdin=TEXT[len(half) :]) == whole
    relisted = "--top-k", 1, "--measure", "t-score"
    assert table("--resume", "saved", *relisted) == table("text.txt", "--window", 2, *relisted)


def test_merge_and_info():
    for name in "ab":
        table("text.txt", "--save", name)
    assert run_cli("merge", "a", "b", "-o", "both").code == 0
    counts = oracle.pair_counts(DOCUMENTS)
    assert load("both").count("w0", "w1") == 2 * counts["w0", "w1"]
    assert f"pairs\t{2 * counts.total()}\n" in run_cli("info", "both").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give the files"),
        ("absent.txt", "no such file"),
        ("-", "holds no records"),
        ("text.txt --pairs --window 2", "only one of"),
        ("text.txt --two-sided", "needs a window"),
        ("text.txt --weight 3", "--weight is only for --pairs"),
        ("text.txt --best 2 --health", "only one of"),
        ("text.txt --memory 256", "a size with a unit"),
        ("text.txt --baskets --pairs", "--baskets cannot go with --pairs"),
        ("text.txt --resume saved --baskets", "not window 1 of basket items"),
        ("text.txt --memory 9000TB", "smaller budget"),
        ("text.txt --save text.txt", "both an input and an output"),
        ("text.txt --save new --checkpoint-every 0", "positive number"),
        ("text.txt --pos VERB", "plain text has no tags"),
        ("saved", "give a count to --resume"),
        ("text.txt --resume text.txt", "not a file saved"),
        ("text.txt --resume saved --window 3", "is of window 1, not window 3"),
        ("text.txt --resume saved --memory 2MB", "another --memory"),
    ],
)
def test_mistakes_get_one_line(tmp_path, arguments, message):
    StreamingPMI().update_files("text.txt", 1, checkpoint="saved")
    code, out, err = run_cli("pmi", *arguments.split())
    assert (code, out) == (1, "") and message in err and err.count("\n") == 1
    assert (tmp_path / "text.txt").read_text() == TEXT


def test_conllu_in_a_pipe_is_not_taken_for_prose():
    text = "".join(conllu("new", "a/a/X b/b/X"))
    assert "--format conllu" in run_cli("pmi", "-", stdin=text).err
    assert len(table("-", "--format", "conllu", "--min-count", 1, stdin=text)) == 3


def test_a_misspelt_tag_is_named():
    text = "".join(conllu("new", "a/a/VERB b/b/NOUN"))
    assert "has the tag VREB:" in run_cli("pmi", "-", "--pos", "VREB,NOUN", stdin=text).err
    assert "has the tag" not in run_cli("pmi", "-", "--pos", "verb,NOUN", stdin=text).err


def test_a_cold_start_imports_no_more_than_counting_needs(write):
    program = """if True:
        import gc, sys
        from phsic_torch.cli.app import app
        app(["pmi", sys.argv[1], "--min-count", "1"], standalone_mode=False)
        unneeded = {"pandas", "numba", "phsic_torch.api", "phsic_kernels.encoders"}
        assert not unneeded & set(sys.modules)
        assert gc.isenabled()
    """
    command = [sys.executable, "-c", program, write("a.txt", "hot tea\n")]
    assert b"hot\ttea\t1\t1" in subprocess.check_output(command)
