"""The path that a GPU takes, run on the CPU as well."""

import collections

import pytest
import torch

from benchmarks.operations import counted
from phsic_streaming import backends, buffer
from phsic_streaming.backends import gpu_path
from phsic_streaming.counters import blocks
from phsic_torch import StreamingPMI, load, save
from phsic_torch.counting import batching
from tests.test_streaming import oracle

DOCUMENTS = oracle.zipf_documents(120, words=60)
IDS = torch.randint(-5, 40, (2, 1500), generator=torch.Generator().manual_seed(0)) ** 3


@pytest.fixture(params=[300, backends.GPU_KEYS], ids=["many steps", "true sizes"])
def sizes(request, monkeypatch):
    monkeypatch.setattr(backends, "GPU_KEYS", request.param)


def check(model, truth):
    rows, scores = model.lists(), oracle.pmi_table(truth)
    assert len(rows) == len(truth) and {(x, y): count for x, y, _, count in rows} == truth
    assert [row.score for row in rows] == pytest.approx([scores[row[:2]] for row in rows])


@pytest.mark.parametrize(("window", "two_sided"), [(None, False), (3, False), (2, True)])
def test_documents_give_the_true_counts_and_the_lists_of_a_cpu(sizes, device, window, two_sided):
    def count(device):
        model = StreamingPMI(100, 1, device=device)
        return model.update_documents(DOCUMENTS, window, two_sided=two_sided)

    with gpu_path():
        model = count(device)
        row = model.top("w1")
        check(model, oracle.pair_counts(DOCUMENTS, window, two_sided))
    assert [pair[:2] for pair in model.lists()] == [pair[:2] for pair in count("cpu").lists()]
    assert row == model.top("w1")


@pytest.mark.parametrize("weighted", [False, True])
def test_ids_are_numbered_on_the_device_as_on_the_host(sizes, device, weighted):
    weights = torch.arange(1500) % 3 if weighted else None
    truth = collections.Counter()
    for at, pair in enumerate(zip(*IDS.tolist(), strict=True)):
        truth[pair] += at % 3 if weighted else 1
    with gpu_path():
        model = StreamingPMI(100, 1, device=device).update(IDS[0].int(), IDS[1].to(device), weights)
        check(model, +truth)
        with pytest.raises(ValueError, match="differ in length"):
            model.update(IDS[0], IDS[1, :5])
    usual = StreamingPMI(100, 1).update(*IDS, weights)
    assert [row[:2] for row in model.lists()] == [row[:2] for row in usual.lists()]


def test_a_pruned_table_keeps_its_budget_and_never_reads_high(sizes):
    truth = oracle.pair_counts(DOCUMENTS)
    with gpu_path(), pytest.warns(UserWarning, match="unreliable"):
        model = StreamingPMI(100, 1, memory=400).update_documents(DOCUMENTS)
        rows, health = model.lists(), model.health()
    assert rows and all(count <= truth[x, y] for x, y, _, count in rows)
    assert not health.exact and health.counter_bytes <= 400


@pytest.mark.filterwarnings("ignore:the lists")
@pytest.mark.parametrize("counter", ["count-min", "tomb"])
def test_a_sketch_does_not_depend_on_the_sizes(monkeypatch, counter):
    def lists():
        return StreamingPMI(3, 2, "2KB", counter=counter).update_documents(DOCUMENTS).lists()

    usual = lists()
    monkeypatch.setattr(backends, "GPU_KEYS", 300)
    with gpu_path():
        assert lists() == usual != []


def test_a_cpu_goes_on_from_the_larger_blocks_and_buffer_of_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(blocks, "BLOCK_KEYS", 64)
    monkeypatch.setattr(buffer, "BUFFER_PAIRS", 200)
    with gpu_path():
        model = StreamingPMI(100, 1, buffer=70).update_documents(DOCUMENTS[:100])
        save(model, tmp_path / "count")
    model = load(tmp_path / "count")
    stream = model._ledger.stream
    assert stream.buffer.full and max(b.size for b in stream.counter.runs[0].blocks) <= 64
    check(model, oracle.pair_counts(DOCUMENTS[:100]))
    check(model.update_documents(DOCUMENTS[100:]), oracle.pair_counts(DOCUMENTS))


@pytest.mark.parametrize(
    "update",
    [
        lambda model: model.update(*map(iter, IDS.tolist())),
        lambda model: model.update_documents(iter(DOCUMENTS)),
        lambda model: model.update_documents(iter(DOCUMENTS), 2),
    ],
)
def test_further_batches_wait_for_nothing(monkeypatch, update):
    with gpu_path():
        few = counted(lambda: update(StreamingPMI()))
        monkeypatch.setattr(batching, "PAIRS_PER_BATCH", 200)
        monkeypatch.setattr(batching, "_CHARACTERS_PER_BATCH", 2000)
        many = counted(lambda: update(StreamingPMI()))
    assert many[0] > 3 * few[0] and many[1] == few[1]
