"""Which source of batches a recipe needs."""

from pipeline.data.sharding.shards import Shards
from pipeline.objectives.examples import ExampleBatches
from pipeline.objectives.masked import MaskedBatches
from pipeline.objectives.next_token import NextTokenBatches
from pipeline.objectives.source import Source
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.ranks.world import World

SOURCES: dict[str, type[Source]] = {
    "next_token": NextTokenBatches,
    "masked": MaskedBatches,
    "pairs": ExampleBatches,
    "labels": ExampleBatches,
}


def source_for(shards: Shards, recipe: Recipe, world: World, origin: Origin) -> Source:
    return SOURCES[recipe.model.config(shards.manifest.vocab_size).objective](shards, recipe, world, origin)
