import importlib
import sys

import numba

from phsic_streaming import backends

LOOPS = """import numba

@numba.njit(cache=True)
def twice(number):
    return 2 * number
"""


def test_a_damaged_cache_is_made_afresh(tmp_path, monkeypatch):
    (tmp_path / "tiny_loops.py").write_text(LOOPS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    module = importlib.import_module("tiny_loops")
    assert module.twice(1) == 2
    for suffix in ("nbi", "nbc"):
        (cached,) = tmp_path.rglob(f"*.{suffix}")
        cached.write_bytes(cached.read_bytes()[:40])
        assert backends._Loops(importlib.reload(module)).twice(4) == 8
        assert importlib.reload(module).twice(5) == 10
    del sys.modules["tiny_loops"]


def test_without_the_compiler_there_are_no_loops(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert backends._loops.__wrapped__() is None
