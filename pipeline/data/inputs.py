"""From the files, folders and globs that a user names to a list of files in a stable order."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import UserError
from pipeline.files import kind_of

STANDARD_LIBRARY = "python:stdlib"
TEXT_SUFFIXES = {".txt", ".text", ".md"}
RECORD_SUFFIXES = {".jsonl", ".ndjson"}
# Read as plain text, these would train on their syntax or their compressed bytes.
UNREAD_SUFFIXES = {
    ".json",
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".gz",
    ".zst",
    ".xz",
    ".bz2",
    ".zip",
    ".pdf",
}


class InputFile(NamedTuple):
    path: str
    size: int
    modified: int


class Inputs(NamedTuple):
    files: list[InputFile]
    shard_folders: list[Path]
    left_out: int

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def suffix_of(path: str) -> str:
    return Path(path).suffix.lower()


def anchored(name: str) -> str:
    """The same input, named so that it is found from any working folder."""
    if name == STANDARD_LIBRARY:
        return name
    path = Path(name).expanduser()
    is_pattern = not path.exists() and glob.has_magic(name)
    return str(Path(glob.escape(str(Path.cwd()))) / path if is_pattern else path.absolute())


def find_inputs(names: Sequence[str]) -> Inputs:
    """Each name must yield some text. A file that is named twice is read once."""
    files: dict[Path, InputFile] = {}
    shard_folders: dict[Path, None] = {}
    left_out = 0
    for name in names:
        paths = []
        matches = expand(name)
        for match in matches:
            if kind_of(match) == "shards":
                shard_folders[match.resolve()] = None
            elif match.is_dir():
                inside = list(walk(match, set()))
                wanted = [path for path in inside if path.suffix.lower() in TEXT_SUFFIXES | RECORD_SUFFIXES]
                left_out += len(inside) - len(wanted)
                paths += wanted
            else:
                paths.append(match)
        found = [describe(path) for path in paths]
        if not any(file.size for file in found) and not any(kind_of(match) == "shards" for match in matches):
            raise UserError(
                f"{name} is empty: it holds no text to read. Name a .txt or .jsonl file with text in it, "
                "a folder of those, or a glob such as 'code/**/*.py' for other plain text."
            )
        for path, file in zip(paths, found, strict=True):
            files.setdefault(path.resolve(), file)
    return Inputs(list(files.values()), list(shard_folders), left_out)


def expand(name: str) -> list[Path]:
    if name == STANDARD_LIBRARY:
        return standard_library()
    path = Path(name).expanduser()
    if name and path.exists():
        return [path]

    @cache
    def is_output(folder: Path) -> bool:
        return kind_of(folder) is not None or (folder != folder.parent and is_output(folder.parent))

    # Path.glob takes no absolute pattern.
    matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True) if name)  # noqa: PTH207
    # A wide pattern must not feed a run its own metrics.
    matches = [
        match for match in matches if not is_output(match.absolute().parent) and kind_of(match) in (None, "shards")
    ]
    if not matches:
        raise UserError(f"No file or folder matches {name!r} (looked from {Path.cwd()}). Check the path.")
    return matches


def walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Every file below the folder, except hidden ones and our own output. Links are followed once."""
    if folder.resolve() in visited or kind_of(folder) is not None:
        return
    visited.add(folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith("."):
            yield from walk(Path(entry), visited) if entry.is_dir() else [Path(entry)]


def describe(path: Path) -> InputFile:
    if not path.is_file():
        raise UserError(f"{path} is a pipe, a device or a broken link. Save the text in an ordinary file.")
    if path.suffix.lower() in UNREAD_SUFFIXES:
        raise UserError(f"{path}: {path.suffix} files cannot be read. Convert it to .jsonl or .txt.")
    status = path.stat()
    return InputFile(str(path.absolute()), status.st_size, status.st_mtime_ns)


def standard_library() -> list[Path]:
    """The running Python's own modules, less its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    unwanted = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}
    paths = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - unwanted
        paths += [Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name]
    return sorted(path for path in paths if path.is_file())
