import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from gensim.models import KeyedVectors

from phsic_streaming import factorising
from phsic_torch import PHSIC, KernelPMI, StreamingPMI, WordVectors, load, save
from tests.run_cli import run_cli
from tests.test_streaming import oracle

FIXTURES = Path(__file__).parents[2] / "fixtures"
DRAW = random.Random(0)
TOPICS = [[f"{topic}{n}" for n in range(12)] for topic in ("tea", "rain", "été", "cat")]
DOCUMENTS = [DRAW.choices(TOPICS[n % 4] + ["the"], k=8) for n in range(400)]
XS, YS = ([" ".join(d[half]) for d in DOCUMENTS] for half in (slice(4), slice(4, 8)))


@pytest.fixture(scope="module")
def counts():
    return StreamingPMI().update_documents(DOCUMENTS, 2)


@pytest.mark.parametrize("pairing", [(2, False), (2, True), (None, False)])
def test_cosines_are_those_of_a_dense_svd(device, pairing):
    model = StreamingPMI(device=device)
    vectors = model.update_documents(DOCUMENTS, pairing[0], two_sided=pairing[1]).word_vectors(4)
    counts = oracle.pair_counts(DOCUMENTS, *pairing)
    joint = np.array([[counts[x, y] + counts[y, x] for y in vectors] for x in vectors])
    contexts = joint.sum(0) ** 0.75 / (joint.sum(0) ** 0.75).sum()
    left, _, _ = np.linalg.svd(np.log2((joint / joint.sum(1)[:, None] / contexts).clip(1)))
    true = left[:, :4]
    true /= np.linalg.norm(true, axis=1, keepdims=True)
    ours = vectors.vectors.cpu().numpy()
    assert len(vectors) == 49 and ours @ ours.T == pytest.approx(true @ true.T, abs=1e-3)


def test_neighbours_share_a_topic_and_runs_repeat(counts):
    before = torch.get_rng_state()
    vectors = counts.word_vectors(4)
    assert {row.word for row in vectors.most_similar("ÉTÉ0", 11)} == set(TOPICS[2][1:])
    assert len(vectors.most_similar("the", 99)) == 48
    with pytest.warns(UserWarning, match="'unknown' has no vector"):
        assert vectors.most_similar("unknown") == []
    with pytest.raises(TypeError, match="takes one word, got a list"):
        vectors.most_similar(["tea0", "tea1"])
    assert torch.equal(vectors.vectors, counts.word_vectors(4).vectors)
    assert torch.equal(torch.get_rng_state(), before)


def test_rare_words_get_no_vector(monkeypatch):
    counts = StreamingPMI().update_documents([*DOCUMENTS, ["rare", "tea0"]], 2)
    assert "rare" in counts.word_vectors(4) and len(counts.word_vectors(4, max_words=30)) == 30
    monkeypatch.setattr(factorising, "_LEAST_WORDS", 10)
    assert "rare" not in counts.word_vectors(4)


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.vec.gz"])
def test_gensim_and_our_encoder_read_the_export(counts, tmp_path, name):
    vectors = counts.word_vectors(6)
    vectors.save_word2vec(tmp_path / name)
    read = KeyedVectors.load_word2vec_format(str(tmp_path / name), binary=name == "v.bin")
    assert read.index_to_key == vectors.words
    assert read.vectors == pytest.approx(vectors.vectors.numpy(), abs=1e-6)
    nearest = dict(vectors.most_similar("tea0", 3))
    assert nearest == pytest.approx(dict(read.most_similar("tea0", topn=3)), abs=1e-5)
    assert torch.allclose(WordVectors(tmp_path / name)(XS[:5]), vectors(XS[:5]), atol=1e-6)


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
def test_a_scorer_fitted_on_them_needs_no_other_file(counts, tmp_path, scorer):
    model = scorer(counts.word_vectors(4)).fit(XS, YS)
    assert (model.score(XS, YS) > model.score(XS, YS[1:] + YS[:1])).float().mean() > 0.95
    save(model, tmp_path / "model")
    for again in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert torch.equal(again.score(XS, YS), model.score(XS, YS))
    assert b"CountedVectors" not in (tmp_path / "model").read_bytes()  # no class must be imported


def test_version_1_files_open():
    vectors = load(FIXTURES / "counted-vectors.v1.phsic")
    assert vectors.most_similar("tea0")[0].word in TOPICS[0]
    right, wrong = load(FIXTURES / "phsic-stored-vectors.v1.phsic").score(XS[:1] * 2, YS[:2])
    assert right > 0 > wrong


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (StreamingPMI(), "none has been counted"),
        (StreamingPMI().update("a", "b"), "at most the number of words, 2"),
        (StreamingPMI(memory="1KB", counter="count-min"), "does not keep its pairs"),
    ],
)
def test_counts_that_give_no_vectors_say_why(model, message):
    with pytest.raises(ValueError, match=message):
        model.word_vectors(3)


def test_the_command(counts, tmp_path, write):
    save(counts, saved := tmp_path / "counts")
    result = run_cli("vectors", saved, "-o", tmp_path / "v.txt", "--dim", 4, "--word", "cat0")
    assert [line.split("\t")[1][:3] for line in result.out.splitlines()[1:]] == ["cat"] * 10
    assert (tmp_path / "v.txt").read_text(encoding="utf-8").startswith("49 4\nthe ")
    assert run_cli("vectors", saved, "-o", tmp_path / "v.phsic", "--dim", 4).code == 0
    assert torch.equal(load(tmp_path / "v.phsic").vectors, counts.word_vectors(4).vectors)
    assert "--dim can be at most" in run_cli("vectors", saved, "-o", tmp_path / "v.txt").err
    assert "count it first" in run_cli("vectors", write("a.txt", "some text\n"), "-o", "-").err
