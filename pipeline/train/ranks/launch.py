"""Starts several ranks on this machine, through torchrun."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed.elastic.multiprocessing import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from pipeline.console import say
from pipeline.errors import Lost, Stopped
from pipeline.system.cores import usable_cores
from pipeline.system.signals import resumable
from pipeline.train.checkpoints.checkpoint import checkpoint_folders
from pipeline.train.ranks.team import MEETING_FILE

# In a row, with no new checkpoint between them.
MOST_RESTARTS = 3
# After a stop signal, torchrun kills the ranks, saved or not.
SHUTDOWN_SECONDS = 600


def launch(ranks: int, recipe_arguments: Sequence[str], out: Path) -> None:
    """Starts again if a rank dies or hangs. torchrun's own restarts would also repeat a mistake."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // ranks, 1)))
    leave_time_to_save()
    # The ranks report their own end. torchrun would bury that under a report of its own.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    restarts = 0
    while True:
        before = checkpoint_folders(out)
        try:
            return start_ranks(ranks, recipe_arguments)
        except SignalException:
            sys.exit(Stopped.exit_code)
        except ChildFailedError as error:
            rank, failure = min(error.failures.items(), key=lambda each: each[1].exitcode)
        if failure.exitcode < 0:
            say(f"Error: Rank {rank} was killed by {signal.Signals(-failure.exitcode).name}.")
        elif failure.exitcode != Lost.exit_code:
            sys.exit(failure.exitcode)
        restarts = 1 + restarts * (checkpoint_folders(out) == before)
        if restarts > MOST_RESTARTS:
            raise Lost(f"{MOST_RESTARTS} restarts saved nothing. If host memory ran out, lower train.micro_batch.")
        say("Restarting.")


def leave_time_to_save() -> None:
    """torch 2.11 has no setting for this."""
    close = PContext.close

    def patiently(ranks: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        close(ranks, death_sig, SHUTDOWN_SECONDS if isinstance(sys.exception(), SignalException) else timeout)

    PContext.close = patiently  # type: ignore[assignment, method-assign]


@resumable()  # which takes torchrun's signal handlers away again
def start_ranks(ranks: int, recipe_arguments: Sequence[str]) -> None:
    with TemporaryDirectory(prefix="fromzero-") as scratch:
        # torchrun's TCP store listens on every interface, so it and the ranks meet in files instead.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        os.environ[MEETING_FILE] = str(Path(scratch, "ranks"))
        options = [
            f"--nproc-per-node={ranks}",
            "--rdzv-backend=c10d",
            "--rdzv-conf=store_type=file",
            f"--rdzv-endpoint={Path(scratch, 'agent')}",
            "--local-addr=127.0.0.1",
            f"--log-dir={scratch}",
            "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1",
            "--no-python",
        ]
        # -P: a models.py in the user's folder is not ours.
        run(parse_args([*options, sys.executable, "-P", "-m", "pipeline", "train", *recipe_arguments]))
