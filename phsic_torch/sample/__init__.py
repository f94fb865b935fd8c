"""The sample that ships with the package."""

from pathlib import Path


def sample_path() -> Path:
    """A TSV file of some 200 model-written everyday exchanges: `context` and `response`."""
    return Path(__file__).with_name("dialogue.tsv")
