"""Cleaning parallel corpora, and the cut that the filter picks."""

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
)
from phsic_torch import HashedNgrams, KernelPMI, SentenceEncoder, filter_pairs
from phsic_torch.filter import translation_kernel

LANGUAGES = ("de", "el", "fi", "et", "pl", "ro")
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TOWNS = ("Rome", "Paris", "Oslo", "Lima", "Kyoto", "Bern", "Riga", "Porto", "Graz", "Turin")
TEMPLATES = [
    ("Page {a} of {b}", "Seite {a} von {b}"),
    ("Book cheap hotels in {town} from {a} EUR", "Günstige Hotels in {town} ab {a} EUR buchen"),
    ("Copyright {a} {town} Ltd. All rights reserved.", "Hier klicken für {b} Angebote"),
    ("Weather in {town} on day {a}", "Wetter in {town} am Tag {a}"),
]


def clean(xs, ys, device, **options):
    return filter_pairs(xs, ys, translations=True, model=translation_kernel(device), **options)


def paracrawl(device, languages=LANGUAGES, **options):
    """People's labels only judge: valid and free translations against misaligned or foreign."""
    print_row(
        "language",
        "ROC-AUC",
        "Bicleaner",
        "bad by label",
        "cut",
        "boilerplate",
        "good kept",
        "bad kept",
    )
    for language in languages:
        rows = (line.split("\t") for line in read_lines(f"parallel/paracrawl.en-{language}.tsv.gz"))
        xs, ys, labels, theirs = (list(column[1:]) for column in zip(*rows, strict=True))
        good, bad = np.isin(labels, ["V", "F"]), np.isin(labels, ["A", "L"])
        result = clean(xs, ys, device, **options)
        scores = result.scores.nan_to_num().numpy(), np.array(theirs, float)
        areas = (roc_auc_score(good[good | bad], each[good | bad]) for each in scores)
        kept, boilerplate = result.kept.numpy(), result.counts.get("boilerplate", 0) / len(xs)
        shares = bad.mean(), result.bad_share, boilerplate, kept[good].mean(), kept[bad].mean()
        print_row(language, *areas, *shares)


def multilingual(device):
    paracrawl(device, ("de", "ro"), encoder=SentenceEncoder(MULTILINGUAL, cache=SCRATCH / "cache"))


def swapped(ys, share):
    order = np.arange(len(ys))
    rows = np.random.default_rng(0).choice(len(ys), int(share * len(ys)), replace=False)
    order[rows] = np.roll(rows, 1)
    return [ys[row] for row in order], order == np.arange(len(ys))


def print_swaps(name, xs, ys, work):
    noisy, is_true = swapped(ys, 0.3)
    whole, result = work(xs, ys), work(xs, noisy)
    area = roc_auc_score(is_true, result.scores.nan_to_num(-1e9))
    print_row(
        name, 1 - whole.bad_share, area, result.bad_share, result.kept.numpy()[is_true].mean()
    )


SWAP_COLUMNS = "corpus", "clean: kept", "30% swapped: ROC-AUC", "estimated share", "good kept"


def swaps(device):
    print_row(*SWAP_COLUMNS)
    for language in ("de", "zh"):
        pairs = read_columns(f"parallel/ntrex.en-{language}.tsv.gz")
        print_swaps(f"ntrex en-{language}", *pairs, lambda xs, ys: clean(xs, ys, device))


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


def mixed_noise(device):
    """4% of each of five kinds. The other language is the right translation into Chinese."""
    xs, true_ys = read_columns("parallel/ntrex.en-de.tsv.gz")
    ys, chinese = list(true_ys), read_columns("parallel/ntrex.en-zh.tsv.gz")[1]
    random, kinds = np.random.default_rng(0), np.full(len(xs), "clean", object)
    names = "copy", "swap", "halved", "other language", "boilerplate"
    for kind, rows in zip(names, random.permutation(len(xs))[:400].reshape(5, -1), strict=True):
        kinds[rows] = kind
        for row, other in zip(rows, np.roll(rows, 1), strict=True):
            a, b = random.integers(1, 999, 2)
            town, template = random.choice(TOWNS), TEMPLATES[row % len(TEMPLATES)]
            xs[row], ys[row] = {
                "copy": (xs[row], xs[row]),
                "swap": (xs[row], true_ys[other]),
                "halved": (xs[row], ys[row][: len(ys[row]) // 2]),
                "other language": (xs[row], chinese[row]),
                "boilerplate": [side.format(a=a, b=b, town=town) for side in template],
            }[kind]
    result = clean(xs, ys, device)
    print_row("kind", "kept", "reasons")
    for kind in ("clean", *names):
        reasons = Counter(filter(None, np.array(result.reasons)[kinds == kind]))
        print_row(kind, result.kept.numpy()[kinds == kind].mean(), dict(reasons.most_common()))


def speed(device):
    """No parallel corpus at hand is this large, so dialogue stands in for one."""
    name = "dialogue/selfdialogue.train300k.tsv.gz"
    options = ["--translations", "--device", device, "-o", SCRATCH / "kept.tsv"]
    seconds, peak = measure_command(
        sys.executable, "-m", "phsic_torch", "filter", DATA / name, *options
    )
    rows = len(read_lines(name))
    print_row("rows", "seconds", "peak MB", "rows a second")
    print_row(rows, seconds, peak, rows / seconds)


if __name__ == "__main__":
    run_parts(paracrawl, multilingual, swaps, mixed_noise, dialogue, speed)
