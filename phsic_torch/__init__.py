"""How strongly do x and y go together? The names exported here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phsic_torch.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Deferred so that `phsic --help` does not wait for torch.
        if name != "api" and (name == "__all__" or not name.startswith("_")):
            api = import_module("phsic_torch.api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'phsic_torch' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(import_module("phsic_torch.api").__all__)
