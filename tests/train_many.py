"""Runs the `train` stage for several recipes, in one process per rank."""

import json
import sys

import torch.distributed as dist

from pipeline.recipe.load import load_recipe
from pipeline.train import job
from pipeline.train.world import World

if __name__ == "__main__":
    world = World.from_environment()
    store = world.meet()
    world.join(store)
    # DeepSpeed remembers its first process group, so all of the jobs share this one.
    World.join = lambda self, store: None
    destroy, dist.destroy_process_group = dist.destroy_process_group, dist.barrier
    for index, arguments in enumerate(json.loads(sys.argv[1])):
        World.meet = lambda self, index=index: dist.PrefixStore(f"job-{index}", store)
        job.train(load_recipe(arguments))
    destroy()
