"""A file as UTF-8 bytes, whatever its place, compression and encoding, in chunks that end where records do."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.data.reading.model import MOST_RECORD_BYTES, InputFile, Span

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 4 << 20
READ_BYTES = 256 << 10
# More than any edge's pattern looks ahead or behind.
MARGIN = 1024
LINE_END = re.compile(rb"\n")

DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "xz": lzma.open,
    "bzip2": bz2.open,
    # Public corpora are often packed with the longest window.
    "zstd": lambda raw: zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31}),
}
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError, UnicodeError)

Read = Callable[[], bytes]


class Unreadable(Exception):
    """Nothing more can be had from this file."""

    def __init__(self, problem: str, line: int = 0) -> None:
        self.problem, self.line = problem, line


class Chunk(NamedTuple):
    line: int
    data: bytes | None  # None stands for a record that is too long
    begins: bool
    ends: bool


@contextmanager
def open_binary(file: InputFile) -> Iterator[Any]:
    with ExitStack() as stack:
        if file.is_remote:
            from pipeline.data.reading.remote import RemoteFile

            raw: Any = io.BufferedReader(RemoteFile(file.path, stack))
        else:
            raw = stack.enter_context(Path(file.path).open("rb"))
        yield stack.enter_context(DECOMPRESSORS[file.compression](raw)) if file.compression and file.size else raw


@contextmanager
def open_utf8(file: InputFile, start: int = 0) -> Iterator[Read]:
    """Yields a function that gives the next bytes, and none at the end. Invalid ones are left in, to be found."""
    encoding = file.reading.encoding
    with open_binary(file) as stream:
        if start:
            stream.seek(start)
        text = None if encoding == "utf-8" else io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
        is_first = not start

        def read() -> bytes:
            nonlocal is_first
            try:
                data = text.read(READ_BYTES).encode(errors="surrogateescape") if text else stream.read1(READ_BYTES)
            except UnicodeError as error:
                raise Unreadable(f"this is not {encoding} ({error}). Give the right --encoding.") from None
            except DAMAGE as error:
                raise Unreadable(f"the archive is cut off or damaged from here on ({error}). Copy it again.") from None
            if is_first:
                is_first = False
                refuse_utf16(data[:4096])
            return data

        yield read


def refuse_utf16(head: bytes) -> None:
    """With no mark it is often valid UTF-8, with a zero for every other byte."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) > len(head) / 3:
        raise Unreadable("this is UTF-16, or not text at all. Give --encoding utf-16, or save it as UTF-8.")


def cut_at(edge: re.Match[bytes]) -> int:
    """Its end, unless an empty group marks another place."""
    return edge.end(edge.lastindex or 0)


class Window:
    """The bytes that have been read and not yet taken."""

    def __init__(self, read: Read, edge: re.Pattern[bytes]) -> None:
        self.read, self.edge = read, edge
        self.data = bytearray()
        self.start = 0  # Bytes before this belong to the span before.
        self.is_exhausted = False

    def find_edge(self, start: int, stop: int) -> int | None:
        """Where to cut, at the first edge that begins in this range. The end of the file is one."""
        while start < stop:
            while not self.is_exhausted and len(self.data) < start + 2 * MARGIN:
                self.data += (more := self.read())
                self.is_exhausted = not more
            if start >= len(self.data):
                return len(self.data)
            if found := self.edge.search(self.data, start):
                return cut_at(found) if found.start() < stop else None
            start = len(self.data) if self.is_exhausted else len(self.data) - MARGIN
        return None

    def take(self, stop: int) -> bytes:
        with memoryview(self.data) as view:
            taken = bytes(view[self.start : stop])
        del self.data[:stop]
        self.start = 0
        return taken

    @property
    def is_spent(self) -> bool:
        return self.is_exhausted and not self.data


def chunks(span: Span, edge: re.Pattern[bytes]) -> Iterator[Chunk]:
    """Neighbouring spans look for the same edge from the same byte, so each record falls to one of them."""
    base = max(span.start - MARGIN, 0)
    with open_utf8(span.file, base) as read:
        window = Window(read, edge)
        line, begins = 0, span.start == 0
        try:
            if span.start:
                first = window.find_edge(span.start - base, span.stop - base)
                if first is None or first == span.file.size - base:
                    return
                line = window.data.count(b"\n", span.start - base, first)
                window.start = first
            while not window.is_spent:
                least = window.start + CHUNK_BYTES if span.is_whole else span.stop - base
                stop = window.find_edge(least, least + MOST_RECORD_BYTES)
                if stop is None:
                    line = yield from overlong(window, line, begins)
                elif data := window.take(stop):
                    yield Chunk(line, data.removeprefix(codecs.BOM_UTF8) if begins else data, begins, window.is_spent)
                    line += data.count(b"\n") if span.is_whole and not window.is_spent else 0
                begins = False
                if not span.is_whole:
                    return
        except Unreadable as error:
            last_line = line + window.data.count(b"\n", window.start)
            yield from whole_records(window, line, begins)
            raise Unreadable(error.problem, last_line) from None


def whole_records(window: Window, line: int, begins: bool) -> Iterator[Chunk]:
    """What stands before the last edge in the window."""
    stop = max(map(cut_at, window.edge.finditer(window.data, window.start, 2 * CHUNK_BYTES)), default=0)
    if data := window.take(stop):
        yield Chunk(line, data.removeprefix(codecs.BOM_UTF8), begins, False)


def overlong(window: Window, line: int, begins: bool) -> Generator[Chunk, None, int]:
    """Passes over a record that is too long, in bounded memory, and returns the line after it."""
    for chunk in whole_records(window, line, begins):
        yield chunk
        line, begins = line + (chunk.data or b"").count(b"\n"), False
    yield Chunk(line, None, begins, False)
    while (stop := window.find_edge(MARGIN, CHUNK_BYTES)) is None:
        line += window.take(CHUNK_BYTES - MARGIN).count(b"\n")
    return line + window.take(stop).count(b"\n")
