import gzip
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from phsic_streaming.counters import COUNTERS
from phsic_streaming.counts import StreamCounts
from phsic_torch import InputError, StreamingPMI, load, save
from phsic_torch.counting import inputs
from tests.test_streaming import oracle
from tests.test_torch.counting.test_inputs import counts_of

DOCUMENTS = oracle.zipf_documents(1200, length=8)
LINES = [" ".join(words) + "\n" for words in DOCUMENTS]
PHSIC = Path(sys.executable).with_name("phsic")


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines))
    return path


@pytest.mark.parametrize("counter", COUNTERS)
def test_ctrl_c_in_mid_count_saves_and_the_rerun_matches_an_unbroken_one(
    tmp_path, monkeypatch, counter
):
    files = [write(tmp_path / "a.txt", LINES[:150]), write(tmp_path / "b.txt", LINES[150:400])]
    options = {"memory": "600B", "counter": counter, "buffer": 70}
    StreamingPMI(**options).update_files(files, 2, checkpoint=tmp_path / "whole")

    monkeypatch.setattr(inputs, "_TEXTS_PER_BATCH", 33)
    store, calls = StreamCounts.store, []

    def store_and_interrupt(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        store(*arguments)

    monkeypatch.setattr(StreamCounts, "store", store_and_interrupt)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        StreamingPMI(**options).update_files(files, 2, checkpoint=tmp_path / "part")
    signal.signal(signal.SIGINT, earlier)
    model = load(tmp_path / "part")
    assert [mark.records for mark in model.ledger.bookmarks] == [150, 66]
    model.update_files(files, 2, checkpoint=tmp_path / "part")
    assert (tmp_path / "part").read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_grown_moved_or_recompressed_file_is_not_counted_twice(tmp_path):
    model = StreamingPMI().update_files(write(tmp_path / "log.txt", LINES[:3]), 1)
    model.update_files(write(tmp_path / "log.txt", LINES[:1100]), 1)
    (tmp_path / "old.txt.gz").write_bytes(gzip.compress("".join(LINES).encode()))
    model.update_files(tmp_path / "old.txt.gz", 1)
    assert counts_of(model) == oracle.pair_counts(DOCUMENTS, 1)


def test_new_files_are_counted_whole_even_if_they_start_alike(tmp_path):
    model = StreamingPMI().update_files(write(tmp_path / "a.txt", LINES), 1)
    with pytest.warns(UserWarning, match="32 records or more that came before in a.txt"):
        model.update_files(write(tmp_path / "b.txt", LINES[:50]), 1)
    with pytest.warns(UserWarning, match="not the a.txt counted before"):
        model.update_files(write(tmp_path / "other" / "a.txt", LINES[7:20]), 1)
    assert counts_of(model) == oracle.pair_counts(DOCUMENTS + DOCUMENTS[:50] + DOCUMENTS[7:20], 1)


def test_an_edited_file_or_another_window_is_refused(tmp_path):
    path = write(tmp_path / "a.txt", LINES[:100])
    model = StreamingPMI().update_files(path, 1)
    with pytest.raises(ValueError, match="counted as window 1, not window 2"):
        model.update_files(path, 2)
    with pytest.raises(InputError, match="but then differs"):
        model.update_files(write(path, [*LINES[:50], "new words\n", *LINES[51:]]), 1)
    assert counts_of(model) == oracle.pair_counts(DOCUMENTS[:100], 1)


def test_an_error_leaves_the_checkpoint_and_mending_the_file_finishes_the_count(tmp_path):
    save(StreamingPMI(), tmp_path / "saved")
    before = (tmp_path / "saved").read_bytes()
    files = [write(tmp_path / "a.tsv", ["a\tb\t2\n"]), write(tmp_path / "b.tsv", ["a\tb\t.5\n"])]
    model, options = StreamingPMI(), {"pairs": True, "weight": 3, "header": False}
    with pytest.raises(InputError, match=r"b\.tsv.*pair 1 has 0\.5"):
        model.update_files(files, checkpoint=tmp_path / "saved", **options)
    assert (tmp_path / "saved").read_bytes() == before
    write(files[1], ["a\tb\t5\n"])
    assert counts_of(model.update_files(files, **options)) == {("a", "b"): 7}


def conllu(*sentences):
    for sentence in sentences:
        if sentence == "new":
            yield "# newdoc\n"
            continue
        for number, token in enumerate(sentence.split(), 1):
            yield "\t".join([str(number), *token.split("/"), *"______"]) + "\n"
        yield "\n"


def test_conllu_tags_lemmas_documents_and_sentences(tmp_path):
    first = "ran/run/VERB and/and/CCONJ fell/fall/VERB"
    lines = conllu("new", first, "rose/rise/VERB", "new", "sang/sing/VERB")
    path = write(tmp_path / "a.conllu", lines)
    verbs = StreamingPMI().update_files(path, pos="verb", lemmas=True)
    assert counts_of(verbs) == oracle.pair_counts([["run", "fall", "rise"]])
    assert counts_of(StreamingPMI().update_files(path, 1, pos=["VERB"])) == {}
    assert counts_of(StreamingPMI().update_files(path, 2, pos=["VERB"])) == {("ran", "fell"): 1}


def test_real_conllu_verbs(data):
    path, documents = data / "streams" / "en_ewt-ud-dev.conllu", []
    for line in path.read_text(encoding="utf-8").split("\n"):
        cells = line.split("\t")
        if line.startswith("# newdoc"):
            documents.append([])
        elif cells[0].isdigit() and cells[3] == "VERB":
            documents[-1].append(cells[1] if cells[2] == "_" else cells[2])
    model = StreamingPMI().update_files(path, pos="VERB", lemmas=True)
    assert counts_of(model) == oracle.pair_counts(documents)


def test_the_longest_real_documents_are_within_the_limit(data):
    with gzip.open(data / "streams" / "state-of-the-union.txt.gz", "rt", encoding="utf-8") as lines:
        words = max((line.split() for line in lines), key=lambda words: len(set(words)))
    model = StreamingPMI().update_documents([words])
    assert model.summary()["pairs"] == len(words) * (len(words) - 1)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_an_endless_pipe_is_saved_and_resumes_under_another_hash_seed(tmp_path):
    options = ["--window", "2", "--counter", "count-min", "--memory", "4KB", "--buffer", "64"]
    saved = tmp_path / "saved"
    with subprocess.Popen(
        [PHSIC, "pmi", "-", *options, "--save", saved, "--checkpoint-every", "0.1"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    ) as process:
        process.stdin.write("".join(LINES[:200]))
        process.stdin.flush()
        deadline = time.monotonic() + 60
        while not saved.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        checkpoint = load(saved)  # all that a kill would leave
        process.terminate()
        out, err = process.stdout.read(), process.stderr.read()
    assert process.returncode == 130 and "is saved in" in err and out.startswith("x\ty\t")
    whole = StreamingPMI(memory="4KB", counter="count-min", buffer=64).update_documents(
        DOCUMENTS, 2
    )
    with pytest.warns(UserWarning, match="unreliable"):
        for model in (checkpoint, load(saved)):
            assert model.update_documents(DOCUMENTS[200:], 2).lists() == whole.lists()
