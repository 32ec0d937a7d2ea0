"""Runs the `train` stage for several recipes, in one process per rank."""

import json
import sys

import faulty
import torch.distributed as dist

from pipeline.run import recipe_of
from pipeline.train import job
from pipeline.train.world import World

if __name__ == "__main__":
    faulty.install()
    # DeepSpeed remembers its first process group, so all of the jobs share that one.
    join = World.join
    World.join = lambda self, store: dist.is_initialized() or join(self, store)
    destroy, dist.destroy_process_group = dist.destroy_process_group, dist.barrier
    for arguments in json.loads(sys.argv[1]):
        job.train(recipe_of(arguments))
    destroy()
