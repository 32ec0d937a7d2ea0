"""From the files, folders, globs and URLs that a user names to a list of files in a stable order."""

import codecs
import glob
import os
import re
import stat
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline.data.reading.model import FORMATS, InputFile, Reading, suffixes
from pipeline.errors import UserError
from pipeline.system.files import kind_of, read_json

STANDARD_LIBRARY = "python:stdlib"
CLEAN_MANIFEST = "manifest.json"
URL = re.compile(r"[a-z][a-z0-9+]+://")
# Read as plain text, these would train on their packaging.
UNREAD_SUFFIXES = {".zip", ".tar", ".tgz", ".7z", ".pdf", ".docx", ".xlsx", ".epub", ".rtf", ".warc", ".lz4"}
# Among files of records, these describe the data and are not part of it.
PAPERWORK = re.compile(r"(readme|licen[cs]e)\.(md|txt)|dataset_(infos?|dict)\.json", re.IGNORECASE)


class Inputs(NamedTuple):
    files: list[InputFile]
    shard_folders: list[Path]
    left_out: int = 0  # files of other kinds

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def anchored(name: str) -> str:
    """The same input, named so that it is found from any working folder."""
    if name == STANDARD_LIBRARY or URL.match(name):
        return name
    path = Path(name).expanduser()
    is_pattern = not path.exists() and glob.has_magic(name)
    return str(Path(glob.escape(str(Path.cwd()))) / path if is_pattern else path.absolute())


def find_inputs(names: Iterable[str], reading: Reading) -> Inputs:
    """Each name must yield some text."""
    try:
        encoding = codecs.lookup(reading.encoding).name.removesuffix("-sig")
        b"".decode(encoding), "".encode(encoding)
    except LookupError:
        raise UserError(f"{reading.encoding!r} is not an encoding. Some are utf-8, utf-16 and cp1252.") from None
    parts = []
    for name in names:
        local_name, settings = name.removeprefix("file://"), reading._replace(encoding=encoding)
        parts.append((find_remote if URL.match(local_name) else find_local)(local_name, settings))
        if not parts[-1].size and not parts[-1].shard_folders:
            raise UserError(
                f"{name} is empty: it holds no text to read. A folder's files must end in one of "
                f"{' '.join(FORMATS)}. For other plain text, name a glob such as 'code/**/*.py'."
            )
    return join(parts)


def find_aligned(source: str, target: str, reading: Reading) -> Inputs:
    """Several files on each side go together in their sorted order."""
    sources, targets = (find_inputs([name], reading).files for name in (source, target))
    if not 0 < len(sources) == len(targets):
        raise UserError(f"{source} names {len(sources)} text files, and {target} {len(targets)}. Give one for each.")
    if set(map(identity, sources)) & set(map(identity, targets)):
        raise UserError(f"{source} and {target} are the same text. Name the file of sources and that of their targets.")
    return Inputs([file._replace(partner=partner) for file, partner in zip(sources, targets, strict=True)], [])


def join(parts: list[Inputs]) -> Inputs:
    """A file that is named twice is read once."""
    files: dict[str, InputFile] = {}
    for part in parts:
        for file in part.files:
            files.setdefault(identity(file), file)
    folders = dict.fromkeys(folder for part in parts for folder in part.shard_folders)
    return Inputs(list(files.values()), list(folders), sum(part.left_out for part in parts))


def identity(file: InputFile) -> str:
    """Equal for two names of one file. Its pairs with another file, or from other fields, are other text."""
    if file.reading.target:
        plain = file._replace(reading=Reading(), partner=None)
        return repr(
            (identity(plain), file.partner and identity(file.partner._replace(reading=Reading())), file.reading.fields)
        )
    if file.is_remote:
        return file.path
    status = os.stat(file.path)  # noqa: PTH116 (Path is several times slower, and there may be millions)
    return f"{status.st_dev}:{status.st_ino}" if status.st_ino else file.path


def find_remote(url: str, reading: Reading) -> Inputs:
    from pipeline.data.reading.remote import list_remote

    listing = list_remote(url)
    urls = select(list(listing.files)) if listing.is_folder else map(require_readable, listing.files)
    files = [InputFile(each, *listing.files[each], reading) for each in urls]
    return Inputs(files, [], len(listing.files) - len(files))


def find_local(name: str, reading: Reading) -> Inputs:
    files, shard_folders, left_out = [], [], 0
    for match in expand(name):
        kind = kind_of(match)
        if kind == "shards":
            shard_folders.append(match.resolve())
        elif kind == "clean":
            files += [file for _, file in cleaned_files(match)]
        elif match.is_dir():
            inside = list(walk(match.absolute(), set()))
            wanted = select(inside)
            left_out += len(inside) - len(wanted)
            files += [describe(path, reading) for path in wanted]
        else:
            files.append(describe(require_readable(str(match.absolute())), reading))
    return Inputs(files, shard_folders, left_out)


def cleaned_files(folder: Path) -> list[tuple[int, InputFile]]:
    """What `clean` kept, with the source that each file came from. They carry their own way of being read."""
    if not (folder / CLEAN_MANIFEST).is_file():
        raise UserError(f"{folder} is unfinished. Run `clean` again, without --part, to finish it.")
    return [
        (part["source"], describe(str(folder.absolute() / part["name"]), Reading(part["field"])))
        for part in read_json(folder / CLEAN_MANIFEST)["parts"]
    ]


def expand(name: str) -> list[Path]:
    if name == STANDARD_LIBRARY:
        return standard_library()
    path = Path(name).expanduser()
    if name and path.exists():
        return [path]
    # A wide pattern must not feed a run its own metrics. One that starts inside our output is meant.
    start = next((folder for folder in path.absolute().parents if not glob.has_magic(str(folder))), None)

    @cache
    def is_output(folder: Path) -> bool:
        return folder not in (start, folder.parent) and (kind_of(folder) is not None or is_output(folder.parent))

    # Path.glob takes no absolute pattern.
    found = map(Path, glob.glob(str(path), recursive=True) if name else [])  # noqa: PTH207
    matches = sorted(match for match in found if not is_output(match.absolute().parent))
    if not matches:
        raise UserError(f"No file or folder matches {name!r} (looked from {Path.cwd()}). Check the path.")
    return matches


def walk(folder: Path, visited: set[Path]) -> Iterator[str]:
    """Every file below the folder, except hidden ones and our own output. Links are followed once."""
    if folder.resolve() in visited or kind_of(folder) is not None:
        return
    visited.add(folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith("."):
            yield from walk(Path(entry), visited) if entry.is_dir() else [entry.path]


def select(paths: list[str]) -> list[str]:
    """Of a folder's files, those that hold its text. Of one that `datasets` saved, that is its train split."""
    known = {path: FORMATS[suffix] for path in paths if (suffix := suffixes(path)[0]) in FORMATS}
    beside_records = {path.rpartition("/")[0] for path, kind in known.items() if kind != "text"}
    has_splits = {path.removesuffix("/dataset_dict.json") for path in paths if path.endswith("/dataset_dict.json")}

    def is_wanted(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if f"{folder}/state.json" in known and f"{folder}/dataset_info.json" in known:
            parent, _, split = folder.rpartition("/")
            return (
                name.startswith("data") and name.endswith(".arrow") and (parent not in has_splits or split == "train")
            )
        return not name.startswith(".") and not (beside_records and PAPERWORK.fullmatch(name))

    return list(filter(is_wanted, known))


def require_readable(path: str) -> str:
    if (suffix := suffixes(path)[0]) in UNREAD_SUFFIXES:
        raise UserError(f"{path}: {suffix} files cannot be read. Unpack it, or convert it to .jsonl or .txt.")
    return path


def describe(path: str, reading: Reading) -> InputFile:
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is a pipe or a device. Save the text in an ordinary file.")
    return InputFile(path, status.st_size, str(status.st_mtime_ns), reading)


def standard_library() -> list[Path]:
    """The running Python's own modules, less its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    unwanted = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}
    paths = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - unwanted
        paths += [Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name]
    return sorted(path for path in paths if path.is_file())
