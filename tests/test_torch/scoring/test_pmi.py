"""`pmi` and `dependence`, against pairs whose true PMI is known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.known_pmi import TASKS, gaussian
from phsic_torch import (
    PHSIC,
    HashedNgrams,
    KernelPMI,
    Linear,
    dependence,
    evaluate,
    filter_pairs,
    load,
    save,
)
from tests.oracles import assert_close, topic_texts

FIXTURES = Path(__file__).parents[2] / "fixtures"


def drawn(task, count, seed=0):
    return TASKS.get(task, task)(count, np.random.default_rng(seed))


def error(model, task):
    xs, ys, bits = drawn(task, 500, seed=1)
    return np.sqrt(np.square(model.pmi(xs, ys).cpu().numpy() - bits).mean())


def recall(model, xs, ys):
    return (model.score_matrix(xs, ys).argmax(dim=1).numpy() == np.arange(len(xs))).mean()


def shops(count, seed=0):
    """A table whose colour says which of three labels a row has, if it is not a gap."""
    random = np.random.default_rng(seed)
    labels, gaps = random.integers(3, size=count), random.random((2, count)) < 0.1
    colours = np.where(gaps[0], None, np.array(["red", "green", "blue"])[labels])
    incomes = np.where(gaps[1], np.nan, random.lognormal(10, 2, count))
    return pd.DataFrame({"colour": colours, "income": incomes}), labels


@pytest.fixture(scope="module")
def skewed():
    xs, ys, _ = drawn("log-normal", 800)
    return KernelPMI().fit(xs, ys), xs, ys


def test_skew_does_not_matter_and_the_model_says_what_it_chose(skewed):
    model, facts = skewed[0], skewed[0].summary()
    assert error(model, "log-normal") < 0.6
    assert (facts["kernel_x"], facts["scaling_x"], facts["rank"]) == (
        "Linear()",
        "normal scores",
        2,
    )


@pytest.mark.parametrize(("task", "most"), [("sine", 0.6), (gaussian(1, 0, 0), 0.15)])
def test_pmi_is_near_the_truth(task, most, device):
    assert error(KernelPMI(device=device).fit(*drawn(task, 800)[:2]), task) < most


def test_pmi_has_the_order_of_the_inner_product(skewed):
    model, xs, ys = skewed
    ys = np.vstack([ys[:400], ys[:400]])
    products = (model.encode_query(xs) * model.encode_document(ys)).sum(dim=1)
    assert_close(products, model.score(xs, ys))
    assert (model.pmi(xs, ys)[products.argsort()].diff() > 0).all()


def test_what_is_set_stays_set():
    facts = KernelPMI(ridge=0.5, rank=3).fit(*drawn("units", 100)[:2]).summary()
    assert (facts["ridge_x"], facts["ridge_y"], facts["rank"]) == (0.5, 0.5, 3)


def test_given_the_choices_merging_is_exact(skewed):
    model, xs, ys = skewed
    first, second = (model.empty_copy().partial_fit(xs[r], ys[r]) for r in np.s_[:300, 300:])
    assert_close(first.merge(second).pmi(xs, ys), model.pmi(xs, ys))
    with pytest.raises(ValueError, match="cannot merge"):
        first.merge(KernelPMI().fit(xs[:100], ys[:100]))


def test_the_link_follows_a_model_that_has_grown():
    model = KernelPMI().fit(*drawn("gaussian 5", 100)[:2])
    before = error(model, "gaussian 5")
    model.partial_fit(*drawn("gaussian 5", 3000, seed=2)[:2])
    assert error(model, "gaussian 5") < 0.7 * before


def test_named_kernels_are_not_scaled_and_merge_from_separate_fits():
    xs, ys, _ = drawn("gaussian 5", 3000)
    first, second = (KernelPMI(Linear()).fit(xs[r], ys[r]) for r in np.s_[:1000, 1000:])
    assert "scaling_x" not in first.merge(second).summary()
    assert error(first, "gaussian 5") < 0.5


@pytest.mark.parametrize("compact", [False, True])
def test_saving_keeps_the_bits(skewed, compact, tmp_path, device):
    model, xs, ys = skewed
    save(model, tmp_path / "model", compact=compact)
    assert_close(load(tmp_path / "model", device=device).pmi(xs, ys), model.pmi(xs, ys), 0.01)


def test_a_saved_model_of_a_table_opens_whole():
    model, (table, labels) = load(FIXTURES / "kernel-pmi-table.v1.phsic"), shops(200)
    known = table["colour"].notna().to_numpy()
    assert model.pmi(table, labels)[known.copy()].median() == pytest.approx(np.log2(3), abs=0.2)
    assert model.partial_fit(table, labels).n_pairs == 400


@pytest.mark.parametrize("name", ["kernel-pmi", "compact-kernel-pmi"])
def test_an_older_model_needs_a_refit(name):
    with pytest.raises(ValueError, match="needs a refit"):
        load(FIXTURES / f"{name}.v1.phsic").pmi("Tea?", "Yes.")


def test_twenty_pairs_are_the_fewest():
    xs, ys, _ = drawn("gaussian 20", 20)
    assert KernelPMI().fit(xs, ys).pmi(xs, ys).isfinite().all()
    with pytest.raises(ValueError, match="fewer than 20"):
        KernelPMI().fit(xs[1:], ys[1:]).pmi(xs, ys)
    with pytest.raises(ValueError, match="at least 20"):
        dependence(xs[1:], ys[1:])


def test_texts_get_bits_whose_odds_average_one_among_mismatched_pairs():
    xs, ys = topic_texts(600)
    model = KernelPMI(HashedNgrams(64)).fit(xs[:400], ys[:400])
    assert model.pmi(xs[400:], ys[400:]).mean() > 0.5
    rows, others = np.random.default_rng(0).integers(400, 600, (2, 2000))
    odds = 2 ** model.pmi([xs[at] for at in rows], [ys[at] for at in others])
    assert odds.mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("names", [range(2), range(40), "abcd"])
def test_labels_that_name_each_other_share_all_their_bits(names, device):
    labels = np.random.default_rng(0).integers(len(names), size=1000)
    found = dependence([names[at] for at in labels], labels * 7 % len(names), device=device)
    assert found.bits == pytest.approx(np.log2(len(names)), abs=0.1)
    assert len(names) > 20 or found.cka == pytest.approx(1)


def test_a_label_has_no_pmi_until_it_is_fitted(device, tmp_path):
    labels = np.arange(100) % 2
    save(KernelPMI().fit(labels, labels), tmp_path / "model")
    model = load(tmp_path / "model", device=device)
    with pytest.warns(UserWarning, match="nan"):
        assert model.pmi([1, 1], [1, 2]).isnan().tolist() == [False, True]
    assert model.partial_fit([2] * 50, [2] * 50).pmi([2], [2]) > 0


def test_a_frame_of_one_column_may_have_gaps():
    table, labels = shops(100)
    assert PHSIC().fit(table[["income"]], labels).n_pairs == 100


@pytest.mark.parametrize(("unit", "kernel"), [(2, "Cosine"), (2e4, "Gaussian")])
def test_phsic_finds_a_column_beside_one_in_larger_units(unit, kernel):
    xs, ys, _ = drawn(gaussian(2, 1, 0.7), 200)
    model = PHSIC().fit(xs * [1, unit], ys[:, 0])
    assert model.summary()["kernel_x"].startswith(kernel)
    assert model.p_value() < 0.01


def test_phsic_takes_zero_for_a_label():
    labels = np.arange(200) % 2
    model = PHSIC().fit(drawn("independent", 200)[0] + labels[:, None], labels)
    assert model.n_pairs == 200
    assert model.p_value() < 0.01


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
def test_a_table_is_read_by_its_columns_names(scorer, device):
    table, labels = shops(300)
    model = scorer(device=device).fit(table, labels)
    assert model.n_pairs == 300
    assert model.p_value() < 0.01 < model.p_value(table, labels[::-1].copy())
    scores = model.score(table, labels)
    assert_close(model.score(table[["income", "colour"]], labels), scores)
    assert_close(model.score(table[:1], labels[:1]), scores[:1], 1e-4)
    backwards = scorer(device=device).fit(labels, table)
    assert backwards.rank(0, table, return_documents=True)[0]["text"]["colour"] == "red"
    assert backwards.index(table).search([0], top_k=1)
    with pytest.raises(ValueError, match=r"lacks columns.*income"):
        model.score(table.rename(columns={"income": "wage"}), labels)
    with pytest.raises(ValueError, match="no kernel named"):
        scorer(Linear()).fit(table, labels)


@pytest.mark.parametrize("kernel", [None, Linear()])
def test_a_frame_of_numbers_alone_is_read_by_name_too(kernel, tmp_path):
    xs, ys, _ = drawn(gaussian(2, 1, 0.9), 100)
    table = pd.DataFrame(xs, columns=["age", "income"])
    model, swapped = KernelPMI(kernel).fit(table, ys), table[["income", "age"]]
    save(model, tmp_path / "model")
    scores = model.score(xs, ys)
    assert_close(load(tmp_path / "model").score(swapped, ys), scores)
    assert_close(model.score_matrix(swapped, ys).diagonal(), scores)
    assert_close(model.empty_copy().partial_fit(swapped, ys).score(xs, ys), scores)
    with pytest.raises(ValueError, match="lacks columns"):
        model.score(table.add_prefix("other "), ys)
    with pytest.raises(ValueError, match="cannot merge"):
        model.merge(KernelPMI(kernel).fit(swapped, ys))


@pytest.mark.parametrize("names", [["colour", "income"], ["age", "income"]])
def test_a_stream_of_tables_fits_as_the_whole_table(names):
    table, labels = shops(100)
    table = table.assign(age=labels * 10.0).sort_values("income")[names]  # so gaps come last
    batches = ((table[at : at + 25], labels[at : at + 25]) for at in range(0, 100, 25))
    expected = KernelPMI().fit(table, labels).score(table, labels)
    assert_close(KernelPMI().fit(batches).score(table, labels), expected, 1e-4)


def test_a_table_is_evaluated_and_filtered_whatever_its_units():
    xs, ys, _ = drawn(gaussian(1, 1, 0.99), 300)
    table = shops(300)[0].assign(age=xs[:, 0])
    rows = evaluate((table[:200], ys[:200]), (table[200:], ys[200:]), candidates=2)
    assert rows[-1]["recall_at_1"] > 0.85
    ys[:60] *= -1
    assert filter_pairs(table, ys, keep=0.8).kept[:60].sum() < 25


def test_phsic_takes_many_whole_numbers_for_amounts():
    amounts = np.arange(300) % 100
    assert "Gaussian" in PHSIC().fit(amounts, amounts % 3).summary()["kernel_x"]


def test_copies_of_texts_do_not_flatter_their_bits():
    words = np.random.default_rng(0).integers(10**6, size=(2, 200, 5))
    xs, ys = ([" ".join(map(str, row)) for row in side] for side in words)
    assert dependence(xs * 8, ys * 8, kernel=HashedNgrams(128)).bits < 0.2


def test_a_tables_texts_go_through_the_encoder():
    xs, ys = topic_texts(200)
    table = pd.DataFrame({"text": xs, "noise": np.random.default_rng(0).normal(size=200)})
    assert dependence(table, ys, kernel=HashedNgrams(32)).p_value < 0.01


def test_the_interval_holds_the_truth_and_units_do_not_matter():
    age, y, bits = drawn(gaussian(1, 1, 0.7), 600)
    income = np.random.default_rng(1).normal(5e4, 2e4, (600, 1))
    found = dependence(np.c_[40 + 10 * age, income], y)
    assert 0.3 < found.low < bits.mean() < found.high < 0.7
    assert found.p_value < 0.01


def test_wide_independent_sides_show_nothing():
    found = dependence(*drawn(gaussian(256, 0, 0), 64)[:2])
    assert found.low == 0
    assert found.p_value > 0.05
    assert found.cka == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_copies_do_not_leak_into_the_held_out_pairs(jitter):
    xs, ys, _ = drawn("independent", 100)
    noise = jitter * np.random.default_rng(1).normal(size=(2, 400, 10))
    assert dependence(np.tile(xs, (4, 1)) + noise[0], np.tile(ys, (4, 1)) + noise[1]).bits < 0.1


@pytest.mark.parametrize("fault", ["outlier", "crowd"])
def test_an_outlier_or_a_crowd_of_near_copies_does_not_spoil_the_rest(fault):
    task = gaussian(8, 8, 0.95)
    xs, ys, _ = drawn(task, 400)
    if fault == "outlier":
        xs[0] *= 1e9
    else:
        for side, noise in zip((xs, ys), drawn(task, 300, seed=2), strict=False):
            side[100:] = side[0] + 1e-3 * noise
    assert recall(KernelPMI().fit(xs, ys), *drawn(task, 100, seed=1)[:2]) > 0.9


def test_gradients_pass_through_the_link(skewed):
    model, xs, ys = skewed
    pair = [torch.tensor(side[:2] + 0.1, requires_grad=True) for side in (xs, ys)]
    assert torch.autograd.gradcheck(model.pmi, pair, atol=1e-4)
