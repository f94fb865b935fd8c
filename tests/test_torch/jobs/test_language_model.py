import json
import pickle
import random
from pathlib import Path

import pytest
import torch

from phsic_torch import HashedNgrams, LanguageModelPMI, Reranker, evaluate, load, save
from phsic_torch.data.columns import Contexts, as_replies
from phsic_torch.integrations.relevance import Relevance
from phsic_torch.judging.replies import blend, causal_model, language_pmi
from phsic_torch.judging.replies.training import Trial
from phsic_torch.scoring.space import Tally
from tests.oracles import topic_texts
from tests.run_cli import run_cli
from tests.tiny_models import save_causal_model

FIXTURE = Path(__file__).parents[2] / "fixtures" / "reranker-language-model.v1.phsic"
HASHED = HashedNgrams(64)
XS, YS = topic_texts(160)
TURNS = ["I have to get home tonight.", "When is the last train?"]
REPLIES = ["At ten.", "Fry it in olive oil.", "The last train is at ten.", "Café <s>?"]


def vectors(texts):
    """Unlike hashed ones, they do not tie."""
    mixer = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.normalize(HASHED(texts) @ mixer, dim=1)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_causal_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def fitted(tiny):
    return Reranker(HASHED, language_model=tiny, shortlist=3).fit(XS[:120], YS[:120])


@pytest.fixture(params=["no fit", "fitted"])
def reranker(request, tiny):
    if request.param == "fitted":
        return request.getfixturevalue("fitted")
    return Reranker(vectors, language_model=tiny, shortlist=3)


@pytest.fixture
def tokens_run(tiny):
    """The number of tokens in each forward pass."""
    sizes, model = [], causal_model.causal_model(tiny, torch.device("cpu")).model
    with model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: sizes.append(inputs[0].numel())
    ):
        yield sizes


def definition(folder, most=256):
    """PMI from a plain forward pass for each probability."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def log_probability(prompt, reply):
        before, after = [0, *tokenizer.encode(prompt)[1 - most :]], tokenizer.encode(reply)[:most]
        logs = model(torch.tensor([before + after])).logits[0].log_softmax(dim=1)
        return sum(float(logs[at, token]) for at, token in enumerate(after, len(before) - 1))

    def pmi(turns, reply):
        lines = [f"{who}: {turn}\n" for who, turn in zip("ABAB", turns[::-1], strict=False)]
        line = f" {reply}\n"
        return log_probability("".join(lines[::-1]) + "B:", line) - log_probability("B:", line)

    return pmi


@pytest.mark.parametrize(("kind", "pack"), [("llama", 384), ("llama", 30), ("gpt2", 60)])
def test_scores_follow_the_definition_however_they_are_packed(
    kind, pack, tmp_path, monkeypatch, device
):
    monkeypatch.setattr(causal_model, "_PACK_TOKENS", pack)
    monkeypatch.setattr(language_pmi, "_PAIRS_AT_ONCE", 7)
    folder, choose = save_causal_model(tmp_path, kind=kind, positions=128), random.Random(pack)
    contexts = [choose.choices(TURNS + REPLIES, k=size) for size in (1, 2, 1, 6)] + [["A."] * 6]
    model, pmi = LanguageModelPMI(folder, device), definition(folder, most=64)
    expected = torch.tensor([[pmi(turns, reply) for reply in REPLIES] for turns in contexts])
    assert expected.std() > 1
    found = model.score_matrix(contexts, REPLIES)
    assert found.device.type == device
    assert torch.allclose(found.cpu(), expected, atol=1e-3)
    assert torch.allclose(model.score(contexts[:4], REPLIES).cpu(), expected.diagonal(), atol=1e-3)
    order = [hit["corpus_id"] for hit in model.rank(contexts[1], REPLIES)]
    assert order == expected[1].argsort(descending=True).tolist()
    with pytest.warns(UserWarning, match="1 texts are longer than the language model reads"):
        assert model.predict(("Hi!", "Ab" * 50)) == pytest.approx(pmi(["Hi!"], "Ab" * 50), abs=1e-3)


def test_a_context_is_run_once_and_passes_are_bounded(tiny, tokens_run):
    replies = [f"Reply {number:02}." for number in range(100)]
    LanguageModelPMI(tiny).score(["?" * 200], replies * 2)
    assert sum(tokens_run) == len("A: \nB:") + 200 + len("B:") + 2 * 100 * len(" Reply 00.\n")
    assert max(tokens_run) <= 384


def test_spacing_changes_no_score_and_a_blank_has_none(tiny):
    model = LanguageModelPMI(tiny)
    replies = ["I do n't\nknow .", "I don't know.", "I do know."]
    assert model.predict(("Hi", "i ' m in")) == model.predict(("Hi", "i'm in"))
    informal, edited, asked = model.score(
        ["when"], ["at ten. i go", "At ten. I go.", "At ten. I go?"]
    )
    assert float(informal) == pytest.approx(float(edited), abs=1e-4) != float(asked)
    scores = model.score(["Well , is it ?"], replies).tolist()
    assert scores[0] == pytest.approx(model.predict(("Well, is it?", "I don't know.")), abs=1e-4)
    assert scores[0] == pytest.approx(scores[1], abs=1e-4) != scores[2]
    with pytest.warns(UserWarning, match="3 of 4 rows"):
        found = model.score_matrix(["Hi", " "], ["", "Hello \ud800"])
    assert found.isnan().tolist() == [[True, False], [True, True]]
    assert model.rank("Hi", []) == [] and model.score([], []).shape == (0,)


def test_only_tokens_of_the_context_count_as_copied(tiny):
    model, replies = LanguageModelPMI(tiny).fitted(), as_replies(["Xyzzy Xyzzy!"])
    contexts = Contexts.of([("Xyzzy!",), ("Tea?",), ("Xyzzy",)])
    found = model.likelihoods(contexts, replies, torch.zeros(3, 1, dtype=torch.long))
    assert found.copied[0] >= found.pmi[0].clamp(min=1e-3)  # every token is one of the context's
    assert found.copied[1] < found.copied[2]


def test_what_is_no_causal_model_is_refused(tmp_path):
    mixes_neighbours = save_causal_model(tmp_path / "other", kind="bloom")
    for name in (tmp_path, mixes_neighbours):
        with pytest.raises(OSError, match="cannot use the language model"):
            LanguageModelPMI(name).score("Hi", "Hello")
    with pytest.raises(TypeError, match="a name or a folder"):
        Reranker(language_model=3)
    with pytest.raises(ValueError, match="shortlist must be"):
        Reranker(language_model=True, shortlist=0)


def test_echoes_and_loops_lose_but_an_answer_in_the_same_words_does_not(reranker):
    spoilt = [*TURNS, "so when is the last train", "At ten, at ten, at ten, at ten."]
    scores = reranker.score([TURNS], REPLIES + spoilt)
    assert scores[:4].min() > scores[4:].max()


def test_only_the_shortlist_is_read_and_the_rest_rank_below_it(reranker, tokens_run):
    replies = [*YS[120:130], XS[120]]
    if reranker.n_pairs:
        cheap = reranker.fitted().cheap.logits([XS[120]], replies, None, Tally())[0]
    else:
        cheap = vectors(replies) @ vectors([XS[120]])[0]
        cheap[-1] = -1  # an echo
    by_cheap = cheap.argsort(descending=True).tolist()
    alone = reranker.score([XS[120]], replies)
    tokens_run.clear()
    hits = reranker.rank(XS[120], replies)
    read = sum(len(f" {replies[at]}.\n") for at in by_cheap[:3])
    assert sum(tokens_run) == len(f"A: {XS[120]}.\nB:B:") + 2 * read
    best = sorted(by_cheap[:3], key=lambda at: -alone[at])
    assert [hit["corpus_id"] for hit in hits] == best + by_cheap[3:]
    assert [hit["score"] for hit in hits[:3]] == pytest.approx(alone[best].tolist(), abs=1e-4)
    # Copies take no place of their own, and a blank none at all.
    served = Relevance(reranker).rank(XS[120], [*replies, *replies, ""])
    assert [hit.position % 11 for hit in served[:-1:2]] == best + by_cheap[3:]


def test_the_weights_are_the_likeliest_under_their_prior():
    from scipy.optimize import minimize

    noise = torch.randn(240, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [3, 1, 0]
    )
    true, wrong = noise[:80] + torch.tensor([3, 1, 1]), noise[80:] + torch.tensor([-3, -1, 1])
    prior, doubt = torch.tensor([blend._BEFORE_WEIGHING, blend._DOUBT]).double()

    def loss(weights):
        weights, softplus = torch.tensor(weights), torch.nn.functional.softplus
        fit = (
            softplus(-true.double() @ weights).sum() + softplus(wrong.double() @ weights).sum() / 2
        )
        return float(fit + ((weights - prior) / doubt).square().sum() / 2)

    best = minimize(loss, prior.numpy()).x
    assert blend._regressed(true, wrong).tolist() == pytest.approx(best, abs=0.01)


def test_a_fit_trusts_the_language_model_only_where_it_helps(fitted, tokens_run, monkeypatch):
    model, candidates = fitted.fitted(), ["Yes.", "Not today.", "Who?"]
    contexts = [(x[:12],) for x in XS[:60]]
    alone = Reranker(language_model=fitted.language_model).score_matrix(contexts, candidates)
    order = [[candidates[at] for at in row] for row in alone.argsort(descending=True).tolist()]

    def weight(rows):
        return model.weighed(
            model.cheap, Trial(contexts, rows, torch.zeros(60, 3))
        ).weights.language

    assert weight(order) > 0.5 > 0.1 > weight([row[::-1] for row in order])
    monkeypatch.setattr(blend, "_TRIAL_CHARACTERS", 200)
    tokens_run.clear()
    weight(order)
    assert 0 < sum(tokens_run) < 300


def test_the_weights_hold_for_one_language_model(fitted, tiny, tmp_path):
    moved = fitted.with_language_model(save_causal_model(tmp_path / "same"))
    assert torch.equal(moved.score(XS[:2], YS[:2]), fitted.score(XS[:2], YS[:2]))
    with pytest.raises(ValueError, match="not the language model that this Reranker was fitted"):
        fitted.with_language_model(save_causal_model(tmp_path / "other", 1)).score(XS[0], YS[0])
    assert 30 < fitted.percentile(XS[120:], YS[119:-1]).mean() < 70


def test_effects_sum_to_the_log_odds(reranker):
    rows = reranker.explain(XS[0], YS[0])
    assert "language model" in [row["signal"] for row in rows]
    total = torch.tensor(sum(row["effect"] for row in rows))
    assert float(reranker.score(XS[0], YS[0])) == pytest.approx(float(total.sigmoid()), abs=2e-3)
    assert reranker.explain(TURNS, TURNS[1])[0]["signal"] == "echo"


def test_it_is_saved_copied_and_moved(reranker, tmp_path, device):
    save(reranker, tmp_path / "model")
    expected = reranker.score_matrix(XS[:2], YS[:6])
    loaded = load(tmp_path / "model", device=device, encoder=None if reranker.n_pairs else vectors)
    for other in (loaded, pickle.loads(pickle.dumps(reranker))):
        assert other.summary() == reranker.summary() and other.get_params()["shortlist"] == 3
        found = other.to(device).score_matrix(XS[:2], YS[:6])
        assert torch.allclose(found.cpu(), expected, atol=1e-4)


def test_the_first_saved_layout_scores_as_it_did(tiny):
    model = load(FIXTURE).with_language_model(tiny)
    found = model.score_matrix(XS[120:121], YS[120:125])[0].logit()
    assert found.tolist() == pytest.approx([1.984, -1.019, -3.671, -1.643, -4.307], abs=0.02)
    assert float(model.percentile(XS[120], YS[120])) == pytest.approx(95.4, abs=1)


def test_what_needs_a_fit_says_so(tiny):
    model = Reranker(HASHED, language_model=tiny)
    for call in (lambda: model.index(YS), lambda: model.percentile(XS[0], YS[0])):
        with pytest.raises(ValueError, match="not fitted"):
            call()


def test_evaluate_needs_no_training_pairs(tiny):
    models = {"pmi": LanguageModelPMI(tiny), "reranker": Reranker(HASHED, language_model=tiny)}
    best = models["pmi"].rank(TURNS, REPLIES)[0]["corpus_id"]
    questions = [(TURNS, REPLIES, best), (TURNS, REPLIES, (best + 1) % 4)]
    rows = {row["scorer"]: row for row in evaluate(None, questions, encoder=HASHED, models=models)}
    assert (rows["pmi"]["recall_at_1"], rows["reranker"]["beats_echo"]) == (0.5, 1)


def test_the_commands(tiny, tmp_path, monkeypatch):
    def ranked(*arguments, stdin=""):
        result = run_cli("rerank", *arguments, "--query", TURNS[1], stdin=stdin)
        assert result.code == 0, result.err
        return [float(line.split("\t")[1]) for line in result.out.splitlines()[1:]]

    def scores(model):
        return pytest.approx([hit["score"] for hit in model.rank(TURNS[1], REPLIES)], rel=1e-3)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(language_pmi, "DEFAULT_MODEL", tiny)
    monkeypatch.setattr("phsic_torch.HashedNgrams", lambda: HASHED)  # narrow, and so quick
    (tmp_path / "replies.txt").write_text(lines := "\n".join(REPLIES), encoding="utf-8")
    no_fit = scores(Reranker(language_model=tiny))
    assert ranked("--language-model", "replies.txt") == no_fit
    assert ranked("--language-model-name", tiny, stdin=lines) == no_fit

    chats = "".join(json.dumps({"turns": pair}) + "\n" for pair in zip(XS[:20], YS, strict=False))
    assert run_cli("fit", "-", "-o", "plain", "--encoder", "hashed", stdin=chats).code == 0
    assert (load("plain").kind, load("plain").language_model) == ("reranker", None)
    added = scores(load("plain").with_language_model())
    assert ranked("plain", "--language-model", stdin=lines) == added
    assert ranked("plain", "replies.txt") != added

    for command, message in [
        ("rerank", "give a model file"),
        ("serve --port 0 --language-model-name ./absent", "cannot use the language model"),
        ("fit - -o m --language-model --kernel linear", "only to a reranker"),
        ("evaluate a b --language-model --measure phsic", "only to a reranker"),
    ]:
        result = run_cli(*command.split(), stdin=chats)
        assert result.code == 1 and message in result.err
