"""What PHSIC and KernelPMI both promise."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phsic_torch import (
    PHSIC,
    Cosine,
    Gaussian,
    HashedNgrams,
    InputError,
    KernelPMI,
    Linear,
    load,
    read_pairs,
    save,
)
from tests.oracles import assert_close, related_vectors, topic_texts

XS, YS = topic_texts(150)
HASHED = HashedNgrams(128)


@pytest.fixture(params=[PHSIC, KernelPMI])
def scorer(request):
    return request.param


@pytest.fixture
def model(scorer, device):
    return scorer(HASHED, device=device).fit(XS, YS)


def test_score_matrix_and_rank_agree_with_score(model):
    scores = model.score([XS[0]] * 9, YS[:9])
    assert_close(model.score_matrix(XS[:2], YS[:9])[0], scores, 1e-5)
    hits = model.rank(XS[0], YS[:9], return_documents=True)
    assert [hit["corpus_id"] for hit in hits] == scores.argsort(descending=True).tolist()
    assert [hit["text"] for hit in hits] == [YS[hit["corpus_id"]] for hit in hits]
    assert_close([hit["score"] for hit in hits], scores.sort(descending=True).values, 1e-5)


def test_rank_at_its_edges(model):
    assert model.rank("hi", []) == model.rank("hi", YS, top_k=0) == []
    assert [list(hit) for hit in model.rank("hi", YS[:2], top_k=9)] == [["corpus_id", "score"]] * 2
    with pytest.raises(ValueError, match="top_k"):
        model.rank("hi", YS, top_k=-1)
    assert [hit["corpus_id"] for hit in model.rank("hi", ["ok"] * 70)] == list(range(70))
    assert model.score([], []).shape == (0,)


def test_bare_strings_and_flat_vectors_are_one_pair(model, scorer):
    assert torch.equal(model.score("hi", "yo"), model.score(["hi"], ["yo"]))
    xs, ys = related_vectors(30)
    on_vectors = scorer(Linear()).fit(xs, ys)
    assert torch.equal(on_vectors.score(xs[0], ys[0].tolist()), on_vectors.score(xs[:1], ys[:1]))
    assert len(on_vectors.rank(xs[0], ys)) == 30


def test_blank_texts_are_left_out_scored_nan_and_ranked_last(model, scorer, device):
    with pytest.warns(UserWarning, match="3 of 153 rows"):
        dirty = scorer(HASHED, device=device).fit(["", "a", None, *XS], ["b", " ", "c", *YS])
    assert dirty.n_pairs == 150
    assert_close(dirty.score(XS, YS), model.score(XS, YS), 1e-4)
    with pytest.warns(UserWarning, match="nan"):
        assert model.score(["", "a", "a"], ["b", "b", "\t"]).isnan().tolist() == [True, False, True]
        last = model.rank("hi", [" ", *YS[:3]])[-1]
    assert last["corpus_id"] == 0 and math.isnan(last["score"])


def test_every_kind_of_source_gives_the_same_model(scorer, tmp_path):
    import datasets
    import pandas
    import polars
    import pyarrow

    (tmp_path / "pairs.tsv").write_text("".join(f"{x}\t{y}\n" for x, y in zip(XS, YS, strict=True)))
    table = datasets.Dataset.from_dict({"x": XS, "y": YS})
    kinds = (tuple, iter, np.array, pandas.Series, polars.Series, pyarrow.array)
    sources = [
        *((kind(XS), kind(YS)) for kind in kinds),
        (table["x"], table["y"]),
        (zip(XS, YS, strict=True),),
        ([(XS[:100], YS[:100]), (XS[100:], YS[100:])],),
        (read_pairs(tmp_path / "pairs.tsv"),),
    ]
    kernel = Gaussian(HASHED, rank=20)
    expected = scorer(kernel).fit(XS, YS).score(XS, YS)
    for source in sources:
        assert_close(scorer(kernel).fit(*source).score(XS, YS), expected, 1e-4)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.integers(1, 79), max_size=4, unique=True), st.floats(0, 1e4), st.booleans())
def test_any_split_of_drifting_data_merges_to_the_whole(cuts, drift, whitened):
    scorer = KernelPMI if whitened else PHSIC
    xs, ys = related_vectors(80)
    xs = xs + drift * np.linspace(0, 1, 80)[:, None]
    parts = [
        scorer(Linear()).partial_fit(xs[r], ys[r]) for r in np.split(np.arange(80), sorted(cuts))
    ]
    for part in parts[1:]:
        parts[0].merge(part)
    assert_close(parts[0].score(xs, ys), scorer(Linear()).fit(xs, ys).score(xs, ys), 1e-6)


def test_many_batches_of_float32_agree_with_float64(scorer):
    xs, ys = related_vectors(5000, (800, 3), dtype=np.float32)
    exact = scorer(Linear()).fit(xs.astype(float), ys.astype(float))
    assert_close(scorer(Linear()).fit(xs, ys).score(xs, ys), exact.score(xs, ys), 1e-3)


def test_the_sides_may_differ_and_vectors_pass_by_the_encoder(scorer):
    vectors = HashedNgrams(32)(YS).numpy()
    model = scorer(Gaussian(HASHED, rank=30), Linear(HashedNgrams(32))).fit(XS, vectors)
    assert_close(model.score(XS, YS), model.score(HASHED(XS), vectors), 1e-5)


def test_a_failed_call_names_the_row_and_changes_nothing(scorer):
    xs, ys = related_vectors(5000)
    model = scorer(Linear()).fit(xs, ys)
    before, broken = model.score(xs, ys), ys.copy()
    broken[4321, 1] = np.inf
    for call in (model.fit, model.partial_fit, model.score, scorer(Gaussian(rank=9)).fit):
        with pytest.raises(ValueError, match="row 4321 of y"):
            call(xs, broken)
    assert model.n_pairs == 5000
    assert torch.equal(model.score(xs, ys), before)


def test_misuse_gets_a_clear_error(scorer):
    xs, ys = related_vectors(20)
    model = scorer(Linear()).fit(xs, ys)
    cases = {
        "not fitted": lambda: scorer().score(xs, ys),
        "20 rows but ys has 19": lambda: model.score(xs, ys[1:]),
        "ys ends after 19": lambda: model.fit(iter(xs), iter(ys[1:])),
        "width 3, but the model was fitted on width 4": lambda: model.score(ys, ys),
        "fitted on vectors": lambda: model.score("a", "b"),
        "no pairs": lambda: model.fit([], []),
        "at least 2": lambda: model.fit(xs[:1], ys[:1]),
        "only texts": lambda: scorer(HASHED).fit(["a", 7], ["b", "c"]),
        "read_pairs": lambda: model.fit("pairs.tsv"),
        "too large": lambda: model.fit(xs * 1e200, ys * 1e200),
        "cuda:7": lambda: scorer(device="cuda:7"),
        "kernels for x differ": lambda: model.merge(scorer(Cosine()).fit(xs, ys)),
        "width is 4 and 3": lambda: model.merge(scorer(Linear()).fit(ys, ys)),
        "empty_copy": lambda: scorer(Gaussian()).fit(xs, ys).merge(scorer(Gaussian()).fit(-xs, ys)),
        "centred differs": lambda: PHSIC(Linear()).merge(PHSIC(Linear(), centred=False)),
        "cannot merge a PHSIC": lambda: KernelPMI().merge(PHSIC()),
    }
    for message, call in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_percentiles_of_mismatched_pairs_are_uniform(scorer):
    model = scorer(Linear()).fit(*related_vectors(3000))
    xs, ys = related_vectors(4000, seed=1)
    quantiles = np.quantile(model.percentile(xs, np.roll(ys, 1, axis=0)), [0.1, 0.5, 0.9])
    assert quantiles == pytest.approx([10, 50, 90], abs=3)
    assert model.percentile(xs, ys).median() > 75


def letter_counts(texts):
    return [[text.count(letter) for letter in "abcdef0123"] for text in texts]


def test_a_users_own_encoder_is_handed_back_at_load(scorer, tmp_path):
    model = scorer(Cosine(letter_counts)).fit(XS, YS)
    save(model, tmp_path / "model")
    with pytest.raises(InputError, match="encoder=letter_counts"):
        load(tmp_path / "model")
    with pytest.raises(InputError, match="does not behave like"):
        load(tmp_path / "model", encoder=HashedNgrams(10))
    assert torch.equal(
        load(tmp_path / "model", encoder=letter_counts).score(XS, YS), model.score(XS, YS)
    )


def test_a_loaded_model_goes_on_learning(model, tmp_path, device):
    save(model, tmp_path / "model")
    more = topic_texts(40, seed=1)
    loaded = load(tmp_path / "model", device=device).partial_fit(*more)
    assert_close(loaded.score(XS, YS), model.partial_fit(*more).score(XS, YS), 1e-6)
    assert torch.equal(loaded.percentile(XS, YS), model.percentile(XS, YS))


def test_global_state_is_left_alone_and_the_default_device_unused(scorer, tmp_path):
    from phsic_torch import WordVectors, evaluate, filter_pairs

    words = sorted({word for text in XS + YS for word in text.split()})
    (tmp_path / "v.txt").write_text(
        "".join(f"{w} {i % 7} {i % 5} 1\n" for i, w in enumerate(words))
    )
    kernel = Gaussian(HASHED, rank=20) + Cosine(WordVectors(tmp_path / "v.txt"))
    kernel += Gaussian(letter_counts, rank=20, method="fourier")

    def everything():
        model = scorer(kernel, device="cpu").fit(XS, YS)
        save(model, tmp_path / "model")
        return [
            load(tmp_path / "model", encoder=letter_counts).rank(XS[0], YS),
            model.percentile(XS, YS).tolist(),
            model.p_value(permutations=5),
            model.explain(XS[0], YS[0], XS, YS).raising,
            [model.index(YS, method=method).search(XS[:2], 3) for method in ("exact", "ivf")],
            filter_pairs(XS, YS, keep=0.5, model=scorer(HASHED)).kept.tolist(),
            evaluate(None, (XS, YS), encoder=HASHED, models={"it": model}),
        ]

    state = torch.get_rng_state()
    expected = everything()
    with torch.device("meta"):
        assert everything() == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_torch_modes_leave_no_trace(scorer, mode):
    xs, ys = (torch.tensor(side) for side in related_vectors(80, dtype=np.float32))
    expected = scorer(Gaussian(rank=9)).fit(xs, ys).score(xs, ys)
    with mode():
        model = scorer(Gaussian(rank=9)).fit(xs, ys)
        scores, index = model.score(xs, ys), model.index(ys)
    assert torch.equal(scores, expected)
    assert len(index.add(ys[:1])) == 81
    model.score(xs.requires_grad_(), ys).sum().backward()
    assert xs.grad.abs().sum() > 0


def test_a_table_of_two_columns_is_pairs(scorer):
    import pandas
    import polars

    frame, model = pandas.DataFrame({"q": XS, "a": YS}), scorer("hashed").fit(XS[:9], YS[:9])
    for table in (frame, frame.to_numpy(), polars.DataFrame({"q": XS, "a": YS})):
        assert torch.equal(model.score(table), model.score(XS, YS))
    with pytest.raises(ValueError, match="two columns"):
        model.score(np.ones((5, 3)))
    with pytest.raises(ValueError, match="which two fields"):
        model.score(frame.assign(third=XS))


def test_likely_mistakes_get_a_warning(scorer):
    xs, ys = related_vectors(20)
    with pytest.warns(UserWarning, match="only 20 pairs for a rank of 512"):
        scorer(Gaussian()).partial_fit(xs, ys)
    with pytest.warns(UserWarning, match="only the sign"):
        scorer(Cosine()).fit(xs[:, 0], ys)


def test_percentiles_hold_for_new_texts_after_few_pairs():
    xs, ys = topic_texts(3000, seed=1)
    model = KernelPMI(HashedNgrams(512)).fit(xs[:300], ys[:300])
    quantiles = np.quantile(model.percentile(xs[301:], ys[300:-1]), [0.1, 0.5, 0.9])
    assert quantiles == pytest.approx([10, 50, 90], abs=6)


def test_sparse_encoders_are_told_apart_and_several_are_handed_back_by_name(tmp_path):
    def here(texts):
        return np.eye(900)[[100 + len(text) for text in texts]]

    def there(texts):
        return np.roll(here(texts), 200, axis=1)

    model = PHSIC(Cosine(here) + Cosine(letter_counts)).fit(XS, YS)
    save(model, tmp_path / "model")
    functions = {here.__qualname__: here, "letter_counts": letter_counts}
    assert load(tmp_path / "model", encoder=functions).hsic() == model.hsic()
    with pytest.raises(InputError, match="does not behave like"):
        load(tmp_path / "model", encoder=functions | {here.__qualname__: there})


def test_a_transformer_of_scikit_learn_gets_a_score_for_each_pair():
    from sklearn.preprocessing import FunctionTransformer

    pairs = np.random.default_rng(0).normal(size=(20, 2))
    model = PHSIC(Linear()).fit(pairs)
    assert torch.equal(FunctionTransformer(model.score).transform(pairs), model.score(pairs))
