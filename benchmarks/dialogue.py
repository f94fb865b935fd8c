"""The dialogue sets, as the scoring benchmarks share them."""

import functools

import numpy as np

from benchmarks.common import SCRATCH, read_columns
from phsic_torch import SentenceEncoder, evaluate

TRAINING_FILES = {"selfdialogue": "train40k", "sgd": "train20k"}
BLOCK = 50  # the files are runs of 50 adjacent turns, which a split must not cut
DRAWS = 5


@functools.cache
def cached_encoder():
    return SentenceEncoder(cache=SCRATCH / "cache")


def training_pairs(name, count=None):
    """The whole training file, or `count` pairs in blocks drawn at random."""
    xs, ys = read_columns(f"dialogue/{name}.{TRAINING_FILES[name]}.tsv.gz")
    if count is None or count >= len(xs):
        return xs, ys
    blocks = np.random.default_rng(0).permutation(len(xs) // BLOCK)
    rows = (blocks[:, None] * BLOCK + np.arange(BLOCK)).flatten()[:count]
    return [xs[row] for row in rows], [ys[row] for row in rows]


def held_out_pairs(name):
    return read_columns(f"dialogue/{name}.test2k.tsv.gz")


def recalls(name, fitted, device, encoder=None, draws=DRAWS):
    """Recall@1 of 10 for cosine and the fitted models: the mean over draws of the negatives."""
    options = {"encoder": encoder or cached_encoder(), "models": fitted, "device": device}
    tables = [evaluate(None, held_out_pairs(name), seed=seed, **options) for seed in range(draws)]
    return {
        rows[0]["scorer"]: float(np.mean([row["recall_at_1"] for row in rows]))
        for rows in zip(*tables, strict=True)
    }
