import io
import sys

import pytest

from phsic_torch.io import sources


@pytest.fixture
def stdin(monkeypatch):
    def feed(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return "-"

    return feed


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of about a kilobyte, so that small files cross many boundaries."""
    monkeypatch.setattr(sources, "BLOCK_BYTES", 997)
