"""A run's data stages: redone when missing or out of date, and frozen once there is a checkpoint."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

from pydantic import TypeAdapter
from xxhash import xxh3_64_hexdigest

from models.traits import USUAL_FAMILY, traits_of
from pipeline.console import say
from pipeline.data.account import account, tell
from pipeline.data.cleaning import stage as cleaning_stage
from pipeline.data.cleaning.settings import Cleaning
from pipeline.data.corpus import Corpus
from pipeline.data.reading.inputs import URL, Inputs, cleaned_files, find_aligned, find_inputs, join
from pipeline.data.sharding import stage as sharding
from pipeline.data.sharding.shards import Shards
from pipeline.data.tokenizing import bpe
from pipeline.data.tokenizing.sampling import draw_sample
from pipeline.data.tokenizing.sources import load_tokenizer
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.data.work import Share
from pipeline.errors import UserError
from pipeline.recipe.branch import parent_of
from pipeline.recipe.frozen import refusal
from pipeline.recipe.schema import Input, Recipe
from pipeline.system.files import WORK, claim, kind_of, read_json, write_json, write_text
from pipeline.system.lease import LEASE_FILE
from pipeline.train.checkpoints.checkpoint import Checkpoint, newest

# In a run's tokenizer folder: the settings and inputs that it came from.
ORIGIN_FILE = "origin.json"
LISTINGS = ".listings"
# Text in a compressed or columnar file is about this many times the file's size.
PACKING = 3


def find_corpus(recipe: Recipe) -> Corpus:
    data = recipe.data
    train, val = ([find_entry(recipe, each) for each in side] for side in (data.train, data.val))
    return Corpus.of(train if data.is_mixture else [join(train)], join(val))


def find_entry(recipe: Recipe, entry: Input) -> Inputs:
    """A run remembers the files behind a URL, so that it can train on their shards with no network."""
    reading = recipe.data.reading(entry)
    if entry.target_path:
        return find_aligned(entry.path, entry.target_path, reading)
    if not (URL.match(entry.path) and recipe.out and kind_of(Path(recipe.out)) == "run"):
        return find_inputs([entry.path], reading)
    memory = Path(recipe.out, LISTINGS, f"{xxh3_64_hexdigest(repr((entry.path, reading)).encode())}.json")
    adapter = TypeAdapter(Inputs)
    try:
        found = find_inputs([entry.path], reading)
    except UserError:
        if not memory.is_file():
            raise
        say(f"{entry.path} cannot be listed from here, so it is taken to be as it was.")
        return adapter.validate_json(memory.read_bytes())
    if not memory.is_file() or memory.read_bytes() != adapter.dump_json(found):
        memory.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # Another part has just done the same.
            write_text(memory, adapter.dump_json(found).decode())
    return found


def borrow_from_parent(recipe: Recipe) -> None:
    """A branch begins with hard links to its parent's stages, which are redone only if its text differs."""
    parent = parent_of(recipe)
    for name in ["shards", LISTINGS, *["clean"] * recipe.clean.enabled]:
        own, aside = Path(recipe.out, name), Path(recipe.out, f".{name}-{uuid4().hex}")
        with suppress(OSError):  # such as another file system
            if not own.exists():
                ignore = shutil.ignore_patterns(LEASE_FILE, WORK)
                shutil.copytree(parent.run / name, aside, copy_function=os.link, ignore=ignore).rename(own)
        shutil.rmtree(aside, ignore_errors=True)


def cleaning_of(recipe: Recipe) -> Cleaning:
    return Cleaning.of(**recipe.clean.model_dump(exclude={"enabled"}))


def cleaned(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint | None) -> Corpus:
    """The corpus as the later stages read it. The validation text is never cleaned."""
    if recipe.train.continue_from and not checkpoint:
        borrow_from_parent(recipe)
    if not recipe.clean.enabled:
        return corpus
    folder, training_text = Path(recipe.out, "clean"), Corpus.of(corpus.sources)
    cleaning = cleaning_of(recipe)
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
        return frozen_tokenizer(recipe, checkpoint, partial(refusal, recipe))
    if recipe.train.continue_from:
        refuse = "A run that continues from a checkpoint keeps its tokenizer, but {}. Leave that out.".format
        return frozen_tokenizer(recipe, parent_of(recipe), lambda change: UserError(refuse(change)))
    if recipe.model.init_from:
        return tokenizer_of_base(recipe)
    if corpus.shard_folders:
        return tokenizer_of_shards(recipe, Shards(corpus.shard_folders[0]))
    family = recipe.model.family or USUAL_FAMILY[sharding.kind_of_data(corpus)]
    wanted = [*settings.special_tokens, *traits_of(family).special_tokens]
    lessons = corpus.files(), recipe.data.shares(), wanted
    inputs = None if settings.name else xxh3_64_hexdigest(repr(lessons).encode())
    origin = read_json(folder / ORIGIN_FILE) if (folder / ORIGIN_FILE).is_file() else {}
    is_local = settings.name and Path(settings.name).exists()  # and so may have changed
    same_source = (origin.get("name"), origin.get("inputs")) == (settings.name, inputs) and not is_local
    if same_source and settings.vocab_size in (origin["asked_size"], origin["vocab_size"]):
        settings.vocab_size = origin["vocab_size"]
        return load_tokenizer(folder)

    is_same_name = origin.get("name") == settings.name
    origin = {"name": settings.name, "inputs": inputs, "asked_size": settings.vocab_size}
    if settings.name:
        tokenizer = load_tokenizer(settings.name)
        if is_same_name and load_tokenizer(folder).digest == tokenizer.digest:
            return tokenizer
    else:
        settings.vocab_size = settings.vocab_size or derived_vocab_size(recipe, corpus)
        specials = bpe.checked_specials(wanted, settings.vocab_size)
        sample = draw_sample(corpus, [float(share) for share in recipe.data.shares()])
        tokenizer = bpe.learn(sample, settings.vocab_size, specials)
        tell(account(sample.counts))
    with claim(folder, "tokenizer"):
        (folder / ORIGIN_FILE).unlink(missing_ok=True)
        tokenizer.save(folder)
        write_json(folder / ORIGIN_FILE, origin | {"vocab_size": settings.vocab_size})
    return tokenizer


def estimated_bytes(inputs: Inputs) -> int:
    files = [each for file in inputs.files for each in (file, file.partner) if each]
    return sum(file.size * (PACKING if file.compression or file.format == "parquet" else 1) for file in files)


def derived_vocab_size(recipe: Recipe, corpus: Corpus) -> int:
    from pipeline.recipe.sizing import vocab_size_for
    from pipeline.system import hardware

    return vocab_size_for(recipe, sum(map(estimated_bytes, corpus.sources)), hardware.detect())


def tokenizer_of_base(recipe: Recipe) -> Tokenizer:
    from pipeline.recipe.base_model import open_base

    settings, tokenizer = recipe.tokenizer, open_base(recipe).tokenizer
    is_other = settings.name and load_tokenizer(settings.name).digest != tokenizer.digest
    if is_other or settings.special_tokens or settings.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(f"{recipe.model.init_from} has a tokenizer of its own. Leave out the tokenizer section.")
    return tokenizer


def tokenizer_of_shards(recipe: Recipe, shards: Shards) -> Tokenizer:
    if recipe.tokenizer.name:
        shards.require_tokenizer(load_tokenizer(recipe.tokenizer.name))
    if recipe.tokenizer.vocab_size not in (None, shards.manifest.vocab_size):
        raise UserError(
            f"The shards in {shards.folder} were made with another tokenizer, of {shards.manifest.vocab_size:,} "
            f"tokens, not {recipe.tokenizer.vocab_size:,}. Set tokenizer.vocab_size=null, or shard the text again."
        )
    return shards.tokenizer


def frozen_tokenizer(recipe: Recipe, checkpoint: Checkpoint, refuse: Callable[[str], UserError]) -> Tokenizer:
    settings, saved, size = recipe.tokenizer, checkpoint.recipe.tokenizer, checkpoint.state.model.vocab_size
    if settings.vocab_size not in (None, saved.vocab_size, size):
        raise refuse(f"tokenizer.vocab_size is now {settings.vocab_size}, not {size}")
    if settings.special_tokens not in ([], saved.special_tokens):
        raise refuse("tokenizer.special_tokens has changed")
    # A hub name that is unchanged is not fetched again: the network may be gone, or the repository changed.
    needs_check = settings.name and (settings.name != saved.name or Path(settings.name).exists())
    if needs_check and load_tokenizer(str(settings.name)).digest != checkpoint.state.tokenizer:
        raise refuse(f"the tokenizer {settings.name} is not the one that it was trained with")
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
    shards.require_tokenizer(tokenizer)
    return shards


def run_stages(recipe: Recipe, until: str, share: Share, only_match: bool) -> None:
    """A part, or the matching, is one step of the last stage. The stages before it must be done."""
    out = Path(recipe.out)
    with claim(out, "run", alone=share.part is None):
        corpus, checkpoint = find_corpus(recipe), newest(out)
        if until == "clean" and (share.part or only_match) and recipe.clean.enabled and not checkpoint:
            cleaning_stage.clean(Corpus.of(corpus.sources), cleaning_of(recipe), out / "clean", share, only_match)
            return
        corpus = cleaned(recipe, corpus, checkpoint)
        if until == "shard" and share.part and corpus.files() and not checkpoint:
            sharding.shard(corpus, ready_tokenizer(recipe, corpus, None), out / "shards", share)
        elif until != "clean":
            (ready_tokenizer if until == "tokenizer" else ready_shards)(recipe, corpus, checkpoint)
