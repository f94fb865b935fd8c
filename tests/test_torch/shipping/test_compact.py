from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

from phsic_torch import (
    PHSIC,
    CustomKernel,
    Delta,
    Gaussian,
    HashedNgrams,
    KernelPMI,
    Laplacian,
    Linear,
    Reranker,
    StaticEncoder,
    load,
    save,
    saving,
)
from phsic_torch.scoring.scorer import Scorer
from tests.oracles import nearest_row

from .conftest import XS, YS, order

FIXTURE = Path(__file__).parents[2] / "fixtures" / "compact-kernel-pmi.v1.phsic"
SECRET = "My card PIN is 7391"


def compacted(model, path):
    save(model, path, compact=True)
    return load(path)


def error_of(found, exact):
    return float((found - exact).abs().max() / exact.std())


@pytest.mark.filterwarnings("ignore:.*pairs are few")
@pytest.mark.parametrize("measure", [KernelPMI, Reranker])
def test_a_pin_that_the_full_file_gives_away_is_in_no_row_of_the_compact_one(measure, tmp_path):
    xs, ys = [*XS[:150], SECRET, "What is it?"], [*YS[:150], "Thank you.", SECRET]
    model, encoder = measure("static").fit(xs, ys), StaticEncoder()
    save(model, tmp_path / "full")
    small = compacted(model, tmp_path / "small")
    assert nearest_row(tmp_path / "full", encoder(SECRET)) > 0.9999
    assert nearest_row(tmp_path / "small", encoder(SECRET)) < 0.8
    assert nearest_row(tmp_path / "small", encoder(xs + ys)) < 0.96
    found, exact = (m.score_matrix(XS[150:], YS[150:]) for m in (small, model))
    assert (found - exact).std() < 0.25 * exact.std()


@pytest.mark.parametrize("kind", [Gaussian, Laplacian])
def test_a_fit_on_more_texts_than_landmarks_has_safe_ones_already(kind, tmp_path, device):
    x, y = map(HashedNgrams(64), (XS, YS))
    model = KernelPMI(kind(rank=48), device=device).fit(x[:150], y[:150])
    small = compacted(model, tmp_path / "small")
    assert nearest_row(tmp_path / "small", torch.cat([x, y])) < 0.96
    assert error_of(small.score_matrix(x, y), model.score_matrix(x, y).cpu()) < 0.02


@pytest.mark.parametrize("measure", [PHSIC, KernelPMI])
def test_a_users_kernel_and_greedy_landmarks_are_made_safe_when_saved(measure, tmp_path):
    def quadratic(a, b):
        return (a @ b.T + 1) ** 2

    encoder = HashedNgrams(64)
    kernel = CustomKernel(quadratic, encoder) + Gaussian(encoder, rank=90, method="icd")
    save(model := measure(kernel).fit(XS[:100], YS[:100]), tmp_path / "small", compact=True)
    assert nearest_row(tmp_path / "small", encoder(XS + YS)) < 0.96
    small = load(tmp_path / "small", similarity=quadratic)
    found, exact = (m.score_matrix(XS[150:], YS[150:]) for m in (small, model))
    assert (found - exact).std() < 0.4 * exact.std()


def test_given_embeddings_are_made_safe_under_their_scaling_too(tmp_path):
    x, y = (HashedNgrams(64)(texts[:30]) for texts in (XS, YS))
    model = KernelPMI().fit(x, y)
    full, small = (
        m.fitted().space.maps["x"].parts[0] for m in (model, compacted(model, tmp_path / "m"))
    )
    rows = normalize(full.scaling(x, "x", torch.float32, None))
    assert (normalize(full.landmarks) @ rows.T).max() > 0.9999
    assert (normalize(small.landmarks) @ rows.T).max() < 0.9


def test_an_older_reranker_loses_its_turns_and_rare_words_when_made_compact(tmp_path):
    old = load(FIXTURE.with_name("reranker.v1.phsic"))
    small = compacted(old, tmp_path / "small")
    before, after = (m.fitted().signals for m in (old, small))
    assert (normalize(after.anchors) @ normalize(before.anchors).T).max() < 0.96
    counts = (signals.rarity.frequencies for signals in (before, after))
    assert [each[each > 0].min() for each in counts] == [1, 5]
    found, exact = (m.score_matrix(XS[:40], YS[:40]) for m in (small, old))
    assert (found - exact).std() < 0.25 * exact.std()


def test_the_rows_of_a_wide_table_are_no_texts_and_keep_their_scores(tmp_path):
    x, noise = torch.randn(2, 80, 64, generator=torch.Generator().manual_seed(0))
    model = KernelPMI(Gaussian()).fit(x[:60], (x + noise)[:60])
    found, exact = (m.score_matrix(x, x + noise) for m in (compacted(model, tmp_path / "m"), model))
    assert error_of(found, exact) < 0.02


def test_a_kernel_too_narrow_to_do_without_its_texts_is_warned_of(tmp_path):
    model = PHSIC(Gaussian(HashedNgrams(64), bandwidth=0.1)).fit(XS[:40], YS[:40])
    with pytest.warns(UserWarning, match="scores will differ much"):
        save(model, tmp_path / "small", compact=True)


def test_a_compact_model_scores_ranks_and_indexes_like_the_full_one(model, tmp_path):
    small, xs, ys = compacted(model, tmp_path / "small"), XS[150:], YS[150:]
    assert (type(small), small.n_pairs) == (type(model), 150)
    assert error_of(small.score_matrix(xs, ys), model.score_matrix(xs, ys)) < 0.02
    assert (small.percentile(xs, ys) - model.percentile(xs, ys)).abs().max() < 0.5
    save(small.index(ys, method="ivf"), tmp_path / "index")
    hits = load(tmp_path / "index").search(xs[0], 3)[0]
    assert [hit["corpus_id"] for hit in hits] == order(model, xs[0], ys)[:3]


def test_it_is_small_and_stays_so_under_a_kind_that_older_readers_refuse(scorer, tmp_path):
    small = compacted(scorer, tmp_path / "small")
    save(scorer, tmp_path / "full")
    save(small, tmp_path / "again")
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes["again"] <= 1.05 * sizes["small"] < sizes["full"] * 1.5
    assert saving.read_state(tmp_path / "again")[0] == f"compact-{scorer.kind}"
    assert error_of(load(tmp_path / "again").score(XS, YS), small.score(XS, YS)) < 0.02
    assert small.hsic() == scorer.hsic()


@pytest.mark.parametrize("measure", [PHSIC, KernelPMI])
@pytest.mark.parametrize("offset", [0, 1e5])
@pytest.mark.parametrize(
    "kernel",
    [Linear(), Gaussian(rank=64), 2 * Laplacian(rank=16) + Gaussian(rank=9, method="fourier")],
    ids=["linear", "gaussian", "sum"],
)
def test_rounding_is_left_out_where_it_would_harm(measure, kernel, offset, tmp_path):
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(2, 400, 2, generator=generator, dtype=torch.float64)
    x, y = x + offset, x.sin() + 0.1 * noise + offset
    model = measure(kernel).fit(x[:300], y[:300])
    found, exact = (
        m.score_matrix(x[300:], y[300:]) for m in (compacted(model, tmp_path / "m"), model)
    )
    assert error_of(found, exact) < 0.02


def test_what_needs_the_statistics_says_why_it_cannot(scorer, tmp_path):
    small = compacted(scorer, tmp_path / "small")
    for call in (
        lambda: small.partial_fit(XS, YS),
        lambda: small.merge(scorer),
        lambda: scorer.merge(small),
        small.empty_copy,
        small.p_value,
        lambda: small.explain(XS[0], YS[0], XS, YS),
    ):
        with pytest.raises(ValueError, match="compact file, which leaves out the training stat"):
            call()
    assert scorer.n_pairs == small.n_pairs == 150
    assert small.fit(XS[:60], YS[:60]).partial_fit(XS[:5], YS[:5]).n_pairs == 65
    with pytest.raises(ValueError, match="only a scorer has a compact form"):
        save(scorer.index(YS), tmp_path / "index", compact=True)


def test_counts_of_labels_stay_exact(tmp_path):
    model = PHSIC(Delta()).fit(list("aabbc"), list("xxyyx"))
    small = compacted(model, tmp_path / "m")
    torch.testing.assert_close(
        *(m.score(list("abc"), list("xxx")) for m in (small, model)), atol=1e-4, rtol=0
    )


def test_the_first_compact_file_still_gives_its_scores(tmp_path):
    model = load(FIXTURE)
    assert isinstance(model, Scorer)
    scores = model.score("Where is the train?", ["On platform one.", "Add some salt."])
    assert scores.tolist() == pytest.approx([0.11784, 0.09612], abs=1e-4)
    found, exact = (m.score_matrix(XS, YS) for m in (compacted(model, tmp_path / "m"), model))
    assert (found - exact).square().mean().sqrt() < 0.4 * exact.std()
