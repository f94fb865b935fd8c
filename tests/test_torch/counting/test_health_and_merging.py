import re
import warnings

import numpy as np
import pytest
import torch

from phsic_streaming import audit
from phsic_torch import StreamingPMI
from tests.test_streaming import oracle

DOCUMENTS = oracle.zipf_documents(2500, words=900)
COUNTS = oracle.pair_counts(DOCUMENTS)
pytestmark = pytest.mark.filterwarnings("ignore:the lists are unreliable")


def counted(counter, memory, documents=DOCUMENTS, **options):
    model = StreamingPMI(3, 4, memory, counter=counter, buffer=500, **options)
    return model.update_documents(documents)


@pytest.mark.parametrize(
    ("counter", "memory"),
    [("compact", "12KB"), ("compact", "30KB"), ("count-min", "400KB"), ("tomb", "100KB")],
)
def test_estimates_from_a_sample_are_near_the_truth(monkeypatch, counter, memory):
    monkeypatch.setattr(audit, "AUDIT_BYTES", 2**15)
    model = counted(counter, memory)
    with model.ledger.reading() as stream:
        health = model.health()
    assert (
        stream.audit.halvings > 0
        and not health.exact
        and health.counter_bytes <= stream.settings.memory
    )
    accuracy = oracle.accuracy(model.lists(), COUNTS, 3, 4)
    assert health.list_accuracy == pytest.approx(accuracy, abs=0.07)

    ids = {word: number for number, word in enumerate(stream.vocabulary.words[:])}
    keys = [ids[x] << 32 | ids[y] for x, y in COUNTS]
    read = stream.joint(torch.tensor(keys)).numpy()
    true = np.array(list(COUNTS.values()))
    over, under = (read >= 4) & (true < 4), (read < 4) & (true >= 4)
    assert health.wrongly_over == pytest.approx(over.sum() / (read >= 4).sum(), abs=0.06)
    assert health.wrongly_under == pytest.approx(under.sum() / (true >= 4).sum(), abs=0.06)
    assert counter != "compact" or (read <= true).all()
    assert health.distinct_pairs == pytest.approx(sum(x <= y for x, y in COUNTS), rel=0.06)
    exact_bits = counted("exact", "1MB").mutual_information().bits
    assert model.mutual_information() == (pytest.approx(exact_bits, rel=0.15), False)


@pytest.mark.parametrize("counter", ["compact", "count-min", "tomb"])
def test_a_budget_far_too_small_warns_and_names_one_that_does(counter):
    with pytest.warns(UserWarning, match=r"unreliable: about \d+% .* would do") as caught:
        counted(counter, "4KB").top("w0")
    budget = re.search(r"emory (\S+) would do", str(caught[0].message))[1]
    with warnings.catch_warnings(action="error"):
        rows = counted("compact" if counter == "tomb" else counter, budget).lists()
    assert oracle.accuracy(rows, COUNTS, 3, 4) > 0.95


@pytest.mark.parametrize("counter", ["compact", "exact", "count-min"])
@pytest.mark.parametrize("window", [None, 3])
def test_merged_shards_equal_one_count(device, counter, window):
    def count(documents):
        model = StreamingPMI(3, 4, "4MB", counter=counter, candidates=None, device=device)
        return model.update_documents(documents, window)

    merged, last = count([]).merge(count(DOCUMENTS[:40])), count(DOCUMENTS[40:100])
    assert merged.merge(last).merge(count([])) is merged
    whole = count(DOCUMENTS[:100])
    if counter == "count-min":  # a pair that was a candidate in neither shard may be missed
        assert all(row.count == whole.count(row.x, row.y) for row in merged.lists())
        assert merged.health().list_accuracy > 0.9
    else:
        assert merged.lists() == whole.lists()
    assert merged.mutual_information() == pytest.approx(whole.mutual_information())
    assert last.lists() == count(DOCUMENTS[40:100]).lists()


@pytest.mark.parametrize("counter", ["compact", "count-min"])
def test_a_pair_under_the_threshold_in_every_shard_is_listed_in_total(counter):
    first, second = (StreamingPMI(memory="1MB", counter=counter) for _ in range(2))
    first.update(["a", "p"], ["b", "q"], [3, 1])
    second.update(["z", "a"], ["q", "b"], [1, 3])
    assert first.top("a") == [] and first.merge(second).top("a")[0].count == 6
    assert first.merge(first).count("a", "b") == 12


@pytest.mark.parametrize("cut", [20, 2480])
def test_health_stays_true_when_a_pruned_and_an_exact_count_merge(cut):
    merged = counted("compact", "16KB", DOCUMENTS[:cut])
    health = merged.merge(counted("compact", "16KB", DOCUMENTS[cut:])).health()
    assert not health.exact and health.counter_bytes <= 2**14
    assert health.list_accuracy == pytest.approx(oracle.accuracy(merged.lists(), COUNTS, 3, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, r"seed \(0 against 1\)"),
        ({"memory": "2KB"}, r"memory \(1KB against 2KB\)"),
        ({"counter": "exact"}, r"counter \(count-min against exact\)"),
        ({"stop_words": ["a"]}, "stop_words"),
        ({"measure": "npmi"}, r"measure \(pmi against npmi\)"),
    ],
)
def test_a_merge_is_refused_by_naming_the_difference(options, message):
    base = {"counter": "count-min", "memory": "1KB"}
    with pytest.raises(ValueError, match=message):
        StreamingPMI(**base).merge(StreamingPMI(**base | options))


def test_tables_merge_however_their_lists_are_set():
    other = StreamingPMI(9, 1, "1KB", counter="exact", measure="npmi")
    merged = counted("exact", "1MB", DOCUMENTS[:50]).merge(other.update_documents(DOCUMENTS[50:99]))
    assert merged.lists() == counted("exact", "1MB", DOCUMENTS[:99]).lists()


def test_unsound_merges_are_refused():
    with pytest.raises(ValueError, match="TOMB counters cannot be merged"):
        counted("tomb", "1KB", []).merge(counted("tomb", "1KB", []))
    with pytest.raises(ValueError, match="window 1 against window 2"):
        StreamingPMI().update_documents("a b", 1).merge(StreamingPMI().update_documents("a b", 2))
