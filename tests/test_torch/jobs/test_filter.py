import gzip

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from phsic_torch import (
    PHSIC,
    Delta,
    HashedNgrams,
    InputError,
    KernelPMI,
    Linear,
    Reranker,
    filter_pairs,
)
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes
from phsic_torch.filter.cuts import mismatch_threshold, mismatched_share
from phsic_torch.scoring.folds import FOLDS, CrossFit
from tests.oracles import assert_close, related_vectors, topic_texts

HASHED = HashedNgrams(256)


def swapped(ys, share=0.3):
    rows = np.random.default_rng(0).choice(len(ys), int(share * len(ys)), replace=False)
    order = np.arange(len(ys))
    order[rows] = np.roll(rows, 1)
    return [ys[row] for row in order], order == np.arange(len(ys))


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
def test_each_pair_is_scored_by_a_fit_on_the_trusted_pairs_of_the_other_folds(scorer, device):
    xs, ys = related_vectors(120)
    trusted = np.arange(120) % 4 > 0
    cross_fit = CrossFit.of(scorer(Linear(), device=device), Passes(as_pairs(xs, ys)))
    scores, _ = cross_fit.scores(cross_fit.forms(trusted))
    for fold in range(FOLDS):
        held = cross_fit.folds == fold
        model = scorer(Linear()).fit(xs[~held & trusted], ys[~held & trusted])
        assert_close(scores[held], model.score(xs[held], ys[held]), 1e-5)


def test_copies_of_a_bad_pair_cannot_vouch_for_each_other():
    xs, ys = topic_texts(400)
    xs, ys = [*xs, *["buy now"] * 30], [*ys, *["click here"] * 30]
    assert KernelPMI(HASHED).fit(xs, ys).percentile("buy now", "click here") > 99
    result = filter_pairs(xs, ys, keep=0.85, model=KernelPMI(HASHED, cosine_weight=0))
    assert not result.kept[400:].any()


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
def test_swapped_pairs_are_found_with_no_common_word(scorer):
    xs, ys = topic_texts(600)
    ys, is_true = swapped(ys)
    model = scorer(HASHED)
    result = filter_pairs(iter(xs), iter(ys), keep=0.7, model=model)
    assert roc_auc_score(is_true, result.scores) > 0.9  # a swap within a topic is invisible
    assert result.counts == {"kept": 420, "low_score": 180, "unscorable": 0}
    assert result.scores[result.kept].min() == result.cut >= result.scores[~result.kept].max()
    assert [example.kept for example in result.near_cut] == [True] * 3 + [False] * 3
    assert all((xs[e.row], ys[e.row]) == (e.x, e.y) for e in result.near_cut)
    assert (result.mismatched >= result.cut).float().mean() < 0.3
    assert model.n_pairs == 0


def test_a_fitted_model_a_threshold_and_ties():
    xs, ys = topic_texts(50)
    model = PHSIC(HASHED).fit(xs, ys)
    threshold = float(model.score(xs, ys).median())
    result = filter_pairs(xs, ys, threshold=threshold, model=model)
    assert result.kept.tolist() == (model.score(xs, ys) >= threshold).tolist()
    assert not filter_pairs(xs, ys, threshold=1e9, model=model).kept.any()
    tied = filter_pairs(["a"] * 4, ["b"] * 4, keep=0.5, model=model)
    assert tied.kept.tolist() == [True, True, False, False]


def test_unscorable_pairs_are_rejected_even_when_all_are_to_be_kept():
    xs, ys = ["", *"abcdefgh" * 9], ["z", *"stuvwxyz" * 9]
    result = filter_pairs(xs, ys, keep=1, model=PHSIC(Delta()))
    assert result.counts == {"kept": 72, "low_score": 0, "unscorable": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 1, "threshold": 0}, "either"),
        ({"keep": 70}, "fraction"),
        ({"keep": 0.5}, "too few"),
    ],
)
def test_misuse(options, message):
    with pytest.raises(ValueError, match=message):
        filter_pairs(["a", "b"], ["c", "d"], model=PHSIC(HASHED), **options)


@pytest.mark.parametrize("share", [0, 0.15, 0.4])
def test_with_no_cut_it_finds_the_share_that_was_swapped(share):
    xs, ys = related_vectors(4000)
    order, is_true = swapped(range(4000), share)
    result = filter_pairs(xs, ys[order], model=KernelPMI(Linear()))
    assert result.bad_share == pytest.approx(share, abs=0.06)
    fewest = min(((result.scores >= cut).numpy() != is_true).mean() for cut in range(-60, 5))
    assert (result.kept.numpy() != is_true).mean() < fewest + 0.02
    assert result.kept[is_true].float().mean() > 0.97 - share / 2
    assert len(result.mismatched) <= 1000 and result.model is None


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("distance", [2, 5])
def test_the_share_of_a_known_mixture_is_found(share, distance):
    noise, shuffled = torch.randn(2, 20_000, generator=torch.Generator().manual_seed(0))
    scores = noise + distance * (torch.arange(20_000) >= share * 20_000)
    assert mismatched_share(scores, shuffled) == pytest.approx(share, abs=0.04)


def test_any_other_model_needs_only_to_score():
    class SameLength:
        def score(self, xs, ys=None, *, client=None):
            batches = as_pairs(xs, ys).batches(100)
            pairs = (pair for x, y in batches for pair in zip(x.values, y.values, strict=True))
            return torch.tensor([-abs(len(x) - len(y)) for x, y in pairs])

    xs, model = ["a" * n for n in range(1, 301)], SameLength()
    ys, is_true = swapped([x.replace("a", "b") for x in xs])
    result = filter_pairs(xs, ys, model=model)
    assert result.kept[is_true].all() and result.kept[~is_true].sum() < 30
    assert result.model is model
    with pytest.raises(ValueError, match="fit"):
        filter_pairs(xs, ys, model=Reranker("hashed"))


def test_duplicates_go_only_on_request_and_the_first_stays():
    model = PHSIC(HASHED).fit(*topic_texts(50))
    xs, ys = ["a", "b", "a", "a", "", ""], ["c", "c", "c", "d", "e", "e"]
    with pytest.warns(UserWarning, match="blank"):
        usual, strict = (
            filter_pairs(xs, ys, keep=1, model=model, drop_duplicates=drop)
            for drop in (False, True)
        )
    assert usual.reasons == [None] * 4 + ["unscorable"] * 2
    assert strict.reasons == [None, None, "duplicate", None, "unscorable", "unscorable"]
    assert strict.counts == {"kept": 3, "low_score": 0, "unscorable": 2, "duplicate": 1}


def test_a_result_joins_to_the_frame_that_it_came_from():
    pandas = pytest.importorskip("pandas")
    xs, ys = topic_texts(60)
    model, ys = PHSIC(HASHED).fit(xs, ys), swapped(ys)[0]
    frame = pandas.DataFrame({"question": xs, "answer": ys}).sample(frac=1, random_state=0)
    for given in ([frame], [frame["question"], frame["answer"]]):
        result = filter_pairs(*given, keep=0.7, model=model)
        joined = frame.join(result.to_pandas()).sort_index()
        assert joined["x"].tolist() == xs and joined["y"].tolist() == ys
        assert_close(joined["score"].tolist(), model.score(xs, ys), 1e-5)
    assert result.texts([7, 2, 7]) == frame.iloc[[7, 2, 7]].to_numpy().T.tolist()
    named = frame.set_axis(["x", "y"], axis=1)
    assert named.join(filter_pairs(named, keep=0.7, model=model).to_pandas())["kept"].sum() == 42


@pytest.mark.parametrize(("distance", "bad"), [(0.6, 0), (1.7, 0.05), (3, 0.3), (4.5, 0.6)])
def test_the_cut_makes_nearly_the_fewest_mistakes(distance, bad):
    generator = torch.Generator().manual_seed(0)
    noise, shuffled = torch.randn(2, 3000, generator=generator)
    is_good = torch.rand(3000, generator=generator) >= bad
    scores = noise + distance * is_good
    cuts = torch.tensor([mismatch_threshold(scores, shuffled), *np.linspace(-5, 5, 200)])
    mistakes = ((scores >= cuts[:, None]) != is_good).float().mean(dim=1)
    assert mistakes[0] < mistakes.min() + (0.02 if distance > 1 else 0.05)


def test_with_nothing_to_learn_it_asks_for_a_cut():
    xs, ys = related_vectors(400)
    with pytest.raises(InputError, match="no better than shuffled"):
        filter_pairs(xs, ys[::-1].copy(), model=PHSIC(Linear()))
    assert filter_pairs(xs, ys[::-1].copy(), keep=0.5, model=PHSIC(Linear())).kept.sum() == 200


def test_real_translations(data):
    with gzip.open(data / "parallel/ntrex.en-de.tsv.gz", "rt", encoding="utf-8") as lines:
        xs, ys = zip(*(line.rstrip("\n").split("\t") for line in lines), strict=True)
    ys, is_true = swapped(ys)
    result = filter_pairs(xs, ys, keep=0.7, model=KernelPMI(HashedNgrams(768)))
    assert roc_auc_score(is_true, result.scores) > 0.95
