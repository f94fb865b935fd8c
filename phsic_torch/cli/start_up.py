"""Setting up a command's process. Counting's imports can take longer than its work."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.abc import MetaPathFinder

_is_own_process = False


def keep_few_kernels() -> None:
    """Keep memory flat while texts of ever new lengths are encoded.

    On a CPU, torch and oneDNN each hold the code that they compiled for the last 1,024 shapes,
    which comes to hundreds of MB. A batch needs only those that its layers share.
    """
    for variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "16")


def start_quickly() -> None:
    """Import the counting engine, and spare the time of what it does not need.

    A program that has imported torch is more than this command, and is left as it is.
    """
    global _is_own_process
    _is_own_process = "torch" not in sys.modules and gc.isenabled()
    if not _is_own_process:
        return
    # Few steps of counting use torch's threads, which must not spin on the cores between them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imports make many objects and next to no garbage. Frozen ones are not searched, even at exit.
    gc.disable()
    try:
        with _hidden("pandas"):  # Arrow looks for it once, and again only if a call needs it
            import_module("pyarrow").array([])
        import_module("phsic_torch.counting.streaming_pmi")
    finally:
        gc.freeze()
        gc.enable()
    gc.set_threshold(100_000)  # the same holds for numba's imports and the rows of the lists
    atexit.register(gc.freeze)


def without_blas() -> AbstractContextManager[None]:
    """Keep numba from importing SciPy's linear algebra, which no counting loop uses."""
    return _hidden("scipy.linalg") if _is_own_process else nullcontext()


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    """Make an optional module fail to import, as if it were not installed."""

    class Refusal(MetaPathFinder):
        def find_spec(self, name: str, path: object, target: object = None) -> None:
            if name == module:
                raise ModuleNotFoundError(f"{name} is not needed for counting", name=name)

    sys.meta_path.insert(0, refusal := Refusal())
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
