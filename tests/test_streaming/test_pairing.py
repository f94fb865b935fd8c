import collections
import random

import pytest
import torch

from phsic_streaming import pairing
from phsic_streaming.keys import both_orders, split
from phsic_streaming.pairing import Documents, Windows
from tests.test_streaming import oracle


def records_of(documents, window, two_sided, device):
    ids = [-1 if word is None else word for words in documents for word in words]
    lengths = list(map(len, documents))
    tensors = (torch.tensor(v, dtype=torch.int64, device=device) for v in (ids, lengths))
    return Windows(*tensors, window, two_sided) if window else Documents(*tensors)


@pytest.mark.parametrize(
    ("window", "two_sided"), [(None, False), (1, False), (3, False), (2, True), (40, True)]
)
def test_pairs_and_marginals_match_enumeration(path, device, monkeypatch, window, two_sided):
    monkeypatch.setattr(pairing, "STEP", 32)
    monkeypatch.setattr(pairing, "BUFFER_PAIRS", 64)
    for seed in range(25):
        draw = random.Random(seed)
        words = [None, *draw.sample(range(200), seed)]
        documents = [draw.choices(words, k=draw.randrange(12)) for _ in range(1 + seed % 9)]
        records, found = records_of(documents, window, two_sided, device), collections.Counter()
        for chunk in records.chunks(large=path == "gpu"):
            assert (chunk[0].diff() > 0).all() and (chunk[1] > 0).all()
            keys, counts = both_orders(*chunk) if records.symmetric else chunk
            pairs = zip(*(side.tolist() for side in split(keys)), strict=True)
            found.update(dict(zip(pairs, counts.tolist(), strict=True)))
        truth = oracle.pair_counts(documents, window, two_sided)
        assert found == truth
        assert records.most_pairs() >= truth.total()
        for (ids, counts), true in zip(records.marginals(), oracle.marginals(truth), strict=True):
            sums = ids.new_zeros(200).index_add_(0, ids, counts)
            assert sums.tolist() == [true[word] for word in range(200)]


def test_one_wide_document_comes_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr(pairing, "STEP", 2000)
    sizes = [len(keys) for keys, _ in records_of([range(400)], None, False, "cpu").chunks()]
    assert sum(sizes) == 400 * 399 // 2 and max(sizes) <= 2400
