"""Prints the bytes of all the tensors that a real rank holds between its last pass and the optimizer's step."""

import gc
import json
import os
import sys

import torch

import models
from pipeline.recipe.estimate import estimate
from pipeline.run.command import recipe_of
from pipeline.system import hardware
from pipeline.train.engine import Engine
from pipeline.train.ranks.team import Team
from pipeline.train.ranks.world import World


def storages():
    gc.collect()
    tensors = [each for each in gc.get_objects() if isinstance(each, torch.Tensor) and not each.is_meta]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}


if __name__ == "__main__":
    world = World.from_environment()
    team = Team(world, 60)
    world.join(team.store)
    engines = []
    for arguments in json.loads(sys.argv[1]):
        recipe, config, _ = estimate(recipe_of(arguments, complete=False), hardware.detect())
        assert models.outline(config).parameter_count() > 1e6
        before = storages()
        engines.append(engine := Engine(config, recipe.train, world))
        engine.set_state(lambda kind, part, values: values.fill_(0.01), {})
        tokens = torch.zeros(1, 4, dtype=torch.int64)
        for step in range(2):
            for _ in range(2):
                engine.backward(engine.loss(tokens, tokens), 16)
            if step and world.leads:
                print(sum(size for place, size in storages().items() if place not in before), flush=True)
            engine.step(1.0)
    team.leave()
    os._exit(0)  # So soon after a collective, gloo's threads may still hold tensors, and would abort Python's shutdown.
