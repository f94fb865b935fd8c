"""A count is whole at every moment, whatever other threads do and however torch is set."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phsic_streaming.counters import COUNTERS
from phsic_torch import Phrases, StreamingPMI, load, save
from tests.test_streaming import oracle
from tests.test_torch.counting.test_inputs import counts_of

DOCUMENTS = oracle.zipf_documents(60)
pytestmark = pytest.mark.filterwarnings("ignore:the lists")


def test_snapshots_of_a_count_that_threads_update(tmp_path):
    model = StreamingPMI(buffer=7)

    def saved():
        save(model, tmp_path / "saved")
        return load(tmp_path / "saved")

    def count(thread):
        for step in range(100):
            model.update(["hot", f"new {thread} {step}"], ["tea", "word"])

    ways = [saved, lambda: pickle.loads(pickle.dumps(model)), lambda: copy.deepcopy(model)]
    ways.append(lambda: StreamingPMI().merge(model))
    snapshots = []
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(count, thread) for thread in range(2)]
        while len(snapshots) < 24 and not (snapshots and all(w.done() for w in writers)):
            snapshots += [way() for way in ways]
    for snapshot in [*snapshots, model]:
        counts = counts_of(snapshot)
        assert (
            sum(counts.values()) == snapshot.summary()["pairs"] == 2 * snapshot.count("hot", "tea")
        )
    assert model.count("hot", "tea") == 200


def test_a_state_does_not_follow_its_count():
    model = StreamingPMI(counter="count-min", memory="1KB", buffer=1).update("hot", "tea")
    state = model.to_state()
    model.update("hot", "tea")
    assert StreamingPMI.from_state(state, torch.device("cpu")).count("hot", "tea") == 1


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("meta"),
    "dtype": lambda: default_dtype(torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_the_callers_torch_settings_change_no_other_job(mode):
    def answers():
        model = StreamingPMI(min_count=2, measure=lambda c: c.joint / c.x)
        vectors = model.update_documents(DOCUMENTS).word_vectors(4)
        pruned = StreamingPMI(memory="600B").update_documents(DOCUMENTS)
        return (
            (
                vectors.vectors.tolist(),
                vectors.most_similar("w1"),
                Phrases(2).fit(DOCUMENTS).lists(),
            ),
            (model.frequencies(), model.coherence(["w0", "w1"]), model.compare(model, "w1")),
            (model.to_sparse("ppmi")[0].toarray().tolist(), model.top_for_cues(["w1", "w2"])),
            (model.mutual_information(), pruned.mutual_information(), pruned.health()),
        )

    with mode():
        found = answers()
    assert found == answers()


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize(
    "mode",
    MODES.values(),
    ids=MODES,
)
def test_the_callers_torch_settings_change_no_count(tmp_path, counter, mode):
    def run(inside):
        with inside():
            model = StreamingPMI(min_count=2, memory="600B", counter=counter, buffer=25)
            save(model.update_documents(DOCUMENTS[:30], 2), tmp_path / "saved")
            copies = [load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))]
            answers = [model.lists(), model.top("w1"), model.pmi("w0", "w1"), model.best_pairs()]
        for counts in (model, *copies):
            save(counts.update_documents(DOCUMENTS[30:], 2), tmp_path / "saved")
            answers.append((tmp_path / "saved").read_bytes())
        return answers

    assert run(mode) == run(contextlib.nullcontext)
