"""Reads documents from a byte range of a file, so that many cores can share one large file."""

import codecs
import json
import mmap
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import orjson

from pipeline.data.inputs import RECORD_SUFFIXES, InputFile, suffix_of
from pipeline.errors import UserError

SPAN_BYTES = 4 << 20
TEXT_FIELD = "text"

RECORD_START = re.compile(rb"(?<=\n)")
# Places where tokenizers start a new token anyway, so that the parts of a document get the ids of the whole:
# before the space that leads a word, after a lone line end, and before an ideographic full stop.
LETTER = rb"[A-Za-z\xc3-\xe0\xe4-\xef]"
TOKEN_START = re.compile(
    rb"(?<=\S)(?= %b)|(?:(?<=\S\n)|(?<=\S\r\n))(?=%b)|(?<=[\xe4-\xe9]..)(?=\xe3\x80\x82)" % (LETTER, LETTER)
)


class Span(NamedTuple):
    """What begins within these bytes of the file. The last record may run on past `stop`."""

    path: str
    start: int
    stop: int


@dataclass
class Passages:
    """A span's documents or, for a long text file, one part of its single document."""

    texts: list[str]
    empty: int = 0
    begins: bool = True
    ends: bool = True


class BadText(Exception):
    """What is wrong, and how many lines into the span."""

    def __init__(self, problem: str, line: int) -> None:
        self.problem, self.line = problem, line


def spans_of(files: Iterable[InputFile]) -> Iterator[Span]:
    for file in files:
        for start in range(0, max(file.size, 1), SPAN_BYTES):
            yield Span(file.path, start, min(start + SPAN_BYTES, file.size))


def read_span(span: Span) -> Passages:
    if span.stop == 0:
        return Passages([], empty=1)
    is_records = suffix_of(span.path) in RECORD_SUFFIXES
    edge = RECORD_START if is_records else TOKEN_START
    with Path(span.path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        # The search for the start is bounded, or a file with no edges would be scanned once for each span.
        start = edge_after(whole, edge, span.start, span.stop + 4) if span.start else 0
        if start >= span.stop:
            return Passages([])
        stop = edge_after(whole, edge, span.stop, len(whole))
        try:
            data = whole[start:stop]
            if start == 0:
                data = without_mark(data)
            if is_records:
                return parse_records(data)
            text = decode(data).replace("\r\n", "\n")
            return Passages([text], 0, start == 0, stop == len(whole)) if text else Passages([], empty=1)
        except BadText as bad:
            steps = range(0, start, SPAN_BYTES)
            earlier = sum(whole[at : min(at + SPAN_BYTES, start)].count(b"\n") for at in steps)
            raise UserError(f"{span.path}, line {earlier + bad.line + 1}: {bad.problem}") from None


def edge_after(whole: mmap.mmap, edge: re.Pattern[bytes], position: int, limit: int) -> int:
    found = edge.search(whole, position, limit)
    return found.start() if found else len(whole)


def without_mark(data: bytes) -> bytes:
    # UTF-16 with no mark is often valid UTF-8, with a zero for every other byte.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or data[:4096].count(0) > len(data[:4096]) / 3:
        raise BadText("this is UTF-16 or binary data. Save the file as UTF-8 text.", 0)
    return data.removeprefix(codecs.BOM_UTF8)


def decode(data: bytes, line: int = 0) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        problem = f"byte 0x{data[error.start]:02x} is not valid UTF-8. Save the file as UTF-8."
        raise BadText(problem, line + data.count(b"\n", 0, error.start)) from None


def parse_records(data: bytes) -> Passages:
    passages = Passages([])
    for number, line in enumerate(data.split(b"\n")):
        if not line or line.isspace():
            continue
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            record = parse_leniently(line, number)
        if not isinstance(record, dict):
            raise BadText(f'expected an object such as {{"{TEXT_FIELD}": "..."}} on each line.', number)
        if TEXT_FIELD not in record:
            fields = ", ".join(list(record)[:8]) or "none"
            raise BadText(f"no `{TEXT_FIELD}` field (its fields: {fields}). Put the text in one.", number)
        text = record[TEXT_FIELD]
        if text is None or text == "":
            passages.empty += 1
        elif isinstance(text, str):
            passages.texts.append(text)
        else:
            raise BadText(f"`{TEXT_FIELD}` holds {str(text)[:40]}, not a string. Mend the record.", number)
    return passages


def parse_leniently(line: bytes, number: int) -> object:
    """Python writes NaN and lone surrogates, which strict JSON lacks. They matter only in the text."""
    try:
        record = json.loads(decode(line, number).removeprefix("\ufeff"))
        if isinstance(record, dict):
            str(record.get(TEXT_FIELD)).encode()
    except UnicodeEncodeError:
        raise BadText("the text holds a lone surrogate, half a character. Mend the record.", number) from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BadText(f"not JSON ({cause}). Each line must be one whole JSON object.", number) from None
    return record
