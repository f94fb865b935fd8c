"""Fitting and scoring on each device, in batches small enough to have many."""

import sys

import numpy as np
import pytest
import torch

from phsic_torch import PHSIC, Cosine, CustomKernel, KernelPMI, Linear
from phsic_torch.scoring.space import Space
from tests import oracles
from tests.oracles import assert_close, related_vectors

BATCH = 100
XS, YS = related_vectors(950)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(Space, "batch_rows", lambda _: BATCH)
    monkeypatch.setattr(Space, "fitting_rows", lambda _: BATCH)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scores_follow_the_definitions(dtype, device):
    drift = np.arange(len(XS))[:, None] // BATCH
    xs, ys = (XS + 1000 + drift).astype(dtype), YS.astype(dtype)
    phsic = PHSIC(Linear(), device=device).fit(xs, ys).score(xs, ys)
    pmi = KernelPMI(Linear(), device=device, ridge=0).fit(xs, ys).score(xs, ys)
    a, b = (side - side.mean(axis=0) for side in (xs.astype(float), ys.astype(float)))
    tolerance = 1e-4 if dtype == np.float32 else 1e-8
    assert_close(phsic, (a @ (a.T @ b / len(a)) * b).sum(axis=1), tolerance)
    assert_close(pmi, oracles.gaussian_pmi(np.cov(a.T, b.T, bias=True), 4, a, b), tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unusable_rows_are_left_out_of_everything(dtype, device):
    xs, ys = XS[:450].astype(dtype), YS[:450].astype(dtype)
    xs[:100], xs[150], ys[[150, 449]] = 0, 0, 0
    usable = xs.any(axis=1) & ys.any(axis=1)
    with pytest.warns(UserWarning, match="102 of 450 rows") as caught:
        model = PHSIC(Cosine(), device=device).fit(xs, ys)
        scores = model.score(xs, ys).cpu()
    assert (len(caught), model.n_pairs, scores.isnan().tolist()) == (2, 348, list(~usable))
    a, b = (s[usable] / np.linalg.norm(s[usable], axis=1, keepdims=True) for s in (xs, ys))
    sample = model.fitted().reference.features["x"].cpu().numpy()
    assert_close(np.sort(sample, axis=0), np.sort(a, axis=0), 1e-5)
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    assert_close(scores[usable], (a @ (a.T @ b / len(a)) * b).sum(axis=1), 1e-4)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("kernel", [Linear(), Cosine(), CustomKernel(lambda a, b: a @ b.T)])
def test_a_bad_row_is_named_and_changes_nothing(kernel, bad, device):
    ys = YS.copy()
    ys[731, 1] = bad
    model = PHSIC(kernel, device=device).fit(XS, YS)
    before = model.score(XS, YS)
    for call in (model.fit, model.partial_fit, model.score, model.score_matrix):
        with pytest.raises(ValueError, match="row 731 of y"):
            call(XS, ys)
    assert torch.equal(model.score(XS, YS), before)


@pytest.mark.cuda
def test_late_rows_of_an_extreme_size_are_reported():
    device = "cuda"  # a CPU looks at each batch's size, and widens its numbers
    xs, ys = XS.astype(np.float32), YS.astype(np.float32)
    model = PHSIC(Linear(), device=device).fit(xs, ys)
    xs[700] = 1e6
    with pytest.warns(UserWarning, match="a few rows of x"):
        PHSIC(Linear(), device=device).fit(xs, ys)
    xs[700], ys[700] = 1e30, 1e30
    with pytest.raises(ValueError, match="use float64"):
        model.score(xs, ys)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("scorer", "kernel", "most"), [(PHSIC, Linear(), 70), (KernelPMI, None, 200)]
)
def test_a_further_batch_takes_few_operations_and_no_wait(scorer, kernel, most):
    pretend = sys.modules.get("tests.pretend_gpu") or pytest.skip("only the pretend GPU counts")
    xs, ys = torch.randn(2, 2 * BATCH, 8, generator=torch.Generator().manual_seed(0)).cuda()
    model = scorer(kernel, device="cuda").fit(xs, ys)

    def cost(work, rows):
        before = np.array([pretend.OPERATIONS.total(), pretend.WAITS.total()])
        work(xs[:rows], ys[:rows])
        return [pretend.OPERATIONS.total(), pretend.WAITS.total()] - before

    for work in (model.score, lambda x, y: model.empty_copy().partial_fit(x, y)):
        work(xs[:2], ys[:2])
        operations, waits = cost(work, 2 * BATCH) - cost(work, BATCH)
        assert 0 < operations <= most
        assert waits == 0


def test_more_batches_than_stay_open_give_the_same_covariance(device, monkeypatch):
    monkeypatch.setattr("phsic_torch.scoring.moments._OPEN_BATCHES", 3)
    xs = XS + np.arange(len(XS))[:, None]
    moments = KernelPMI(Linear(), device=device).fit(xs, YS).fitted().moments
    assert_close(moments.covariance("xx"), np.cov(xs.T, bias=True), 1e-6)
    assert_close(moments.covariance("xy"), np.cov(xs.T, YS.T, bias=True)[:4, 4:])
