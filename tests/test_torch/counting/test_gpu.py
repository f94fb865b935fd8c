"""What is different on a GPU: the sizes of its steps, ids that stay there, and few waits."""

import collections
import itertools
import sys

import pytest
import torch

from phsic_streaming import backends
from phsic_torch import Phrases, StreamingPMI, load, read_texts, save
from phsic_torch.counting import batching
from tests.test_streaming import oracle

pytestmark = pytest.mark.cuda
DOCUMENTS = oracle.zipf_documents(120, words=60)
IDS = torch.randint(-5, 40, (2, 1500), generator=torch.Generator().manual_seed(0)) ** 3


@pytest.fixture(params=[300, backends.GPU_KEYS], ids=["many steps", "true sizes"])
def sizes(request, monkeypatch):
    monkeypatch.setattr(backends, "GPU_KEYS", request.param)


def check(model, truth):
    rows, scores = model.lists(), oracle.pmi_table(truth)
    assert len(rows) == len(truth) and {(x, y): count for x, y, _, count in rows} == truth
    assert [row.score for row in rows] == pytest.approx([scores[row[:2]] for row in rows])


@pytest.fixture
def tally():
    """Runs some work, and gives its result, its operations and its waits for the device."""
    pretend = sys.modules.get("tests.pretend_gpu") or pytest.skip("only the pretend GPU counts")

    def tallied(work):
        pretend.OPERATIONS.clear(), pretend.WAITS.clear()
        return work(), pretend.OPERATIONS.total(), pretend.WAITS.total()

    return tallied


def assert_alike(rows, expected):
    assert [row._replace(score=0) for row in rows] == [row._replace(score=0) for row in expected]
    assert [row.score for row in rows] == pytest.approx([r.score for r in expected], abs=1e-9)
    assert rows


@pytest.mark.parametrize(("window", "two_sided"), [(None, False), (3, False), (2, True)])
def test_documents_give_the_true_counts_and_the_lists_of_a_cpu(sizes, window, two_sided):
    def count(device):
        model = StreamingPMI(100, 1, device=device)
        return model.update_documents(DOCUMENTS, window, two_sided=two_sided)

    model = count("cuda")
    assert_alike(model.top("w1"), count("cpu").top("w1"))
    check(model, oracle.pair_counts(DOCUMENTS, window, two_sided))
    assert_alike(model.lists(), count("cpu").lists())


@pytest.mark.parametrize("weighted", [False, True])
def test_ids_are_numbered_on_the_device_as_on_the_host(sizes, weighted):
    weights = torch.arange(1500, device="cuda") % 3 if weighted else None
    truth = collections.Counter()
    for at, pair in enumerate(zip(*IDS.tolist(), strict=True)):
        truth[pair] += at % 3 if weighted else 1
    model = StreamingPMI(100, 1, device="cuda").update(IDS[0].int(), IDS[1].cuda(), weights)
    check(model, +truth)
    with pytest.raises(ValueError, match="differ in length"):
        model.update(IDS[0], IDS[1, :5])
    assert_alike(model.lists(), StreamingPMI(100, 1).update(*IDS.cuda(), weights).lists())


def test_a_pruned_table_keeps_its_budget_and_never_reads_high(sizes):
    truth = oracle.pair_counts(DOCUMENTS)
    model = StreamingPMI(100, 1, memory=400, device="cuda").update_documents(DOCUMENTS)
    with pytest.warns(UserWarning, match="unreliable"):
        rows, health = model.lists(), model.health()
    assert rows and all(count <= truth[x, y] for x, y, _, count in rows)
    assert not health.exact and health.counter_bytes <= 400


@pytest.mark.filterwarnings("ignore:the lists")
@pytest.mark.parametrize("counter", ["count-min", "tomb"])
def test_a_sketch_does_not_depend_on_the_sizes(sizes, counter):
    models = (StreamingPMI(3, 2, "2KB", counter=counter, device=d) for d in ("cuda", "cpu"))
    assert_alike(*(model.update_documents(DOCUMENTS).lists() for model in models))


def test_every_other_job_gives_the_answer_of_a_cpu(write):
    path = write("a.log", "hot tea\nstrong gree")
    both = [StreamingPMI(min_count=2, device=d).update_files(path) for d in ("cuda", "cpu")]
    write("a.log", "hot tea\nstrong green tea\n")
    gpu, cpu = (model.update_files(path).update_documents(DOCUMENTS) for model in both)
    assert_alike(gpu.best_pairs(), cpu.best_pairs())
    assert_alike(gpu.top_for_cues(["w1", "w2"]), cpu.top_for_cues(["w1", "w2"]))
    assert_alike(*(Phrases(2, 0, device=d).fit(DOCUMENTS).lists() for d in ("cuda", "cpu")))
    assert gpu.frequencies() == cpu.frequencies() and gpu.health().exact
    assert abs(gpu.to_sparse()[0] - cpu.to_sparse()[0]).max() < 1e-9
    for read in (
        lambda model: model.coherence(["w1", "w2", "w3"]),
        lambda model: model.mutual_information().bits,
        lambda model: [row.score - row.other_score for row in model.compare(cpu, "w1")],
    ):
        assert read(gpu) == pytest.approx(read(cpu), abs=1e-9)
    found, expected = (dict(m.word_vectors(4).most_similar("w1", 99)) for m in (gpu, cpu))
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_cpu_goes_on_from_the_larger_blocks_and_buffer_of_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "BLOCK_KEYS", 64)
    monkeypatch.setattr(backends, "BUFFER_PAIRS", 200)
    model = StreamingPMI(100, 1, buffer=70, device="cuda").update_documents(DOCUMENTS[:100])
    save(model, tmp_path / "count")
    model = load(tmp_path / "count")
    stream = model.ledger.stream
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
def test_further_batches_wait_for_nothing(monkeypatch, tally, update):
    _, *few = tally(lambda: update(StreamingPMI(device="cuda")))
    monkeypatch.setattr(batching, "PAIRS_PER_BATCH", 200)
    monkeypatch.setattr(batching, "_CHARACTERS_PER_BATCH", 2000)
    _, *many = tally(lambda: update(StreamingPMI(device="cuda")))
    assert many[0] > 2 * few[0] and many[1] == few[1]


def test_real_passages_take_few_operations_and_give_the_lists_of_a_cpu(data, tally):
    passages = list(itertools.islice(read_texts(data / "streams" / "novel-verbs.txt.gz"), 5000))

    def lists(device):
        model = StreamingPMI(5, memory="32MB", tokenizer="whitespace", device=device)
        return model.update_documents(passages).lists()

    rows, operations, waits = tally(lambda: lists("cuda"))
    print(f"{operations:,} operations, {waits:,} waits")
    assert 100 < operations < 5000
    assert_alike(rows, lists("cpu"))
