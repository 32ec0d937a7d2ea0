"""Starts several ranks on this machine, through torchrun."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from pipeline.cores import usable_cores
from pipeline.errors import Failure, UserError
from pipeline.train.world import MEETING_FILE


def launch(ranks: int, recipe_arguments: Sequence[str]) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // ranks, 1)))
    # Each rank reports its own failure. torchrun would bury that under a report of its own.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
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
        try:
            run(parse_args([*options, sys.executable, "-P", "-m", "pipeline", "train", *recipe_arguments]))
        except SignalException:
            raise Failure("Stopped by a signal. Run the same command to go on.") from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            kind = UserError if failure.exitcode == UserError.exit_code else Failure
            raise kind(f"Rank {rank} ended with exit code {failure.exitcode}.") from None
