"""Saving a count at intervals, on Ctrl-C and at its end."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from phsic_torch.counting.interrupts import uninterrupted


@contextmanager
def checkpoints(
    save: Callable[[], None], progress: Callable[[], object], seconds: float
) -> Iterator[None]:
    """A thread keeps the time, since the counting one may wait on a quiet pipe for ever."""
    if not seconds > 0:
        raise ValueError(f"checkpoint_every must be a positive number of seconds, got {seconds}")
    stop = threading.Event()

    def save_at_intervals(saved: object) -> None:
        while not stop.wait(min(seconds, threading.TIMEOUT_MAX)):
            if (reached := progress()) != saved:
                try:
                    save()
                    saved = reached
                except OSError as error:
                    warnings.warn(f"a checkpoint failed; counting goes on: {error}", stacklevel=1)

    timer = threading.Thread(target=save_at_intervals, args=(progress(),), daemon=True)
    timer.start()
    keep = True
    try:
        yield
    except Exception:  # after an error the last checkpoint stays as it was
        keep = False
        raise
    finally:
        with uninterrupted():
            stop.set()
            timer.join()
            if keep:
                save()
