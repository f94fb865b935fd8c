import itertools
import os
import signal

import pytest

from phsic_torch import StreamingPMI
from phsic_torch.io import read_texts
from tests.run_cli import run_cli
from tests.test_streaming import oracle
from tests.test_torch.counting.test_files import conllu, write

DOCUMENTS = oracle.zipf_documents(800)


@pytest.fixture
def text(tmp_path):
    lines = [" ".join(words) + "\n" for words in DOCUMENTS]
    lines[::100] = ["thinly spread\n"] * 8  # once in each shard
    return write(tmp_path / "text.txt", lines)


@pytest.mark.parametrize("window", [None, 2])
def test_a_cluster_gives_one_machines_lists(cluster, text, window):
    model = StreamingPMI().update_files(text, window, client=cluster)
    expected = (alone := StreamingPMI().update_files(text, window)).lists()
    assert model.frequencies().to_pandas().equals(alone.frequencies().to_pandas())
    assert model.lists() == expected and model.top("thinly")[0].count == 8
    assert model.update_files(text, window, client=cluster).lists() == expected  # not twice


def test_pairs_and_conllu_through_the_command(cluster, tmp_path):
    pairs = oracle.pair_counts(DOCUMENTS, 1).elements()
    write(tmp_path / "pairs.tsv", (f"{x}\t{y}\n" for x, y in pairs))
    for name in "ab":
        write(tmp_path / f"{name}.conllu", conllu(*["new", f"x/x/X {name}/y/X"] * 4))
    for arguments in ([tmp_path / "pairs.tsv", "--pairs"], [tmp_path / "*.conllu", "--lemmas"]):
        code, out, _ = run_cli("pmi", *arguments, "--scheduler", cluster.scheduler.address)
        assert code == 0 and out.count("\n") > 1 and out == run_cli("pmi", *arguments).out


def test_skipped_rows_are_reported_to_the_client(cluster, tmp_path):
    path = write(tmp_path / "pairs.tsv", ["a\tb\n"] * 20 + ["broken\n"])
    with pytest.warns(UserWarning, match="skipped 1 bad row"):
        model = StreamingPMI().update_files(path, pairs=True, skip_bad_rows=True, client=cluster)
    assert model.count("a", "b") == 20


def test_a_counted_file_inside_a_new_one_is_reported_to_the_client(cluster, text, tmp_path):
    model = StreamingPMI().update_files(text, 1)
    with pytest.warns(UserWarning, match="holds the last records counted from text.txt"):
        model.update_files(
            write(tmp_path / "b.txt", ["a b\n", text.read_text()]), 1, client=cluster
        )


@pytest.mark.filterwarnings("ignore:.*is taken as the")
def test_paragraphs_beside_an_empty_file(cluster, tmp_path):
    files = [write(tmp_path / "a.txt", ["a\nb\n\n"] * 13), write(tmp_path / "b.txt", [])]
    model = StreamingPMI().update_files(files, 1, paragraphs=True, client=cluster)
    assert model.update_files(files, 1, client=cluster).count("a", "b") == 13


def test_candidate_lists_are_refused(cluster, text):
    with pytest.raises(ValueError, match="under the threshold in every shard"):
        StreamingPMI(memory="1KB", counter="count-min").update_files(text, client=cluster)


def test_real_verbs_get_their_true_lists(cluster, data, tmp_path):
    from benchmarks.counting_support.truth import Truth

    passages = list(itertools.islice(read_texts(data / "streams" / "novel-verbs.txt.gz"), 200))
    path = write(tmp_path / "verbs.txt", (passage + "\n" for passage in passages))
    model = StreamingPMI(5).update_files(path, client=cluster)
    assert Truth(passages).accuracy(model.lists(), 5) == 1


@pytest.mark.filterwarnings("ignore:the lists are unreliable")
def test_a_killed_worker_changes_nothing_even_when_pairs_are_pruned(cluster, text, tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "killed"

    class DieOnce(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "executing" and "merged" in str(key):
                try:
                    marker.touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

    expected = StreamingPMI(memory="8KB").update_files(text, client=cluster)
    cluster.register_plugin(DieOnce(), name="die-once")
    try:
        model = StreamingPMI(memory="8KB").update_files(text, client=cluster)
    finally:
        cluster.wait_for_workers(2, timeout=60)
        cluster.unregister_worker_plugin("die-once")
    assert marker.exists() and not model.health().exact
    assert model.lists() == expected.lists()


def test_workers_that_keep_dying_get_our_message(cluster, text, monkeypatch):
    distributed = pytest.importorskip("distributed")

    def killed(*_, **__):  # as the scheduler answers once a task has outlived its retries
        raise distributed.KilledWorker("task", None, 3)

    monkeypatch.setattr(distributed.Future, "result", killed)
    model = StreamingPMI()
    with pytest.raises(OSError, match="workers keep dying while counting"):
        model.update_files(text, client=cluster)
    assert model.summary()["pairs"] == 0
