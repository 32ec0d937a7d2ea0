"""Writing files so that a crash loses nothing, and only in folders that are ours."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from hashlib import file_digest
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from pipeline.errors import UserError
from pipeline.system.lease import LEASE_FILE, lease

MARKER = ".fromzero"
SIGNATURE = "Written by fromzero"
# Where a stage keeps its finished pieces until they are all there.
WORK = ".work"
# What a folder can hold and still count as empty.
LITTER = {".DS_Store", "Thumbs.db", "lost+found", MARKER, LEASE_FILE, WORK}


def shipped_folder(name: str) -> Path:
    """A wheel has it inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def kind_of(folder: Path) -> str | None:
    """What fromzero keeps in this folder (run, clean, tokenizer, shards or export), if anything."""
    marker = folder / MARKER
    return (marker.read_text().strip() or None) if marker.is_file() else None


def is_replaceable(path: Path, mark: str = SIGNATURE) -> bool:
    """Whether a file is absent, or has our mark near its start."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return mark.encode() in file.read(1024)


def require_free(folder: Path, kind: str) -> None:
    """Refuses a folder unless it is absent, empty, or one that an earlier command made for `kind`."""
    if not folder.exists() or kind_of(folder) == kind:
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new or empty folder for the {kind}.")
    entries = [entry for entry in folder.iterdir() if entry.name not in LITTER]
    if kind == "run":  # Its stages may have been run one by one.
        entries = [entry for entry in entries if kind_of(entry) != entry.name]
    if others := sorted(entry.name for entry in entries):
        raise UserError(
            f"{folder} already holds files that are not a fromzero {kind} folder's ({', '.join(others[:3])}). "
            "Nothing was changed. Name a new or empty folder as `out`."
        )


@contextmanager
def claim(folder: Path, kind: str, alone: bool = True) -> Iterator[None]:
    """Marks the folder as ours and, if `alone`, keeps other jobs out of it."""
    require_free(folder, kind)
    folder.mkdir(parents=True, exist_ok=True)
    with lease(folder) if alone else nullcontext():
        if kind_of(folder) != kind:
            # Never emptied, since other parts may be reading it.
            with open(os.open(folder / MARKER, os.O_WRONLY | os.O_CREAT, 0o666), "w") as marker:  # noqa: PTH123
                marker.write(kind + "\n")
                marker.truncate()
            flush(folder / MARKER)
        yield


def size_and_checksum(path: Path) -> tuple[int, str]:
    with path.open("rb") as file:
        return path.stat().st_size, file_digest(file, xxh3_64).hexdigest()


def flush(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. It takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors ignores the umask, which would hide files from a user's group.
        flush(partial)
        partial.replace(path)
        flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy, or make it again.") from None
