"""Training jobs in the background, and ways to watch and end them."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from tempfile import NamedTemporaryFile

import psutil
import pytest
from support import BIN, ROOT

FROMZERO = [BIN / "fromzero"]
FAULTY = [sys.executable, ROOT / "tests" / "faulty.py"]
TORCHRUN = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", "--no-python"]

needs_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root, on Linux")


def plant(run, *faults):
    run.with_name(f"{run.name}.faults.json").write_text(json.dumps(faults))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)
    return result


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    return True


class Job(psutil.Popen):
    def __init__(self, command, **variables):
        self.log = NamedTemporaryFile("r")  # noqa: SIM115
        self.known = set()
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with open(self.log.name, "a") as log:  # noqa: PTH123
            super().__init__(list(map(str, command)), stdout=log, stderr=log, env=environment, start_new_session=True)

    def family(self):
        """Orphans stay in it."""
        with suppress(psutil.NoSuchProcess):
            self.known.update([psutil.Process(self.pid), *self.children(recursive=True)])
        return [each for each in self.known if not is_gone(each)]

    @property
    def printed(self):
        self.log.seek(0)
        return self.log.read()

    def reach(self, condition, **options):
        until(lambda: condition() or self.poll() is not None, **options)
        assert condition(), self.printed

    def finish(self, seconds=120):
        """Its exit code, once all of its processes have ended."""
        with suppress(AssertionError):
            until(lambda: not self.family(), seconds, pause=0.1)
        assert not self.family(), self.printed
        return self.wait()

    def kill_all(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.finish()


@contextmanager
def running(*command, **variables):
    job = Job(command, **variables)
    try:
        yield job
    finally:
        job.kill_all()


@contextmanager
def two_ranks(*command):
    """With no launcher to end one when the other fails."""
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    with running(*command, RANK=0, **shared) as first, running(*command, RANK=1, LOCAL_RANK=1, **shared) as second:
        yield first, second


@contextmanager
def namespace(name):
    """A network of its own, from which nothing else can be reached. Yields what to put before a command."""
    name = f"fromzero-{name}-{os.getpid()}"
    if subprocess.run(["ip", "netns", "add", name]).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        yield ["ip", "netns", "exec", name]
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)
