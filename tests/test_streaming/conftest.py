import math

import pytest

from phsic_streaming import backends


@pytest.fixture(params=["torch", "compiled", "gpu"])
def path(request, monkeypatch):
    """Force a CPU's library operations, its compiled loops, or the path that a GPU takes."""
    items = -1 if request.param == "compiled" else math.inf
    if request.param == "gpu":
        monkeypatch.setattr(backends, "_cpu_as_gpu", True)
        monkeypatch.setattr(backends, "GPU_KEYS", 128)
    monkeypatch.setattr(backends, "_items_before_compiling", items)
    return request.param
