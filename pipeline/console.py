"""What commands tell a person. All of it goes to stderr, which leaves stdout to results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_BETWEEN_LINES = 10.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def amount(number: float) -> str:
    """1234567 as 1.23M."""
    for suffix in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}T"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


@contextmanager
def progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(share_done, text)`: a live bar on a terminal, and now and then a line in a log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn(title), BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=4, transient=True) as bar:
            task = bar.add_task("starting", total=1.0)
            yield lambda share, text: bar.update(task, completed=share, description=text)
        return

    due = time.monotonic() + 1.0

    def show(share: float, text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + SECONDS_BETWEEN_LINES
            say(f"{title} {share:4.0%}  {text}")

    yield show
