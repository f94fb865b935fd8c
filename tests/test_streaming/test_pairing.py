import collections
import random

import numpy as np
import pytest

from phsic_streaming.keys import both_orders, split
from phsic_streaming.pairing import Pairing
from phsic_streaming.records import documents_of
from tests.test_streaming import oracle


def records_of(documents, window, two_sided, backend):
    ids = [-1 if word is None else word for words in documents for word in words]
    lengths, pairing = np.array(list(map(len, documents))), Pairing(window, two_sided)
    return documents_of(backend.upload(np.array(ids, np.int64)), lengths, pairing, backend)


@pytest.mark.parametrize(
    ("window", "two_sided"), [(None, False), (1, False), (3, False), (2, True), (40, True)]
)
def test_pairs_and_marginals_match_enumeration(backend, window, two_sided):
    backend.step, backend.block_keys, backend.buffer_pairs = 32, 32, 64
    for seed in range(25):
        draw = random.Random(seed)
        words = [None, *draw.sample(range(200), seed)]
        documents = [draw.choices(words, k=draw.randrange(12)) for _ in range(1 + seed % 9)]
        records, found = records_of(documents, window, two_sided, backend), collections.Counter()
        for chunk in records.chunks():
            assert (chunk[0].diff() > 0).all() and (chunk[1] > 0).all()
            keys, counts = both_orders(*chunk) if records.pairing.symmetric else chunk
            pairs = zip(*(side.tolist() for side in split(keys)), strict=True)
            found.update(dict(zip(pairs, counts.tolist(), strict=True)))
        truth = oracle.pair_counts(documents, window, two_sided)
        assert found == truth
        assert records.most_pairs() >= truth.total()
        for (ids, counts), true in zip(records.marginals(), oracle.marginals(truth), strict=True):
            sums = ids.new_zeros(200).index_add_(0, ids, counts)
            assert sums.tolist() == [true[word] for word in range(200)]


def test_one_wide_document_comes_in_bounded_pieces(backend):
    backend.step = 2000
    sizes = [len(keys) for keys, _ in records_of([range(400)], None, False, backend).chunks()]
    assert sum(sizes) == 400 * 399 // 2 and max(sizes) <= 2400


@pytest.mark.parametrize(
    ("described", "pairing"),
    [
        ("pairs", Pairing(pairs=True)),
        ("documents", Pairing()),
        ("documents in paragraphs", Pairing(paragraphs=True)),
        ("two-sided window 12 in sentences of paragraphs", Pairing(12, True, True, True)),
        ("window 3 in sentences of NOUN,VERB", Pairing(3, sentences=True, pos="verb, noun")),
        ("documents of VERB as lemmas", Pairing(pos=["VERB"], lemmas=True)),
    ],
)
def test_the_descriptions_in_older_files_become_pairings(described, pairing):
    assert Pairing.from_state(described) == pairing == Pairing.from_state(vars(pairing))
    assert str(pairing) == described
