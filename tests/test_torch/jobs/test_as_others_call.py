"""Our scorers in the hands of code written for a CrossEncoder, or for scikit-learn."""

import numpy as np
import pytest
import sklearn
import torch
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from phsic_torch import PHSIC, Gaussian, HashedNgrams, Linear, Reranker, SentenceEncoder
from tests.oracles import assert_close, topic_texts
from tests.tiny_models import save_transformer

XS, YS = topic_texts(120)
PAIRS = [(XS[0], y) for y in YS[:5]]


@pytest.fixture(scope="module", params=[PHSIC, Reranker])
def model(request):
    return request.param(HashedNgrams(64)).fit(XS, YS)


def test_predict_and_rank_take_the_keywords_of_a_cross_encoder(model):
    scores = model.score(*zip(*PAIRS, strict=True))
    idle = {"batch_size": 8, "show_progress_bar": False, "prompt_name": None, "device": "cpu"}
    assert torch.equal(model.predict(inputs=PAIRS, convert_to_tensor=True, **idle), scores)
    assert model.predict(PAIRS, convert_to_numpy=False) == list(scores)
    assert model.rank(XS[0], YS[:5], **idle) == model.rank(XS[0], YS[:5])
    squashed = scores if isinstance(model, Reranker) else scores.sigmoid()
    assert_close(model.predict(PAIRS, activation_fn=torch.sigmoid), squashed, 1e-5)
    best = model.rank(XS[0], YS[:5], activation_fn=torch.nn.Sigmoid())[0]
    assert best["score"] == pytest.approx(float(squashed.max()), abs=1e-5)
    with pytest.raises(TypeError, match="'topk'"):
        model.rank(XS[0], YS[:5], topk=1)
    with pytest.raises(ValueError, match="prompt must be None"):
        model.predict(PAIRS, prompt="query: ")


def test_the_reranking_evaluator_runs(model):
    from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator

    third = model.rank(XS[0], YS[:5], return_documents=True)[2]["text"]
    sample = {"query": XS[0], "positive": [third], "documents": YS[:5]}
    assert CrossEncoderRerankingEvaluator([sample])(model)["mrr@10"] == pytest.approx(1 / 3)


def test_metadata_routing_changes_no_score():
    x, noise = np.random.default_rng(0).normal(size=(2, 60, 2))
    pipeline = make_pipeline(StandardScaler(), PHSIC(Linear()))
    plain = cross_val_score(pipeline, x, x + noise, cv=2)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_val_score(pipeline, x, x + noise, cv=2, error_score="raise")
    assert list(routed) == list(plain) and min(plain) > 0.6


def test_a_grid_reaches_the_settings_of_a_sentence_encoder(tmp_path):
    encoder = SentenceEncoder(save_transformer(tmp_path, tokens=4), prompt_y="")
    # Only the last letter of x tells its y, and the model reads four tokens.
    letters = list("abcdefgh") * 4
    xs = [f"z z z z z {letter}" for letter in letters]
    search = GridSearchCV(PHSIC(encoder), {"kernel__keep": ["start", "end"]}, cv=2)
    with pytest.warns(UserWarning):
        assert search.fit(xs, letters).best_params_ == {"kernel__keep": "end"}
    nested = PHSIC(Gaussian(encoder, rank=9)).set_params(kernel__encoder__keep="end").get_params()
    wanted = {"kernel__encoder__keep": "end", "kernel__encoder__prompt_y": "", "kernel__rank": 9}
    assert nested.items() >= wanted.items() and encoder.keep == "start"
