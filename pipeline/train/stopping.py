"""Turns a signal to stop into a request that the loop answers with a checkpoint."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields a list that gains each signal heard. A launcher may pass on one that was already delivered."""
    heard: list[int] = []
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1
    previous = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in numbers}
    try:
        yield heard
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
