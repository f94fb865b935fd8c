import numpy as np
import pytest
import torch

from benchmarks.operations import counted

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda t: (t + 1).cumsum(0)[1:].to(CPU), 0),
        (lambda t: (int(t[0]), bool(t[1]), t.tolist(), t.numpy(), t.numpy()), 5),
        (lambda t: t.cpu().numpy(), 1),
        (lambda t: (t[t > 1], t.nonzero(), t.unique(), t.unique_consecutive(), t.bincount()), 5),
        (lambda t: (t.repeat_interleave(t), t.repeat_interleave(t, output_size=6)), 1),
        (lambda t: (t.new_tensor([1]), torch.from_numpy(np.ones(2)).to(CPU).tolist()), 3),
        (lambda t: torch.from_numpy(np.ones(2)).to(CPU, non_blocking=True), 0),
        (lambda t: torch.from_numpy(np.ones(2)).to(CPU, non_blocking=True)[1:].tolist(), 1),
    ],
)
def test_the_benchmark_sees_each_kind_of_wait(work, waits):
    values = torch.arange(4)
    assert counted(lambda: work(values))[1] == waits


def test_views_are_no_operations():
    values = torch.arange(4)
    assert counted(lambda: (values[1:] + 1).view(3, 1).sum()) == (2, 0)
