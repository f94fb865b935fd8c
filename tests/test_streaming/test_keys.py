import collections

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phsic_streaming.keys import sum_by_key

IDS = st.sampled_from([0, 1, 2, 2**15, 2**30 - 1])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(IDS, IDS, st.sampled_from([1, 7, 2**31, 2**55])), max_size=20))
def test_sums_by_key_whether_or_not_counts_fit_beside_the_keys(items):
    truth = collections.Counter()
    for x, y, count in items:
        truth[x << 32 | y] += count
    xs, ys, counts = torch.tensor(items, dtype=torch.int64).view(-1, 3).T
    keys, sums = sum_by_key(xs << 32 | ys, counts)
    assert list(zip(keys.tolist(), sums.tolist(), strict=True)) == sorted(truth.items())
