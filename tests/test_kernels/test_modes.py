import contextlib
import subprocess
import sys
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from phsic_kernels.checks import require_memory
from phsic_kernels.devices import add_rows, plain_mode
from phsic_kernels.features import Inputs
from phsic_torch import (
    PHSIC,
    Cosine,
    CustomKernel,
    Delta,
    Gaussian,
    HashedNgrams,
    KernelPMI,
    Laplacian,
    Linear,
    SentenceEncoder,
    WordVectors,
    read_pairs,
    sample_path,
)
from tests import oracles
from tests.tiny_models import save_transformer

aten = torch.ops.aten


class Tf32Hardware(TorchDispatchMode):
    """Keeps ten bits of each factor of a float32 product, when the caller allows that."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        products = (aten.mm, aten.addmm, aten.bmm, aten.mv, aten.addmv, aten._euclidean_dist)
        if func.overloadpacket in products and torch.backends.cuda.matmul.allow_tf32:
            args = [
                (a.view(torch.int32) & -8192).view(a.dtype) if a.dtype == torch.float32 else a
                for a in args
            ]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with Tf32Hardware():
            assert (torch.tensor([[1.0001]]) @ torch.ones(1, 1)).item() == 1
            yield
            assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "device": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_settings_change_no_result(setting):
    xs, ys = map(list, zip(*read_pairs(sample_path()), strict=True))
    a, b = torch.randn(2, 100, 6, generator=torch.Generator().manual_seed(0))

    def results():
        words = KernelPMI(HashedNgrams(64)).fit(xs, ys)
        kernel = Laplacian(rank=20) + Gaussian(rank=20, method="fourier") + Cosine()
        found = words.index(ys).search(xs[:1], 3)[0]
        return [
            HashedNgrams(64)(xs),
            Gaussian().similarity(a, b),
            words.score_matrix(xs[:9], ys[:9]),
            KernelPMI().fit(a, a + b).score(a, b),
            PHSIC(kernel).fit(a, a + b).score(a, b),
            torch.tensor([hit["score"] for hit in found], dtype=torch.float32, device="cpu"),
        ]

    with SETTINGS[setting]():
        changed = results()
    for got, usual in zip(changed, results(), strict=True):
        torch.testing.assert_close(got, usual, rtol=0, atol=1e-4 * float(usual.abs().max()))


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_settings_change_no_embedding(setting, tmp_path):
    folder, texts = save_transformer(tmp_path), ["a b c", "d"]
    with SETTINGS[setting]():
        encoder = SentenceEncoder(folder, inner_layer=True)
        within = encoder(texts[:1])
    usual = SentenceEncoder(folder, inner_layer=True)(texts)
    torch.testing.assert_close(torch.cat([within, encoder(texts[1:])]), usual)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_settings_change_no_feature(setting, tmp_path):
    (tmp_path / "words").write_text("a 1 2\nb 3 1\nc 0 4\n")
    texts = ["a b", "c", " ", "b b c", "A, c!", "c a a"]
    lengths = Linear(lambda texts: [[len(text), 1] for text in texts])

    def features():
        words = WordVectors(tmp_path / "words")
        kernel = Gaussian("hashed", rank=3) + Laplacian(words, method="icd", bandwidth="scott")
        kernel += Gaussian(words, method="fourier", rank=4) + Cosine(words) + Delta() + lengths
        inputs = Inputs(texts, "x", torch.device("cpu"))
        return kernel.fit_features(inputs, 0).covering(inputs)(inputs), lengths.encoder("")

    with SETTINGS[setting](), plain_mode():
        changed = features()
    torch.testing.assert_close(changed, features(), rtol=0, atol=0)


def test_tf32_rounds_neither_distances_nor_the_whitening():
    rows = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    rows[100:] += 25  # far from the centre, where an expanded square cancels
    inputs, kernel = Inputs(rows, "x", torch.device("cpu")), Gaussian(bandwidth=3)
    with tf32():
        similarities, fitted = kernel.similarity(rows, rows), kernel.fit_features(inputs, 0)
        features = fitted(inputs).double()
        projected = fitted.projection(features[0] * 0, None)(inputs).double()
    exact = oracles.gaussian(3)(*[rows.double().numpy()] * 2)
    for gram in (similarities, features @ features.T, projected @ projected.T):
        oracles.assert_close(gram, exact, 1e-3)


def test_rows_are_added_up_on_every_device(device):
    index, rows = torch.tensor([2, 0, 2]), torch.tensor([[1.0, 2], [3, 4], [5, 6]])
    total = add_rows(torch.ones(3, 2, device=device), index.to(device), rows.to(device))
    assert total.tolist() == [[4, 5], [1, 1], [7, 9]]


def test_the_checks_import_no_torch():
    code = "import sys, phsic_kernels.checks as c; c.memory_limit(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_the_users_own_code_keeps_its_default_dtype():
    with default_dtype(torch.float64), plain_mode():
        a = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
        own = PHSIC(CustomKernel(lambda u, v: u @ torch.eye(3) @ v.T)).fit(a, a).score(a, a)
    centred = a - a.mean(dim=0)
    torch.testing.assert_close(own, (centred @ (centred.T @ centred / 30) * centred).sum(dim=1))


def test_a_warning_from_deep_down_points_at_the_caller():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        PHSIC(Cosine()).fit([[1.0], [-2.0]], [[1.0], [-1.0]])
    assert {warning.filename for warning in caught} == {__file__}


def test_memory_that_cannot_be_had_is_refused_with_its_size():
    require_memory(2**27, torch.device("cpu"), "the table", "ask for less")
    with pytest.raises(ValueError, match=r"the table would take 1,048,576\.0 GB.*ask for less"):
        require_memory(2**50, torch.device("cpu"), "the table", "ask for less")


def test_covariances_that_cannot_fit_are_refused_before_any_work(monkeypatch):
    monkeypatch.setattr("phsic_kernels.checks.memory_limit", lambda _: 3.9 * 2**30)
    for scorer in (PHSIC, KernelPMI):
        with pytest.raises(ValueError, match=r"would take [\d.]+ GB of memory"):
            scorer(HashedNgrams(16384)).fit(["a", "b"], ["c", "d"])
