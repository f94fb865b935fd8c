"""A small model of each kind, and ways to alter one under a right checksum."""

import torch

from phsic_torch import PHSIC, Cosine, Gaussian, HashedNgrams, KernelPMI, StreamingPMI, saving
from tests.test_torch.files.samples import PAIRS

ODD_VALUES = [None, True, -1, 0, 1, 10**12, 0.5, float("nan"), "", "odd", [], {}]


def counts(**options):
    model = StreamingPMI(min_count=1, **options)
    model.update_documents([x.split() + y.split() for x, y in PAIRS])
    return model


def scorer(measure, kernel):
    return measure(kernel(HashedNgrams(32))).fit(*map(list, zip(*PAIRS * 2, strict=True)))


MODELS = {
    "phsic": lambda: scorer(PHSIC, Gaussian),
    "kernel-pmi": lambda: scorer(KernelPMI, Cosine),
    "index": lambda: scorer(PHSIC, Cosine).index([y for _, y in PAIRS]),
    "exact counts": lambda: counts(counter="exact"),
    "sketch": lambda: counts(memory="64KB"),
}


def resealed(kind, state):
    data = saving._serialised(kind, state)
    start, end = saving._START, saving._END
    return data[:start] + saving._checksum(data) + data[end:]


def mutated(state, random):
    """The state with one value, at any depth, removed or replaced."""
    holder, key = random.choice(list(_places(state)))
    value = holder[key]
    if random.random() < 0.1:
        del holder[key]
    elif isinstance(value, torch.Tensor) and random.random() < 0.9:
        holder[key] = random.choice(_odd_tensors(value))
    else:
        holder[key] = random.choice(ODD_VALUES)
    return state


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def _odd_tensors(tensor):
    rows = torch.atleast_1d(tensor)
    large = torch.full_like(tensor, 1e30 if tensor.is_floating_point() else 127)
    other_types = [tensor.to(dtype) for dtype in (torch.bool, torch.int64, torch.float16)]
    shapes = [rows[:0], rows[1:], rows[..., 1:], rows[None], rows.new_empty(10**12, 0)]
    return [*shapes, *other_types, large, large * large, large * -1, rows.flip(0)]
