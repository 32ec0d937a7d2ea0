"""Training jobs in the background, and ways to watch and end them."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from tempfile import NamedTemporaryFile, TemporaryDirectory

import psutil
import pytest
from support import BIN, ROOT

FROMZERO = [BIN / "fromzero"]
# In the place of FROMZERO: starts at once, and has the planted faults.
FORKED = ["forked"]
FAULTY = [sys.executable, ROOT / "tests" / "faulty.py"]
TORCHRUN = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", "--no-python"]
LAUNCHERS = {
    "bare": lambda: [*FROMZERO, "train"],
    "run": lambda: [*FROMZERO, "run", "train.ranks=2"],
    "torchrun": lambda: [*TORCHRUN, *FROMZERO, "train"],
    "script": lambda: [
        "env",
        f"PATH={BIN}:{os.environ['PATH']}",
        "NODES=1",
        "RANKS_PER_NODE=2",
        ROOT / "launch" / "torchrun.sh",
    ],
    "deepspeed": lambda: [
        *(BIN / "deepspeed", "--num_accelerators=2", f"--master_port={free_port()}", "--no_python"),
        *(*FROMZERO, "train"),
    ],
}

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


class Job:
    def __init__(self, command, **variables):
        self.log = NamedTemporaryFile("r")  # noqa: SIM115
        self.known = set()
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        words = [word if isinstance(word, list) else str(word) for word in command]
        if command[0] == FORKED[0]:
            from forked import Forked

            process = Forked(words[1:], environment, self.log.name)
        else:
            with open(self.log.name, "a") as log:  # noqa: PTH123
                process = subprocess.Popen(words, stdout=log, stderr=log, env=environment, start_new_session=True)
        self.pid, self.poll, self.wait = process.pid, process.poll, process.wait
        self.process = psutil.Process(self.pid)

    def family(self):
        """Orphans stay in it."""
        with suppress(psutil.NoSuchProcess):
            self.known.update([self.process, *self.process.children(recursive=True)])
        return [each for each in self.known if not is_gone(each)]

    @property
    def printed(self):
        self.log.seek(0)
        return self.log.read()

    def reach(self, condition, **options):
        until(lambda: condition() or self.poll() is not None, **options)
        assert self.poll() is None or condition(), self.printed  # Some conditions hold only for a moment.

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
def ranks_of(count, *command, **variables):
    """With no launcher to end the others when one fails."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": free_port()} | variables
    with ExitStack() as stack:
        yield [stack.enter_context(running(*command, RANK=n, LOCAL_RANK=n, **shared)) for n in range(count)]


def finished(*command, ranks=1, exit_code=0):
    """What the first rank printed."""
    with (
        TemporaryDirectory() as folder,
        ranks_of(ranks, *FORKED, *command, FROMZERO_MEETING_FILE=f"{folder}/ranks") as jobs,
    ):
        until(lambda: any(job.poll() is not None for job in jobs), 580, pause=0.1)
        assert [job.finish(20) for job in jobs] == [exit_code] * ranks, [job.printed for job in jobs]
        return jobs[0].printed


def train_all(jobs, ranks=1):
    """Trains each list of settings in turn, with one start of the ranks."""
    return finished(*jobs, ranks=ranks)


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
