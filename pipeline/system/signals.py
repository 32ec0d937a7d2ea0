"""The signals that ask a command to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipeline.errors import Signalled

STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGUSR1})


@contextmanager
def handling_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def resumable() -> Iterator[None]:
    """For a command that keeps its finished work: a stop signal unwinds it, and it says so."""

    def interrupt(number: int) -> None:
        raise Signalled(signal.Signals(number).name)

    with handling_stop_signals(interrupt):
        yield
