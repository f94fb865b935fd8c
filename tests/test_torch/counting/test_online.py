"""Reading between updates, and what a full counter admits."""

import numpy as np
import pytest
import torch

from phsic_streaming import backends, fork
from phsic_streaming.counters import COUNTERS, compact
from phsic_streaming.counters.exact import ExactCounter
from phsic_torch import StreamingPMI, save
from tests.test_streaming import oracle

DOCUMENTS = oracle.zipf_documents(1500, words=900)
pytestmark = pytest.mark.filterwarnings("ignore:the lists")


@pytest.mark.parametrize("pairing", [(None, False), (2, False), (2, True)])
@pytest.mark.parametrize("items", [float("inf"), -1], ids=["torch", "compiled"])
@pytest.mark.filterwarnings("ignore:this word has not been counted")
def test_a_list_read_after_each_update_is_that_of_the_counts_so_far(monkeypatch, pairing, items):
    monkeypatch.setattr(backends, "BLOCK_KEYS", 64)
    monkeypatch.setattr(fork, "_RECENT_KEYS", 100)
    window, two_sided = pairing
    model = StreamingPMI(3, 2, "64KB", buffer=25)
    model.ledger.stream.backend.items_before_compiling = items
    for seen, document in enumerate(DOCUMENTS[:30], 1):
        model.update_documents([document], window, two_sided=two_sided)
        counts = oracle.pair_counts(DOCUMENTS[:seen], window, two_sided)
        pmi = oracle.pmi_table(counts)
        for x in ["w0", *document[:2]]:
            true = sorted((s for p, s in pmi.items() if p[0] == x and counts[p] > 1), reverse=True)
            rows = model.top(x)
            assert [row.score for row in rows] == pytest.approx(true[:3])
            assert all(row.count == counts[x, row.y] for row in rows)


@pytest.mark.parametrize(
    ("counter", "memory", "window"),
    [*((name, "2KB", 2) for name in COUNTERS), ("compact", "16KB", None), ("compact", "10KB", 4)],
)
def test_reading_changes_neither_the_count_nor_later_reads(tmp_path, counter, memory, window):
    read, unread = (StreamingPMI(3, 2, memory, counter=counter, buffer=400) for _ in range(2))
    for start in [*range(0, 1400, 200), *range(1400, 1410)]:
        batch = DOCUMENTS[start : start + (200 if start < 1400 else 1)]
        unread.update_documents(batch, window)
        last = read.update_documents(batch, window).top("w30")
        assert read.count("w0", "w1")
    assert read.health().exact == (counter == "exact")
    assert read.health().counter_bytes <= read.ledger.stream.settings.memory or counter == "exact"
    save(read, tmp_path / "read")
    save(unread, tmp_path / "unread")
    assert (tmp_path / "read").read_bytes() == (tmp_path / "unread").read_bytes()
    assert read.lists() == unread.lists()
    assert last and last == [row[1:] for row in unread.lists() if row.x == "w30"]


@pytest.mark.parametrize("window", [None, 1])
def test_a_round_does_not_scan_the_table(monkeypatch, window):
    model = StreamingPMI(3, 1).update_documents(DOCUMENTS, window)
    for word in ("w1", "w2", "w3"):
        model.top(word)
    monkeypatch.delattr(ExactCounter, "chunks")
    for number in range(20):
        model.update_documents([[f"new{number}", "w5"]], window)
        assert [row.y for row in model.top(f"new{number}")] == ["w5"]


def test_keys_that_come_one_at_a_time_are_repacked():
    counter = ExactCounter(0, 0, torch.device("cpu"))
    for key in range(300):
        counter.add(torch.tensor([key << 32]), torch.tensor([1]))
    assert counter.stored_blocks() < 10 and counter.stored_keys() == 300


def slow_topic():
    """Old pairs hold most of the room; 40 pairs of new words come 12 times, among one-offs."""
    draw, topic = np.random.default_rng(0), np.arange(10_000, 10_080).reshape(2, -1)
    model = StreamingPMI(memory="64KB", buffer=20_000)
    model.update(*draw.integers(1000, size=(2, 32_000)), np.full(32_000, 8))
    for _ in range(12):
        model.update(*topic).update(*draw.integers(1000, 4000, (2, 40_000)))
    return model, np.mean([[row.y for row in model.top(x)] == [y] for x, y in topic.T])


def test_a_full_counter_admits_a_topic_that_arrives_slowly():
    model, listed = slow_topic()
    health = model.health()
    assert listed >= 0.9 and not health.exact and health.reliable and not health.strongest_missing


def test_health_tells_of_a_lost_topic_that_is_a_small_part_of_the_lists(monkeypatch):
    monkeypatch.setattr(compact, "_RESERVE", 0)
    with pytest.warns(UserWarning, match="of the strongest pairs are missing"):
        model, listed = slow_topic()
    health = model.health()
    assert listed < 0.2 and health.list_accuracy > 0.9 and not health.reliable
