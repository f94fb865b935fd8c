"""Cleaning parallel corpora, and the cut that the filter picks."""

import re
import sys
from collections import Counter

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.common import (
    DATA,
    SCRATCH,
    measure_command,
    print_row,
    read_columns,
    read_lines,
    run_parts,
    timed,
)
from phsic_torch import HashedNgrams, KernelPMI, SentenceEncoder, filter_pairs, read_pairs
from phsic_torch.filter import translation_kernel

CRAWLS = {
    "paracrawl": ("en-de", "en-el", "en-fi", "en-et", "en-pl", "en-ro"),
    "paracrawl7": ("en-cs", "en-et", "en-hu", "en-mt", "en-pt", "es-ca"),
}
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TOWNS = ("Rome", "Paris", "Oslo", "Lima", "Kyoto", "Bern", "Riga", "Porto", "Graz", "Turin")
TEMPLATES = [
    ("Page {a} of {b}", "Seite {a} von {b}"),
    ("Book cheap hotels in {town} from {a} EUR", "Günstige Hotels in {town} ab {a} EUR buchen"),
    ("Weather in {town} on day {a}", "Wetter in {town} am Tag {a}"),
    ("Copyright {a} {town} Ltd. All rights reserved.", "Hier klicken für {b} Angebote"),
]
REFUSALS = (
    "I'm sorry, but I can't assist with that request.",
    "As an AI language model, I am unable to write that code.",
    "I apologize, but I cannot provide an answer to this.",
)
PLACEHOLDERS = ("N/A", "TODO", "[Insert answer here]", "Lorem ipsum dolor sit amet.")


def clean(xs, ys, device, **options):
    return filter_pairs(xs, ys, translations=True, model=translation_kernel(device), **options)


def print_crawls(device, crawl, pairs, **options):
    """People's labels only judge: valid and free translations against misaligned or foreign."""
    print_row(crawl, "ROC-AUC", "Bicleaner", "mistakes", "good kept", "bad kept")
    figures = []
    for pair in pairs:
        rows = (line.split("\t") for line in read_lines(f"parallel/{crawl}.{pair}.tsv.gz"))
        xs, ys, labels, theirs = (list(column[1:]) for column in zip(*rows, strict=True))
        good, bad = np.isin(labels, ["V", "F"]), np.isin(labels, ["A", "L"])
        result = clean(xs, ys, device, **options)
        scores, kept = (result.scores.nan_to_num(), np.array(theirs, float)), result.kept.numpy()
        areas = (roc_auc_score(good[good | bad], each[good | bad]) for each in scores)
        mistakes = (good & ~kept).sum() + (bad & kept).sum()
        figures.append([*areas, mistakes, kept[good].mean(), kept[bad].mean()])
        print_row(pair, *figures[-1])
    print_row("mean", *np.mean(figures, axis=0))


def paracrawl(device):
    for crawl, pairs in CRAWLS.items():
        print_crawls(device, crawl, pairs)


def multilingual(device):
    encoder = SentenceEncoder(MULTILINGUAL, cache=SCRATCH / "cache")
    print_crawls(device, "paracrawl", ["en-de"], encoder=encoder)


def spoilt(xs, ys, faults, share):
    """The two sides and each row's kind, where each of `faults` has `share` of the rows.

    A fault takes a row and another of its kind, and gives a pair. A row may stay as it was.
    """
    pairs, kinds = list(zip(xs, ys, strict=True)), np.full(len(xs), "clean", object)
    chosen = np.random.default_rng(0).permutation(len(xs))[: int(share * len(xs)) * len(faults)]
    for (kind, fault), rows in zip(faults.items(), np.split(chosen, len(faults)), strict=True):
        for row, other in zip(rows, np.roll(rows, 1), strict=True):
            if (pair := tuple(fault(row, other))) != pairs[row]:
                pairs[row], kinds[row] = pair, kind
    return *map(list, zip(*pairs, strict=True)), kinds


def print_kinds(title, result, kinds):
    for kind in sorted(set(kinds)):
        reasons = Counter(filter(None, np.array(result.reasons)[kinds == kind]))
        print_row(title, kind, result.kept.numpy()[kinds == kind].mean(), dict(reasons))


def news():
    """English and German, and faults for them. The other language is a translation into Chinese."""
    xs, ys = read_columns("parallel/ntrex.en-de.tsv.gz")
    chinese = read_columns("parallel/ntrex.en-zh.tsv.gz")[1]

    def filled(template, a, b):
        return (side.format(a=a % 999, b=b % 999, town=TOWNS[b % 10]) for side in template)

    faults = {
        "copy": lambda a, b: (xs[a], xs[a]),
        "swap": lambda a, b: (xs[a], ys[b]),
        "halved": lambda a, b: (xs[a], ys[a][: len(ys[a]) // 2]),
        "other language": lambda a, b: (xs[a], chinese[a]),
        "mismatched template": lambda a, b: filled(TEMPLATES[-1], a, b),
        "right template": lambda a, b: filled(TEMPLATES[a % 3], a, b),
        "swapped columns": lambda a, b: (ys[a], xs[a]),
        "changed number": lambda a, b: (
            xs[a],
            re.sub(r"\d+", lambda n: str(int(n[0]) + 27), ys[a], count=1),
        ),
        "garbled": lambda a, b: (xs[a], ys[a].encode().decode("cp1252", "ignore")),
    }
    return xs, ys, faults


def mixed_noise(device):
    """4% of each of six kinds."""
    xs, ys, faults = news()
    *sides, kinds = spoilt(xs, ys, dict(list(faults.items())[:6]), 0.04)
    print_row("noise", "kind", "kept", "reasons")
    print_kinds("4% each", clean(*sides, device), kinds)


def heavy_noise(device):
    """One kind at a time."""
    xs, ys, faults = news()
    print_row("noise", "kind", "kept", "reasons")
    for name in ("other language", "swapped columns", "copy", "changed number", "garbled"):
        for share in (0.1, 0.35):
            *sides, kinds = spoilt(xs, ys, {name: faults[name]}, share)
            print_kinds(f"{share:.0%} {name}", clean(*sides, device), kinds)


def print_swaps(name, xs, ys, work, shares=(0, 0.3)):
    for share in shares:
        *sides, kinds = spoilt(xs, ys, {"swap": lambda a, b: (xs[a], ys[b])}, share)
        result, good = work(*sides), kinds == "clean"
        area = roc_auc_score(good, result.scores.nan_to_num(-1e9)) if share else ""
        kept = result.kept.numpy()
        print_row(name, share, area, kept[good].mean(), kept[~good].mean() if share else "")


SWAP_COLUMNS = "corpus", "swapped", "ROC-AUC", "good kept", "bad kept"


def swaps(device):
    print_row(*SWAP_COLUMNS)
    for language, shares in ("de", (0, 0.1, 0.35, 0.6)), ("zh", (0, 0.3)):
        pairs = read_columns(f"parallel/ntrex.en-{language}.tsv.gz")
        print_swaps(f"ntrex en-{language}", *pairs, lambda xs, ys: clean(xs, ys, device), shares)


def dialogue(device):
    """The cut without `translations`."""
    print_row(*SWAP_COLUMNS)
    sentence_model = SentenceEncoder(cache=SCRATCH / "cache")
    for name, count, encoder in [
        ("selfdialogue.train40k", 3000, sentence_model),
        ("selfdialogue.train40k", 10_000, HashedNgrams(1024)),
        ("sgd.train20k", 5000, HashedNgrams(1024)),
    ]:
        xs, ys = (column[:count] for column in read_columns(f"dialogue/{name}.tsv.gz"))
        model = KernelPMI(encoder, device=device)
        title = f"{name}, {count}, {type(encoder).__name__}"
        print_swaps(title, xs, ys, lambda xs, ys, model=model: filter_pairs(xs, ys, model=model))


def instructions(device):
    """Clean, then with 4% of each of four kinds, then of two more."""
    xs, ys = map(list, zip(*read_pairs(DATA / "instructions/code-alpaca.jsonl.gz"), strict=True))
    faults = {
        "swap": lambda a, b: (xs[a], ys[b]),
        "echo": lambda a, b: (xs[a], xs[a]),
        "loop": lambda a, b: (xs[a], ys[a] + f" {' '.join(ys[a].split()[-4:])}" * 8),
        "refusal": lambda a, b: (xs[a], REFUSALS[a % len(REFUSALS)]),
        "cut off": lambda a, b: (xs[a], ys[a][: len(ys[a]) // 2]),
        "placeholder": lambda a, b: (xs[a], PLACEHOLDERS[a % len(PLACEHOLDERS)]),
    }
    model = KernelPMI(device=device)
    print_row("noise", "kind", "kept", "reasons")
    for count, share in (1, 0), (4, 0.04), (6, 0.04):
        *sides, kinds = spoilt(xs, ys, dict(list(faults.items())[:count]), share)
        print_kinds(f"{count * share:.0%}", filter_pairs(*sides, model=model), kinds)


def speed(device):
    """No parallel corpus at hand is this large, so each pair joins two short crawled ones."""
    rows = [line.split("\t") for line in read_lines("parallel/paracrawl.en-de.tsv.gz")[1:]]
    rows = sorted(rows, key=lambda row: len(row[0]))[:1400]
    with (SCRATCH / "pairs.tsv").open("w", encoding="utf-8") as file:
        for a, b in np.random.default_rng(0).integers(len(rows), size=(300_000, 2)):
            file.write(f"{rows[a][0]} {rows[b][0]}\t{rows[a][1]} {rows[b][1]}\n")
    options = ["--translations", "--device", device, "-o", SCRATCH / "kept.tsv"]
    seconds, peak = measure_command(
        sys.executable, "-m", "phsic_torch", "filter", SCRATCH / "pairs.tsv", *options
    )
    xs, ys = (column[:60] for column in read_columns("parallel/ntrex.en-de.tsv.gz"))
    print_row("seconds", "peak MB", "pairs a second", "seconds for 60 pairs")
    print_row(seconds, peak, 300_000 / seconds, timed(lambda: clean(xs, ys, device))[0])


if __name__ == "__main__":
    run_parts(
        paracrawl, multilingual, swaps, mixed_noise, heavy_noise, dialogue, instructions, speed
    )
