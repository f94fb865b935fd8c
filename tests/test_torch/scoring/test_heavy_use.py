import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phsic_torch import PHSIC, Gaussian, HashedNgrams, KernelPMI, Linear, load, save
from phsic_torch.cli.console import print_table
from phsic_torch.data import passes
from phsic_torch.results import visible
from phsic_torch.scoring.ivf import InvertedFile

X, NOISE = torch.randn(2, 2000, 4, generator=torch.Generator().manual_seed(0))
Y = X + NOISE


def copies_of(thing, path):
    save(thing, path)
    return load(path), copy.copy(thing), copy.deepcopy(thing), pickle.loads(pickle.dumps(thing))


def test_threads_that_train_and_merge_lose_nothing():
    model = KernelPMI(Linear()).fit(X[:40], Y[:40])

    def add(at):
        pair = X[at : at + 40], Y[at : at + 40]
        model.partial_fit(*pair) if at % 80 else model.merge(model.empty_copy().partial_fit(*pair))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(40, 2000, 40)))
    assert model.n_pairs == 2000
    whole = KernelPMI(Linear()).fit(X, Y)
    torch.testing.assert_close(model.score(X, Y), whole.score(X, Y), atol=1e-3, rtol=0)


def test_copies_made_during_training_are_snapshots(tmp_path):
    model, index = PHSIC(Linear()).fit(X[:20], Y[:20]), PHSIC(Linear()).fit(X, Y).index(Y[:20])

    def grow():
        for at in range(20, 2000, 20):
            model.partial_fit(X[at : at + 20], Y[at : at + 20])
            index.add(Y[at : at + 20])

    with ThreadPoolExecutor(1) as pool:
        growing = pool.submit(grow)
        models = [found for _ in range(5) for found in copies_of(model, tmp_path / "m")]
        indexes = [found for _ in range(5) for found in copies_of(index, tmp_path / "i")]
        growing.result()
    for found in models:
        alike = PHSIC(Linear()).fit(X[: found.n_pairs], Y[: found.n_pairs])
        torch.testing.assert_close(found.score(X, Y), alike.score(X, Y), atol=1e-4, rtol=0)
    scores = PHSIC(Linear()).fit(X, Y).score(X[0], Y)
    for found in indexes:
        assert found.search(X[0], 1)[0][0]["corpus_id"] == scores[: len(found)].argmax()


@pytest.mark.parametrize("method", ["exact", "faiss", "ivf"])
def test_a_copy_of_an_index_is_its_own(method, tmp_path):
    index = PHSIC(Linear()).fit(X, Y).index(Y[:900], method=method)
    hits = index.search(X[:3])
    for found in copies_of(index, tmp_path / "index"):
        assert found.search(X[:3]) == hits
        assert len(found.add(Y[900:])) == 2000
    assert (len(index), index.search(X[:3])) == (900, hits)
    assert pickle.loads(pickle.dumps(hits)) == copy.deepcopy(hits) == hits


def test_adding_one_at_a_time_seldom_retrains(monkeypatch):
    model, sizes, train = PHSIC(Linear()).fit(X[:64], Y[:64]), [], InvertedFile.train
    monkeypatch.setattr(InvertedFile, "train", lambda p, v: sizes.append(len(v)) or train(p, v))
    index = model.index(Y[:400], method="ivf")
    for row in Y[400:600]:
        index.add(row)
    assert sizes == [400, 512]
    assert index.search(X[:5]) == model.index(Y[:600]).search(X[:5])


def test_a_first_partial_fit_on_one_value_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="its y is all one value") as caught:
        KernelPMI(Gaussian(rank=8)).partial_fit(X[:50], torch.ones(50))
    with pytest.warns(UserWarning, match="blank") as blank:
        PHSIC(HashedNgrams(16)).fit(["a", "b"], ["c", "d"]).rank("a", ["c", ""])
    assert {warning.filename for warning in [*caught, *blank]} == {__file__}


def test_what_cannot_fit_is_refused_with_its_size(monkeypatch):
    model = PHSIC(HashedNgrams(16)).fit(["a", "b"], ["c", "d"])
    monkeypatch.setattr("phsic_kernels.checks.memory_limit", lambda _: 2**32)
    with pytest.raises(ValueError, match=r"100,000 x 100,000 scores would take 37\.3 GB"):
        model.score_matrix(["a"] * 100_000, ["c"] * 100_000)
    with pytest.raises(ValueError, match=r"covariances of 16,384 and 16,384 .* GB"):
        KernelPMI(HashedNgrams(16384)).fit(["a", "b"], ["c", "d"])


def test_results_leave_a_worker_as_plain_cpu_tensors():
    result = {"scores": [torch.ones(2, requires_grad=True) * 3], "rows": 2}
    parcel = passes._packed(result)
    assert [(tensor.numpy().tolist(), device) for tensor, device in parcel[1]] == [([3, 3], "cpu")]
    elsewhere = passes._unpacked((parcel[0], [(parcel[1][0][0], "meta")]))
    assert (elsewhere["scores"][0].device.type, elsewhere["rows"]) == ("meta", 2)


def test_marks_that_reorder_text_are_spelled_out_and_joiners_stay(capsys):
    assert visible("a\u202eb\u2066c\u200f") == r"a\u202eb\u2066c\u200f"
    joined = "\u0645\u06cc\u200c\u0631\u0648\u0645 \U0001f469\u200d\U0001f4bb \u2764\ufe0f"
    assert visible(joined) == joined
    print_table(["text"], [["a\u200fb"]])  # a pipe gets the text itself
    assert capsys.readouterr().out == "text\na\u200fb\n"
