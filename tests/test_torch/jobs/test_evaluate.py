import json

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from phsic_torch import PHSIC, HashedNgrams, evaluate, read_candidates, read_pairs
from phsic_torch.data.pairs import as_pairs
from phsic_torch.evaluation import drawn_questions, metrics
from tests.oracles import related_vectors, topic_texts

HASHED = HashedNgrams(256)


def noisy_scores(count, seed):
    scores = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    scores[:, 0] += 1
    return scores, torch.ones(count, 5, dtype=torch.bool)


def test_metrics_match_their_definitions():
    scores, present = noisy_scores(300, 0)
    ranks = np.array([sorted(row, reverse=True).index(row[0]) + 1 for row in scores.tolist()])
    found = metrics(scores, present)
    auc = roc_auc_score([1, 0, 0, 0, 0] * 300, scores.flatten())
    expected = [(ranks == 1).mean(), (ranks <= 2).mean(), (1 / ranks).mean(), auc]
    assert [estimate.value for estimate in found.values()] == pytest.approx(expected)
    wilson = binomtest(int((ranks == 1).sum()), 300).proportion_ci(method="wilson")
    assert found["recall_at_1"][1:] == pytest.approx(tuple(wilson), abs=1e-6)


def test_intervals_cover_the_truth_about_95_times_in_100():
    truth, runs = (
        metrics(*noisy_scores(50_000, 0)),
        [metrics(*noisy_scores(150, s)) for s in range(1, 201)],
    )
    for name, (value, _, _) in truth.items():
        assert 0.9 < np.mean([run[name].low <= value <= run[name].high for run in runs]) < 0.99


def test_ties_and_unscorable_answers_count_against():
    scores = torch.tensor([[1.0, 1.0, 1.0], [torch.nan, 1.0, 1.0]])
    found = metrics(scores, torch.ones(2, 3, dtype=torch.bool))
    assert [estimate.value for estimate in found.values()] == pytest.approx([0, 0, 1 / 3, 0])


def test_negatives_are_distinct_other_rows_drawn_evenly_by_seed():
    pairs = as_pairs(np.arange(12), np.arange(12))
    draws = torch.stack([drawn_questions(pairs, 4, seed).candidates for seed in range(300)])
    assert (draws[:, :, 0] == torch.arange(12)).all()
    assert (draws.sort(dim=2).values.diff(dim=2) > 0).all()
    steps = ((draws[:, :, 1:] - draws[:, :, :1]) % 12).flatten().bincount()[1:]
    assert steps.max() < 1.2 * steps.min()
    assert torch.equal(drawn_questions(pairs, 4, 0).candidates, draws[0])


def test_the_table_sets_the_scorers_beside_chance_and_cosine():
    rows = evaluate(topic_texts(300), topic_texts(100, seed=1), encoder=HASHED, candidates=4)
    recall = {row["scorer"]: row["recall_at_1"] for row in rows}
    assert list(recall) == ["chance", "cosine", "phsic", "kernel-pmi", "bm25", "reranker"]
    assert (recall["chance"], rows[0]["mrr"]) == pytest.approx((1 / 4, 25 / 48))
    assert min(recall["phsic"], recall["kernel-pmi"], recall["reranker"]) > 0.8 > recall["cosine"]


def test_own_candidates_of_any_number_and_a_fitted_model():
    xs, ys = topic_texts(200)
    model = PHSIC(HASHED).fit(xs, ys)
    hits = model.rank(xs[0], ys, return_documents=True)
    best, middling, worst = (hits[at]["text"] for at in (0, 100, -1))
    questions = [(xs[0], [worst, best, best], 1), (xs[0], [best, worst, middling], 1)]
    rows = evaluate(None, questions, encoder=HASHED, models={"mine": model})
    assert rows[0]["recall_at_1"] == pytest.approx((1 / 2 + 1 / 3) / 2)
    assert (rows[-1]["scorer"], rows[-1]["mrr"]) == ("mine", pytest.approx((1 + 1 / 3) / 2))


def test_copies_of_the_right_reply_are_right_however_often_rows_repeat():
    canned = {"rain": "Take an umbrella.", "train": "Platform one.", "tea": "With milk."}
    pairs = [(f"{topic} {number}", canned[topic]) for number in range(20) for topic in canned]
    models = {"phsic": PHSIC(HASHED).fit(pairs)}
    for test in (pairs, pairs * 3):
        chance, *_, found = evaluate(None, test, encoder=HASHED, models=models)
        assert (found["recall_at_1"], found["mrr"]) == (1, 1)
        assert chance["recall_at_1"] == pytest.approx(1 / 3, abs=0.02)
    with pytest.raises(ValueError, match="only copies"):
        evaluate(None, pairs[::3], encoder=HASHED, models=models)


def test_vectors_of_two_widths_have_no_cosine_and_few_pairs_are_refused():
    rows = evaluate(related_vectors(100), related_vectors(50, seed=1))
    assert [row["scorer"] for row in rows] == ["chance", "phsic", "kernel-pmi"]
    with pytest.raises(ValueError, match="at least 10 test pairs"):
        evaluate(related_vectors(100), related_vectors(9))


def test_a_kernel_scorer_is_tested_on_the_joined_turns_that_it_was_fitted_on(write):
    xs, ys = topic_texts(300)
    rows = [{"context": [x, "and?"], "response": y} for x, y in zip(xs, ys, strict=True)]
    asked = [row | {"distractor": ys[at]} for at, row in enumerate(rows[200:])]
    train, test = (
        write(name, "".join(json.dumps(row) + "\n" for row in part))
        for name, part in (("train.jsonl", rows[:200]), ("test.jsonl", asked))
    )
    table = evaluate(
        read_pairs(train), read_candidates(test), encoder=HASHED, models={"k": PHSIC(HASHED)}
    )
    assert table[-1]["recall_at_1"] > 0.8
