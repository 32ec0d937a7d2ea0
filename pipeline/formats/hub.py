"""Downloads a model from the Hugging Face hub: its settings, its tokenizer and its safetensors, and nothing else."""

import re
from pathlib import Path

from pipeline.data.tokenizing import tokenizer
from pipeline.formats.names import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
SHORT_NAMES = {"gpt2": "openai-community/gpt2"}


def is_on_hub(name: str) -> bool:
    """A path into a folder that exists here is a path, even if mistyped."""
    return bool(HUB_NAME.fullmatch(SHORT_NAMES.get(name, name))) and not Path(name.partition("/")[0]).exists()


def download(name: str) -> Path:
    """Returns its folder in the hub's cache. A model that we cannot run is refused before its weights are fetched."""
    from pipeline.formats.importing import read_config, weight_files
    from pipeline.system.hub_files import Snapshot, explaining_hub

    repository, _, revision = SHORT_NAMES.get(name, name).partition("@")
    with explaining_hub(f"There is no model at {name}, and the hub gave none by that name"):
        snapshot = Snapshot(repository, CONFIG_FILE, revision or None)
        read_config(snapshot.folder, name)
        for file in (tokenizer.TOKENIZER_FILE, tokenizer.CONFIG_FILE):
            snapshot.fetch(file)
        if not snapshot.fetch(WEIGHTS_FILE) and snapshot.fetch(INDEX_FILE):
            for file in weight_files(snapshot.folder):
                snapshot.fetch(file)
    return snapshot.folder
