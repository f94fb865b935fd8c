"""Words, sentences and paragraphs as users meet them."""

import csv
import json
import textwrap
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from phsic_streaming import backends, words
from phsic_torch import StreamingPMI, load, save
from tests.run_cli import run_cli
from tests.test_streaming import oracle
from tests.test_torch.counting.test_files import conllu, write
from tests.test_torch.counting.test_inputs import counts_of

RELEASED = Path(__file__).parents[2] / "fixtures" / "streaming-pmi.v1.phsic"
SENTENCES = [
    [w.title() for w in words[:1]] + words[1:]
    for words in oracle.zipf_documents(120, length=12)
    if words
]
PARAGRAPHS = [
    " ".join(" ".join(s) + "." for s in SENTENCES[at : at + 20]) for at in range(0, 120, 20)
]
BOOK = "\n\n".join(textwrap.fill(text, 60) for text in PARAGRAPHS) + "\n"


def test_a_word_is_found_and_stopped_in_any_spelling():
    model = StreamingPMI(lowercase=True).update_documents(["I don’t know", "İyi gün, iyi gün"], 1)
    assert model.count("don’t", "know") == model.count("DON'T", "know") == 1
    assert model.count("İYİ", "gün") == 2
    stopped = StreamingPMI(stop_words=["don’t", "iyi"]).update_documents("I don't know İyi so", 2)
    assert counts_of(stopped) == {("I", "know"): 1, ("know", "so"): 1}


def test_a_released_count_keeps_its_word_rules(tmp_path):
    save(load(RELEASED).update_documents(["U.S. ﬁne don’t"], 2), tmp_path / "saved")
    model = load(tmp_path / "saved").update_documents(["U.S. ﬁne don’t"], 2)
    assert [model.count("U", "S"), model.count("ﬁne", "don’t"), model.count("S", "fine")] == [
        2,
        2,
        0,
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_merging_other_word_rules_warns_and_loses_nothing(tmp_path, order):
    old = load(RELEASED).update_documents(["ﬁne day"], 2)
    settings = old.to_state()["settings"] | {"word_rules": 2}
    state = StreamingPMI().to_state() | {"settings": settings}
    new = StreamingPMI.from_state(state, old.ledger.stream.device)
    first, second = [old, new.update_documents(["ﬁne U.S."], 2)][::order]
    with pytest.warns(UserWarning, match="older word rules"):
        save(first.merge(second), tmp_path / "saved")
    merged = load(tmp_path / "saved")
    assert merged.count("ﬁne", "day") == merged.count("fine", "U.S.") == 1


def test_scripts_without_spaces_get_a_hint():
    thai = run_cli("pmi", "-", stdin="ฉันชอบดื่มชาเขียวทุกวัน\nวันนี้ฝนตกหนักมากจริงๆ\n").err
    assert thai.count("--tokenizer whitespace") == 1 and "--min-count" not in thai
    segmented = "pmi", "-", "--word", "東京", "--min-count", 1
    assert "--tokenizer whitespace" in run_cli(*segmented, stdin="東京 に 行く\n").err
    assert "warning" not in run_cli(*segmented, "--tokenizer", "whitespace", stdin="東京 に\n").err


@pytest.mark.parametrize("kind", ["Categorical", "Enum"])
def test_polars_categories(kind):
    pl = pytest.importorskip("polars")
    dtype = pl.Categorical if kind == "Categorical" else pl.Enum(["unused", "tea", "hot", "wet"])
    table = pl.DataFrame({"x": ["hot", "wet"], "y": ["tea", "tea"]}).cast(dtype)
    table = pl.concat([table, table[:1]], rechunk=False)
    model = StreamingPMI().update(table["x"], table["y"]).update(table)
    assert counts_of(model) == {("hot", "tea"): 4, ("wet", "tea"): 2}


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(("window", "between"), [(1, " "), (3, "、"), (50, " ")])
def test_a_long_line_goes_in_pieces_with_the_same_counts(monkeypatch, two_sided, window, between):
    monkeypatch.setattr(words, "_SLICE_BYTES", 100)
    monkeypatch.setattr(backends, "BUFFER_PAIRS", 64)
    documents = [[], SENTENCES[0], [w for s in SENTENCES[:60] for w in s], [], SENTENCES[1], []]
    texts = map(between.join, documents)
    model = StreamingPMI(min_count=1).update_documents(texts, window, two_sided=two_sided)
    truth = oracle.pair_counts(documents, window, two_sided)
    scores = oracle.pmi_table(truth)
    assert counts_of(model) == truth
    assert all(row.score == pytest.approx(scores[row.x, row.y]) for row in model.lists())


@pytest.mark.parametrize("window", [None, 2])
def test_sentences_and_paragraphs(tmp_path, window):
    path = write(tmp_path / "book.txt", BOOK)
    paragraphs = [text.replace(".", "").split() for text in PARAGRAPHS]
    for sentences, documents in ((False, paragraphs), (True, SENTENCES)):
        options = {"sentences": sentences, "paragraphs": True}
        truth = oracle.pair_counts(documents, window)
        assert counts_of(StreamingPMI().update_files(path, window, **options)) == truth
        for given in (BOOK, BOOK.splitlines()):
            assert counts_of(StreamingPMI().update_documents(given, window, **options)) == truth


def test_the_rows_of_a_table_are_never_joined(tmp_path):
    path = write(tmp_path / "a.jsonl", ['{"text": "a b"}\n', '{"text": "c\\nd\\n\\ne f"}\n'])
    model = StreamingPMI().update_files(path, 1, paragraphs=True)
    assert counts_of(model) == {("a", "b"): 1, ("c", "d"): 1, ("e", "f"): 1}


def test_wrapped_text_gets_a_hint_and_a_resumed_count_remembers_the_flags(tmp_path):
    first, second = (write(tmp_path / name, BOOK) for name in ("a.txt", "b.txt"))
    assert "hard-wrapped, and no pair spans two lines: --paragraphs" in run_cli("pmi", first).err
    saved, flags = tmp_path / "saved", ("--window", 2, "--sentences", "--paragraphs")
    assert "warning" not in run_cli("pmi", first, *flags, "--save", saved).err
    write(second, "We\nwon. The end.\n")
    truth = oracle.pair_counts([*SENTENCES, ["We", "won"], ["The", "end"]], 2)
    assert counts_of(load(saved).update_files([first, second], 2)) == truth
    for again in ((), flags[:2], flags):
        run_cli("pmi", first, second, *again, "--resume", saved, "--save", tmp_path / "next")
        assert counts_of(load(tmp_path / "next")) == truth
        (tmp_path / "next").unlink()
    with pytest.raises(ValueError, match="window 2 in sentences of paragraphs against window 2"):
        load(saved).merge(StreamingPMI().update_documents("a b", 2))


def test_conllu_under_another_name_or_after_many_comments(tmp_path):
    lines = ["# a comment\n"] * 22 + list(conllu("new", "a/a/X b/b/X", "c/c/X"))
    model = StreamingPMI().update_files(write(tmp_path / "a.conll", lines), sentences=True)
    assert counts_of(model) == {("a", "b"): 1, ("b", "a"): 1}
    assert "--format conllu" in run_cli("pmi", write(tmp_path / "a.txt", lines)).err


def test_the_lists_go_to_a_file_in_its_format(tmp_path):
    text = write(tmp_path / "a.txt", ["=SUM(A1) a,b\n"])
    command = "pmi", text, "--window", 1, "--min-count", 1, "--tokenizer", "whitespace"
    for name in ("out.tsv", "out.csv", "out.jsonl", "out.parquet"):
        assert run_cli(*command, "-o", tmp_path / name)[:2] == (0, "")
    assert (tmp_path / "out.tsv").read_text() == run_cli(*command).out
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["x", "y", "pmi", "count"], ["'=SUM(A1)", "a,b", "0", "1"]]
    row = {"x": "=SUM(A1)", "y": "a,b", "pmi": 0, "count": 1}
    assert json.loads((tmp_path / "out.jsonl").read_text()) == row
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [row]
    assert "both an input and an output" in run_cli(*command, "-o", text).err
