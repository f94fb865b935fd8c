"""Which sentence model each job takes when none is named."""

import numpy as np
import pandas as pd
import pytest

from phsic_kernels.encoders.sentence import (
    DEFAULT_MODEL,
    MULTILINGUAL_MODEL,
    SentenceEncoder,
    default_encoder,
)
from phsic_torch import PHSIC, Gaussian, KernelPMI, Reranker, evaluate
from tests.run_cli import run_cli

ENGLISH = [f"A café or 2 😀 at gate {number}?" for number in range(200)]
CHINESE = ENGLISH[:5] + [f"末班车是{number}点" for number in range(195)]


class LoadedError(BaseException):
    """Ends a job where it would load a model, and names that model."""


def fit_command(texts, write):
    path = write("pairs.tsv", "".join(f"{text}\t{text}\n" for text in texts))
    run_cli("fit", path, "-o", path.with_name("model"))


def with_a_number(texts):
    return pd.DataFrame({"text": texts, "number": np.arange(200.0)})


JOBS = {
    "phsic": lambda texts, _: PHSIC().fit(ENGLISH, texts),
    "a kernel": lambda texts, _: PHSIC(Gaussian()).fit(iter(zip(texts, texts, strict=True))),
    "kernel-pmi": lambda texts, _: KernelPMI().fit(texts, texts),
    "a frame": lambda texts, _: KernelPMI().fit(with_a_number(texts), np.arange(200.0)),
    "reranker": lambda texts, _: Reranker().fit(texts, texts),
    "evaluate": lambda texts, _: evaluate(None, (texts, texts), models={}),
    "command": fit_command,
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("texts", "name"), [(ENGLISH, DEFAULT_MODEL), (CHINESE, MULTILINGUAL_MODEL)], ids=["en", "zh"]
)
def test_it_is_one_that_reads_the_texts(job, texts, name, write, monkeypatch):
    def load(encoder, *_):
        raise LoadedError(encoder.name)

    monkeypatch.setattr(SentenceEncoder, "encode_side", load)
    with pytest.raises(LoadedError, match=name):
        JOBS[job](texts, write)


def test_a_few_foreign_texts_do_not_change_it():
    assert default_encoder(texts=ENGLISH + CHINESE[:25]).name == DEFAULT_MODEL
    assert default_encoder(texts=ENGLISH + CHINESE[:30]).name == MULTILINGUAL_MODEL
