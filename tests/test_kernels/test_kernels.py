"""One suite over every kernel, and the approximations against the exact kernels."""

import numpy as np
import pytest
import torch

from phsic_kernels.devices import column_products, inner_products
from phsic_kernels.features import Inputs
from phsic_torch import PHSIC, Cosine, CustomKernel, Delta, Gaussian, Laplacian, Linear, load, save
from tests import oracles
from tests.oracles import assert_close, related_vectors


def polynomial(a, b):
    return (a @ b.T + 1) ** 2


KERNELS = {
    "linear": (Linear(), oracles.linear),
    "cosine": (Cosine(), oracles.cosine),
    "gaussian": (Gaussian(bandwidth=1.5), oracles.gaussian(1.5)),
    "gaussian-icd": (Gaussian(bandwidth=1.5, method="icd"), oracles.gaussian(1.5)),
    "laplacian": (Laplacian(bandwidth=3), oracles.laplacian(3)),
    "laplacian-icd": (Laplacian(bandwidth=3, method="icd"), oracles.laplacian(3)),
    "delta": (Delta(), oracles.delta),
    "custom": (CustomKernel(polynomial), polynomial),
    "sum": (
        0.5 * Linear() + (Gaussian(bandwidth=1) + Delta()) * 2,
        lambda a, b: a @ b.T / 2 + 2 * oracles.gaussian(1)(a, b) + 2 * oracles.delta(a, b),
    ),
}
every_kernel = pytest.mark.parametrize(("kernel", "exact"), KERNELS.values(), ids=KERNELS)
TRAIN = tuple(np.floor(side) + 0.5 for side in related_vectors(60))  # some rows repeat
TEST = tuple(
    np.vstack([old[:5], new]) for old, new in zip(TRAIN, related_vectors(9, seed=1), strict=True)
)


def fitted_map(kernel, vectors):
    return kernel.fit_features(Inputs(torch.as_tensor(vectors), "x", torch.device("cpu")), 0)


def kernel_error(kernel, exact, vectors):
    inputs = Inputs(torch.as_tensor(vectors), "x", torch.device("cpu"))
    features, gram = fitted_map(kernel, vectors)(inputs).numpy(), exact(vectors, vectors)
    return np.linalg.norm(features @ features.T - gram) / np.linalg.norm(gram)


@every_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-3)])
def test_scores_are_the_definition(kernel, exact, device, dtype, tolerance):
    model = PHSIC(kernel, device=device).fit(*(side.astype(dtype) for side in TRAIN))
    scores = model.score(*(side.astype(dtype) for side in TEST))
    assert scores.device.type == device
    assert_close(scores, oracles.phsic_terms(exact, exact, TRAIN, TEST).sum(axis=1), tolerance)


def test_features_that_are_made_in_blocks_give_the_kernel():
    vectors = np.random.default_rng(0).standard_normal((1100, 20))
    assert kernel_error(Gaussian(bandwidth=3, rank=1100), oracles.gaussian(3), vectors) < 1e-8


@every_kernel
def test_uncentred_scores_are_the_definition(kernel, exact):
    expected = (exact(TEST[0], TRAIN[0]) * exact(TEST[1], TRAIN[1])).mean(axis=1)
    assert_close(PHSIC(kernel, centred=False).fit(*TRAIN).score(*TEST), expected, 1e-6)


@every_kernel
def test_the_mean_training_score_is_hsic(kernel, exact):
    model = PHSIC(kernel).fit(*TRAIN)
    expected = oracles.phsic_terms(exact, exact, TRAIN, TRAIN).sum(axis=1).mean()
    assert model.hsic() == pytest.approx(expected)
    assert float(model.score(*TRAIN).mean()) == pytest.approx(expected)


@every_kernel
def test_chunked_and_merged_fits_equal_a_whole_one(kernel, exact, device):
    whole = PHSIC(kernel, device=device).fit(*TRAIN)
    shards = [(TRAIN[0][rows], TRAIN[1][rows]) for rows in np.split(np.arange(60), [1, 25])]
    chunked, merged = whole.empty_copy(), whole.empty_copy()
    for shard in shards:
        chunked.partial_fit(*shard)
        merged.merge(whole.empty_copy().partial_fit(*shard))
    for model in (chunked, merged, PHSIC(kernel, device=device).fit(iter(shards))):
        assert model.n_pairs == 60
        assert_close(model.score(*TEST), whole.score(*TEST))


@every_kernel
def test_saving_changes_nothing(kernel, exact, tmp_path, device):
    model = PHSIC(kernel, device=device).fit(*TRAIN)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model", similarity=polynomial, device=device)
    assert_close(loaded.score(*TEST), model.score(*TEST), 1e-12)
    assert_close(loaded.merge(model).score(*TEST), model.score(*TEST))


@every_kernel
def test_no_tensor_is_made_on_the_default_device(kernel, exact):
    expected = PHSIC(kernel).fit(*TRAIN).partial_fit(*TEST).score(*TEST)
    with torch.device("meta"):
        scores = PHSIC(kernel, device="cpu").fit(*TRAIN).partial_fit(*TEST).score(*TEST)
    assert torch.equal(scores, expected)


@pytest.mark.parametrize("name", ["linear", "cosine", "gaussian", "laplacian", "custom"])
def test_scores_are_differentiable(name):
    model = PHSIC(KERNELS[name][0]).fit(*TRAIN)
    pair = [torch.tensor(side, requires_grad=True) for side in related_vectors(3, seed=2)]
    assert torch.autograd.gradcheck(model.score, pair)
    assert torch.autograd.gradcheck(model.score_matrix, pair)


@pytest.mark.parametrize("name", ["linear", "cosine", "gaussian", "laplacian"])
def test_a_large_mean_costs_no_accuracy_in_float32(name):
    train, test = (
        [(s + 10_000).astype(np.float32) for s in related_vectors(n, seed=n)] for n in (200, 30)
    )
    kernel, exact = KERNELS[name]
    as_double = ([side.astype(np.float64) for side in pair] for pair in (train, test))
    expected = oracles.phsic_terms(exact, exact, *as_double).sum(axis=1)
    assert_close(PHSIC(kernel).fit(*train).score(*test), expected, 1e-3)


@pytest.mark.parametrize("method", ["landmarks", "icd", "fourier"])
@pytest.mark.parametrize(
    ("kind", "exact"), [(Gaussian, oracles.gaussian), (Laplacian, oracles.laplacian)]
)
def test_approximations_improve_with_rank(kind, exact, method):
    vectors = related_vectors(400)[0]
    ranks = (50, 4000) if method == "fourier" else (10, 200)
    coarse, fine = (
        kernel_error(kind(bandwidth=4, rank=rank, method=method), exact(4), vectors)
        for rank in ranks
    )
    assert fine < min(0.05, coarse / 3)


def test_icd_takes_the_pivots_of_greedy_elimination():
    vectors = related_vectors(80)[0]
    residual, pivots = oracles.gaussian(2)(vectors, vectors), []
    for _ in range(12):
        pivots.append(pivot := residual.diagonal().argmax())
        residual = residual - np.outer(residual[pivot], residual[pivot]) / residual[pivot, pivot]
    landmarks = fitted_map(Gaussian(bandwidth=2, rank=12, method="icd"), vectors).landmarks
    assert_close(landmarks, vectors[pivots])


def test_bandwidth_rules():
    from scipy.spatial.distance import pdist
    from scipy.stats import gaussian_kde

    vectors = related_vectors(102)[0]
    for kind, metric in [(Gaussian, "euclidean"), (Laplacian, "cityblock")]:
        median = np.median(pdist(vectors, metric))
        assert fitted_map(kind(), vectors).bandwidth == pytest.approx(median)
    for rule in ("scott", "silverman"):
        expected = gaussian_kde(vectors.T, rule).factor * np.linalg.norm(vectors.std(axis=0))
        assert fitted_map(Gaussian(bandwidth=rule), vectors).bandwidth == pytest.approx(expected)


@pytest.mark.parametrize("method", ["landmarks", "icd"])
def test_mostly_repeated_rows(method):
    vectors = np.vstack([np.ones((90, 4)), related_vectors(10)[0]]).astype(np.float32)
    feature_map = fitted_map(Gaussian(method=method), vectors)
    assert feature_map.bandwidth > 0.5
    assert feature_map.width == 11


def test_landmarks_come_from_all_of_a_sorted_stream():
    topics = np.repeat(np.arange(5.0), 3000)[:, None] * 10
    model = PHSIC(Gaussian(rank=8)).fit((row, row) for row in topics)
    pairs, exact = [topics[::3000]] * 2, oracles.gaussian(20)  # the median distance
    expected = oracles.phsic_terms(exact, exact, pairs, pairs).sum(axis=1)
    assert_close(model.score(*pairs), expected, 1e-6)  # so each topic has a landmark


def test_delta_grows_with_new_values_and_gives_the_dependence_of_counts():
    model = PHSIC(Delta()).partial_fit(["a", "a"], [1, 1]).partial_fit(["b"], [2])
    model.merge(PHSIC(Delta()).fit(["c", "a"], [3, 2]))
    joint = np.array([[2, 1, 0], [0, 1, 0], [0, 0, 1]]) / 5
    dependence = joint - np.outer(joint.sum(axis=1), joint.sum(axis=0))
    expected = (np.eye(3) - joint.sum(axis=1)) @ dependence @ (np.eye(3) - joint.sum(axis=0)).T
    assert_close(model.score_matrix(["a", "b", "c"], [1, 2, 3]), expected, 1e-5)


def test_large_products_agree_with_float64():
    rows, others = torch.randn(2, 300, 400, generator=torch.Generator().manual_seed(0))
    expected = rows.double().T @ others.double() + 1
    assert_close(inner_products(rows.T, others.T, torch.ones(400)), expected, 1e-5)
    assert_close(column_products(rows, others[:, :200]), expected[:, :200] - 1, 1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gaussian(bandwidth=0), "bandwidth"),
        (lambda: Gaussian(bandwidth="wide"), "median"),
        (lambda: Gaussian(rank=10**6), "rank"),
        (lambda: CustomKernel(polynomial, method="fourier"), "method"),
        (lambda: -1 * Linear(), "weight"),
        (lambda: PHSIC(CustomKernel(lambda a, b: a.sum(1))).fit(*TRAIN), "every row"),
        (lambda: PHSIC(CustomKernel(lambda a, b: -a @ b.T)).fit(*TRAIN), "positive"),
        (lambda: PHSIC(Delta()).fit(np.arange(9000), np.arange(9000)), "StreamingPMI"),
        (lambda: PHSIC(Linear()).fit(*np.ones((2, 2, 20_000))), "Lower the rank"),
    ],
)
def test_bad_kernels_say_what_to_change(make, message):
    with pytest.raises(ValueError, match=message):
        make()
