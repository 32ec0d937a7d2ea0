"""What the reader's parts pass to each other."""

from dataclasses import dataclass, field
from functools import lru_cache
from posixpath import splitext
from typing import Any, NamedTuple

# The most of one record, or of one line, that is held in memory.
MOST_RECORD_BYTES = 64 << 20
TOO_LONG = f"this record is over the limit of {MOST_RECORD_BYTES >> 20} MiB. Cut it into smaller ones."

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}


@lru_cache(64)
def suffixes(path: str) -> tuple[str, str | None]:
    """The suffix that tells a file's format, and its compression if it has one."""
    stem, suffix = splitext((path.partition("?")[0] if "://" in path else path).lower())
    compression = COMPRESSIONS.get(suffix)
    return splitext(stem)[1] if compression else suffix, compression


class Reading(NamedTuple):
    """How to find the documents in a file."""

    field: str = "text"
    split: str | None = None
    encoding: str = "utf-8"
    skip_bad: bool = False
    target: str | None = None  # with it, a record is a pair, and `field` is its source
    label: str | None = None

    @property
    def fields(self) -> list[str]:
        return [self.field, *filter(None, (self.target, self.label))]

    @property
    def kind(self) -> str:
        return "pairs" if self.target else "labels" if self.label else "text"

    @property
    def has_numbered_columns(self) -> bool:
        """As for a table with no header. A larger number, such as a year, is a column's name."""
        return all(name.isascii() and name.isdigit() and len(name) <= 2 for name in self.fields)


class InputFile(NamedTuple):
    path: str  # absolute, or a URL
    size: int
    stamp: str  # changes when the file may have
    reading: Reading
    partner: "InputFile | None" = None  # the file whose lines are the targets of this one's

    @property
    def is_remote(self) -> bool:
        return not self.path.startswith("/")

    @property
    def format(self) -> str:
        """A file of no known kind is read only if it was named, and then as text."""
        return "aligned" if self.partner else FORMATS.get(suffixes(self.path)[0], "text")

    @property
    def compression(self) -> str | None:
        return suffixes(self.path)[1]


class Span(NamedTuple):
    """What begins within these bytes of the file. The last record may run on past `stop`."""

    file: InputFile
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.file.size


class Fragment(NamedTuple):
    """Part of a text file that is one document."""

    text: str
    begins: bool
    ends: bool


class Bad(NamedTuple):
    problem: str


# A format's reader yields these: the line, counted from 0 at the span's start; a text, a record, a Fragment or a Bad;
# and the record's own JSON, where it has one.
Item = tuple[int, Any, bytes | None]


@dataclass
class Passages:
    """A few megabytes of documents, or one part of a very long one."""

    texts: list[str] = field(default_factory=list)
    encoded: list[bytes] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)  # which of the spans read, and the line in it
    records: list[Any] = field(default_factory=list)  # only if asked for: JSON, a mapping, or the text itself
    begins: bool = True
    ends: bool = True
    targets: list[str] = field(default_factory=list)  # of pairs, whose `encoded` has both sides
    labels: list[str] = field(default_factory=list)
