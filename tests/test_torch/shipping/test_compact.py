from pathlib import Path

import pytest
import torch

from phsic_torch import PHSIC, Delta, Gaussian, KernelPMI, Laplacian, Linear, load, save, saving
from phsic_torch.scoring.scorer import Scorer

from .conftest import XS, YS, order

FIXTURE = Path(__file__).parents[2] / "fixtures" / "compact-kernel-pmi.v1.phsic"


def compacted(model, path):
    save(model, path, compact=True)
    return load(path)


def error_of(found, exact):
    return float((found - exact).abs().max() / exact.std())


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


def test_the_first_compact_file_still_gives_its_scores():
    model = load(FIXTURE)
    assert isinstance(model, Scorer)
    scores = model.score("Where is the train?", ["On platform one.", "Add some salt."])
    assert scores.tolist() == pytest.approx([0.11784, 0.09612], abs=1e-4)
