import math

import pytest
import torch

from phsic_streaming.backends import Backend


@pytest.fixture(params=["torch", "compiled", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    """A CPU with library operations or with compiled loops, or a GPU."""
    backend = Backend(torch.device("cuda" if request.param == "cuda" else "cpu"))
    backend.items_before_compiling = -1 if request.param == "compiled" else math.inf
    return backend
