import numpy as np
import pytest
import torch

from phsic_torch import PHSIC, Cosine, Gaussian, HashedNgrams, KernelPMI, Linear
from tests import oracles
from tests.oracles import assert_close, gaussian_pmi, related_vectors, topic_texts


def test_it_converges_to_the_true_pmi_in_bits(device):
    generator = np.random.default_rng(0)
    mixing = generator.normal(size=(6, 6)) / 2 + np.eye(6) * 2
    rows = generator.normal(size=(200_500, 6)) @ mixing
    test = rows[:500, :3], np.vstack([rows[:250, 3:], rows[500:750, 3:]])
    truth = gaussian_pmi(mixing.T @ mixing, 3, *test)

    def error(count):
        model = KernelPMI(Linear(), device=device).fit(rows[-count:, :3], rows[-count:, 3:])
        return np.abs(model.score(*test).cpu().numpy() - truth).mean()

    assert error(200_000) < min(0.02, error(2000) / 4)


@pytest.mark.parametrize("widths", [(5, 3), (900, 800)])
def test_a_given_ridge_gives_the_pmi_of_the_ridged_gaussian(widths):
    xs, ys = related_vectors(150, widths)
    joint = np.hstack([xs - xs.mean(axis=0), ys - ys.mean(axis=0)])
    covariance = joint.T @ joint / 150 + 0.3 * np.eye(sum(widths))
    expected = gaussian_pmi(covariance, widths[0], *np.split(joint, [widths[0]], axis=1))
    assert_close(KernelPMI(Linear(), ridge=0.3).fit(xs, ys).score(xs, ys), expected, 1e-4)


def test_rank_keeps_the_strongest_directions():
    generator = np.random.default_rng(0)
    xs, noise = generator.normal(size=(2, 50_000, 2))
    ys = xs * [0.3, 0.9] + noise * np.sqrt([0.91, 0.19])
    scores = KernelPMI(Linear(), rank=1).fit(xs, ys).score(xs, ys)
    assert float(scores.mean()) == pytest.approx(-np.log2(0.19) / 2, abs=0.02)


def test_strong_directions_are_kept_beyond_the_usual_rank():
    xs, noise = np.random.default_rng(0).normal(size=(2, 4000, 800)).astype(np.float32)
    assert KernelPMI(Linear(), ridge=0.1).fit(xs, xs + 0.1 * noise).summary()["rank"] == 800


def test_cosine_weight_is_bits_per_deviation_among_mismatched_pairs():
    xs, ys = related_vectors(90, (5, 5))
    plain, mixed = (KernelPMI(Linear(), cosine_weight=w).fit(xs, ys).score(xs, ys) for w in (0, 2))
    cosines = oracles.cosine(xs, ys)
    assert_close(mixed - plain, 2 * (cosines.diagonal() - cosines.mean()) / cosines.std())


def test_lexical_weight_is_the_weight_of_a_sum():
    xs, ys = topic_texts(80)
    main, words = Cosine(HashedNgrams(32)), Cosine(HashedNgrams(1024, chars=()))
    weighted = KernelPMI(main, lexical_weight=0.4, ridge=0.01, cosine_weight=0).fit(xs, ys)
    summed = KernelPMI(main + 0.4 * words, ridge=0.01, cosine_weight=0).fit(xs, ys)
    assert_close(weighted.score(xs, ys), summed.score(xs, ys), 1e-3)
    assert weighted.hsic() == pytest.approx(PHSIC(main + 0.4 * words).fit(xs, ys).hsic(), rel=1e-4)


def test_the_cosine_carries_few_pairs_and_fades_with_many():
    generator = np.random.default_rng(0)
    xs, noise = generator.normal(size=(2, 40_500, 100)).astype(np.float32)
    ys = xs + 4 * noise
    test = xs[:500], ys[:500]

    def accuracy(scores):
        return (np.argmax(np.asarray(scores), axis=1) == np.arange(500)).mean()

    few, many = (KernelPMI(Cosine()).fit(xs[-n:], ys[-n:]) for n in (50, 40_000))
    assert accuracy(few.score_matrix(*test)) > 0.9 * accuracy(oracles.cosine(*test))
    assert many.summary()["cosine_weight"] < few.summary()["cosine_weight"] / 10


def test_the_default_finds_a_dependence_that_is_not_linear():
    xs, noise = np.random.default_rng(0).normal(size=(2, 600, 1))
    model = KernelPMI().fit(xs, xs**2 + 0.1 * noise)
    assert model.score([-1.5, 1.5], [2.25, 2.25]).min() > 1 > model.score([0.0], [2.25])


VECTORS = related_vectors(40, (6, 6), dtype=np.float32)[0]
DEGENERATE = {
    "constant": (np.ones_like(VECTORS), VECTORS),
    "both constant": (np.ones_like(VECTORS), np.ones_like(VECTORS)),
    "duplicates": (VECTORS[[0, 1] * 20], VECTORS[[2, 3] * 20]),
    "x is y": (VECTORS, VECTORS),
    "fewer pairs than dimensions": (VECTORS[:3], VECTORS[3:6]),
}


@pytest.mark.parametrize("pairs", DEGENERATE.values(), ids=DEGENERATE)
@pytest.mark.parametrize("kernel", [None, Linear(), Cosine(), Gaussian(method="icd")], ids=repr)
@pytest.mark.parametrize("ridge", [None, 0])
def test_degenerate_data_gives_finite_scores(pairs, kernel, ridge):
    model = KernelPMI(kernel, ridge=ridge).fit(*pairs)
    assert model.score_matrix(VECTORS, VECTORS).isfinite().all()
    assert model.percentile(*pairs).isfinite().all()


def test_the_default_recipe_merges_to_the_whole():
    def encoder(texts):
        return HashedNgrams(16)(texts)

    xs, ys = topic_texts(120)
    whole = KernelPMI(encoder).fit(xs, ys)
    halves = [whole.empty_copy().partial_fit(xs[r], ys[r]) for r in (slice(50), slice(50, None))]
    assert_close(halves[0].merge(halves[1]).score(xs, ys), whole.score(xs, ys), 1e-3)


def test_scores_are_differentiable():
    model = KernelPMI().fit(*related_vectors(40, (3, 3)))
    pair = [torch.tensor(side, requires_grad=True) for side in related_vectors(2, (3, 3), seed=1)]
    assert torch.autograd.gradcheck(model.score, pair, atol=1e-4)


def test_weights_that_cannot_apply_are_refused():
    for setting in ("cosine_weight", "lexical_weight"):
        with pytest.raises(ValueError, match=setting):
            KernelPMI(Linear(), **{setting: 1}).fit(*related_vectors(9))
