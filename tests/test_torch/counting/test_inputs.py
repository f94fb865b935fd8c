import math
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from phsic_streaming.counters import COUNTERS
from phsic_streaming.records import MAX_DISTINCT_WORDS
from phsic_torch import StreamingPMI, save
from phsic_torch.counting import batching
from tests.test_streaming import oracle


def counts_of(model):
    return {(x, y): count for x, y, _, count in model.relist(top_k=1000, min_count=1).lists()}


def saved_bytes(model, path):
    save(model, path / "saved")
    return (path / "saved").read_bytes()


COLUMNS = [tuple, iter, np.array, pd.Series, pl.Series, pa.array, lambda v: pa.chunked_array([v])]


@pytest.mark.parametrize("column", [*COLUMNS, lambda v: pd.Series(v, dtype="category")])
@pytest.mark.parametrize("words", [["a", "b", "a"], [7, -(2**63), 7]])
def test_any_column_works_as_a_list_does(column, words):
    model = StreamingPMI().update(column(words), column(words[::-1]), column([1, 2, 3]))
    assert counts_of(model) == {(words[0], words[0]): 4, (words[1], words[1]): 2}


@pytest.mark.parametrize("column", [tuple, iter, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("documents", [["a b", None, "b, c"], [["a", "b"], None, ["b", "c"]]])
def test_any_column_of_documents(column, documents):
    model = StreamingPMI().update_documents(column(documents), 1)
    assert counts_of(model) == {("a", "b"): 1, ("b", "c"): 1}


def test_tensors_of_ids_and_ids_beside_strings(device):
    ids = torch.tensor([[1, 2, 1], [2, 2, 9]], device=device)
    model = StreamingPMI(device=device).update(ids[0], ids[1]).update([1], ["2"])
    assert counts_of(model) == {(1, 2): 1, (2, 2): 1, (1, 9): 1, (1, "2"): 1}
    assert model.count(ids[0, 0], np.int32(9)) == 1
    assert StreamingPMI().update_documents(ids, 1).count(2, 1) == 1


def test_bare_strings_are_one_pair_or_one_document():
    assert counts_of(StreamingPMI().update("hi", "yo", 3)) == {("hi", "yo"): 3}
    assert counts_of(StreamingPMI().update_documents("hi yo", 1)) == {("hi", "yo"): 1}


def test_words_are_never_joined_into_a_key():
    model = StreamingPMI().update(["a_b", "a"], ["c", "b_c"])
    assert counts_of(model) == {("a_b", "c"): 1, ("a", "b_c"): 1}


def test_a_window_of_one_counts_repeats_once_each():
    model = StreamingPMI().update_documents(["a a b b"], 1)
    assert counts_of(model) == {("a", "a"): 1, ("a", "b"): 1, ("b", "b"): 1}


def test_no_pair_spans_a_line_or_closes_over_a_stop_word():
    model = StreamingPMI(stop_words=["the"]).update_documents(["a The b c", "d e"], 1)
    assert counts_of(model) == {("b", "c"): 1, ("d", "e"): 1}


def test_composed_and_decomposed_spellings_are_one_word():
    model = StreamingPMI(lowercase=True).update(["café", "Cafe\u0301"], ["x", "X"])
    assert counts_of(model) == {("café", "x"): 2} and model.count("CAFE\u0301", "x") == 2


def test_pairs_with_a_missing_side_or_no_weight_are_left_out():
    with pytest.warns(UserWarning, match="left out 2 pairs with an empty side"):
        model = StreamingPMI().update(["a", "", "a", "a"], ["b", "b", None, "c"], [2, 5, 5, 0])
    assert counts_of(model) == {("a", "b"): 2} and model.pmi("a", "b") == 0


@pytest.mark.parametrize("column", [list, tuple, iter, pl.Series, pa.array])
def test_a_missing_id_is_left_out_too(column):
    with pytest.warns(UserWarning, match="left out 1 pair with"):
        assert counts_of(StreamingPMI().update(column([0, None]), column([2, 3]))) == {(0, 2): 1}


def test_weights_past_32_bits_stay_exact():
    model = StreamingPMI(buffer=1).update(["a"] * 3, ["b"] * 3, [2**32, 2**55, 1])
    assert model.count("a", "b") == 2**32 + 2**55 + 1


def test_a_saturated_sketch_says_so():
    model = StreamingPMI(memory="1KB", counter="count-min").update(
        list("ac"), list("bd"), [2**33] * 2
    )
    with pytest.warns(UserWarning, match="saturated"):
        assert model.top("a")[0].count == 2**31 - 1
    assert model.health().saturated


@pytest.mark.filterwarnings("ignore:the lists")
@pytest.mark.parametrize("counter", COUNTERS)
def test_degenerate_streams_and_tiny_budgets(counter):
    model = StreamingPMI(1, 1, 64, counter=counter, measure="npmi").update(["x"] * 3, ["x"] * 3)
    assert (model.count("x", "x"), model.pmi("x", "x"), model.score("x", "x")) == (3, 0, 1)
    assert model.score("x", "x", "log-likelihood") == 0
    documents = oracle.zipf_documents(60)
    left, right = oracle.marginals(oracle.pair_counts(documents))
    model = StreamingPMI(5, 1, 200, counter=counter, measure="npmi").update_documents(documents)
    assert model.lists()
    for x, y, score, count in model.lists():
        assert -1 <= score <= 1 and count <= min(left[x], right[y])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.update(["n"] * 5, ["m"] * 6), "differ in length: 5 and 6"),
        (lambda m: m.update(["n"] * 4, ["m"] * 4, [1, 1, 1, 0.5]), "pair 4 has 0.5"),
        (lambda m: m.update(["n"], ["m"], [-1]), "pair 1 has -1"),
        (lambda m: m.update(["n"], ["m"], [math.nan]), "pair 1 has nan"),
        (lambda m: m.update(["n"] * 9, ["m"] * 9, [2**59] * 9), r"past 2\^60"),
        (lambda m: m.update(["n", "n", "n", 1.5], ["m"] * 4), "xs must be"),
        (lambda m: m.update(["n", 1], ["m", "m"]), "xs must be one column"),
        (lambda m: m.update(np.ones((2, 2), int), [1, 2]), "one column"),
        (lambda m: m.update_documents(["n m"], 0), "window must be a whole number from 1"),
        (lambda m: m.update_documents(["n m"], two_sided=True), "needs a window"),
        (lambda m: m.update_documents(["n m", ["n"]]), "all texts or all lists"),
        (lambda m: m.update_documents([3]), "a text or a list of tokens"),
        (
            lambda m: m.update_documents([[1], range(MAX_DISTINCT_WORDS + 1)]),
            "document 2 .*`window=`",
        ),
    ],
)
def test_a_failed_call_explains_itself_and_changes_nothing(monkeypatch, tmp_path, call, message):
    monkeypatch.setattr(batching, "PAIRS_PER_BATCH", 3)
    model = StreamingPMI(buffer=2).update("a", "b")
    before = saved_bytes(model, tmp_path)
    with pytest.raises((ValueError, TypeError), match=message.replace("and 6", r"and 6\+?")):
        call(model)
    assert saved_bytes(model, tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k must be a whole number of at least 1"),
        ({"min_count": 1.5}, "min_count must be a whole number"),
        ({"memory": 32}, "give it a unit"),
        ({"memory": "900TB"}, "smaller budget"),
        ({"counter": "bloom"}, "one of 'compact', 'exact', 'count-min', 'tomb'"),
        ({"measure": "chi"}, "measure must be one of"),
        ({"candidates": 3}, "candidates must be a whole number of at least 10"),
        ({"stop_words": "english"}, "list of words"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        StreamingPMI(**options)


def test_a_sketch_of_unordered_pairs_refuses_ordered_ones():
    model = StreamingPMI(memory="1KB", counter="count-min").update_documents(["a b"])
    with pytest.raises(ValueError, match="holds unordered pairs"):
        model.update("a", "c")


@pytest.mark.parametrize("counter", COUNTERS)
def test_batching_does_not_change_a_single_byte(tmp_path, counter):
    xs, ys = zip(*oracle.pair_counts(oracle.zipf_documents(150), 2).elements(), strict=True)
    whole, pieces = (StreamingPMI(memory="1KB", counter=counter, buffer=900) for _ in range(2))
    for start in range(0, len(xs), 137):
        pieces.update(xs[start : start + 137], ys[start : start + 137])
    assert saved_bytes(whole.update(xs, ys), tmp_path) == saved_bytes(pieces, tmp_path)


def test_threads_may_update_and_read_together():
    documents, model = oracle.zipf_documents(120), StreamingPMI(buffer=7)

    def work(part):
        for start in range(0, len(part), 10):
            model.update_documents(part[start : start + 10], 2).top("w0")

    threads = [threading.Thread(target=work, args=(documents[i::3],)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts_of(model) == oracle.pair_counts(documents, 2)
