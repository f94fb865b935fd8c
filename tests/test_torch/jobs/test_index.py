import numpy as np
import pytest

from phsic_torch import PHSIC, HashedNgrams, KernelPMI, Linear, load, save
from tests.oracles import assert_close, related_vectors, topic_texts

XS, YS = topic_texts(300)


@pytest.fixture(params=[PHSIC, KernelPMI])
def model(request, device):
    return request.param(HashedNgrams(128), device=device).fit(XS, YS)


@pytest.fixture(params=["exact", "faiss", "ivf"])
def method(request):
    if request.param != "exact":
        pytest.importorskip("faiss")
    return request.param


def ids(hits):
    return [hit["corpus_id"] for hit in hits]


def test_hits_are_those_of_rank(model, method):
    index = model.index(YS[:100], method=method).add(iter(YS[100:]))
    for query, hits in zip(XS[:5], index.search(XS[:5], 7), strict=True):
        expected = model.rank(query, YS, 7, return_documents=True)
        assert [(h["corpus_id"], h["text"]) for h in hits] == [
            (h["corpus_id"], h["text"]) for h in expected
        ]
        assert [h["score"] for h in hits] == pytest.approx([h["score"] for h in expected], rel=1e-4)
        assert ids(index.search(query, 7)[0]) == ids(hits)


def test_only_real_hits_and_ties_in_input_order(model, method):
    assert model.index([], method=method).search("hi", 5) == [[]]
    with pytest.warns(UserWarning, match="never be found"):
        index = model.index(["ok", " ", "ok"], method=method).add("ok")
    assert ids(index.search("hi", 5)[0]) == [0, 2, 3]
    assert ids(model.index(["ok"] * 200, method=method).search("hi", 3)[0]) == [0, 1, 2]
    with pytest.warns(UserWarning, match="no hits"):
        blank, (hit,) = index.search(["", "hi"], 1)
    assert blank == []
    alone = index.search("hi", 1)[0][0]
    assert hit == alone | {"score": pytest.approx(alone["score"], rel=1e-4)}
    with pytest.raises(ValueError, match="k must"):
        index.search("hi", -1)


def test_an_index_saves_whole_and_outlives_its_model(model, method, tmp_path, device):
    index = model.index([*YS, "tab\t新\ud800", YS[0]], method=method)
    before = index.search(XS[:3], 400)
    model.partial_fit(XS[::-1], YS)
    save(index, tmp_path / "index")
    loaded = load(tmp_path / "index", device=device)
    assert index.search(XS[:3], 400) == loaded.search(XS[:3], 400) == before
    assert loaded.add("new").search(XS[0], 400) == index.add("new").search(XS[0], 400)


def test_a_failed_addition_adds_nothing(method):
    xs, ys = related_vectors(5000)
    index = PHSIC(Linear()).fit(xs, ys).index(ys[:9], method=method)
    before = index.search(xs[0], 20)
    with pytest.raises(ValueError, match="row 5000"):
        index.add(np.vstack([ys, [[np.nan] * 3]]))
    assert (len(index), index.search(xs[0], 20)) == (9, before)


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
@pytest.mark.parametrize("width", [12, 200])  # wide vectors do not cluster, and need most cells
def test_approximate_search_finds_most_and_never_invents(scorer, width):
    pytest.importorskip("faiss")
    xs, ys = related_vectors(20_000, (width, width), dtype=np.float32)
    model = scorer(Linear()).fit(xs, ys)
    index = model.index(ys[:50], method="ivf").add(ys[50:15_000]).add(ys[15_000:])
    scores = model.score_matrix(xs[:50], ys)
    found = [ids(hits) for hits in index.search(xs[:50])]
    best = scores.topk(10).indices
    assert np.mean([np.isin(*lists) for lists in zip(found, best, strict=True)]) > 0.95
    few = index.search(xs[0], 5000, effort=0.01)[0]
    assert 0 < len(few) == len(set(ids(few))) < 5000
    assert_close([hit["score"] for hit in few], scores[0, ids(few)], 1e-3)


def test_a_tie_longer_than_the_shortlist_keeps_input_order(method):
    xs, ys = related_vectors(50)
    index = PHSIC(Linear()).fit(xs, ys).index(np.tile(ys[0], (500, 1)), method=method)
    assert ids(index.search(xs[0], 3)[0]) == [0, 1, 2]


def test_search_takes_top_k_as_rank_does():
    xs, ys = topic_texts(40)
    index = PHSIC(HashedNgrams(64)).fit(xs, ys).index(ys)
    assert index.search(xs[:2], top_k=3) == [hits[:3] for hits in index.search(xs[:2])]
