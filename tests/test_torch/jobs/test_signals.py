"""The parts of the Reranker, each against its definition."""

import random

import bm25s
import numpy as np
import pytest
import torch

from phsic_torch import HashedNgrams
from phsic_torch.data.columns import Contexts, Texts
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.judge import Judge
from phsic_torch.judging.replies.signals import Signals
from phsic_torch.judging.replies.terms import WORDS, Bags, Postings, Rarity, overlap
from phsic_torch.judging.replies.training import History
from phsic_torch.scoring.solver import PMISolver
from phsic_torch.scoring.space import Space, Tally, pmi_recipes
from tests.oracles import assert_close


def random_texts(count, seed):
    generator = random.Random(seed)
    words = [f"word{number}" for number in range(25)]
    return [" ".join(generator.choices(words, k=generator.randint(1, 9))) for _ in range(count)]


def test_bm25_is_that_of_bm25s(device):
    documents, queries = random_texts(80, 0), random_texts(6, 1)
    peer = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
    peer.index([text.split() for text in documents], show_progress=False)
    expected = np.stack([peer.get_scores(list(set(query.split()))) for query in queries])
    bags = Bags.of(documents, torch.device(device))
    found = Postings(bags, Rarity.of(bags)).bm25(Bags.of(queries, torch.device(device)))
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_overlaps_are_those_of_sets_of_words(seed, device):
    turns, replies = random_texts(5, seed), random_texts(60, seed + 10)
    slots, rows = [[0, 1, 2], [3, -1, -1], [4, 4, 0]], [[0, 7], [7, 9], [3, 3]]
    bags = [Bags.of(texts, torch.device(device)) for texts in (turns, replies)]
    picks = [torch.tensor(places, device=device) for places in (slots, rows)]
    found = overlap(bags[0], picks[0], bags[1], picks[1], Rarity.of(bags[1]))

    def idfs(words):
        counts = np.array([max(2, sum(w in text.split() for text in replies)) for w in words])
        return np.log(1 + (60 - counts + 0.5) / (counts + 0.5))

    for i, j in np.ndindex(3, 2):
        reply = set(replies[rows[i][j]].split())
        context = [set(turns[at].split()) for at in slots[i] if at >= 0]
        covered = idfs(reply & set().union(*context)).sum() / idfs(reply).sum()
        assert float(found.covered[i, j, WORDS]) == pytest.approx(covered, abs=1e-5)
        for age, turn in enumerate(context):
            cosine = (
                (idfs(reply & turn) ** 2).sum()
                / np.linalg.norm(idfs(reply))
                / np.linalg.norm(idfs(turn))
            )
            assert float(found.cosines[i, j, WORDS, age]) == pytest.approx(cosine, abs=1e-5)


def test_mixing_projected_turns_gives_the_canonical_variates():
    texts, cpu = random_texts(300, 0), torch.device("cpu")
    contexts = Contexts.of(texts[max(0, at - at % 6 - 1) : at] for at in range(1, 300))
    replies, encoder = Texts(texts[1:]), HashedNgrams(16)
    recipes = pmi_recipes({"x": encoder, "y": encoder}, (replies, replies), None, 0)
    space = Space.fit(recipes, Passes(as_pairs(contexts, replies)), cpu, 0)
    history = History.fit(space, PMISolver(rank=192), contexts)
    moments, _ = history.gathered(np.ones(299, bool), Shard(as_pairs(contexts, replies)))
    signals = Signals(*history.solve(moments, torch.zeros(16)), None, torch.empty(0))
    a = signals.variates(signals.encode_contexts(contexts, Tally()))
    b = signals.encode(replies.values, "y", Tally()).projected[:, :-1]
    assert a.mean(dim=0).abs().max() < 1e-4
    assert_close(a.T @ b / len(a), torch.diag(signals.form.correlations), 1e-3)


def test_the_judge_finds_the_true_log_odds(device):
    signals = torch.randn(3000, 5, 2, generator=torch.Generator().manual_seed(0)).to(device)
    signals[:, 0, 0] += 2  # so the log-odds are 2 s - 2, and the second signal says nothing
    judge = Judge.fit("ab", signals, torch.ones_like(signals[..., 0]), units=4, seed=0, steps=200)
    judge = judge.calibrated(signals[:, 0], signals[:, 1:].flatten(0, 1))
    points = signals.new_tensor([[0, 0], [1, 1], [2, -1]])
    assert judge.logits(points).tolist() == pytest.approx([-2, 0, 2], abs=0.2)
    effects, baseline = judge.effects(points)
    assert_close(effects.sum(dim=1) + baseline, judge.logits(points), 1e-3)
    assert effects[:, 1].abs().max() < 0.1 * effects[:, 0].abs().max()


def test_a_tuned_judge_learns_a_signal_that_had_never_varied(device):
    signals = torch.randn(3000, 5, 2, generator=torch.Generator().manual_seed(0)).to(device)
    signals[:, 0] += signals.new_tensor([2, 1])  # so the log-odds are 2 a + b - 2.5
    weights, without_b = torch.ones_like(signals[..., 0]), signals * signals.new_tensor([1, 0])
    judge = Judge.fit("ab", without_b, weights, units=4, seed=0, steps=200)
    judge = judge.calibrated(without_b[:, 0], without_b[:, 1:].flatten(0, 1))

    def slopes(judge):
        logits = judge.logits(signals.new_tensor([[1, 0], [2, 0], [1, 1]]))
        return (logits[1:] - logits[0]).tolist()

    assert slopes(judge.tuned(signals, weights, seed=0, prior=1)) == pytest.approx([2, 1], abs=0.25)
    assert slopes(judge.tuned(signals, weights, seed=0, prior=1e7)) == pytest.approx(
        [2, 0], abs=0.25
    )
    assert slopes(judge) == pytest.approx([2, 0], abs=0.25)
