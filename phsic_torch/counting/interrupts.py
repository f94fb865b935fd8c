"""Holding Ctrl-C back while counts are half updated."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run Python's handlers of SIGINT and SIGTERM after the block, not inside it."""
    handlers: dict[int, Any] = {}
    held: list[tuple[int, Any]] = []
    if threading.current_thread() is threading.main_thread():  # no other thread is interrupted
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        for caught, handler in handlers.items():
            signal.signal(caught, handler)
        for arguments in held[:1]:
            handlers[arguments[0]](*arguments)
