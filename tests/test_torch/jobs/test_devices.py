"""Every job gives the same answer on any device, and under any of the caller's torch settings."""

import contextlib
import copy

import numpy as np
import pytest
import torch

from phsic_torch import (
    PHSIC,
    Gaussian,
    HashedNgrams,
    KernelPMI,
    Reranker,
    evaluate,
    filter_pairs,
    hsic,
    load,
    read_pairs,
    sample_path,
    save,
)
from tests.oracles import assert_close, related_vectors, topic_texts

XS, YS = topic_texts(120)
A, B = related_vectors(600, dtype=np.float32)
HASHED = HashedNgrams(48)


def scores_of(results):
    return [[hit["score"] for hit in hits] for hits in results]


def reloaded(model, device, **options):
    save(model, "saved", **options)
    return load("saved", device=device)


def kernel_scorers(device):
    for scorer in (PHSIC, KernelPMI):
        model = scorer(Gaussian(rank=30, method="fourier"), device=device).fit(A, B)
        yield model.score_matrix(A[:50], B[:40])
        yield model.merge(model.empty_copy().partial_fit(A[:9], B[:9])).score(A, B)
        yield reloaded(model, device).percentile(A, np.roll(B, 1, 0))
        yield reloaded(model, device, compact=True).encode_query(A[:5])
        yield model.explain(A[0], B[0], np.vstack([A, A[:9]]), np.vstack([B, B[:9]])).terms
        yield [model.p_value(permutations=9), model.hsic(), len(model.score([], []))]
        yield copy.copy(model).to("cpu").score(A, B)
    yield [hsic(*(torch.from_numpy(side[:50]).to(device) for side in (A, B))).item()]


def indexes(device):
    pytest.importorskip("faiss")
    model = KernelPMI(Gaussian(rank=30, method="fourier"), device=device).fit(A, B)
    for method in ("exact", "faiss", "ivf"):
        yield scores_of(reloaded(model.index(B, method=method), device).add(B[:1]).search(A[:3]))


def reranker(device):
    contexts = list(zip(YS[::-1], XS, strict=True))
    model = Reranker(HASHED, device).fit(contexts, YS, [[f"{y} no"] for y in YS])
    yield model.score_matrix(contexts[:9], YS[:20])
    yield reloaded(model, device, compact=True).percentile(contexts[1:], YS[:-1])
    yield scores_of(reloaded(model.index(YS), device).search(contexts[:3], 40))
    yield scores_of([model.rank(contexts[0], YS)])
    yield sorted(row["effect"] for row in model.explain(contexts[0], YS[0]))


def filters(device):
    wide = KernelPMI(HashedNgrams(800))  # solved from Gram matrices
    for model in (PHSIC(HASHED), wide, PHSIC(HASHED).fit(XS, YS)):
        result = filter_pairs(XS, YS, model=model, device=device, drop_duplicates=True)
        assert model.device.type == "cpu"
        yield from (result.scores, result.mismatched)
    pairs = read_pairs(sample_path().with_name("translations.tsv"))
    learnt = filter_pairs(pairs, translations=True, model=KernelPMI(HASHED), device=device)
    yield learnt.scores
    yield filter_pairs(pairs, model=reloaded(learnt.model, "cpu"), device=device).scores


def evaluation(device):
    rows = evaluate((XS, YS), topic_texts(200, seed=1), encoder=HASHED, device=device)
    yield [[row["mrr"], row["roc_auc"]] for row in rows]


# As a share of the results' spread. A judge's descent magnifies rounding.
TOLERANCES = {kernel_scorers: 1e-2, indexes: 1e-3, reranker: 5e-2, filters: 1e-2, evaluation: 5e-2}


@pytest.fixture(params=TOLERANCES)
def job(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.mark.cuda
def test_a_gpu_gives_the_answer_of_a_cpu(job):
    for found, expected in zip(list(job("cuda")), job("cpu"), strict=True):
        assert_close(found, expected, TOLERANCES[job])


@contextlib.contextmanager
def unusual_settings():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_settings_change_no_result(job):
    with unusual_settings():
        results = list(job("cpu"))
    for found, expected in zip(results, job("cpu"), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
