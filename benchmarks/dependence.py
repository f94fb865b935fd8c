"""`pmi` and `dependence` on vectors, against the truth and a fixed kernel. Times are CPU times."""

import csv
import itertools
from collections import defaultdict

import numpy as np

from benchmarks.associations import cpu_timed
from benchmarks.common import DATA, ROOT, print_row, read_lines, run_parts
from benchmarks.known_pmi import TASKS, latent
from phsic_torch import Gaussian, KernelPMI, dependence


def fixed(device):
    """A named kernel, which chooses nothing."""
    return KernelPMI(Gaussian(bandwidth_scale=0.75, rank=2048), device=device)


def tasks(device):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(3, 4, figsize=(8, 6), layout="constrained")
    errors = []
    print_row("5,000 pairs", "true mean", "our mean", "error", "kernel", "scaling", "rank", "s")
    for (name, task), ax in zip(TASKS.items(), axes.flat, strict=True):
        random = np.random.default_rng(0)
        seconds, model = cpu_timed(KernelPMI(device=device).fit, *task(5000, random)[:2])
        xs, ys, true = task(2000, random)
        found, facts = model.pmi(xs, ys).cpu().numpy(), model.summary()
        errors.append(np.sqrt(np.square(found - true).mean()))
        chosen = (facts[key] for key in ("kernel_x", "scaling_x", "rank"))
        print_row(name, true.mean(), found.mean(), errors[-1], *chosen, seconds)
        ends = min(true[:500].min(), 0) - 1, true[:500].max() + 1
        ax.plot(ends, ends, color="#aaaaaa", linewidth=1)
        ax.plot(true[:500], found[:500], ".", color="#2166ac", markersize=2)
        ax.set_title(f"{name}: off by {errors[-1]:.2f}", fontsize=9)
        ax.tick_params(labelsize=8)
    print_row("mean error", np.mean(errors))
    figure.supxlabel("true PMI, bits", fontsize=10)
    figure.supylabel("estimated PMI, bits", fontsize=10)
    figure.savefig(ROOT / "docs/img/pmi.png", dpi=90)


def beside_lmi(device):
    published = defaultdict(dict)
    rows = csv.reader(read_lines("tables/lmi-published.tsv.gz")[1:], delimiter="\t")
    for bits, width, related, estimator, estimate in rows:
        if int(width) <= 1000 and estimator == "LMI":
            published[float(bits), int(width), int(related)] = float(estimate)
    random, errors = np.random.default_rng(0), []
    print_row("true bits", "columns", "related", "ours", "low", "high", "LMI")
    cells = [list(published)[at] for at in random.choice(len(published), 24, replace=False)]
    for cell in [*cells, (2.0, 1000, 3), (2.0, 1000, 9)]:  # and two of the hardest
        found = dependence(*latent(*cell)(2000, random)[:2], device=device)
        errors.append([found.bits - cell[0], published[cell] - cell[0]])
        print_row(*cell, *found[:3], published[cell])
    ours, theirs = np.square(errors).mean(axis=0)
    print_row("squared errors, and their ratio", ours, theirs, theirs / ours)


def places(model, train, test):
    """Each test x's own y, among all the test ys: 1 if it comes first."""
    scores = model.fit(*train).score_matrix(*test).cpu().numpy()
    return (~(scores < scores.diagonal()[:, None])).sum(axis=1)


def views(device):
    digits, order = np.load(DATA / "tables/mfeat.npz"), np.random.default_rng(0).permutation(2000)
    print_row("Mean reciprocal rank among 300", "default", "fixed kernel")
    for names in itertools.combinations(sorted(set(digits) - {"label"}), 2):
        test, train = ([digits[name][rows] for name in names] for rows in np.split(order, [300]))
        models = KernelPMI(device=device), fixed(device)
        print_row(names, *(np.mean(1 / places(model, train, test)) for model in models))


def speed(device):
    print_row("pairs", "task", "default, s", "fixed kernel, s", "ratio")
    for count, name in itertools.product((5000, 500_000), ("gaussian 20", "twisted")):
        pairs = TASKS[name](count, np.random.default_rng(0))[:2]
        models = KernelPMI(device=device), fixed(device)
        ours, other = (cpu_timed(model.fit, *pairs)[0] for model in models)
        print_row(count, name, ours, other, ours / other)


if __name__ == "__main__":
    run_parts(tasks, beside_lmi, views, speed)
