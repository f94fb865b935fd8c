import sys

import numba
import torch

from phsic_streaming.backends import Backend

CPU = torch.device("cpu")


def test_each_job_starts_the_compiled_loops_by_its_own_size(monkeypatch):
    assert Backend(CPU).loops(10**7)
    monkeypatch.delitem(sys.modules, "phsic_streaming.backends.loops")
    first, second = Backend(CPU), Backend(CPU)
    assert first.loops(3_000_000) is None and second.loops(3_000_000) is None
    assert first.loops(3_000_000) and second.loops(1) is None


def test_without_the_compiler_there_are_no_loops(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert Backend(CPU).loops(10**7) is None
