import numpy as np
import pytest

from phsic_torch import PHSIC, Gaussian, HashedNgrams, KernelPMI, Linear
from tests import oracles
from tests.oracles import assert_close, related_vectors, topic_texts


def test_phsic_terms_are_those_of_the_definition_and_sum_to_the_score(device):
    train, test = related_vectors(50), related_vectors(1, seed=1)
    model = PHSIC(Gaussian(bandwidth=1), Linear(), device=device).fit(*train)
    found = model.explain(*test, *train, top_k=3)
    terms = oracles.phsic_terms(oracles.gaussian(1), oracles.linear, train, test)[0]
    assert_close(found.terms, terms, 1e-6)
    assert float(found.terms.sum()) == pytest.approx(float(model.score(*test)))
    assert [pair.row for pair in found.raising] == np.argsort(-terms)[:3].tolist()
    assert [pair.row for pair in found.lowering] == np.argsort(terms)[:3].tolist()


def test_kernel_pmi_terms_sum_to_the_part_that_depends_on_both_sides():
    train, (x, y) = related_vectors(80), related_vectors(1, seed=1)
    model = KernelPMI(Linear()).fit(*train)
    mean_x, mean_y = (side.mean(axis=0, keepdims=True) for side in train)
    corners = model.score_matrix(np.vstack([x, mean_x]), np.vstack([y, mean_y]))
    interaction = corners[0, 0] - corners[0, 1] - corners[1, 0] + corners[1, 1]
    found = model.explain(x, y, *train)
    assert float(found.terms.sum()) == pytest.approx(float(interaction))
    assert float(found.terms.sum()) + found.rest == pytest.approx(float(corners[0, 0]))


def test_texts_come_back_with_their_rows_and_other_pairs_are_noticed():
    xs, ys = topic_texts(60)
    model = PHSIC(HashedNgrams(256)).fit(xs, ys)
    best = model.explain(xs[7], ys[7], zip(["", *xs], ["a", *ys], strict=True)).raising[0]
    assert best[:3] == (8, xs[7], ys[7])
    with pytest.warns(UserWarning, match="fitted on 60 pairs but 30"):
        model.explain(xs[7], ys[7], xs[:30], ys[:30])
