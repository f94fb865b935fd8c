"""Recall@1 of 10 with default settings, against the number of training pairs."""

from benchmarks.common import SCRATCH, print_row, run_parts, timed
from benchmarks.dialogue import TRAINING_FILES, cached_encoder, recalls, training_pairs
from phsic_torch import PHSIC, HashedNgrams, KernelPMI, Reranker, SentenceEncoder


def recall(device):
    print_row("set", "pairs", "cosine", "PHSIC", "KernelPMI", "KernelPMI, hashed")
    for name in TRAINING_FILES:
        for count in (200, 1000, 5000, None):
            xs, ys = training_pairs(name, count)
            models = {
                "phsic": PHSIC(cached_encoder(), device=device).fit(xs, ys),
                "kernel-pmi": KernelPMI(cached_encoder(), device=device).fit(xs, ys),
                "hashed": KernelPMI(HashedNgrams(), device=device).fit(xs, ys),
            }
            found = recalls(name, models, device)
            print_row(name, len(xs), *(found[scorer] for scorer in ("cosine", *models)))


def fit_time(device):
    """A cold fit, then the same fit with its embeddings given; the difference is the encoding."""
    xs, ys = training_pairs("selfdialogue")
    encoder = SentenceEncoder()
    encoder("loaded before the clock starts")
    cold = timed(lambda: PHSIC(encoder, device=device).fit(xs, ys))[0]
    phsic = timed(lambda: PHSIC(encoder, device=device).fit(xs, ys))[0]
    kernel_pmi = timed(lambda: KernelPMI(encoder, device=device).fit(xs, ys), 2)[0]
    print_row("encoding s", "PHSIC s", "KernelPMI s", "KernelPMI / encoding")
    print_row(cold - phsic, phsic, kernel_pmi, kernel_pmi / (cold - phsic))


def precision(device):
    """Recall@1 after fitting on 5,000 pairs and testing, all in one precision."""
    scorers = (PHSIC, KernelPMI, Reranker)
    print_row("set", "precision", *(scorer.__name__ for scorer in scorers))
    for name in TRAINING_FILES:
        xs, ys = training_pairs(name, 5000)
        for bits in ("float32", "auto"):
            encoder = SentenceEncoder(precision=bits, cache=SCRATCH / "cache")
            models = {s.__name__: s(encoder, device=device).fit(xs, ys) for s in scorers}
            found = recalls(name, models, device, encoder)
            print_row(name, bits, *(found[scorer] for scorer in models))


if __name__ == "__main__":
    run_parts(recall, fit_time, precision)
