"""The operations and waits that each further batch of vectors costs, on the path of a GPU.

A CPU takes the batch sizes of a GPU with 16 GB. The vectors are on the device already.
"""

import functools

import torch

from benchmarks.operations import counted
from phsic_kernels.devices import as_on_a_gpu
from phsic_torch import PHSIC, KernelPMI, Linear

WIDTH = 384


def further_batch(work, xs, ys, size):
    """What two batches of `size` rows cost beyond what one does, once nothing is left to set up."""
    work(xs[:2], ys[:2])
    one, two = (counted(functools.partial(work, xs[:n], ys[:n])) for n in (size, 2 * size))
    return two[0] - one[0], two[1] - one[1]


def rows(device):
    generator = torch.Generator(device).manual_seed(0)

    def vectors(count):
        return torch.randn(2, count, WIDTH, generator=generator, device=device)

    models = {"linear PHSIC": PHSIC(Linear(), device=device), "KernelPMI": KernelPMI(device=device)}
    for name, model in models.items():
        with as_on_a_gpu():
            size = model.fit(*vectors(2500)).fitted().form.space.batch_rows()
            xs, ys = vectors(2 * size)
            # The pass that `fit` makes, without the solve, whose cost depends on the values.
            fit = further_batch(
                lambda x, y, m=model: m.empty_copy().partial_fit(x, y), xs, ys, size
            )
            score = further_batch(model.score, xs, ys, size)
        yield f"Fitting {name}: each further batch of {size:,} vectors", *fit
        yield f"Scoring by {name}: each further batch of {size:,} vectors", *score
