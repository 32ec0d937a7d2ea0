"""Whether a run is already over, found without torch, which would take most of the time."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from pipeline.data.corpus import Corpus
from pipeline.data.sharding.shards import CHECKSUMMED_BYTES
from pipeline.formats.names import CONFIG_FILE
from pipeline.recipe.anchoring import anchor_base
from pipeline.recipe.frozen import changed_results, inherit
from pipeline.recipe.schema import Recipe
from pipeline.recipe.sizing import Supply, count_steps
from pipeline.run.data_stages import cleaned, ready_shards
from pipeline.system.files import claim
from pipeline.train.checkpoints.checkpoint import Checkpoint, Damaged, checkpoint_folders


def finished_as_asked(given: Recipe, corpus: Corpus) -> Checkpoint | None:
    """The last checkpoint, if that is what this recipe would come to. In any doubt, the whole plan decides."""
    if not (folders := checkpoint_folders(Path(given.out))):
        return None
    with claim(Path(given.out), "run"):
        try:
            last = Checkpoint(folders[-1])
            if not last.position.finished:
                return None
            if sum(size for size, _ in last.files.values()) <= CHECKSUMMED_BYTES:
                last.verify()
        except Damaged:
            return None
        recipe = inherit(given, last.recipe)
        anchor_base(recipe)
        train, earlier = recipe.train, last.state.origin.mixed_from * recipe.train.batch_tokens
        if tokens := Supply(last.state.source_tokens, 0, 0, earlier).asked_for(train):
            count_steps(train, tokens)
        if changed_results(recipe, last.recipe):
            return None
        ready_shards(recipe, cleaned(recipe, corpus, last), last)
        return last


def is_export_of(folder: Path, checkpoint: Checkpoint) -> bool:
    try:
        with safe_open(min(folder.glob("model*.safetensors"), default=folder / "absent"), "numpy") as file:
            return (folder / CONFIG_FILE).is_file() and (file.metadata() or {}).get("source") == checkpoint.digest
    except (SafetensorError, FileNotFoundError):
        return False
