import math

import pytest

from phsic_streaming import backends


@pytest.fixture(params=["torch", "compiled"])
def path(request, monkeypatch):
    """Force the library operations that CUDA uses, or the compiled loops."""
    items = math.inf if request.param == "torch" else -1
    monkeypatch.setattr(backends, "_items_before_compiling", items)
    return request.param
