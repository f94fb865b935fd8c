"""Outliers, near-copies and extreme scales, against the result on clean data."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phsic_kernels.kernels.stationary import median_distance
from phsic_torch import PHSIC, Cosine, Gaussian, KernelPMI, Laplacian, Linear, filter_pairs

generator = torch.Generator().manual_seed(0)
X, NOISE, OTHER = torch.randn(3, 900, 12, generator=generator)
Y = X.flip(1).tanh() + 0.2 * OTHER
KERNELS = {
    "gaussian": Gaussian(rank=60),
    "icd": Gaussian(rank=60, method="icd"),
    "fourier": Gaussian(rank=100, method="fourier"),
    "scott": Gaussian(rank=60, bandwidth="scott"),
    "laplacian": Laplacian(rank=100),
    "cosine": Cosine(),
}


def top_1(kernel, xs, ys, scale=1):
    scores = KernelPMI(kernel).fit(xs, ys).score_matrix(X[-100:] * scale, Y[-100:] * scale)
    assert scores.isfinite().all()
    return float((scores.argmax(dim=1) == torch.arange(100)).float().mean())


def spoilt(where, value):
    xs = X[:300].clone()
    xs[where] = value
    return xs


OUTLIERS = {
    "row": spoilt(5, 9999999),
    "cell": spoilt((5, 3), 1.7e9),
    "largest": spoilt(5, 3e38),
    "codes": spoilt(slice(0, 30), -9999),
    "cells": spoilt((torch.arange(72), torch.arange(72) % 12), 1e6 * NOISE[:72, 0]),
    "scattered": spoilt(slice(0, 30), 1e5 * NOISE[:30]),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("outliers", OUTLIERS)
def test_outliers_cost_little(kernel, outliers):
    clean = top_1(KERNELS[kernel], X[:300], Y[:300])
    assert clean > 0.85
    # Greedy pivots spend a feature on each distinct outlier, which is their definition.
    kernel = Gaussian(rank=140, method="icd") if kernel == "icd" else KERNELS[kernel]
    assert top_1(kernel, OUTLIERS[outliers], Y[:300]) > clean - 0.1


@pytest.mark.parametrize("kernel", [*KERNELS.values(), Linear()], ids=repr)
def test_the_scale_does_not_matter(kernel):
    clean = top_1(kernel, X[:300], Y[:300])
    for scale in (1e-25, 1e-12, 1e10, 1e19, 1e30):
        assert top_1(kernel, X[:300] * scale, Y[:300] * scale, scale) > clean - 0.05


@pytest.mark.parametrize("scale", [1e-12, 1e10, 1e19])
def test_linear_scores_beyond_float32_come_in_float64(scale):
    usual = PHSIC(Linear()).fit(X, Y).score(X, Y).double()
    scaled = PHSIC(Linear()).fit(X * scale, Y * scale).score(X * scale, Y * scale)
    torch.testing.assert_close(scaled / scale**4, usual, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 1e10, 1e19])
def test_scores_beyond_float32_are_refused_by_the_filter_and_the_index(scale):
    xs, ys = X * scale, Y * scale
    for model in (PHSIC(Linear()), PHSIC(Linear()).fit(xs, ys)):
        with pytest.raises(ValueError, match="rescale"):
            filter_pairs(xs, ys, keep=0.5, model=model)
    for method in ("exact", "ivf"):
        with pytest.raises(ValueError, match="rescale"):
            PHSIC(Linear()).fit(xs, ys).index(ys, method=method).search(xs[:2])
    model = KernelPMI(Linear()).fit(xs, ys)  # whose scores have no scale
    assert model.index(ys).search(xs[:1])[0][0]["corpus_id"] == 0


@pytest.mark.parametrize("noise", [1e-5, 1e-2, 1e-1])
@pytest.mark.parametrize("distinct", [60, 300])
def test_near_copies_are_as_exact_ones(noise, distinct):
    def with_copies(noise):
        return [torch.cat([rows[:distinct], rows[0] + noise * NOISE]) for rows in (X, Y)]

    with pytest.warns(UserWarning, match="near-copies"):
        near = top_1(Gaussian(rank=60), *with_copies(noise))
    assert near > top_1(Gaussian(rank=60), *with_copies(0)) - 0.1 > 0.5


@pytest.mark.parametrize(
    "rows",
    [
        X,
        X.exp() ** 2,
        X / NOISE[:, :1],
        X[:, :1] ** 3,
        X + 50 * (NOISE[:, :1] > 1),
        (X > 1.5) * 1.0,
    ],
    ids=["normal", "log-normal", "cauchy", "one column", "two clusters", "sparse"],
)
def test_ordinary_data_keeps_the_plain_median(rows):
    distances = torch.pdist(rows[:512].double())
    plain = float(distances[distances > 0].median())
    assert median_distance(rows, 2) == pytest.approx(plain, rel=1e-4)


def test_the_gaussian_is_exact_far_from_the_centre():
    for offset in (1e3, 1e7):
        rows = torch.cat([X[:20], X[:10] + offset])
        exact = (-(rows[:, None].double() - rows).square().sum(dim=2) / 18).exp().float()
        torch.testing.assert_close(Gaussian(bandwidth=3).similarity(rows, rows), exact)


def test_an_outlier_among_the_scored_rows_spoils_no_other():
    model = KernelPMI(Gaussian(rank=60)).fit(X, Y)
    scores = model.score(OUTLIERS["largest"], Y[:300])
    assert scores.isfinite().all()
    torch.testing.assert_close(scores[6:], model.score(X[:300], Y[:300])[6:])


def test_outliers_that_decide_a_linear_fit_are_reported():
    with pytest.warns(UserWarning, match="a few rows of x"):
        PHSIC(Linear()).fit(OUTLIERS["row"], Y[:300])


def test_a_kernel_is_copied_while_another_thread_uses_it():
    kernel = Gaussian("hashed", rank=5) + Cosine("hashed")
    texts = [f"text {number}" for number in range(20)]
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(PHSIC(kernel).fit, texts, texts)
        twins = [copy.deepcopy(pickle.loads(pickle.dumps(kernel))) for _ in range(50)]
    expected = fitting.result().score(texts, texts)
    torch.testing.assert_close(PHSIC(twins[-1]).fit(texts, texts).score(texts, texts), expected)
