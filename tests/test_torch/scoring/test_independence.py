import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

from phsic_torch import PHSIC, Cosine, Delta, Gaussian, KernelPMI, Linear, hsic, load, save
from phsic_torch.scoring.independence import debiased_cka

FIXTURES = Path(__file__).parents[2] / "fixtures"


def standardised(rows):
    return (rows - rows.mean(axis=0)) / rows.std(axis=0)


def unbiased_hsic(x, y):
    """Equation 5 of Song et al. (2012), with linear kernels."""
    k, g = (v @ v.T - np.diag((v * v).sum(axis=1)) for v in (x, y))
    n = len(x)
    total = (k * g).sum() + k.sum() * g.sum() / (n - 1) / (n - 2) - 2 * (k @ g).sum() / (n - 2)
    return total / n / (n - 3)


def weakly_related(count, slope, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, count, 1))
    return x, slope * x + noise


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
@pytest.mark.parametrize("draw", ["normal", "lognormal"])
@pytest.mark.parametrize("count", [40, 150, 800])
def test_a_p_value_is_the_share_of_shuffles(scorer, draw, count, device):
    random = np.random.default_rng(count)
    x, y = (standardised(getattr(random, draw)(size=(count, 3))) for _ in "xy")
    orders = random.permuted(np.tile(np.arange(count), (2000, 1)), axis=1)
    ranked = orders[np.square(x.T @ y[orders]).sum(axis=(1, 2)).argsort()[::-1]]
    for share, slack in [(0.5, 0.1), (0.05, 0.03)]:
        model = scorer(Linear(), device=device).fit(x, y[ranked[int(share * len(ranked))]])
        assert model.p_value() == pytest.approx(share, abs=slack)


def test_few_pairs_are_really_shuffled():
    x, y = weakly_related(5, 2)
    orders = np.array(list(itertools.permutations(range(5))))
    statistics = np.square(standardised(x).T @ y[orders]).ravel()
    model = PHSIC(Linear()).fit(x, y)
    assert model.p_value(permutations=5000) == pytest.approx(
        (statistics >= statistics[0]).mean(), abs=0.01
    )
    assert model.p_value(*weakly_related(60, 2), permutations=199) == 1 / 200
    assert model.p_value(x[:2], y[:2]) == model.p_value(x[:1], y[:1]) == 1


@pytest.mark.parametrize("model", [PHSIC(Linear()), KernelPMI(Gaussian(rank=20))], ids=repr)
def test_all_the_rows_count(model):
    x, y = weakly_related(20_000, 0.04)
    p = model.fit(x, y).p_value()
    assert p < 0.01 < model.p_value(x, y[::-1].copy())
    assert model.p_value(x, y) == pytest.approx(p, rel=1e-3)


def test_under_linear_units_and_constant_columns_do_not_matter():
    age, y = weakly_related(1000, 0.15)
    income = weakly_related(1000, 0, seed=1)[0]
    expected = PHSIC(Linear()).fit(np.hstack([age, income]), y).p_value()
    x = np.hstack([40 + 10 * age, 1e5 + 2e4 * income, np.full_like(age, 0.1)]).astype("float32")
    assert PHSIC(Linear()).fit(x, y).p_value() == pytest.approx(expected, rel=0.01)
    assert expected < 0.01
    assert PHSIC(Linear()).fit(x[:, 2], y).p_value() == 1


def test_merging_and_saving_keep_the_p_value(tmp_path):
    x, y = weakly_related(400, 0.2)
    labels = ["abc"[int(value > 0) + (row > 300)] for row, value in enumerate(y[:, 0])]
    first, second = (
        PHSIC(Linear(), Delta()).fit(x[rows], labels[rows]) for rows in np.s_[:200, 200:]
    )
    save(first.merge(second), tmp_path / "model")
    expected = PHSIC(Linear(), Delta()).fit(x, labels).p_value()
    assert load(tmp_path / "model").p_value() == pytest.approx(expected, rel=1e-3)


def test_a_file_with_sums_of_squares_opens():
    age, y = weakly_related(70, 0.3)
    expected = PHSIC(Linear()).fit(np.hstack([age, 1e4 * age[::-1]]), y).p_value()
    assert load(FIXTURES / "phsic-squares.v1.phsic").p_value() == pytest.approx(expected)


def test_an_older_file_with_no_sums_of_squares_tests_all_its_rows():
    def as_older(x, y):
        state = PHSIC(Cosine()).fit(x, y).to_state()
        for side in "xy":
            del state["statistics"]["moments"]["comoments"][side]
        return PHSIC.from_state(state, torch.device("cpu"))

    x, noise = np.random.default_rng(0).normal(size=(2, 20_000, 3))
    y = 0.04 * x + noise
    assert as_older(x, y).p_value() < 0.01 < as_older(x, noise).p_value()
    assert PHSIC(Cosine()).fit(x[:99], y[:99]).merge(as_older(x[99:], y[99:])).p_value() < 0.01


@pytest.mark.parametrize("slope", [0, 1])
def test_unbiased_hsic_and_cka_are_their_definitions(slope, device):
    x, noise = np.random.default_rng(0).normal(size=(2, 64, 256))
    y = slope * x + noise
    xy, xx, yy = unbiased_hsic(x, y), unbiased_hsic(x, x), unbiased_hsic(y, y)
    loss = hsic(torch.from_numpy(x).to(device), y, Linear(), unbiased=True)
    assert loss.item() == pytest.approx(xy)
    cka = debiased_cka(*(torch.from_numpy(side).to(device) for side in (x, y)))
    assert cka == pytest.approx(xy / np.sqrt(xx * yy))
    assert cka == pytest.approx(slope / 2, abs=0.05)


def test_unbiased_hsic_needs_four_rows():
    x, y = (torch.from_numpy(side).requires_grad_() for side in weakly_related(4, 1))
    assert torch.autograd.gradcheck(lambda x, y: hsic(x, y, unbiased=True), (x, y))
    with pytest.raises(ValueError, match="at least 4 rows, got 3"):
        hsic(x[:3], y[:3], unbiased=True)
