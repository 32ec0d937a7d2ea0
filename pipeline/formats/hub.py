"""Downloads a model from the Hugging Face hub: its settings, its tokenizer and its safetensors, and nothing else."""

import re
from contextlib import suppress
from pathlib import Path

from pipeline.data.tokenizing import tokenizer
from pipeline.errors import UserError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
SHORT_NAMES = {"gpt2": "openai-community/gpt2"}


def is_on_hub(name: str) -> bool:
    """A path into a folder that exists here is a path, even if mistyped."""
    return bool(HUB_NAME.fullmatch(SHORT_NAMES.get(name, name))) and not Path(name.partition("/")[0]).exists()


def download(name: str) -> Path:
    """Returns its folder in the hub's cache. A model that we cannot run is refused before its weights are fetched."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    from pipeline.formats.importing import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, read_config, weight_files

    repository, _, revision = SHORT_NAMES.get(name, name).partition("@")
    try:
        folder = Path(hf_hub_download(repository, CONFIG_FILE, revision=revision or None)).parent

        def fetch(file: str) -> bool:
            with suppress(EntryNotFoundError):
                hf_hub_download(repository, file, revision=folder.name)
            return (folder / file).is_file()

        read_config(folder, name)
        for file in (tokenizer.TOKENIZER_FILE, tokenizer.CONFIG_FILE):
            fetch(file)
        if not fetch(WEIGHTS_FILE) and fetch(INDEX_FILE):
            for file in weight_files(folder):
                hf_hub_download(repository, file, revision=folder.name)
    except (OSError, ValueError, EntryNotFoundError, HfHubHTTPError) as error:
        raise UserError(
            f"There is no model at {name}, and the hub gave none by that name ({type(error).__name__}). "
            "Check the name, the network and, for a gated model, `hf auth login`."
        ) from None
    return folder
