"""The definitions, written the slow way in numpy, and data to hold the library to them."""

import numpy as np
import torch
from torch.nn.functional import normalize

from phsic_torch import saving


def related_vectors(count, widths=(4, 3), seed=0, dtype=np.float64):
    generator = np.random.default_rng(seed)
    xs = generator.normal(size=(count, widths[0])) + 0.5
    ys = np.tanh(xs @ np.cos(np.arange(widths[0] * widths[1])).reshape(widths))
    return xs.astype(dtype), (ys + 0.3 * generator.normal(size=ys.shape)).astype(dtype)


def topic_texts(count, seed=0):
    """Pairs whose sides have no word in common, but are drawn from the same one of 12 topics."""
    generator = np.random.default_rng(seed)

    def text(side, topic):
        words = [f"{side}{topic}{letter * 3}" for letter in generator.choice(list("abcdef"), 3)]
        return " ".join([*words, f"filler{generator.integers(50)}{side}"])

    topics = generator.integers(12, size=count)
    return [text("q", t) for t in topics], [text("r", t) for t in topics]


def linear(a, b):
    return a @ b.T


def cosine(a, b):
    return a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))


def gaussian(bandwidth):
    return lambda a, b: np.exp(-((a[:, None] - b) ** 2).sum(axis=2) / (2 * bandwidth**2))


def laplacian(bandwidth):
    return lambda a, b: np.exp(-np.abs(a[:, None] - b).sum(axis=2) / bandwidth)


def delta(a, b):
    return (a[:, None] == b).all(axis=2).astype(float)


def centred_gram(kernel, new, train):
    gram, cross = kernel(train, train), kernel(new, train)
    return cross - cross.mean(axis=1, keepdims=True) - gram.mean(axis=0) + gram.mean()


def phsic_terms(kernel_x, kernel_y, train, test):
    """(test, train) terms k~(x, x_i) l~(y, y_i) / n."""
    left = centred_gram(kernel_x, test[0], train[0])
    return left * centred_gram(kernel_y, test[1], train[1]) / len(train[0])


def gaussian_pmi(covariance, width_x, xs, ys):
    """log2 p(x, y) / (p(x) p(y)) under a joint normal with mean zero."""

    def log_density(rows, cov):
        distances = (rows @ np.linalg.inv(cov) * rows).sum(axis=1)
        return -(distances + np.linalg.slogdet(cov)[1]) / 2

    apart = log_density(xs, covariance[:width_x, :width_x])
    apart += log_density(ys, covariance[width_x:, width_x:])
    return (log_density(np.hstack([xs, ys]), covariance) - apart) / np.log(2)


def assert_close(actual, expected, tolerance=1e-8):
    """Equal to within a share of the expected values' spread."""
    actual, expected = (
        np.asarray(v.detach().cpu() if hasattr(v, "cpu") else v) for v in (actual, expected)
    )
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * (expected.std() or np.abs(expected).max())


def tensors_in(state):
    if isinstance(state, dict | list):
        parts = state.values() if isinstance(state, dict) else state
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [state] if isinstance(state, torch.Tensor) else []


def nearest_row(path, vectors, layers=1):
    """The highest cosine of any of the vectors with a row or a column of the file.

    With more `layers`, also with the start of one that is so many times as wide.
    """
    matrices = [torch.atleast_2d(t).float() for t in tensors_in(saving.read_state(path)[1])]
    width = vectors.shape[1]
    widths = width, layers * width
    rows = [m[:, :width] for each in matrices for m in (each, each.T) if m.shape[1] in widths]
    rows = normalize(torch.cat(rows))
    return max(float((rows @ normalize(some).T).abs().max()) for some in vectors.split(2048))
