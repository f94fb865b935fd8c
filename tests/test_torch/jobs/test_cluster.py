import os
import signal
from pathlib import Path

import pytest
import torch

from phsic_torch import (
    PHSIC,
    Cosine,
    Delta,
    Gaussian,
    HashedNgrams,
    KernelPMI,
    filter_pairs,
    read_pairs,
)
from tests.oracles import assert_close, related_vectors, topic_texts
from tests.run_cli import run_cli

XS, YS = topic_texts(3000)
HASHED = HashedNgrams(128)


@pytest.fixture
def pairs(tmp_path):
    for name, rows in [("a", slice(1000)), ("b", slice(1000, 1700)), ("c", slice(1700, None))]:
        lines = (f"{x}\t{y}\n" for x, y in zip(XS[rows], YS[rows], strict=True))
        (tmp_path / f"{name}.tsv").write_text("".join(lines))
    return tmp_path / "*.tsv"


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
def test_a_cluster_gives_one_machines_scores(cluster, pairs, scorer):
    kernel = Gaussian(HASHED, rank=40)
    local, spread = (scorer(kernel).fit(read_pairs(pairs), client=c) for c in (None, cluster))
    assert_close(spread.score(read_pairs(pairs), client=cluster), local.score(XS, YS), 1e-3)
    assert (spread.percentile(XS, YS) - local.percentile(XS, YS)).abs().max() < 0.1


def test_arrays_in_memory_and_categories_that_differ_by_shard(cluster):
    xs, _ = related_vectors(9000)
    labels = (torch.arange(9000) // 1000).tolist()
    local, spread = (PHSIC(Cosine(), Delta()).fit(xs, labels, client=c) for c in (None, cluster))
    assert_close(spread.score(xs, labels), local.score(xs, labels))


def test_filtering(cluster, pairs):
    local, spread = (
        filter_pairs(read_pairs(pairs), keep=0.7, model=KernelPMI(HASHED), client=client)
        for client in (None, cluster)
    )
    assert_close(spread.scores, local.scores, 1e-3)


def test_the_commands_take_a_scheduler(cluster, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(HashedNgrams.__init__, "__defaults__", (128,))
    remote = ["--scheduler", cluster.scheduler.address]
    model = [
        "--encoder",
        "hashed",
        "--measure",
        "phsic",
        "--kernel",
        "gaussian",
        "--kernel-rank",
        9,
    ]
    scores = []
    for where in ([], remote):
        assert run_cli("fit", pairs, "-o", tmp_path / "model", *model, *where).code == 0
        scored = run_cli("score", tmp_path / "model", pairs, "--score-only", *where)
        scores.append([float(line) for line in scored.out.split()])
    assert_close(*scores, 1e-3)
    assert run_cli("filter", pairs, "--keep", 0.5, *model, *remote).out.count("\n") == 1500


class KillingEncoder:
    """Kills the first worker that meets the last pair, once."""

    def __init__(self, marker):
        self.marker, self.home = Path(marker), os.getpid()

    def __call__(self, texts):
        if os.getpid() != self.home and XS[-1] in texts and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return HASHED(texts)


def test_a_killed_worker_changes_nothing(cluster, pairs, tmp_path):
    kernel = Cosine(KillingEncoder(tmp_path / "killed"))
    survived = KernelPMI(kernel).fit(read_pairs(pairs), client=cluster)
    assert (tmp_path / "killed").exists()
    assert survived.n_pairs == 3000
    assert_close(survived.score(XS, YS), KernelPMI(kernel).fit(XS, YS).score(XS, YS), 1e-3)
    cluster.wait_for_workers(2)
