"""Completes a recipe before its text has been tokenized, from the sizes of its inputs."""

from pathlib import Path
from typing import NamedTuple

from models.config import ModelConfig
from pipeline.data.sharding.shards import MANIFEST, Shards
from pipeline.data.sharding.stage import kind_of_data
from pipeline.data.tokenizing.sources import load_tokenizer
from pipeline.recipe import branch
from pipeline.recipe.adapters import trained_config
from pipeline.recipe.base_model import open_base, with_shape_of
from pipeline.recipe.derive import derive
from pipeline.recipe.frozen import inherit
from pipeline.recipe.schema import Recipe
from pipeline.recipe.sizing import BYTES_PER_TOKEN, Supply, vocab_size_for
from pipeline.recipe.suiting import kind_wanted, suit
from pipeline.run.data_stages import estimated_bytes, find_corpus
from pipeline.system.hardware import Hardware
from pipeline.train.checkpoints.checkpoint import newest

# Enough text never to be what limits the model, for a recipe that names none.
AMPLE_BYTES = 1 << 50


class Estimate(NamedTuple):
    recipe: Recipe
    config: ModelConfig
    supply: Supply


def estimate(given: Recipe, machine: Hardware) -> Estimate:
    """A run that has begun has its own shape and its counted tokens."""
    recipe, settings = given, given.tokenizer
    own = newest(Path(given.out)) if given.out else None
    parent = branch.parent_of(given) if given.train.continue_from and not own else None
    if base := own or parent:
        recipe = inherit(given, base.recipe) if own else branch.inherit_from_parent(given, base)
        vocab_size: int | None = base.state.model.vocab_size
    elif given.model.init_from:
        recipe = with_shape_of(given, open_base(given))
        vocab_size = recipe.model.vocab_size
    else:
        vocab_size = load_tokenizer(settings.name).vocab_size if settings.name else settings.vocab_size
    source_bytes = [AMPLE_BYTES] * len(recipe.data.shares())
    is_sharded = own and (own.run / "shards" / MANIFEST).is_file()
    corpus = find_corpus(recipe) if recipe.data.train and not is_sharded else None
    kind = kind_of_data(corpus) if corpus else kind_wanted(recipe)
    # The labels are not known until the text has been read.
    suit(recipe := recipe.model_copy(deep=True), kind, recipe.model.labels or ["0", "1"])
    if own and is_sharded:
        source_bytes = [BYTES_PER_TOKEN * text.tokens for text in Shards(own.run / "shards").training]
    elif corpus:
        for index, inputs in enumerate(corpus.sources):
            ready = [Shards(folder) for folder in inputs.shard_folders]
            source_bytes[index] = estimated_bytes(inputs) + BYTES_PER_TOKEN * sum(each.train_tokens for each in ready)
            vocab_size = ready[0].manifest.vocab_size if ready else vocab_size
    vocab_size = vocab_size or vocab_size_for(recipe, sum(source_bytes), machine)
    supply = Supply.of([size // BYTES_PER_TOKEN for size in source_bytes], recipe.data.shares(), heldout=0)
    recipe = derive(recipe, supply, vocab_size, machine)
    return Estimate(recipe, trained_config(recipe, vocab_size), supply)
