"""Time and peak memory of counting as the stream grows. Each run is a process of its own."""

import copy
import json
import sys
import time

import numpy as np

from benchmarks.common import (
    ROOT,
    SCRATCH,
    measure_command,
    print_row,
    read_lines,
    run_parts,
    timed,
)
from benchmarks.counting_speed import PHSIC, pair_file, plain_file
from phsic_torch import StreamingPMI

WORDS, LENGTH, TOPICS = 29_000, 50, 200
SIZES = (8_700_000, 27_000_000, 87_000_000, 270_000_000, 870_000_000)
RESULT = SCRATCH / "synthetic.json"


def synthetic_documents(pairs):
    """Word ids by Zipf's law. A fifth of each document follows its topic's own order of words."""
    random = np.random.default_rng(0)
    cumulative = np.cumsum(1 / (np.arange(WORDS) + 2.7))
    documents = -(-pairs // (LENGTH * (LENGTH - 1)))
    for start in range(0, documents, 5000):
        shape = min(5000, documents - start), LENGTH
        ranks = np.searchsorted(cumulative, random.random(shape) * cumulative[-1])
        shifts = random.integers(TOPICS, size=(shape[0], 1)) * (WORDS // TOPICS)
        yield from ((ranks + shifts * (random.random(shape) < 0.2)) % WORDS).tolist()


def count_synthetic(pairs, memory, device):
    start = time.perf_counter()
    model = StreamingPMI(top_k=5, memory=memory, device=device)
    model.update_documents(synthetic_documents(pairs)).lists()
    seconds = time.perf_counter() - start
    RESULT.write_text(json.dumps({"seconds": seconds} | model.health()._asdict()))


def paper_scale(device):
    print_row("budget", "pairs", "distinct", "seconds", "peak MB", "counter MB", "exact", "right")
    curves = {"256MB": [], "32MB": []}
    for memory, points in curves.items():
        for pairs in SIZES:
            call = f"count_synthetic({pairs}, {memory!r}, {device!r})"
            code = f"from benchmarks.counting_scale import count_synthetic; {call}"
            _, peak = measure_command(sys.executable, "-c", code)
            run = json.loads(RESULT.read_text())
            points.append((run["seconds"], peak))
            health = run["counter_bytes"] / 2**20, run["exact"], run["list_accuracy"]
            print_row(memory, f"{pairs:,}", f"{run['distinct_pairs']:,}", *points[-1], *health)
    plot(curves)


def plot(curves):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
    for (memory, points), marker in zip(curves.items(), "os", strict=True):
        for panel, values in zip(panels, zip(*points, strict=True), strict=True):
            panel.plot(SIZES, values, marker=marker, label=f"budget {memory}")
    for panel, label in zip(panels, ("Seconds, lists included", "Peak memory (MB)"), strict=True):
        panel.set(xscale="log", xlabel="Pairs", ylabel=label)
        panel.grid(alpha=0.3)
    panels[0].set_yscale("log")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].yaxis.set_minor_formatter("")
    panels[0].set_ylim(bottom=1)
    panels[0].legend()
    panels[1].set_ylim(0, 1.15 * panels[1].get_ylim()[1])
    figure.suptitle("StreamingPMI on a synthetic stream of 29,000 words")
    (ROOT / "docs" / "img").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "img" / "counting-scale.png", dpi=130)


def tenfold(device):
    """The command on a file, and on ten copies of it end to end."""
    print_row("input", "seconds", "peak MB", "seconds at 10x", "peak MB at 10x")
    for path, flags in (
        (plain_file("novel-verbs"), ["--documents"]),
        (plain_file("state-of-the-union"), ["--window", 5]),
        (pair_file(), ["--pairs", "--no-header"]),
    ):
        larger = path.with_stem("tenfold")
        larger.write_bytes(path.read_bytes() * 10)
        # The threshold grows with the counts, so that both runs write the same lists.
        runs = (
            measure_command(PHSIC, "pmi", file, *flags, "--min-count", least, "--device", device)
            for file, least in ((path, 6), (larger, 60))
        )
        print_row(f"{path.name} {flags[0]}", *(figure for run in runs for figure in run))
        larger.unlink()


def merging(device):
    """Two halves of the verb stream, each with its own vocabulary."""
    lines = read_lines("streams/novel-verbs.txt.gz")
    first, second = (
        StreamingPMI(tokenizer="whitespace", device=device).update_documents(half)
        for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :])
    )
    _, distinct = (model.health().distinct_pairs for model in (first, second))
    seconds, _ = timed(lambda: copy.deepcopy(first).merge(second), 3)
    print_row("distinct pairs merged in", "seconds")
    print_row(f"{distinct:,}", seconds)


def long_documents(device):
    path = plain_file("state-of-the-union")
    run = measure_command(PHSIC, "pmi", path, "--documents", "--device", device)
    print_row("input", "seconds", "peak MB")
    print_row("state-of-the-union --documents", *run)


if __name__ == "__main__":
    run_parts(paper_scale, tenfold, merging, long_documents)
