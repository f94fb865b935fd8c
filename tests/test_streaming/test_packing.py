import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phsic_streaming.backends import Backend
from phsic_streaming.counters.blocks import checked_size, pack, unpack

SMALL = st.integers(0, 3)
NEAR_POWERS = st.builds(lambda bits, less: 2**bits - less, st.integers(1, 60), st.integers(0, 2))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(SMALL | NEAR_POWERS | st.integers(0, 2**61 - 1), min_size=1), st.integers(1, 70))
def test_both_paths_write_the_same_words_and_read_them_back(values, repeats):
    values = torch.tensor(values * repeats)
    words, backend = [], Backend(values.device)
    for backend.items_before_compiling in (math.inf, -1):
        words.append(pack(values, backend))
        assert torch.equal(unpack(words[-1], backend), values)
    assert torch.equal(*words)
    assert checked_size(words[0]) == len(values)


@pytest.mark.parametrize("size", [1, 63, 64, 65, 128, 4096])
def test_zeros_cost_a_bit_each(backend, size):
    zeros = torch.zeros(size, dtype=torch.int64, device=backend.device)
    words = pack(zeros, backend)
    assert torch.equal(unpack(words, backend), zeros)
    assert len(words) <= 5 + 1.125 * size / 64


def test_cut_or_altered_words_are_refused():
    words = pack(torch.arange(1000), Backend(torch.device("cpu")))
    for damaged in (words[:-1], words[:3], words + 1, torch.cat([words[:1] * 2**40, words[1:]])):
        with pytest.raises(ValueError, match="packed counts"):
            checked_size(damaged)
