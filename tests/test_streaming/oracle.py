"""Pair counts and lists by their definitions, in plain Python."""

import collections
import math
import random
from fractions import Fraction


def pair_counts(documents, window=None, two_sided=False):
    counts = collections.Counter()
    for words in documents:
        reach = len(words) if window is None else window
        for i, x in enumerate(words):
            for y in words[i + 1 : i + 1 + reach]:
                if x is not None and y is not None:
                    counts[x, y] += 1
                    if two_sided or window is None:
                        counts[y, x] += 1
    return counts


def marginals(counts):
    left, right = collections.Counter(), collections.Counter()
    for (x, y), count in counts.items():
        left[x] += count
        right[y] += count
    return left, right


def pmi_table(counts):
    (left, right), n = marginals(counts), counts.total()
    return {(x, y): math.log2(Fraction(n * c, left[x] * right[y])) for (x, y), c in counts.items()}


def true_lists(counts, k, min_count):
    """For each x, its best (score, y), best first."""
    rows = collections.defaultdict(list)
    for (x, y), score in pmi_table(counts).items():
        if counts[x, y] >= min_count:
            rows[x].append((score, y))
    return {x: sorted(row, key=lambda item: -item[0])[:k] for x, row in rows.items()}


def accuracy(rows, counts, k, min_count):
    truth, scores = true_lists(counts, k, min_count), pmi_table(counts)
    right = sum(
        counts[x, y] >= min_count and scores[x, y] >= truth[x][-1][0] - 1e-9 for x, y, *_ in rows
    )
    return right / max(len(rows), sum(map(len, truth.values())))


def zipf_documents(count, length=20, words=300, seed=0):
    draw = random.Random(seed)
    names, weights = [f"w{rank}" for rank in range(words)], [1 / (r + 3) for r in range(words)]
    return [draw.choices(names, weights, k=draw.randint(0, length)) for _ in range(count)]
