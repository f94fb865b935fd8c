"""Files saved by released versions. They must go on opening, so they are never regenerated."""

from pathlib import Path

import pytest

from phsic_torch import load
from tests.oracles import assert_close

# phsic: Gaussian + Delta + Fourier Laplacian for x; Linear(lengths) + Cosine for y.
# kernel-pmi: Gaussian and the plain cosine. index: that model's, of YS and YS[0], with ivf.
FIXTURES = Path(__file__).parents[2] / "fixtures"
XS = ["Tea or coffee?", "Where is it?", "你好吗?", "Is it far?", "More tea?", "Café à 9h ?"]
YS = ["Tea, please.", "By the sea.", "我很好。", "Not very far.", "No more, thanks!", "D'accord."]


def lengths(texts):
    return [[len(text), text.count(" "), text.count("e")] for text in texts]


SCORES = {
    "phsic": [0.10287, 0.42583, 12.55054, 1.30216, 8.47565, 0.30046],
    "kernel-pmi": [3.78577, 3.75888, 2.93569, 3.63988, 5.43458, 3.64485],
}


@pytest.mark.parametrize("kind", ["phsic", "kernel-pmi"])
def test_a_version_1_scorer_opens_whole(kind):
    model = load(FIXTURES / f"{kind}.v1.phsic", encoder=lengths)
    assert_close(model.score(XS, YS), SCORES[kind], 1e-3)
    assert model.percentile(XS, YS).median() > 50
    # The same pairs again leave the covariances as they were, if the moments were read aright.
    assert model.partial_fit(XS, YS).n_pairs == 12
    assert_close(model.score(XS, YS), SCORES[kind], 1e-3)


def test_a_version_1_index_opens_whole():
    pytest.importorskip("faiss")
    index = load(FIXTURES / "index.v1.phsic")
    hits = {hit["corpus_id"]: hit for hit in index.add("More.").search(XS[0])[0]}
    assert [hits[row]["text"] for row in range(8)] == [*YS, YS[0], "More."]
    assert hits[0]["score"] == hits[6]["score"] == pytest.approx(SCORES["kernel-pmi"][0], abs=1e-3)
