import collections
import doctest
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk.metrics import BigramAssocMeasures

from phsic_streaming.counters import COUNTERS
from phsic_streaming.measures import MEASURES
from phsic_torch import StreamingPMI, load, save
from phsic_torch.counting import streaming_pmi
from tests.test_streaming import oracle

DOCUMENTS = oracle.zipf_documents(400)


def stream(text, **options):
    model = StreamingPMI(top_k=1, min_count=1, memory="1MB", **options)
    for x, y in text.split():
        model.update(x, y)
    return model


def assert_true_lists(model, counts, k, min_count):
    found = collections.defaultdict(list)
    for x, y, score, count in model.lists():
        assert count == counts[x, y]
        found[x].append(score)
    truth = oracle.true_lists(counts, k, min_count)
    assert found == {x: pytest.approx([s for s, _ in row], abs=1e-9) for x, row in truth.items()}


def test_the_example_in_the_docstring():
    failed, tried = doctest.testmod(streaming_pmi)
    assert tried and not failed


@pytest.mark.parametrize("options", [{}, {"counter": "count-min", "buffer": 1}, {"candidates": 1}])
def test_the_two_streams_that_defeat_a_priority_queue(options):
    assert stream("xy xy xy xz wz", **options).top("x")[0].y == "y"
    model = stream("xy xy xy xz wz wy wy wy wy wy", **options)
    assert model.top("x") == [("z", pytest.approx(math.log2(1.25)), 1)]
    assert model.pmi("x", "y") == pytest.approx(math.log2(0.9375))
    model = stream("pd py py xy xd", **options)
    assert model.top("x") == [("d", pytest.approx(math.log2(1.25)), 1)]
    assert model.pmi("x", "y") == pytest.approx(math.log2(5 / 6))


@pytest.mark.parametrize("counter", ["compact", "exact", "count-min"])
@pytest.mark.parametrize(("window", "two_sided"), [(None, False), (2, False), (3, True)])
def test_lists_match_the_definition(device, counter, window, two_sided):
    model = StreamingPMI(3, 2, "8MB", counter=counter, buffer=150, device=device)
    model.update_documents(DOCUMENTS, window, two_sided=two_sided)
    counts = oracle.pair_counts(DOCUMENTS, window, two_sided)
    assert_true_lists(model, counts, 3, 2)
    scores = oracle.pmi_table(counts)
    bits = sum(count * scores[pair] for pair, count in counts.items()) / counts.total()
    assert model.mutual_information() == (pytest.approx(bits), counter != "count-min")
    once = {pair: s for pair, s in scores.items() if window == 2 or pair[0] <= pair[1]}
    best = sorted((s for pair, s in once.items() if counts[pair] >= 2), reverse=True)[:7]
    assert [row.score for row in model.best_pairs(7)] == pytest.approx(best)


@pytest.mark.filterwarnings("ignore:the lists are unreliable")
@pytest.mark.parametrize("counter", COUNTERS)
def test_approximate_counts_are_the_same_on_every_path_and_device(device, counter):
    def lists(device, items_before_compiling):
        model = StreamingPMI(3, 2, "2KB", counter=counter, buffer=150, device=device)
        model.ledger.stream.backend.items_before_compiling = items_before_compiling
        rows = model.update_documents(map(" ".join, DOCUMENTS)).lists()
        return [(x, y, count) for x, y, _, count in rows]

    assert lists(device, math.inf) == lists("cpu", -1) != []


def test_candidates_follow_the_buffered_algorithm():
    """With k candidates the lists are the paper's, mistakes included."""
    counts, lists, order = collections.Counter(), collections.defaultdict(list), {}
    for start in range(0, len(DOCUMENTS), 20):
        buffer = DOCUMENTS[start : start + 20]
        for word in (word for words in buffer for word in words):
            order.setdefault(word, len(order))
        seen = oracle.pair_counts(buffer)
        counts += seen
        right = oracle.marginals(counts)[1]
        for x, y in seen:
            lists[x].append(y)
        for x, ys in lists.items():
            ranked = sorted((-counts[x, y] / right[y], order[y], y) for y in set(ys))
            lists[x] = [y for *_, y in ranked if counts[x, y] >= 3][:2]
    model = StreamingPMI(2, 3, counter="exact", candidates=2, buffer=20).update_documents(DOCUMENTS)
    assert {x: [row.y for row in model.top(x)] for x in lists} == lists
    accuracy = oracle.accuracy(model.lists(), counts, 2, 3)
    assert 0.9 < accuracy < 1 and model.health().list_accuracy == pytest.approx(accuracy)


WORDS = st.integers(0, 5)
STEPS = st.tuples(st.lists(st.lists(WORDS, max_size=5), max_size=4), st.sampled_from([None, 1, 0]))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(STEPS, max_size=5), st.integers(1, 5))
def test_any_mix_of_updates_can_be_read_at_any_moment(steps, buffer):
    model, counts = StreamingPMI(2, 1, buffer=buffer), collections.Counter()
    for documents, window in steps:
        if window == 0:
            pairs = [(words[0], words[-1]) for words in documents if words]
            model.update([x for x, _ in pairs], [y for _, y in pairs])
            counts.update(pairs)
        else:
            model.update_documents(documents, window)
            counts += oracle.pair_counts(documents, window)
        if len(documents) % 2:
            assert_true_lists(model, counts, 2, 1)
    assert_true_lists(model, counts, 2, 1)


def test_measures_agree_with_nltk_and_their_formulas(device):
    counts = oracle.pair_counts(DOCUMENTS, 2)
    (left, right), n = oracle.marginals(counts), counts.total()
    model = StreamingPMI(device=device).update_documents(DOCUMENTS, 2)
    seen = collections.Counter(word for words in DOCUMENTS for word in words)
    smoothed_total = sum(count**0.75 for count in right.values())
    for x, y in [*random.Random(0).sample(sorted(counts), 20), ("w0", "w1")]:
        c, a, b = counts[x, y], left[x], right[y]
        pmi = BigramAssocMeasures.pmi(c, (a, b), n)
        cells = (c, a, b), (a - c, a, n - b), (b - c, n - a, b), (n - a - b + c, n - a, n - b)
        expected = {
            "pmi": pmi,
            "ppmi": max(pmi, 0),
            "smoothed-pmi": math.log2((c / n) / (a / n * b**0.75 / smoothed_total)),
            "npmi": pmi / -math.log2(c / n),
            "log-dice": 14 + math.log2(BigramAssocMeasures.dice(c, (seen[x], seen[y]), n)),
            "t-score": BigramAssocMeasures.student_t(c, (a, b), n),
            "log-likelihood": BigramAssocMeasures.likelihood_ratio(c, (a, b), n),
            "signed-log-likelihood": math.copysign(
                BigramAssocMeasures.likelihood_ratio(c, (a, b), n), pmi
            ),
            "average-mi": sum(o / n * math.log2(o * n / (r * s)) for o, r, s in cells if o),
        }
        assert {name: model.score(x, y, name) for name in MEASURES} == pytest.approx(expected)


@pytest.mark.parametrize("measure", MEASURES)
def test_lists_follow_their_measure_and_leave_out_rare_pairs(measure):
    model = StreamingPMI(top_k=3).update_documents([*DOCUMENTS, ["rare", "once"]], 2)
    model.lists()
    model.relist(measure=measure)
    frequent = [y for (x, y), c in oracle.pair_counts(DOCUMENTS, 2).items() if x == "w0" and c >= 6]
    best = sorted((model.score("w0", y) for y in frequent), reverse=True)[:3]
    assert [row.score for row in model.top("w0")] == pytest.approx(best)
    assert model.top("rare") == [] and min(row.count for row in model.best_pairs(10**6)) == 6


def test_a_sketch_cannot_be_listed_by_another_measure():
    model = StreamingPMI(3, 2, "1MB", counter="count-min").update_documents(DOCUMENTS[:50])
    assert len(model.relist(top_k=5).top("w0")) == 5
    with pytest.raises(ValueError, match="kept only 20 candidates"):
        model.relist(measure="npmi")


def test_several_cues_sum_their_pmi(device):
    counts, cues = oracle.pair_counts(DOCUMENTS), ["w5", "w9", "unknown"]
    sums = collections.Counter()
    for (x, y), score in oracle.pmi_table(counts).items():
        if x in cues and y not in cues and counts[x, y] >= 6:
            sums[y] += score
    found = StreamingPMI(4, device=device).update_documents(DOCUMENTS).top_for_cues(cues)
    assert [row[:2] for row in found] == [(y, pytest.approx(s)) for y, s in sums.most_common(4)]


def test_ties_keep_the_order_of_first_appearance():
    model = StreamingPMI(3, 1).update(["x", "x", "x", "x", "w"], ["d", "b", "c", "a", "z"])
    assert [row.y for row in model.top("x")] == ["d", "b", "c"]


def test_unseen_pairs_and_words():
    model = StreamingPMI(min_count=1)
    assert model.lists() == model.best_pairs() == model.top_for_cues(["a"]) == []
    assert model.health().reliable and model.mutual_information() == (0, True)
    model.update(["a", "b"], ["x", "y"])
    assert (model.pmi("a", "y"), model.score("a", "y", "npmi")) == (-math.inf, -1)
    assert math.isnan(model.pmi("a", "new")) and math.isnan(model.pmi("x", "a"))
    assert model.top("new") == [] and model.count("new", "x") == 0


def test_results_convert_and_display_text_as_text():
    model = StreamingPMI(min_count=1).update("a", "<script>")
    assert list(model.lists().to_pandas().columns) == ["x", "y", "score", "count"]
    assert "&lt;script&gt;" in model.top("a")._repr_html_()
    assert "compact" in model._repr_html_() and "pairs=1" in repr(model)


@pytest.mark.filterwarnings("ignore:the lists are unreliable")
@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("window", [None, 2])
def test_no_tensor_is_made_without_a_device(tmp_path, counter, window):
    def answers():
        model = StreamingPMI(3, 2, "1KB", counter=counter, buffer=70, device="cpu")
        model.update_documents([" ".join(words) for words in DOCUMENTS[:150]], window)
        save(model, tmp_path / "saved")
        model = load(tmp_path / "saved", device="cpu")
        if counter != "tomb":
            model.merge(model)
        if window or counter in ("compact", "exact"):
            model.update(["w1"], ["w2"], [3])
        lists = model.lists(), model.best_pairs(), model.top("w1"), model.top_for_cues(["w1"])
        return lists, model.health(), model.mutual_information(), model.pmi("w1", "w2")

    expected = answers()
    with torch.device("meta"):
        assert answers() == expected
