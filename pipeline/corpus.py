"""A run's tokenizer and shards: made when missing or out of date, and frozen once there is a checkpoint."""

from pathlib import Path

from xxhash import xxh3_64_hexdigest

from pipeline.data import bpe
from pipeline.data.sharding import Corpus, finished, shard, what_changed
from pipeline.data.shards import Shards
from pipeline.data.tokenizer import Tokenizer
from pipeline.data.tokenizer_sources import load_tokenizer
from pipeline.errors import UserError
from pipeline.files import claim, read_json, write_json
from pipeline.recipe.frozen import refusal
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoint import Checkpoint

# In a run's tokenizer folder: the settings and inputs that it came from.
ORIGIN_FILE = "origin.json"


def ready_tokenizer(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint | None) -> Tokenizer:
    """Also writes the vocabulary size into the recipe, if that was derived."""
    settings, folder = recipe.tokenizer, Path(recipe.out, "tokenizer")
    if checkpoint:
        return frozen_tokenizer(recipe, checkpoint)
    if corpus.shard_folders:
        return tokenizer_of_shards(recipe, Shards(corpus.shard_folders[0]))
    inputs = None if settings.name else xxh3_64_hexdigest(repr(corpus.labelled_files()).encode())
    origin = read_json(folder / ORIGIN_FILE) if (folder / ORIGIN_FILE).is_file() else {}
    is_local = settings.name and Path(settings.name).exists()  # and so may have changed
    same_source = (origin.get("name"), origin.get("inputs")) == (settings.name, inputs) and not is_local
    if same_source and origin["asked_size"] == settings.vocab_size:
        settings.vocab_size = origin["vocab_size"]
        return load_tokenizer(folder)

    origin = {"name": settings.name, "inputs": inputs, "asked_size": settings.vocab_size}
    if settings.name:
        tokenizer = load_tokenizer(settings.name)
    else:
        settings.vocab_size = settings.vocab_size or derived_vocab_size(recipe, corpus)
        tokenizer = bpe.learn(corpus.train.files, settings.vocab_size, corpus.val.files)
    with claim(folder, "tokenizer"):
        (folder / ORIGIN_FILE).unlink(missing_ok=True)
        tokenizer.save(folder)
        write_json(folder / ORIGIN_FILE, origin | {"vocab_size": settings.vocab_size})
    return tokenizer


def derived_vocab_size(recipe: Recipe, corpus: Corpus) -> int:
    from pipeline import hardware
    from pipeline.recipe.sizing import vocab_size_for

    return vocab_size_for(recipe, corpus.train.size, hardware.detect())


def tokenizer_of_shards(recipe: Recipe, shards: Shards) -> Tokenizer:
    if recipe.tokenizer.name:
        shards.require_tokenizer(load_tokenizer(recipe.tokenizer.name))
    if recipe.tokenizer.vocab_size not in (None, shards.manifest.vocab_size):
        raise UserError(
            f"The shards in {shards.folder} were made with another tokenizer, of {shards.manifest.vocab_size:,} "
            f"tokens, not {recipe.tokenizer.vocab_size:,}. Set tokenizer.vocab_size=null, or shard the text again."
        )
    return shards.tokenizer


def frozen_tokenizer(recipe: Recipe, checkpoint: Checkpoint) -> Tokenizer:
    settings, saved = recipe.tokenizer, checkpoint.recipe.tokenizer
    if settings.vocab_size not in (None, saved.vocab_size, checkpoint.state.model.vocab_size):
        raise refusal(
            recipe,
            f"tokenizer.vocab_size is now {settings.vocab_size}, not {checkpoint.state.model.vocab_size}",
        )
    # A hub name that is unchanged is not fetched again: the network may be gone, or the repository changed.
    needs_check = settings.name and (settings.name != saved.name or Path(settings.name).exists())
    if needs_check and load_tokenizer(str(settings.name)).digest != checkpoint.state.tokenizer:
        raise refusal(recipe, f"the tokenizer {settings.name} is not the one that it was trained with")
    recipe.tokenizer = saved
    return checkpoint.tokenizer


def shards_folder(recipe: Recipe, corpus: Corpus) -> Path:
    """One ready folder of shards is used where it stands."""
    is_ready = len(corpus.shard_folders) == 1 and not corpus.labelled_files()
    return corpus.shard_folders[0] if is_ready else Path(recipe.out, "shards")


def ready_shards(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint | None) -> Shards:
    tokenizer = ready_tokenizer(recipe, corpus, checkpoint)
    folder = shards_folder(recipe, corpus)
    if folder in corpus.shard_folders:
        shards = Shards(folder)
        shards.check_if_quick()
    elif checkpoint and (existing := finished(folder)):
        if change := what_changed(existing, corpus):
            raise refusal(recipe, change)
        shards = existing
    else:
        shards = shard(corpus, tokenizer, folder)
    if checkpoint and shards.digest != checkpoint.state.shards:
        raise refusal(recipe, f"the shards in {folder} are not the ones that it was trained on")
    return shards
