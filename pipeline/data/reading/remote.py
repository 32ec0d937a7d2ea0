"""Lists and opens the files behind a URL: an object store through fsspec, or a data set on the hub."""

import glob
import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import fsspec

from pipeline.errors import Failure, UserError

DATA_SET = re.compile(
    r"hf://(?:datasets/)?(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/?]+))?/?(?:\?(?P<query>\w+=.*))?"
)
# What each kind of store calls the thing that changes with a file's contents.
STAMPS = ("ETag", "etag", "blob_id", "md5Hash", "mtime", "LastModified", "last_modified", "updated", "created")


class Listing(NamedTuple):
    is_folder: bool
    files: dict[str, tuple[int, str]]  # each URL's size and stamp


@contextmanager
def explained(url: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f"{url} needs another package: {error}.") from None
    except UserError:
        raise
    except Exception as error:  # Each store's library has its own.
        raise UserError(
            f"{url} cannot be listed ({type(error).__name__}: {error}). Check the name, the network and your access."
        ) from None


def list_remote(url: str) -> Listing:
    with explained(url):
        if data_set := DATA_SET.fullmatch(url):
            urls = data_set_files(data_set["name"], data_set["revision"], dict(parse_qsl(data_set["query"] or "")))
            store = fsspec.filesystem("hf")
            return Listing(False, {each: size_and_stamp(store.info(each)) for each in urls})
        store, path = fsspec.core.url_to_fs(url)
        is_web = url.startswith("http")
        if not is_web and glob.has_magic(path):
            is_folder, found = False, store.glob(path, detail=True)
        elif not is_web and store.isdir(path):
            is_folder, found = True, store.find(path, detail=True)
        else:
            return Listing(False, {url: size_and_stamp(store.info(path))})
        names = sorted((name for name in found if found[name]["type"] == "file"), key=lambda name: name.split("/"))
        return Listing(is_folder, {store.unstrip_protocol(name): size_and_stamp(found[name]) for name in names})


class RemoteFile(io.RawIOBase):
    """A failing network is no damage in the file, which --skip-bad would pass over."""

    def __init__(self, url: str, closer: ExitStack) -> None:
        self.url = url
        self.file = self.attempt(lambda: closer.enter_context(fsspec.open(url, "rb", expand=False)))

    def attempt(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            raise Failure(
                f"{self.url} could not be read ({type(error).__name__}: {error}). Finished work is kept: check the "
                "network, and run the same command."
            ) from None

    def readinto(self, buffer: Any) -> int:
        return self.attempt(self.file.readinto, buffer)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.attempt(self.file.seek, offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def size_and_stamp(details: dict[str, Any]) -> tuple[int, str]:
    return int(details["size"]), next((str(details[key]) for key in STAMPS if details.get(key)), "")


def data_set_files(name: str, revision: str | None, query: dict[str, str]) -> list[str]:
    """One split's files, as the data set's card assigns them, pinned to one revision."""
    from datasets import config, load_dataset_builder

    # Each of these would call a host other than the hub.
    config.USE_PARQUET_EXPORT = config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if unknown := query.keys() - {"config", "split"}:
        raise UserError(f"hf://{name} takes ?config= and &split=, not {', '.join(unknown)}.")
    splits = load_dataset_builder(name, query.get("config"), revision=revision).config.data_files
    split = query.get("split", "train")
    if split not in splits:
        raise UserError(f"hf://{name} has no {split} split. Add ?split= and one of: {', '.join(map(str, splits))}.")
    return list(splits[split])
