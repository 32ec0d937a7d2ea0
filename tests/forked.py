"""Real processes that start at once, since they are forked from one that has already imported torch and DeepSpeed."""

import gc
import multiprocessing
import os
import sys

import faulty
import torch
import torch.distributed as dist

from pipeline.cli import main
from pipeline.run.command import recipe_of
from pipeline.train import job
from pipeline.train.ranks.world import World

# CUDA does not survive a fork.
context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
context.set_forkserver_preload(["torch._dynamo", "deepspeed", "pipeline.train.job", "pytest", "zarr"])


def train_each(jobs):
    # DeepSpeed remembers its first process group, so all of the jobs share that one.
    join = World.join
    World.join = lambda self, store: dist.is_initialized() or join(self, store)
    dist.destroy_process_group = dist.barrier
    for arguments in jobs:
        job.train(recipe_of(arguments))


def enter(arguments, environment, log):
    gc.freeze()
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    faulty.install()
    (train_each if isinstance(arguments[0], list) else main)(arguments)


class Forked:
    """Like a Popen of fromzero with these arguments or, given lists of settings, of training each in turn."""

    def __init__(self, arguments, environment, log):
        self.process = context.Process(target=enter, args=(arguments, environment, log))
        self.process.start()
        self.pid = self.process.pid

    def poll(self):
        return self.process.exitcode

    def wait(self):
        self.process.join()
        return self.process.exitcode
