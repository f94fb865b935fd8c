import collections
import doctest
import sys

import pytest
import torch

from phsic_streaming.counters import COUNTERS
from phsic_streaming.counters.count_min import CountMin
from phsic_streaming.counters.tomb import BASE
from phsic_streaming.keys import join, sum_by_key

CPU = torch.device("cpu")


def make(name, device="cpu", memory=2**20, seed=0):
    return COUNTERS[name](memory, seed, torch.device(device))


def batches(device="cpu", count=12):
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        xs, ys, counts = torch.randint(1, 60, (3, 400), generator=generator).to(device)
        yield sum_by_key(join(xs**3, ys**2), counts % 7 + 1)


def filled(name, device="cpu", backend=None, **options):
    counter, truth = make(name, device, **options), collections.Counter()
    if backend:
        counter.backend = backend
    for keys, counts in batches(device):
        counter.add(keys, counts)
        truth.update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
    return counter, *(torch.tensor(list(v), device=device) for v in (truth, truth.values()))


@pytest.mark.parametrize("name", COUNTERS)
class TestEveryCounter:
    def test_counts_with_room_to_spare(self, name, device):
        counter, keys, truth = filled(name, device)
        if name == "tomb":
            assert (counter.get(keys) / truth).mean().item() == pytest.approx(1, abs=0.04)
        else:
            assert torch.equal(counter.get(keys), truth)
        assert not counter.get(keys + 2**31).any()
        assert counter.nbytes <= 2**20 and 0 <= counter.load() < 0.1

    def test_takes_and_answers_nothing(self, name, device):
        counter, nothing = make(name, device), torch.zeros(0, dtype=torch.int64, device=device)
        counter.add(nothing, nothing)
        assert counter.get(nothing).tolist() == []

    def test_a_restored_counter_goes_on_alike(self, name, device):
        first, keys, _ = filled(name, device, memory=4096)
        second = make(name, device, memory=4096)
        second.restore(first.to_state())
        for batch in batches(device, 2):
            first.add(*batch)
            second.add(*batch)
        assert torch.equal(first.get(keys), second.get(keys))

    def test_one_seed_gives_the_counts_of_the_cpu(self, name, device):
        (first, keys, _), (second, _, _) = (filled(name, d, memory=4096) for d in ("cpu", device))
        assert first.get(keys).tolist() == second.get(keys.to(device)).tolist()

    def test_large_weights_never_wrap(self, name, device):
        counter, key = make(name, device), torch.tensor([5], device=device)
        counter.add(key, key * 60)
        assert counter.get(key).item() == pytest.approx(300, rel=0.7 * (name == "tomb"))
        for _ in range(3):
            counter.add(key, torch.full_like(key, 2**31))
        assert counter.get(key).item() >= 2**31 - 1
        assert counter.saturated == (name == "count-min")

    def test_the_example_in_its_docstring(self, name):
        failed, tried = doctest.testmod(sys.modules[COUNTERS[name].__module__])
        assert tried and not failed


def test_a_table_lists_its_keys_across_blocks_and_runs(backend):
    backend.block_keys = 64
    counter, keys, truth = filled("exact", backend.device, backend)
    assert len(counter.runs) > 1 and len(counter.runs[0].blocks) > 1
    listed = [torch.cat(part).tolist() for part in zip(*counter.chunks(), strict=True)]
    assert listed == [keys.sort().values.tolist(), truth[keys.argsort()].tolist()]
    assert torch.equal(counter.get(keys), truth)


def test_pruning_drops_the_lowest_counts_and_keeps_the_rest_whole(device):
    counter, keys, truth = filled("compact", device, memory=2048)
    assert counter.is_full()
    counter.prune()
    read = counter.get(keys)
    assert 1024 < counter.nbytes <= 2048
    assert torch.equal(read[read > 0], truth[read > 0])
    assert truth[read == 0].max() <= truth[read > 0].min()


def test_count_min_never_reads_low_and_beats_plain_addition():
    counter, keys, truth = filled("count-min", memory=2**14)
    indices = counter.indices(keys)
    plain = torch.zeros(len(counter.cells), dtype=torch.int64)
    plain.index_add_(0, indices.view(-1), truth.repeat(len(indices)))
    read, plain_read = counter.get(keys), plain[indices].amin(0)
    assert (truth <= read).all() and (read <= plain_read).all()
    assert (read - truth).sum() < 0.7 * (plain_read - truth).sum()


@pytest.mark.parametrize("stride", [1, 256, 2**32])
def test_rows_of_a_power_of_two_width_collide_independently(stride):
    counter = CountMin(16 * 64, 0, CPU)
    assert counter.width == 64
    indices = counter.indices(torch.arange(1500) * stride)
    collide = (indices[:, :, None] == indices[:, None, :]) & ~torch.eye(1500, dtype=torch.bool)
    for row in range(3):
        assert collide[row + 1][collide[row]].double().mean() == pytest.approx(1 / 64, rel=0.2)


@pytest.mark.parametrize("name", ["count-min", "tomb"])
def test_the_seed_changes_a_sketch(name):
    (first, keys, _), (second, _, _) = (filled(name, memory=4096, seed=seed) for seed in (0, 1))
    assert not torch.equal(first.get(keys), second.get(keys))


def morris_levels(count):
    """The exact distribution of a Morris counter's level after `count` single updates."""
    rise = BASE ** -torch.arange(40, dtype=torch.float64)
    shares = torch.eye(40, dtype=torch.float64)[0]
    for _ in range(count):
        shares = shares * (1 - rise) + (shares * rise).roll(1)
    return shares


@pytest.mark.parametrize("weights", [[2], [1] * 12, [12], [300], [100, 1, 199]])
def test_tomb_weights_are_distributed_like_single_updates(weights):
    counter, keys = make("tomb", memory=2**23), torch.arange(10_000)
    for weight in weights:
        counter.add(keys, torch.full_like(keys, weight))
    shares = torch.bincount(counter._levels(keys), minlength=40) / len(keys)
    assert (shares.cumsum(0) - morris_levels(sum(weights)).cumsum(0)).abs().max() < 0.02
    assert counter.get(keys).double().mean().item() == pytest.approx(sum(weights), rel=0.015)


def test_tomb_is_unbiased_for_huge_weights():
    counter, keys = make("tomb", memory=2**23), torch.arange(2000)
    counter.add(keys, torch.full_like(keys, 10**12))
    assert counter.get(keys).double().mean().item() == pytest.approx(1e12, rel=0.04)
