import collections
import itertools
import math
import pickle

import pytest

from phsic_streaming import backends
from phsic_torch import StreamingPMI, load, save
from tests.test_streaming import oracle
from tests.test_torch.counting.test_saving import FIXTURES

DOCUMENTS = oracle.zipf_documents(60)
TRUTH = collections.Counter(itertools.chain(*DOCUMENTS))
pytestmark = pytest.mark.filterwarnings("ignore:the lists")


def occurrences(model):
    return {row.word: row.count for row in model.frequencies()}


@pytest.mark.parametrize("counter", ["compact", "count-min"])
@pytest.mark.parametrize("window", [None, 3])
def test_they_are_exact_through_saving_and_merging(tmp_path, monkeypatch, device, counter, window):
    monkeypatch.setattr(backends, "BUFFER_PAIRS", 64)  # so that documents go in pieces
    first, second = (
        StreamingPMI(memory="8KB", counter=counter, stop_words=["w1"], device=device) for _ in "ab"
    )
    save(first.update_documents(DOCUMENTS[:10], window), tmp_path / "saved")
    model = load(tmp_path / "saved", device=device).update_documents(DOCUMENTS[10:20], window)
    model.merge(second.update_documents([list(itertools.chain(*DOCUMENTS[20:]))], window))
    assert occurrences(model) == {word: count for word, count in TRUTH.items() if word != "w1"}


def test_a_row_unpacks_as_three_and_shows_four():
    rows = StreamingPMI().update_documents(["tea for two", "tea", "lone"], 2).frequencies()
    assert rows == [("tea", 2, 0), ("for", 1, 1), ("two", 0, 2), ("lone", 0, 0)]
    assert rows.to_pandas()["count"].tolist() == [2, 1, 1, 1]
    assert pickle.loads(pickle.dumps(rows))[0].count == 2


def test_ready_made_pairs_make_them_unknown_and_log_dice_go_by_pairs(tmp_path):
    def texts():
        return StreamingPMI().update_documents(["a b c", "a b"], 2)

    assert texts().score("a", "b", "log-dice") == 14  # they never occur apart
    save(texts().update("a", "b"), tmp_path / "saved")
    model = load(tmp_path / "saved").update_documents(["c"], 2)
    assert occurrences(model) == dict.fromkeys("abc")
    assert model.score("a", "b", "log-dice") == pytest.approx(14 + math.log2(2 * 3 / (4 + 3)))


@pytest.mark.filterwarnings("ignore:one of these counts")
@pytest.mark.parametrize("order", [1, -1])
def test_so_does_a_count_that_was_saved_without_them(order):
    old = load(FIXTURES / "streaming-pmi.v1.phsic")
    state = StreamingPMI().to_state() | {"settings": old.to_state()["settings"]}
    new = StreamingPMI.from_state(state, old.ledger.stream.device).update_documents("new tea", 2)
    first, second = [old.update_documents("old tea", 2), new][::order]
    assert set(occurrences(first.merge(second)).values()) == {None}


@pytest.mark.filterwarnings("ignore:.*half written")
@pytest.mark.parametrize("counter", ["compact", "count-min"])
def test_a_half_written_word_is_taken_back(write, counter):
    model = StreamingPMI(memory="8KB", counter=counter)
    for text in ("hot tea\nhot te", "hot tea\nhot tea now\n"):
        model.update_files(write("log.txt", text), 1)
    assert occurrences(model) == {"hot": 2, "tea": 2, "now": 1, "te": 0}


def test_the_saved_layout_with_occurrences_baskets_and_third_rules(write, device):
    """It holds this file, and then "C++ at 10:30" in the buffer."""
    model = load(FIXTURES / "streaming-pmi-occurrences.v1.phsic", device=device)
    model.update_files(write("cart.csv", "oat milk,tea\ntea\n"), baskets=True)
    model.update_documents("#tea C++")
    expected = {"oat milk": 1, "tea": 2, "C++": 2, "at": 1, "10:30": 1, "#tea": 1}
    assert occurrences(model) == expected and model.count("C++", "10:30") == 1
