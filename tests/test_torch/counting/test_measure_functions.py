import functools
import math

import pytest
import torch

from phsic_streaming.counters import COUNTERS
from phsic_torch import StreamingPMI, load, save
from tests.run_cli import run_cli
from tests.test_streaming import oracle

DOCUMENTS = oracle.zipf_documents(120)


def conditional(c):
    return c.joint / c.x


def counted(measure, documents=DOCUMENTS, window=2, **options):
    return StreamingPMI(3, 2, "1MB", measure=measure, **options).update_documents(documents, window)


def test_lists_follow_the_function():
    truth = oracle.pair_counts(DOCUMENTS, 2)
    left, _ = oracle.marginals(truth)
    model = counted(conditional)
    for x in left:
        shares = [count / left[x] for (a, _), count in truth.items() if a == x and count >= 2]
        assert [row.score for row in model.top(x)] == pytest.approx(sorted(shares)[::-1][:3])
    assert counted("npmi").relist(measure=conditional).lists() == model.lists()


@pytest.mark.parametrize("counter", ["compact", "count-min"])
def test_best_pairs_keep_both_orders_only_where_they_score_differently(counter):
    def best(measure):
        return counted(measure, window=None, counter=counter).best_pairs(9)

    assert best(lambda c: (c.joint / c.y * (c.n / c.x)).log2()) == best("pmi")
    model = counted(conditional, [["a", "b"], ["a", "c"]] * 2, None, counter=counter)
    assert [row[:3] for row in model.best_pairs(3)] == [
        ("b", "a", 1),
        ("c", "a", 1),
        ("a", "b", 0.5),
    ]


@pytest.mark.filterwarnings("ignore:the lists are unreliable")  # as TOMB's are
@pytest.mark.parametrize("counter", COUNTERS)
def test_a_loaded_count_is_whole_and_asks_for_its_function(tmp_path, counter):
    model = counted(conditional, counter=counter, buffer=50)
    save(model, tmp_path / "saved")
    loaded = load(tmp_path / "saved")
    x, y, _, count = model.lists()[0]
    assert loaded.count(x, y) == count and loaded.pmi(x, y) == model.pmi(x, y)
    for read in (
        loaded.lists,
        loaded.best_pairs,
        lambda: loaded.top(x),
        lambda: loaded.score(x, y),
    ):
        with pytest.raises(ValueError, match=r"function conditional.*relist\(measure="):
            read()
    if not COUNTERS[counter].keeps_keys:
        with pytest.raises(ValueError, match="relist"):
            loaded.update_documents(["a b"], 2)
    save(loaded, tmp_path / "again")
    assert load(tmp_path / "again").relist(measure=conditional).lists() == model.lists()


def test_the_command_asks_for_a_measure(tmp_path):
    save(counted(conditional), tmp_path / "saved")
    assert "--measure" in run_cli("pmi", "--resume", tmp_path / "saved").err
    out = run_cli("pmi", "--resume", tmp_path / "saved", "--measure", "npmi").out
    assert len(out.splitlines()) == 1 + len(counted("npmi").lists())


@pytest.mark.parametrize("counter", ["compact", "count-min"])
def test_merging(counter):
    measure = functools.partial(conditional)  # equal to no copy of itself
    first, second = (
        counted(measure, part, counter=counter) for part in (DOCUMENTS[:9], DOCUMENTS[9:])
    )
    assert first.merge(second).lists() == counted(measure, counter=counter).lists()


def test_a_cluster(cluster, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(map(" ".join, DOCUMENTS)))
    model = StreamingPMI(3, 2, measure=lambda c: c.joint / c.x)
    model.update_files(tmp_path / "text.txt", 2, client=cluster)
    assert model.lists() == counted(conditional).lists()


@pytest.mark.parametrize(
    ("measure", "message"), [(lambda c: c.n, "one score for each pair"), (lambda c: c.z, "failed")]
)
def test_a_faulty_function_is_refused_at_once(measure, message):
    model = counted("pmi")
    for call in (StreamingPMI, model.relist):
        with pytest.raises(ValueError, match=message):
            call(measure=measure)
    assert model.lists() == counted("pmi").lists()


def test_a_function_that_fails_in_mid_count_loses_nothing():
    failing = []
    model = counted(lambda c: 1 / 0 if failing else c.joint, [], counter="count-min", buffer=50)
    failing.append(True)
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        model.update_documents(DOCUMENTS, 2).lists()
    failing.clear()
    assert model.lists() == counted(lambda c: c.joint).lists()


def test_nan_ranks_last():
    model = StreamingPMI(2, 1, measure=lambda c: torch.where(c.joint > 1, math.nan, c.joint))
    assert [row.y for row in model.update(["a"] * 3, ["b", "b", "c"]).top("a")] == ["c", "b"]
