import pytest

import phsic_torch
from phsic_torch import PHSIC, Gaussian, HashedNgrams, KernelPMI, read_pairs, sample_path

XS, YS = map(list, zip(*read_pairs(sample_path()), strict=True))

MODELS = {
    "phsic": lambda: PHSIC(Gaussian(HashedNgrams(64), rank=32), HashedNgrams(32)),
    "kernel-pmi": lambda: KernelPMI(Gaussian(HashedNgrams(64), rank=48), lexical_weight=0.5),
    "reranker": lambda: phsic_torch.Reranker(HashedNgrams(64)),
}


@pytest.fixture(scope="package")
def fitted():
    models = {}

    def fitted(name):
        if name not in models:
            models[name] = MODELS[name]().fit(XS[:150], YS[:150])
        return models[name]

    return fitted


@pytest.fixture(params=MODELS)
def model(request, fitted):
    return fitted(request.param)


@pytest.fixture(params=["phsic", "kernel-pmi"])
def scorer(request, fitted):
    return fitted(request.param)


def order(model, query, documents):
    return [hit["corpus_id"] for hit in model.rank(query, documents)]
