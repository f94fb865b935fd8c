"""Time and peak memory of `phsic fit` against the number of rows in its file."""

import sys

import numpy as np

from benchmarks.common import ROOT, SCRATCH, measure_command, print_row, read_lines, run_parts

SIZES = (30_000, 100_000, 300_000)


def fit_command(*arguments, device):
    output = ["-o", SCRATCH / "scale.phsic", "--device", device]
    return measure_command(sys.executable, "-m", "phsic_torch", "fit", *arguments, *output)


def growth(device):
    lines = read_lines("dialogue/selfdialogue.train300k.tsv.gz")
    text, vectors = SCRATCH / "scale.tsv", [SCRATCH / f"scale-{side}.npy" for side in "xy"]
    runs = {
        "text, hashed, PHSIC": [text, "--encoder", "hashed", "--measure", "phsic"],
        "text, hashed, KernelPMI": [text, "--encoder", "hashed"],
        "300-d .npy, Gaussian, KernelPMI": [*vectors, "--kernel", "gaussian"],
    }
    results = {name: [] for name in runs}
    print_row("fit", "rows", "seconds", "peak MB")
    for size in SIZES:
        text.write_text("\n".join(lines[:size]) + "\n", encoding="utf-8")
        for seed, path in enumerate(vectors):
            np.save(path, np.random.default_rng(seed).standard_normal((size, 300), np.float32))
        for name, arguments in runs.items():
            results[name].append(fit_command(*arguments, device=device))
            print_row(name, size, *results[name][-1])
    for path in (text, *vectors):
        path.unlink()
    draw(results)


def draw(results):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for column, (axes, label) in enumerate(zip(panels, ("seconds", "peak MB"), strict=True)):
        for name, measured in results.items():
            axes.plot(
                [size / 1000 for size in SIZES], [m[column] for m in measured], "o-", label=name
            )
        axes.set(
            xlabel="thousands of pairs", ylabel=label, xlim=0, ylim=(0, axes.get_ylim()[1] * 1.1)
        )
    panels[0].legend(frameon=False)
    figure.savefig(ROOT / "docs" / "img" / "scoring-scale.png", dpi=110)


if __name__ == "__main__":
    run_parts(growth)
