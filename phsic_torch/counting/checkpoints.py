"""Saving a count while it runs, one run at a time for each file, and never in mid-batch."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from phsic_kernels.checks import warn
from phsic_torch.io import PathLike, is_stream

Task = Callable[[], object]


@contextmanager
def sole_writer(path: PathLike | None, *, wait: bool) -> Iterator[None]:
    """Keep other runs from saving to a file. The system frees the lock if this run is killed."""
    if path is None or is_stream(path):
        yield
        return
    import filelock

    target = Path(os.path.realpath(path))
    # Saving replaces the file, so the lock has to be on another one.
    lock = filelock.FileLock(target.with_name(f".{target.name[:60]}.lock"), is_singleton=True)
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        if not wait:
            raise OSError(f"another count is saving to {path}: wait, then load its file") from None
        logging.getLogger("phsic_torch").warning("waiting for another count to save %s", path)
        held = lock.acquire()
    with held:
        yield


@contextmanager
def checkpoints(save: Task, progress: Task, seconds: float) -> Iterator[None]:
    """A thread keeps the time, since the counting one may wait on a quiet pipe for ever."""
    if not seconds > 0:
        raise ValueError(f"`checkpoint_every=` must be a positive number of seconds, got {seconds}")
    stop = threading.Event()

    def save_at_intervals(saved: object) -> None:
        while not stop.wait(min(seconds, threading.TIMEOUT_MAX)):
            if (reached := progress()) != saved:
                try:
                    save()
                    saved = reached
                except OSError as error:
                    warn(f"a checkpoint failed; counting goes on: {error}")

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


@contextmanager
def handling(numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    """Handle signals in another way for a while. No other thread than the main one gets any."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run Python's handlers of SIGINT and SIGTERM after the block, not inside it."""
    handlers: dict[Any, Any] = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
    held: list[tuple[int, Any]] = []
    try:
        with handling([n for n in handlers if callable(handlers[n])], lambda *s: held.append(s)):
            yield
    finally:
        for number, frame in held[:1]:
            handlers[number](number, frame)
