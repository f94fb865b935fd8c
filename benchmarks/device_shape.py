"""The tensor operations and the waits of the path that a GPU takes, counted on any device."""

from functools import partial

import torch

from benchmarks import scoring_shape
from benchmarks.common import DATA, print_row, run_parts, timed
from benchmarks.operations import counted
from phsic_streaming.backends import gpu_path
from phsic_torch import StreamingPMI

WORDS = 50_000


def random_pairs(size, device):
    """Two columns of ids, whose frequencies fall as those of words do."""
    draws = torch.rand(2, size, generator=torch.Generator().manual_seed(0))
    return (WORDS**draws).long().to(device)


def novel_lists(device):
    model = StreamingPMI(top_k=5, memory="32MB", tokenizer="whitespace", device=device)
    return model.update_files(DATA / "streams/novel-verbs.txt.gz").lists()


def pair_lists(xs, ys):
    return StreamingPMI(top_k=5, device=xs.device).update(xs, ys).lists()


def counting_row(label, work):
    """The lists must be those of the device's usual path."""
    found = []
    with gpu_path():
        operations, waits = counted(lambda: found.extend(work()))
    assert found and found == list(work()), f"the lists of {label} depend on the path"
    print_row(label, operations, waits)


def operations_and_waits(device):
    print_row("work", "operations", "waits")
    counting_row("novel-verbs, whole documents, with lists", partial(novel_lists, device))
    pairs = random_pairs(10_000_000, device)
    counting_row("10 million pairs of ids, with lists", partial(pair_lists, *pairs))
    for row in scoring_shape.rows(device):
        print_row(*row)


def beside_unique(device):
    if torch.device(device).type != "cuda":
        print("100 million pairs of ids beside torch.unique: not measured, as it needs CUDA")
        return
    xs, ys = random_pairs(100_000_000, device)
    keys = xs << 32 | ys
    bound, _ = timed(partial(torch.unique, keys, return_counts=True), 3)
    seconds, _ = timed(partial(pair_lists, xs, ys), 3)
    print(f"100 million pairs of ids, with lists: {seconds:.3f} s")
    print(f"one torch.unique: {bound:.3f} s, so {seconds / bound:.1f} times as long")


if __name__ == "__main__":
    run_parts(operations_and_waits, beside_unique)
