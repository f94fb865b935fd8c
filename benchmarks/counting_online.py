"""A stream that never stops: lists between updates, and a topic that arrives slowly."""

import time
import warnings

import numpy as np

from benchmarks.common import print_row, run_parts, timed
from phsic_torch import StreamingPMI

WORDS = 50_000


def time_rounds(name, model, two_sided):
    """Each round counts a document of three words, one of them new, and reads one word's list."""
    draw = np.random.default_rng(0)

    def update(documents):
        return model.update_documents(documents, 1, two_sided=two_sided)

    update((WORDS * draw.random((5500, 1000)) ** 2).astype(int))
    distinct = model.health().distinct_pairs
    # The ledger's lists are tensors: making Python rows of them would flatter the ratio.
    everything, _ = timed(lambda: update([[0, 1]]).ledger.lists(), 3)
    times = []
    for number, word in enumerate(draw.integers(WORDS, size=10_000).tolist()):
        start = time.perf_counter()
        update([[WORDS + number, word, 7]]).top(word)
        times.append(time.perf_counter() - start)
    spans = everything, np.mean(times[:1000]), np.mean(times[-1000:])
    print_row(name, distinct, *(1000 * span for span in spans), everything / np.mean(times))


def rounds(device):
    print_row("count", "distinct", "all lists, ms", "first 1,000, ms", "last 1,000, ms", "ratio")
    time_rounds("ordered", StreamingPMI(device=device), False)
    time_rounds("two-sided", StreamingPMI(device=device), True)
    time_rounds("full, 4MB", StreamingPMI(memory="4MB", device=device), False)


def slow_topic(device):
    """2,000 pairs of new words come 12 times, 2 million one-off pairs apart, into a full 2MB."""
    topic = 10**7 + np.arange(4000).reshape(2, -1)
    print_row("words of the one-offs", "old pairs' share", "topic listed", "old kept", "reliable")
    for words in (20_000, 1_000_000):
        draw = np.random.default_rng(0)
        model = StreamingPMI(memory="2MB", device=device)
        old = np.divmod(draw.choice(3000**2, 1_180_000, replace=False), 3000)
        share = model.update(*old, draw.integers(6, 12, len(old[0]))).health().load
        for _ in range(12):
            model.update(*topic).update(*draw.integers(3000, 3000 + words, (2, 2_000_000)))
        listed = np.mean([[row.y for row in model.top(x)] == [y] for x, y in topic.T])
        kept = np.mean([model.count(x, y) >= 6 for x, y in np.transpose(old)[:1000]])
        print_row(words, share, listed, kept, model.health().reliable)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the lists are unreliable")
    run_parts(rounds, slow_topic)
