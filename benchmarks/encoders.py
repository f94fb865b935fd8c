"""What each encoder costs a Reranker and gives it, and what a compact file keeps of the texts.

python -m benchmarks.encoders [choice] [speed] [compact]

Times are of the CPU, so run it with OMP_NUM_THREADS=1 and TOKENIZERS_PARALLELISM=false.

PHSIC_ENCODERS  the encoders of `choice` and `compact`, with commas between (static,hashed,default)
PHSIC_BASELINE  another checkout, whose default Reranker `speed` also times
"""

import functools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT, SCRATCH, inside, print_row, run_parts
from benchmarks.dialogue import cached_encoder
from benchmarks.reranking import DRAWS, first, last, turns_of
from phsic_kernels.kernels.base import as_encoder
from phsic_torch import KernelPMI, Reranker, evaluate, load, save
from tests.oracles import nearest_row

NAMES = os.environ.get("PHSIC_ENCODERS", "static,hashed,default").split(",")
SAMPLE, CALLS = 2000, 10  # the replies that a transformer is timed on; the calls of `rank`

# It reads a fit's pairs and the calls, and prints the median seconds of a call.
RANKING = """
import json, statistics, sys, time
from phsic_torch import Reranker
pairs, calls = json.load(sys.stdin)
model, times = Reranker().fit(*pairs), []
for call in calls:
    start = time.process_time()
    model.rank(*call)
    times.append(time.process_time() - start)
print(statistics.median(times))
"""


def cpu_seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def encoder_of(name):
    return cached_encoder() if name == "default" else as_encoder(name)


def recall(model, name):
    """Recall@1 of 10 on the test conversations: the mean over draws of the wrong replies."""
    test, options = turns_of(f"{name}.test"), {"encoder": "hashed", "models": {"ours": model}}
    tables = (evaluate(None, test, seed=seed, **options) for seed in range(DRAWS))
    return float(np.mean([r["recall_at_1"] for t in tables for r in t if r["scorer"] == "ours"]))


def choice(device):
    print_row("encoder", "texts a second", "Recall@1: selfdialogue", "sgd")
    texts = random.Random(0).sample(turns_of("selfdialogue.train")[1], SAMPLE)
    for name in NAMES:
        fresh = as_encoder("sentence-transformers/all-MiniLM-L6-v2" if name == "default" else name)
        fresh("loaded before the clock starts")
        rate, model = SAMPLE / cpu_seconds(fresh, texts), Reranker(encoder_of(name), device)
        sets = ("selfdialogue", "sgd")
        print_row(name, round(rate), *(recall(model.fit(*turns_of(f"{s}.train")), s) for s in sets))


def speed(device):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    contexts, replies = turns_of("selfdialogue.train")
    peer, model = SentenceTransformer("all-MiniLM-L6-v2", device=device), Reranker("static", device)
    peer.encode(replies[:32])
    model.fit(*first("sgd.test", 200))
    # One text in every 20 by length, in batches as evenly long as those of the whole would be.
    sample = sorted(replies, key=len)[10 :: len(replies) // SAMPLE]
    theirs = cpu_seconds(peer.encode, sample) * len(replies) / len(sample)
    ours = cpu_seconds(model.fit, contexts, replies)
    print_row("fit, s", ours, f"encoding the replies, from {len(sample):,}", theirs, theirs / ours)

    contexts, replies = turns_of("selfdialogue.test")
    calls = [(contexts[-97 * at - 1], replies[100 * at : 100 * at + 100]) for at in range(CALLS)]
    ours = float(np.median([cpu_seconds(model.rank, *call) for call in calls]))
    cross = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=device)
    rivals = {
        "cross-encoder, last turn alone": [cpu_seconds(cross.rank, x[-1], ys) for x, ys in calls],
        "default Reranker": ranking_seconds(os.environ.get("PHSIC_BASELINE", ROOT), calls),
    }
    for name, seconds in rivals.items():
        theirs = float(np.median(seconds))
        print_row("rank 100, ms", 1e3 * ours, name, 1e3 * theirs, theirs / ours)


def ranking_seconds(checkout, calls):
    """Its fit is small, which can only make its `rank` faster."""
    place = inside(Path(checkout).resolve())
    given = json.dumps([first("selfdialogue.train", 500), calls]).encode()
    return float(subprocess.check_output([sys.executable, "-c", RANKING], input=given, **place))


def compact(device):
    print_row("encoder", "model", "turns", "Recall@1", "compact", "moved / spread", "cosine", "MB")
    path, test = SCRATCH / "compact.phsic", first("sgd.test", 300)
    for name, count in ((n, count) for n in NAMES if n != "hashed" for count in (300, 20_000)):
        encoder, (contexts, replies) = encoder_of(name), first("sgd.train", count)
        vectors = encoder(list({*last(contexts), *replies}))
        for kind, read in (KernelPMI, last), (Reranker, list):
            model = kind(encoder, device=device).fit(read(contexts), replies)
            save(model, path, compact=True)
            both = model, load(path, device=device, cache=getattr(encoder, "cache", None))
            exact, found = (m.score_matrix(read(test[0]), test[1]) for m in both)
            moved, size = float((found - exact).std() / exact.std()), path.stat().st_size / 1e6
            recalls = map(functools.partial(recall, name="sgd"), both)
            print_row(
                name, kind.__name__, count, *recalls, moved, nearest_row(path, vectors, 2), size
            )


if __name__ == "__main__":
    run_parts(choice, speed, compact)
