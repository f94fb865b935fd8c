"""Retrieval, reranking and corpus filtering."""

import sys

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.common import (
    DATA,
    SCRATCH,
    measure_command,
    print_row,
    read_columns,
    run_parts,
    timed,
)
from benchmarks.dialogue import cached_encoder, held_out_pairs, training_pairs
from benchmarks.rivals import CROSS_ENCODER
from phsic_torch import PHSIC, HashedNgrams, KernelPMI, SentenceEncoder, filter_pairs

LARGE = "dialogue/selfdialogue.train300k.tsv.gz"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def search(device):
    xs, ys = read_columns(LARGE)
    responses, queries = list(dict.fromkeys(ys)), held_out_pairs("selfdialogue")[0][::4]
    print_row("scorer", "responses", "build s", "exact ms", "ivf ms", "speed-up", "recall@10")
    for scorer in (KernelPMI, PHSIC):
        model = scorer(HashedNgrams(), device=device).fit(xs, ys)
        exact = model.index(responses)
        truth = exact.search(queries)
        exact_ms = timed(lambda i=exact: [i.search(query) for query in queries[:50]])[0] * 20
        del exact
        build, index = timed(lambda m=model: m.index(responses, method="ivf"))
        seconds, found = timed(lambda i=index: [i.search(query)[0] for query in queries], 2)
        recall = np.mean([len(_ids(a) & _ids(b)) / 10 for a, b in zip(found, truth, strict=True)])
        ms = seconds * 1000 / len(queries)
        print_row(scorer.__name__, len(responses), build, exact_ms, ms, exact_ms / ms, recall)


def _ids(hits):
    return {hit["corpus_id"] for hit in hits}


def rerank(device):
    from sentence_transformers import CrossEncoder

    queries, responses = held_out_pairs("selfdialogue")
    requests = [(queries[at], responses[at : at + 100]) for at in range(0, 2000, 100)]
    peer = CrossEncoder(CROSS_ENCODER, device=device)
    theirs = timed(lambda: [peer.rank(*request) for request in requests])[0] / len(requests)
    print_row("100 candidates", "ms", "speed-up")
    print_row("cross-encoder", theirs * 1000)
    for scorer in (KernelPMI, PHSIC):
        model = scorer(cached_encoder(), device=device).fit(*training_pairs("selfdialogue", 10_000))
        ours = timed(lambda m=model: [m.rank(*r) for r in requests], 4)[0] / len(requests)
        print_row(scorer.__name__, ours * 1000, theirs / ours)


def with_swaps(ys, seed):
    """The right sides of 30% of the rows, passed round in a ring; and which rows are untouched."""
    rows = np.random.default_rng(seed).choice(len(ys), int(0.3 * len(ys)), replace=False)
    order = np.arange(len(ys))
    order[rows] = np.roll(rows, 1)
    return [ys[row] for row in order], order == np.arange(len(ys))


def cosine_and_margin(encoder, xs, ys, neighbours=4):
    """The margin is the cosine over the mean of both sides' nearest (Artetxe and Schwenk 2019)."""
    a, b = (torch.nn.functional.normalize(encoder(side), dim=1) for side in (xs, ys))
    nearest = [
        torch.cat(
            [(part @ others.T).topk(neighbours).values.mean(dim=1) for part in rows.split(512)]
        )
        for rows, others in [(a, b), (b, a)]
    ]
    cosine = (a * b).sum(dim=1)
    return cosine, cosine / (sum(nearest) / 2)


def filter_accuracy(device):
    multilingual = SentenceEncoder(MULTILINGUAL, cache=SCRATCH / "cache")
    corpora = {
        "ntrex en-de": (read_columns("parallel/ntrex.en-de.tsv.gz"), HashedNgrams()),
        "ntrex en-zh": (read_columns("parallel/ntrex.en-zh.tsv.gz"), HashedNgrams()),
        "selfdialogue": (training_pairs("selfdialogue", 10_000), cached_encoder()),
    }
    print_row(
        "ROC-AUC", "KernelPMI", "PHSIC", "its encoder's cosine", "multilingual cosine", "margin"
    )
    for name, ((xs, ys), encoder) in corpora.items():
        ys, is_true = with_swaps(ys, seed=2)
        scores = [
            *(
                filter_pairs(xs, ys, keep=0.7, model=s(encoder, device=device)).scores
                for s in (KernelPMI, PHSIC)
            ),
            cosine_and_margin(encoder, xs, ys)[0],
            *cosine_and_margin(multilingual, xs, ys),
        ]
        print_row(name, *(roc_auc_score(is_true, column) for column in scores))


def filter_speed(device):
    from sentence_transformers import SentenceTransformer

    xs, ys = read_columns(LARGE)
    options = ["--keep", 0.7, "--encoder", "hashed", "--device", device, "-o", SCRATCH / "kept.tsv"]
    seconds, peak = measure_command(
        sys.executable, "-m", "phsic_torch", "filter", DATA / LARGE, *options
    )
    peer, part = SentenceTransformer(MULTILINGUAL, device=device), slice(None, None, 150)
    peer_seconds = timed(
        lambda: peer.similarity_pairwise(peer.encode(xs[part]), peer.encode(ys[part]))
    )[0]
    ours, theirs = len(xs) / seconds, len(xs[part]) / peer_seconds
    print_row("rows", "seconds", "peak MB", "rows a second", "multilingual cosine", "speed-up")
    print_row(len(xs), seconds, peak, ours, theirs, ours / theirs)


def filter_few(device):
    """A whole command on a small file, where the ten solves are most of the work."""
    xs, ys = read_columns("parallel/ntrex.en-de.tsv.gz")
    ys, is_true = with_swaps(ys, seed=2)
    noisy = SCRATCH / "few.tsv"
    noisy.write_text("".join(f"{x}\t{y}\n" for x, y in zip(xs, ys, strict=True)), "utf-8")
    options = ["--keep", 0.7, "--encoder", "hashed", "--device", device, "-o", SCRATCH / "kept.tsv"]
    seconds, peak = measure_command(sys.executable, "-m", "phsic_torch", "filter", noisy, *options)
    model = KernelPMI("hashed", device=device)
    call, result = timed(lambda: filter_pairs(xs, ys, keep=0.7, model=model))
    print_row("rows", "command s", "peak MB", "filter_pairs s", "ROC-AUC")
    print_row(len(xs), seconds, peak, call, roc_auc_score(is_true, result.scores))


if __name__ == "__main__":
    run_parts(search, rerank, filter_accuracy, filter_speed, filter_few)
