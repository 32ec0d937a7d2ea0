"""Keeps two jobs from writing one folder. It is a lease, since cluster file systems may have no `flock`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.console import say
from pipeline.errors import Lost, UserError

LEASE_FILE = ".fromzero.lock"
RENEWAL_SECONDS = 1
# A dead job's lease ends at once on its own machine, and after this long on another.
LEASE_SECONDS = 30

held: set[Path] = set()


@contextmanager
def lease(folder: Path) -> Iterator[None]:
    from filelock import SoftFileLease, Timeout

    def give_way(_: object) -> None:
        if path in held:
            say(f"Error: This job has lost its hold on {folder}, which another may be writing. Run the same command.")
            os._exit(Lost.exit_code)

    path = folder.absolute() / LEASE_FILE
    lock = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=RENEWAL_SECONDS, on_compromise=give_way)
    renewals: set[int] = set()
    tell_at = time.monotonic() + 4 * RENEWAL_SECONDS

    def holder_is_alive() -> bool:
        nonlocal tell_at
        with suppress(FileNotFoundError), path.open() as file:  # NFS refreshes a file's times when it is opened.
            renewals.add(os.fstat(file.fileno()).st_mtime_ns)
        if time.monotonic() > tell_at:
            tell_at = float("inf")
            say(f"Waiting up to {LEASE_SECONDS} seconds to see whether the last job in {folder} is dead.")
        return len(renewals) > 2

    try:
        lock.acquire(timeout=3 * LEASE_SECONDS, cancel_check=holder_is_alive)
    except Timeout:
        raise UserError(f"Another job is writing {folder}. Wait for it, or name another `out`.") from None
    held.add(path)
    try:
        yield
    finally:
        held.discard(path)
        lock.release()


def drop_leases() -> None:
    """For a process that is about to end without unwinding."""
    while held:
        held.pop().unlink(missing_ok=True)
