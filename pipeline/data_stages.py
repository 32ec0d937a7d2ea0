"""A run's data stages: redone when missing or out of date, and frozen once there is a checkpoint."""

from pathlib import Path

from xxhash import xxh3_64_hexdigest

from pipeline.data import bpe, sharding
from pipeline.data.account import account, tell
from pipeline.data.cleaning import stage as cleaning_stage
from pipeline.data.cleaning.settings import Cleaning
from pipeline.data.corpus import Corpus
from pipeline.data.reading.inputs import Inputs, cleaned_files, find_inputs, join
from pipeline.data.sampling import draw_sample
from pipeline.data.shards import Shards
from pipeline.data.tokenizer import Tokenizer
from pipeline.data.tokenizer_sources import load_tokenizer
from pipeline.data.work import Share
from pipeline.errors import UserError
from pipeline.files import claim, read_json, write_json
from pipeline.recipe.frozen import refusal
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoint import Checkpoint

# In a run's tokenizer folder: the settings and inputs that it came from.
ORIGIN_FILE = "origin.json"
# Text in a compressed or columnar file is about this many times the file's size.
PACKING = 3


def find_corpus(recipe: Recipe) -> Corpus:
    data = recipe.data
    train, val = ([find_inputs([each.path], data.reading(each)) for each in side] for side in (data.train, data.val))
    return Corpus.of(train if data.is_mixture else [join(train)], join(val))


def cleaned(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint | None) -> Corpus:
    """The corpus as the later stages read it. The validation text is never cleaned."""
    if not recipe.clean.enabled:
        return corpus
    folder, training_text = Path(recipe.out, "clean"), Corpus.of(corpus.sources)
    cleaning = Cleaning.of(**recipe.clean.model_dump(exclude={"enabled"}))
    if checkpoint and not checkpoint.recipe.clean.enabled:
        raise refusal(recipe, "its text was not cleaned")
    done = cleaning_stage.finished(folder)
    if checkpoint and done and (change := cleaning_stage.difference(done, training_text, cleaning)):
        raise refusal(recipe, change)
    cleaning_stage.clean(training_text, cleaning, folder, Share())
    sources = [Inputs([], []) for _ in corpus.sources]
    for source, file in cleaned_files(folder):
        sources[source].files.append(file)
    for before, after in zip(corpus.sources, sources, strict=True):
        if not after.files:
            raise UserError(f"Cleaning left nothing of {before.files[0].path}. See why in {folder / 'dropped'}.")
    return Corpus(sources, corpus.val)


def ready_tokenizer(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint | None) -> Tokenizer:
    """Also writes the vocabulary size into the recipe, if that was derived."""
    settings, folder = recipe.tokenizer, Path(recipe.out, "tokenizer")
    if checkpoint:
        return frozen_tokenizer(recipe, checkpoint)
    if corpus.shard_folders:
        return tokenizer_of_shards(recipe, Shards(corpus.shard_folders[0]))
    lessons = corpus.files(), recipe.data.shares(), settings.special_tokens
    inputs = None if settings.name else xxh3_64_hexdigest(repr(lessons).encode())
    origin = read_json(folder / ORIGIN_FILE) if (folder / ORIGIN_FILE).is_file() else {}
    is_local = settings.name and Path(settings.name).exists()  # and so may have changed
    same_source = (origin.get("name"), origin.get("inputs")) == (settings.name, inputs) and not is_local
    if same_source and settings.vocab_size in (origin["asked_size"], origin["vocab_size"]):
        settings.vocab_size = origin["vocab_size"]
        return load_tokenizer(folder)

    origin = {"name": settings.name, "inputs": inputs, "asked_size": settings.vocab_size}
    if settings.name:
        tokenizer = load_tokenizer(settings.name)
    else:
        settings.vocab_size = settings.vocab_size or derived_vocab_size(recipe, corpus)
        specials = bpe.checked_specials(settings.special_tokens, settings.vocab_size)
        sample = draw_sample(corpus, [float(share) for share in recipe.data.shares()])
        tokenizer = bpe.learn(sample, settings.vocab_size, specials)
        tell(account(sample.counts))
    with claim(folder, "tokenizer"):
        (folder / ORIGIN_FILE).unlink(missing_ok=True)
        tokenizer.save(folder)
        write_json(folder / ORIGIN_FILE, origin | {"vocab_size": settings.vocab_size})
    return tokenizer


def estimated_bytes(inputs: Inputs) -> int:
    return sum(file.size * (PACKING if file.compression or file.format == "parquet" else 1) for file in inputs.files)


def derived_vocab_size(recipe: Recipe, corpus: Corpus) -> int:
    from pipeline import hardware
    from pipeline.recipe.sizing import vocab_size_for

    return vocab_size_for(recipe, sum(map(estimated_bytes, corpus.sources)), hardware.detect())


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
    settings, saved, size = recipe.tokenizer, checkpoint.recipe.tokenizer, checkpoint.state.model.vocab_size
    if settings.vocab_size not in (None, saved.vocab_size, size):
        raise refusal(recipe, f"tokenizer.vocab_size is now {settings.vocab_size}, not {size}")
    if settings.special_tokens not in ([], saved.special_tokens):
        raise refusal(recipe, "tokenizer.special_tokens has changed")
    # A hub name that is unchanged is not fetched again: the network may be gone, or the repository changed.
    needs_check = settings.name and (settings.name != saved.name or Path(settings.name).exists())
    if needs_check and load_tokenizer(str(settings.name)).digest != checkpoint.state.tokenizer:
        raise refusal(recipe, f"the tokenizer {settings.name} is not the one that it was trained with")
    recipe.tokenizer = saved
    return checkpoint.tokenizer


def shards_folder(recipe: Recipe, corpus: Corpus) -> Path:
    """One ready folder of shards is used where it stands."""
    folders = corpus.shard_folders
    is_ready = len(folders) == 1 and not corpus.files() and len(Shards(folders[0]).training) == 1
    return folders[0] if is_ready else Path(recipe.out, "shards")


def ready_shards(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint | None) -> Shards:
    tokenizer = ready_tokenizer(recipe, corpus, checkpoint)
    folder = shards_folder(recipe, corpus)
    if folder in corpus.shard_folders:
        shards = Shards(folder)
        shards.check_if_quick()
    elif checkpoint and (existing := sharding.finished(folder)):
        if change := sharding.difference(existing, corpus):
            raise refusal(recipe, change)
        shards = existing
    else:
        sharding.shard(corpus, tokenizer, folder, Share())
        shards = Shards(folder)
    if checkpoint and shards.digest != checkpoint.state.shards:
        raise refusal(recipe, f"the shards in {folder} are not the ones that it was trained on")
    return shards
