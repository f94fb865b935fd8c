"""A text's form, as counts of adjacent words tell it."""

import itertools
import math
import random
from collections import Counter

import pytest
import torch

from phsic_torch import HashedNgrams, Reranker, load, save
from phsic_torch.judging.replies.fluency import Fluency, Neighbours
from phsic_torch.judging.replies.guards import hashed_words

CPU = torch.device("cpu")
PARTS = ["My Your Our", "cat dog aunt", "saw took", "a the", "red old", "hat. bus. door."]


def sentences(count, seed):
    generator = random.Random(seed)
    return [" ".join(generator.choice(part.split()) for part in PARTS) for _ in range(count)]


def test_the_signals_are_smoothed_pmis_of_what_five_texts_have(device):
    generator, device = random.Random(0), torch.device(device)
    texts = [generator.choices("abcdefgh", range(1, 9), k=4) for _ in range(50)]
    texts += [["secret", "word"] * 9] * 4
    counted = Neighbours.of(hashed_words(list(map(" ".join, texts)), device), 0)

    known = {word for word in set().union(*texts) if sum(word in text for text in texts) >= 5}
    pairs = [
        list(itertools.pairwise(["|", *(w if w in known else "?" for w in text), "|"]))
        for text in texts
    ]
    joint = Counter(itertools.chain(*pairs))
    single = Counter(left for left, _ in joint.elements())
    kept = {pair for pair in joint if sum(pair in some for some in pairs) >= 5}
    assert (len(counted.words), len(counted.keys)) == (len(known), len(kept))
    assert "secret" not in known and 0 < len(kept) < len(joint)

    def bits(pair):
        chance = single[pair[0]] * single[pair[1]] / joint.total()
        return math.log2(((joint[pair] if pair in kept else min(chance, 1)) + 1) / (chance + 1))

    found = counted.signals(hashed_words(list(map(" ".join, texts)), device))
    expected = [sum(map(bits, some)) / len(some) for some in pairs]
    assert found[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_spoilt_texts_lose_and_terse_ones_do_not(device):
    fluency = Fluency.fit(sentences(200, 0), torch.device(device), 0)
    texts = ["My cat saw a red hat.", "red My a hat. saw cat", "My cat saw a", "Yes.", "No"]
    logits = Fluency.from_state(fluency.to_state()).logits(texts)
    assert (logits[0] > 0).all() and logits[1, 0] < -1 and logits[2, 1] < -1
    assert fluency.penalties(texts)[3:].tolist() == [0, 0]
    assert fluency.logits([]).shape == (0, 2)


def test_labels_that_have_no_form_lose_nothing():
    assert Fluency.fit(["refund", "billing"], CPU, 0).penalties(["refund", "lost card"]).min() > -1


@pytest.mark.parametrize(("gap", "is_judged"), [(" ", True), ("\n", False), (" so" * 140, False)])
def test_form_counts_for_turns_and_not_for_documents(gap, is_judged, tmp_path):
    texts = sentences(60, 0)
    model = Reranker(HashedNgrams(32)).fit(texts, [text + gap + "Yes." for text in texts[::-1]])
    save(model, tmp_path / "model", compact=True)
    rows = load(tmp_path / "model").explain(texts[0], "red My a hat. saw cat")
    assert (next(row["effect"] for row in rows if row["signal"] == "form") < 0) == is_judged
