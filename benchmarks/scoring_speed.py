"""The kernel engine beside its peers. Each peer runs here too, and the results must agree."""

import contextlib
import functools
import io
import sys
import types
from unittest import mock

import numpy as np
import torch

from benchmarks.common import SCRATCH, print_row, read_columns, run_parts, timed
from benchmarks.dialogue import training_pairs
from phsic_kernels.encoders.sentence import DEFAULT_MODEL
from phsic_kernels.features import Inputs
from phsic_torch import PHSIC, Gaussian, HashedNgrams, KernelPMI, Linear, SentenceEncoder


def clustered_vectors(count, width=300):
    """Unit vectors around 50 topics, like sentence embeddings; x and y share the topic."""
    generator = np.random.default_rng(0)
    topics = generator.integers(50, size=count)
    sides = []
    for _ in "xy":
        rows = generator.standard_normal((count, width), dtype=np.float32)
        rows += generator.standard_normal((50, width), dtype=np.float32)[topics]
        sides.append(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    return sides


def authors_modules():
    """phsic-cli, with a stand-in for the one numpy function it needs that no longer exists."""
    stand_in = types.ModuleType("numpy.core.umath_tests")
    stand_in.inner1d = lambda a, b: np.einsum("ij,ij->i", a, b)
    sys.modules[stand_in.__name__] = stand_in
    sys.path.append(str(SCRATCH / "peers"))
    import phsic.kernel
    import phsic.phsic

    return phsic.phsic, phsic.kernel


def quietly_timed(work):
    with contextlib.redirect_stderr(io.StringIO()):
        return timed(work)


def agreement(ours, theirs):
    return float(np.corrcoef(ours.cpu().numpy(), theirs)[0, 1])


def linear(device):
    xs, ys = clustered_vectors(500_000)
    x, y = (torch.from_numpy(side).to(device) for side in (xs, ys))
    model = PHSIC(Linear(), device=device)
    works = [lambda: model.fit(xs, ys), lambda: model.score(xs, ys), lambda: x.T @ y]
    # Taking turns, so that a slow spell of a shared machine falls on all alike.
    fit, score, torch_product = np.min([[timed(w)[0] for w in works] for _ in range(7)], axis=0)
    ours, numpy_product = model.score(xs, ys), timed(lambda: xs.T @ ys, 5)[0]
    peer = authors_modules()[0].PHSIC()
    peer_fit = quietly_timed(lambda: peer.fit_XY(xs, ys))[0]
    peer_score, theirs = quietly_timed(lambda: peer.predict_batch_XY(xs, ys))
    assert np.abs(ours.cpu().numpy() - theirs).max() < 1e-3 * theirs.std()
    print_row("500,000 x 300", "fit s", "score s")
    print_row("phsic-torch", fit, score)
    print_row("phsic-cli", peer_fit, peer_score)
    print_row("speed-up of fit plus score", (peer_fit + peer_score) / (fit + score))
    for name, seconds in [("torch", torch_product), ("numpy", numpy_product)]:
        print_row(f"over a bare {name} product of {seconds:.3f} s", fit / seconds, score / seconds)


def gaussian(device):
    xs, ys = clustered_vectors(50_000)
    module, kernels = authors_modules()
    k, k_batch = kernels.positive_definite_kernel(["Gaussian", 1.0])
    peer, part = module.PHSIC_ICD(), 2000  # its scoring is row by row, so a slice is timed
    peer_fit = quietly_timed(lambda: peer.fit_XY(xs, ys, k, k, 100, 100, k_batch, k_batch))[0]
    seconds, theirs = quietly_timed(lambda: peer.predict_batch_XY(xs[:part], ys[:part]))
    peer_score = seconds * len(xs) / part
    shuffled = np.roll(ys[:part], 1, axis=0)[:500]
    theirs = np.append(theirs, quietly_timed(lambda: peer.predict_batch_XY(xs[:500], shuffled))[1])
    print_row("50,000 x 300, rank 100", "fit s", "score s", "fit x", "score x", "correlation")
    print_row("phsic-cli", peer_fit, peer_score)
    for method in ("landmarks", "icd"):
        model = PHSIC(Gaussian(bandwidth=1.0, rank=100, method=method), device=device)
        fit = timed(lambda m=model: m.fit(xs, ys), 3)[0]
        score, ours = timed(lambda m=model: m.score(xs, ys), 3)
        correlation = agreement(torch.cat([ours[:part], model.score(xs[:500], shuffled)]), theirs)
        assert correlation > 0.8
        print_row(method, fit, score, peer_fit / fit, peer_score / score, correlation)


def nystroem(device):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.metrics.pairwise import rbf_kernel

    xs, ys = clustered_vectors(52_000)
    xs, ys, held = xs[:50_000], ys[:50_000], xs[50_000:]
    gram = rbf_kernel(held, gamma=0.5)

    def error(features):
        return float(np.linalg.norm(features @ features.T - gram) / np.linalg.norm(gram))

    def peer(rank):
        maps = [Nystroem(gamma=0.5, n_components=rank, random_state=0) for _ in "xy"]
        fx, fy = maps[0].fit_transform(xs), maps[1].fit_transform(ys)
        return maps[0], fx.T @ fy / len(xs) - np.outer(fx.mean(axis=0), fy.mean(axis=0))

    print_row("rank", "ours s", "scikit-learn s", "our kernel error", "its kernel error")
    for rank in (100, 500, 1500):
        model = PHSIC(Gaussian(bandwidth=1.0, rank=rank), device=device)
        ours = timed(lambda m=model: m.fit(xs, ys), 2)[0]
        theirs, (peer_map, _) = timed(lambda r=rank: peer(r), 2)
        features = model.fitted().form.space.maps["x"](
            Inputs(torch.from_numpy(held), "x", model.device)
        )
        print_row(
            rank, ours, theirs, error(features.cpu().numpy()), error(peer_map.transform(held))
        )


def hashed(device):
    from sklearn.feature_extraction.text import HashingVectorizer

    texts = read_columns("dialogue/selfdialogue.train300k.tsv.gz")[0][:100_000]
    batches = [texts[start : start + 2048] for start in range(0, len(texts), 2048)]
    ours = HashedNgrams(2048, words=(), chars=(3, 4, 5), style=False)
    peer = HashingVectorizer(analyzer="char", ngram_range=(3, 5), n_features=2048)

    def through(encode):
        for batch in batches:
            encode(batch)

    our_seconds = timed(
        lambda: through(lambda b: ours.encode_side(b, "x", torch.device(device))), 3
    )[0]
    peer_seconds = timed(lambda: through(peer.transform))[0]
    # The hashes differ, so it is the similarities between texts that must agree.
    a, b = ours(texts[:2000]), peer.transform([f" {text} " for text in texts[:2000]]).toarray()
    correlation = agreement((a[1:] * a[:-1]).sum(dim=1), (b[1:] * b[:-1]).sum(axis=1))
    assert correlation > 0.8
    print_row("100,000 texts", "ours s", "HashingVectorizer s", "speed-up", "correlation")
    print_row(
        "character 3- to 5-grams",
        our_seconds,
        peer_seconds,
        peer_seconds / our_seconds,
        correlation,
    )


def from_text(device):
    from sentence_transformers import SentenceTransformer

    xs, ys = training_pairs("selfdialogue", 5000)
    peer, encoder = SentenceTransformer(DEFAULT_MODEL, device=device), SentenceEncoder()
    peer.encode(["warm"])
    encoder("warm")
    ours, model = timed(lambda: PHSIC(encoder, device=device).fit(xs, ys))
    theirs, vectors = timed(lambda: (peer.encode(xs), peer.encode(ys)))
    assert agreement(model.score(xs, ys), PHSIC().fit(*vectors).score(*vectors)) > 0.9999
    print_row("5,000 pairs", "our fit s", "encode of both columns s", "speed-up")
    print_row("cold cache", ours, theirs, theirs / ours)


def encoding(device):
    """Texts that are all distinct, so that nothing is gained by encoding each only once."""
    from sentence_transformers import SentenceTransformer

    texts = list(dict.fromkeys(training_pairs("selfdialogue", 5000)[1]))[:4000]
    peer = SentenceTransformer(DEFAULT_MODEL, device=device)
    peer.encode(["warm"])
    theirs, expected = timed(lambda: peer.encode(texts, convert_to_tensor=True), 3)
    print_row("4,000 texts", "ours s", "encode s", "speed-up", "least cosine")
    for precision in ("float32", "auto"):
        seconds = []
        for _ in range(3):
            encoder = SentenceEncoder(precision=precision)
            encoder("warm")
            taken, found = timed(functools.partial(encoder, texts))
            seconds.append(taken)
        cosine = float(torch.cosine_similarity(found.to(expected), expected).min())
        print_row(precision, min(seconds), theirs, theirs / min(seconds), cosine)


def onednn(device):
    """The route of devices.py, forced on and off. Only a CPU with AVX-512 takes it unasked."""
    xs, ys = clustered_vectors(8000, 384)
    model = KernelPMI().fit(xs[:2500], ys[:2500])
    works = {
        "KernelPMI's pass": lambda: model.empty_copy().partial_fit(xs, ys),
        "KernelPMI's scores": lambda: model.score(xs, ys),
    }
    print_row("8,000 x 384", "on s", "off s")
    for name, work in works.items():
        seconds = []
        for is_on in (True, False) * 2:
            with mock.patch("phsic_kernels.devices._HAS_ONEDNN", is_on):
                seconds.append(timed(work)[0])
        print_row(name, min(seconds[::2]), min(seconds[1::2]))


if __name__ == "__main__":
    run_parts(linear, gaussian, nystroem, hashed, from_text, encoding, onednn)
