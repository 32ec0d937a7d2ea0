"""The weights that a new run starts from: another model's, or drawn at random and perhaps primed from the text."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import models
from models.layers.initial import draw
from models.layers.neighbours import neighbour_weights
from models.layers.priming import primed_weights
from pipeline.data.sharding.shards import Shards
from pipeline.objectives.order import window_starts
from pipeline.recipe.adapters import trained_config
from pipeline.recipe.base_model import open_base
from pipeline.recipe.schema import Recipe

PRIMING_TOKENS = 8_000_000


def initial_weights(recipe: Recipe, shards: Shards) -> Callable[[str, int, int], Tensor]:
    """From a parameter's name, a start and a stop, to those elements of the flattened parameter."""
    outline = models.outline(trained_config(recipe, shards.manifest.vocab_size))

    def drawn(name: str, start: int, stop: int) -> Tensor:
        return draw(outline.initial(name), recipe.seed, name, start, stop)

    if recipe.model.init_from:
        base = open_base(recipe)
        theirs = {name for name, _ in models.outline(base.config).named_parameters()} - base.lacking
        if base.config.labels != outline.config.labels:
            theirs -= {"classifier.weight", "classifier.bias"}
        return lambda name, start, stop: (
            base.weight(name).flatten()[start:stop] if name in theirs else drawn(name, start, stop)
        )

    def whole(name: str) -> Tensor:
        shape = outline.get_parameter(name).shape
        return drawn(name, 0, shape.numel()).view(shape)

    primed = {}
    if recipe.train.prime and recipe.model.family == "bert":
        primed = neighbour_weights(outline.config, whole)
    elif recipe.train.prime:
        primed = primed_weights(outline.config, priming_windows(recipe, shards), whole)
    return lambda name, start, stop: primed[name].flatten()[start:stop] if name in primed else drawn(name, start, stop)


def priming_windows(recipe: Recipe, shards: Shards) -> Tensor:
    """Those that each source's first epoch reads last, so that a shorter run meets none of them again."""
    context, rows = recipe.model.context, []
    for text, share in zip(shards.training, recipe.data.shares(), strict=True):
        end = text.tokens // context
        samples = np.arange(max(end - math.ceil(share * PRIMING_TOKENS / context), 0), end)
        starts = np.sort(window_starts(samples, text.tokens, context, recipe.seed))
        rows += [text.read(start, context + 1) for start in starts.tolist()]
    return torch.from_numpy(np.stack(rows).astype(np.int64))
