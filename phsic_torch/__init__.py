"""How strongly do x and y go together? The names exported here are the whole public API."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phsic_torch.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Deferred so that `phsic --help` does not wait for torch.
        if name == "__all__":
            return __dir__()
        if name != "api" and not name.startswith("_") and name in __dir__():
            return getattr(import_module("phsic_torch.api"), name)
        raise AttributeError(f"module 'phsic_torch' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [n for n in vars(import_module("phsic_torch.api")) if n[0] != "_"] + ["sample_path"]


def sample_path() -> Path:
    """Find the sample that ships with the package: some 200 model-written everyday exchanges.

    Returns:
        The path of a TSV file with the columns `context` and `response`.

    Example:
        >>> from phsic_torch import read_pairs, sample_path
        >>> len(list(read_pairs(sample_path())))
        202
    """
    return Path(__file__).parent / "sample" / "dialogue.tsv"
