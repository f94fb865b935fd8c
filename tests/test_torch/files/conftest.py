import io
import sys

import pytest

from phsic_torch.reading import sources


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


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
