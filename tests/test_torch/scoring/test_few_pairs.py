"""Fits from Gram matrices, against the same fits from covariances."""

import numpy as np
import pytest
import torch

from phsic_torch import Cosine, HashedNgrams, KernelPMI, filter_pairs
from phsic_torch.scoring import solver, space
from tests.oracles import assert_close, topic_texts

XS, YS = topic_texts(150)
XS[3], XS[10:20], YS[10:20] = "", XS[20:30], YS[20:30]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-3),
        ({"kernel_y": Cosine(HashedNgrams(150))}, 1e-3),
        ({"lexical_weight": 0.5, "cosine_weight": 0.3}, 1e-3),
        ({"rank": 11}, 1e-2),  # by iteration
    ],
)
def test_the_filter_gives_the_scores_of_covariances(settings, tolerance, monkeypatch, device):
    def scores():
        model = KernelPMI(HashedNgrams(200), device=device, **settings)
        return filter_pairs(XS, YS, keep=0.8, model=model).scores

    monkeypatch.setattr(space, "_LEXICAL_WIDTH", 128)
    with monkeypatch.context() as patch:
        patch.setattr(solver.FewPairs, "suit", lambda *_: False)
        expected = scores()
    monkeypatch.setattr(solver, "_EXACT_WIDTH", 100)
    monkeypatch.setattr(solver.PMISolver, "_by_covariances", None)
    actual = scores()
    assert actual.isnan().nonzero().tolist() == [[3]]
    assert_close(actual.nan_to_num(), expected.nan_to_num().numpy(), tolerance)


def test_a_side_that_hardly_varies_has_finite_scores(monkeypatch):
    monkeypatch.setattr(solver, "_EXACT_WIDTH", 100)
    ys = np.where(np.arange(100) % 2, "yes", "no").tolist()
    result = filter_pairs(XS[50:], ys, keep=0.5, model=KernelPMI(HashedNgrams(200)))
    assert torch.isfinite(result.scores).all()
