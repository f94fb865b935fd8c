"""The project's own error, and the import of optional packages."""

from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Raised when a file cannot be read or loaded. The message says what, where and the remedy.

    Example:
        >>> from phsic_torch import InputError, load
        >>> try:
        ...     load("missing.phsic")
        ... except InputError as error:
        ...     print(error)
        missing.phsic: No such file or directory
    """


def import_extra(module: str, extra: str) -> Any:
    """Import an optional package, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module.partition('.')[0]}: "
            f'run pip install ".[{extra}]" in your clone of phsic-torch'
        ) from error
