"""The sample that ships with the package."""

from pathlib import Path


def sample_path() -> Path:
    """Find the sample that ships with the package: some 200 model-written everyday exchanges.

    Returns:
        The path of a TSV file with the columns `context` and `response`.

    Example:
        >>> from phsic_torch import read_pairs, sample_path
        >>> len(list(read_pairs(sample_path())))
        202
    """
    return Path(__file__).with_name("dialogue.tsv")
