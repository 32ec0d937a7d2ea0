"""Files from the Hugging Face hub, all of one revision. A file that could not be fetched is never taken for absent."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from pipeline.errors import UserError


class Snapshot:
    def __init__(self, repository: str, first_file: str, revision: str | None = None) -> None:
        self.repository = repository
        self.folder = Path(hf_hub_download(repository, first_file, revision=revision)).parent

    def fetch(self, file: str) -> bool:
        """Whether the repository has it."""
        try:
            hf_hub_download(self.repository, file, revision=self.folder.name)
        except LocalEntryNotFoundError:  # No answer came. The cache may remember an earlier "no".
            if try_to_load_from_cache(self.repository, file, revision=self.folder.name) is None:
                raise
        except EntryNotFoundError:
            return False
        return (self.folder / file).is_file()


@contextmanager
def explaining_hub(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each release of the hub's client has another HTTP library.
        if isinstance(error, UserError) or getattr(error, "errno", None):
            raise
        raise UserError(
            f"{problem} ({type(error).__name__}). Check the name, the network and, for a gated model, `hf auth login`."
        ) from None
