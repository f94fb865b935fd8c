import doctest

import faiss
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from phsic_torch import PHSIC, Delta, Gaussian, KernelPMI, Laplacian, Linear, save
from phsic_torch.scoring.loss import hsic

from .conftest import XS, YS, order

QUERY, DOCUMENTS = XS[160], YS[150:170]


def related(rows=120):
    x, noise = np.random.default_rng(0).normal(size=(2, rows, 2))
    return x, x + 0.2 * noise


def test_vectors_multiply_to_the_scores(scorer):
    products = scorer.encode_query(XS[:9]) @ scorer.encode_document(DOCUMENTS).T
    torch.testing.assert_close(products, scorer.score_matrix(XS[:9], DOCUMENTS))
    with pytest.warns(UserWarning, match="their vectors are nan"):
        assert scorer.encode_document(["Yes.", " "]).isnan().all(dim=1).tolist() == [False, True]


def test_faiss_and_qdrant_give_our_ranking(scorer):
    from qdrant_client import QdrantClient, models

    stored, query = scorer.encode_document(DOCUMENTS).numpy(), scorer.encode_query(QUERY).numpy()
    flat = faiss.IndexFlatIP(stored.shape[1])
    flat.add(stored)
    assert flat.search(query, 20)[1][0].tolist() == order(scorer, QUERY, DOCUMENTS)
    database = QdrantClient(":memory:")
    database.create_collection("ys", models.VectorParams(size=stored.shape[1], distance="Dot"))
    database.upload_collection("ys", stored, ids=range(20))
    found = database.query_points("ys", query[0], limit=20).points
    assert [point.id for point in found] == order(scorer, QUERY, DOCUMENTS)


def test_predict_and_one_x_against_many_y(model):
    expected = model.score([QUERY] * 20, DOCUMENTS).numpy()
    close = pytest.approx(expected, abs=1e-3 * float(expected.std()))
    pairs = [(QUERY, document) for document in DOCUMENTS]
    assert isinstance(model.predict(pairs, batch_size=8), np.ndarray)
    assert model.predict(pairs) == close
    assert model.predict(pd.DataFrame(pairs)) == close
    assert model.score(QUERY, DOCUMENTS).numpy() == close
    assert model.predict(pairs[3]) == pytest.approx(expected[3], abs=1e-3 * float(expected.std()))
    assert model.predict([]).shape == (0,)


def test_langchain(fitted, tmp_path):
    from langchain_core.documents import Document

    from phsic_torch.integrations import langchain

    save(model := fitted("phsic"), tmp_path / "model")
    documents = [Document(text, metadata={"at": at}) for at, text in enumerate(DOCUMENTS)]
    reranker = langchain.LangChainReranker(model=tmp_path / "model", top_n=5)
    best = reranker.compress_documents(documents, QUERY)
    assert [document.metadata["at"] for document in best] == order(model, QUERY, DOCUMENTS)[:5]
    assert all(0 <= document.metadata["relevance_score"] <= 1 for document in best)
    assert all(list(document.metadata) == ["at"] for document in documents)
    assert reranker.compress_documents([], QUERY) == []
    assert doctest.testmod(langchain).failed == 0


def test_llama_index(fitted):
    from llama_index.core.schema import NodeWithScore, TextNode

    from phsic_torch.integrations import llama_index

    model = fitted("reranker")
    nodes = [
        NodeWithScore(node=TextNode(text=text, metadata={"at": at}), score=7.0)
        for at, text in enumerate(DOCUMENTS)
    ]
    reranker = llama_index.LlamaIndexReranker(model=model, top_n=5)
    best = reranker.postprocess_nodes(nodes, query_str=QUERY)
    assert [node.metadata["at"] for node in best] == order(model, QUERY, DOCUMENTS)[:5]
    assert all(0 <= node.score <= 1 for node in best)
    assert {node.score for node in nodes} == {7.0}
    assert doctest.testmod(llama_index).failed == 0


def test_a_clone_has_the_settings_and_no_fit(model):
    fresh = clone(model)
    assert (fresh.n_pairs, fresh.get_params()) == (0, model.get_params())
    assert fresh.set_params(seed=3).get_params()["seed"] == 3
    with pytest.raises(ValueError, match="no parameter 'sed'"):
        fresh.set_params(sed=1)
    with pytest.raises(ValueError, match="seed must be"):
        fresh.set_params(seed=-1)
    assert fresh.get_params()["seed"] == 3


def test_cross_validation_gives_the_share_of_wrong_ys_outscored():
    x, y = related()
    expected = []
    for train, test in KFold(3).split(x):
        scores = PHSIC(Linear()).fit(x[train], y[train]).score_matrix(x[test], y[test]).numpy()
        expected.append((scores.diagonal()[:, None] > scores).sum() / (40 * 39))
    assert cross_val_score(PHSIC(Linear()), x, y, cv=3) == pytest.approx(expected)


def test_a_grid_search_finds_the_better_kernel():
    x, y = related()
    grid = {"kernel__rank": [1, 16], "ridge": [0.01]}
    search = GridSearchCV(KernelPMI(Gaussian()), grid, cv=2).fit(x, y)
    assert search.best_params_["kernel__rank"] == 16
    assert search.score(x, y) > 0.9
    assert search.best_estimator_.score(x, y).shape == (120,)


def test_moving_keeps_the_scores(model, device):
    import copy

    moved = copy.copy(model)
    scores = moved.to(device).score(XS[:9], YS[:9])
    assert scores.device.type == moved.device.type == device
    torch.testing.assert_close(scores.cpu(), model.score(XS[:9], YS[:9]), atol=1e-4, rtol=1e-3)


def test_hsic_is_its_definition():
    x, y = map(torch.from_numpy, related(30))
    k, g = ((-(torch.cdist(v, v) ** 2) / 2 / torch.pdist(v).median() ** 2).exp() for v in (x, y))
    h = torch.eye(30, dtype=torch.float64) - 1 / 30
    assert hsic(x, y).item() == pytest.approx(float((k @ h @ g @ h).trace()) / 900)
    labels = ["ab"[int(value > 0)] for value in y[:, 0]]
    fitted = PHSIC(Linear(), Delta()).fit(x, labels)
    assert hsic(x, labels, Linear(), Delta()).item() == pytest.approx(fitted.hsic(), rel=1e-5)
    assert hsic(x, torch.ones(30)).item() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "kernel",
    [None, Linear(), Laplacian(), Gaussian(bandwidth="scott"), Gaussian(bandwidth=2) + Linear()],
    ids=repr,
)
def test_hsic_has_the_whole_gradient(kernel):
    x, y = (torch.from_numpy(side).requires_grad_() for side in related(7))
    assert torch.autograd.gradcheck(lambda x, y: hsic(x, y, kernel), (x, y))
