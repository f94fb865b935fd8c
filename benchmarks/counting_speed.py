"""Counting and listing, from a file to its rows, beside other tools."""

import gc
import importlib.util
import itertools
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import SCRATCH, measure_command, print_row, read_lines, run_parts, timed
from benchmarks.counting_support import peers
from phsic_torch import StreamingPMI

PHSIC = Path(sys.executable).with_name("phsic")
REPEATS = 3


def plain_file(name):
    path = SCRATCH / f"{name}.txt"
    path.write_text("\n".join(read_lines(f"streams/{name}.txt.gz")) + "\n", encoding="utf-8")
    return path


def our_lists(path, device, tokenizer="whitespace", **pairing):
    model = StreamingPMI(top_k=5, memory="32MB", tokenizer=tokenizer, device=device)
    return model.update_files(path, **pairing).lists()


def best_time(work, repeats=REPEATS):
    gc.collect()
    return timed(work, repeats)


def our_time(work):
    work()  # starts numba, which `whole_commands` times as part of the command
    return best_time(work)


def check_agreement(rows, other):
    """Tools break ties differently, so compare each word's scores."""
    (xs, scores), (other_xs, other_scores) = (
        zip(*sorted((row[0], row[2]) for row in table), strict=True) for table in (rows, other)
    )
    assert xs == other_xs, "the lists are of different words"
    np.testing.assert_allclose(scores, other_scores, atol=1e-9)


def whole_documents(device):
    path = plain_file("novel-verbs")
    seconds, rows = our_time(partial(our_lists, path, device))
    duck_seconds, duck_rows = best_time(partial(peers.duckdb_lists, path))
    check_agreement(rows, duck_rows)

    documents = list(peers.token_lists(path, "whitespace"))
    part = documents[:1000]
    pairs = itertools.chain.from_iterable(itertools.permutations(tokens, 2) for tokens in part)
    part_seconds, counts = best_time(lambda: Counter(pairs), 1)
    small = StreamingPMI(top_k=5, device=device).update_documents(part)
    check_agreement(small.lists(), peers.lists_from(counts.items()))
    counter_seconds = part_seconds * sum(len(d) * (len(d) - 1) for d in documents) / counts.total()

    print_row("novel-verbs", "seconds", "times ours")
    print_row("StreamingPMI in 32MB", seconds, 1.0)
    print_row("DuckDB", duck_seconds, duck_seconds / seconds)
    print_row("Counter, from a slice", counter_seconds, counter_seconds / seconds)


def whole_commands(device):
    """Five runs of each in turn, after one that fills numba's cache."""
    path = plain_file("novel-verbs")
    options = "--top-k", 5, "--memory", "32MB", "--tokenizer", "whitespace", "--device", device
    commands = {
        "phsic pmi": (PHSIC, "pmi", path, "--documents", *options),
        "DuckDB": (sys.executable, "-m", "benchmarks.counting_support.peers", path),
    }
    measure_command(*commands["phsic pmi"])
    runs = np.array(
        [[measure_command(*command) for command in commands.values()] for _ in range(5)]
    )
    print_row("novel-verbs", "median seconds", "least", "most", "peak MB")
    for name, (seconds, peaks) in zip(commands, runs.transpose(1, 2, 0), strict=True):
        print_row(name, np.median(seconds), seconds.min(), seconds.max(), peaks.max())


def compare(label, ours, kind, *arguments):
    seconds, rows = our_time(ours)
    times = {}
    for name in ("counter", "bounter", "phrases", "nltk"):
        if name != "bounter" or importlib.util.find_spec(name):  # it needs a C compiler to install
            work = partial(getattr(peers, f"{name}_{kind}"), *arguments)
            times[name], peer_rows = best_time(work, 2 if name in ("counter", "bounter") else 1)
            check_agreement(rows, peer_rows)
    cells = (f"{name} {time:.2f} s" for name, time in times.items())
    print_row(label, f"ours {seconds:.3f} s", *cells, f"{min(times.values()) / seconds:.1f}x")


def windows(name, tokenizer, device):
    path = plain_file(name)
    for window in (1, 5):
        ours = partial(our_lists, path, device, tokenizer, window=window)
        compare(f"{name}, window {window}", ours, "windows", path, tokenizer, window)


def tokenised_text(device):
    windows("movie-reviews", "whitespace", device)


def raw_text(device):
    windows("state-of-the-union", "words", device)


def pair_file():
    documents = peers.token_lists(plain_file("movie-reviews"), "whitespace")
    # A quotation mark would make a table's reader and a bare split disagree.
    pairs = peers.window_pairs(([w for w in d if '"' not in w] for d in documents), 5)
    with (SCRATCH / "pairs.tsv").open("w", encoding="utf-8") as file:
        file.writelines(f"{x}\t{y}\n" for x, y in pairs)
    return SCRATCH / "pairs.tsv"


def string_pairs(device):
    path = pair_file()
    ours = partial(our_lists, path, device, pairs=True, header=False)
    compare("string pairs", ours, "pairs", path)


if __name__ == "__main__":
    run_parts(whole_commands, whole_documents, tokenised_text, raw_text, string_pairs)
