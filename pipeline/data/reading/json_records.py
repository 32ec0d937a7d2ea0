"""JSON Lines, and JSON files that hold an array or a series of records."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from pipeline.data.reading.model import MOST_RECORD_BYTES, TOO_LONG, Bad, InputFile, Item, Span
from pipeline.data.reading.streams import CHUNK_BYTES, LINE_END, Read, Unreadable, chunks, open_utf8

# Parsed, each value takes about 100 bytes, however short it is in the file.
MOST_VALUES = 5_000_000
TOO_MANY = f"this record is over the limit of {MOST_VALUES:,} values. Cut it into smaller ones."
TOO_DEEP = "this record is nested past the limit of about 1,000 levels. Flatten it."
SPACE = re.compile(r"\s*")


def has_too_many_values(text: str) -> bool:
    return len(text) > MOST_VALUES and sum(map(text.count, ",[{")) > MOST_VALUES


def describe(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return f"not valid JSON ({getattr(error, 'msg', error)}). Mend the record."


def read_lines(span: Span) -> Iterator[Item]:
    for chunk in chunks(span, LINE_END):
        if chunk.data is None:
            yield chunk.line, Bad(TOO_LONG), None
            continue
        lines = chunk.data.splitlines() if b"\r" in chunk.data else io.BytesIO(chunk.data)  # the faster by far
        for number, line in enumerate(lines, chunk.line):
            if len(line) > MOST_VALUES and has_too_many_values(line.decode("latin-1")):
                yield number, Bad(TOO_MANY), None
            elif line and not line.isspace():
                try:
                    yield number, orjson.loads(line), line
                except orjson.JSONDecodeError:
                    yield number, parse_leniently(line), None


def parse_leniently(line: bytes) -> Any:
    """Python writes NaN and lone surrogates, which strict JSON lacks. They matter only in the text."""
    try:
        return json.loads(line.decode("utf-8-sig", "surrogateescape"))
    except (ValueError, RecursionError) as error:
        is_array = line.removeprefix(codecs.BOM_UTF8).strip() == b"["
        return Bad("an array begins here. Rename the file to end in .json." if is_array else describe(error))


def has_one_record_per_line(file: InputFile) -> bool:
    """For a file named .json: neither an array, nor records that are spread over lines."""
    with open_utf8(file) as read:
        head = read().removeprefix(codecs.BOM_UTF8).lstrip()
    first_line = head.partition(b"\n")[0].rstrip()
    return head.startswith(b"{") and (first_line.endswith(b"}") or len(first_line) == len(head))


def read_json(span: Span) -> Iterator[Item]:
    if not span.is_whole or has_one_record_per_line(span.file):
        yield from read_lines(span)
        return
    with open_utf8(span.file) as read:
        cursor = Cursor(read)
        while cursor.peek():
            if not cursor.accept("["):
                yield cursor.value()
            elif not cursor.accept("]"):
                yield cursor.value()
                while cursor.accept(","):
                    yield cursor.value()
                if not cursor.accept("]"):
                    raise cursor.unreadable("not valid JSON (expecting , or ]). Is the file cut off?")


class Cursor:
    """Reads one JSON value at a time from a stream of any length."""

    def __init__(self, read: Read) -> None:
        self.read = read
        self.decode = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
        self.parse = json.JSONDecoder().raw_decode
        self.text, self.position, self.line = "", 0, 0

    def unreadable(self, problem: str, position: int = 0) -> Unreadable:
        line = self.line + self.text.count("\n", self.position, position)
        return Unreadable(f"{problem} Nothing after it can be read.", line)

    def grow(self) -> bool:
        """At least doubles what is unread, so that a long record is not parsed over and over."""
        parts, size = [], 0
        try:
            while size < max(len(self.text) - self.position, CHUNK_BYTES // 16) and (more := self.read()):
                parts.append(self.decode(more))
                size += len(more)
        except Unreadable as error:
            raise Unreadable(error.problem, self.line) from None
        self.text, self.position = "".join([self.text[self.position :], *parts]), 0
        return size > 0

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        while True:
            if space := SPACE.match(self.text, self.position):
                self.move_to(space.end())
            if self.position < len(self.text) or not self.grow():
                return self.text[self.position : self.position + 1]

    def accept(self, character: str) -> bool:
        is_next = self.peek() == character
        self.position += is_next
        return is_next

    def value(self) -> Item:
        self.peek()
        while True:
            try:
                value, end = self.parse(self.text, self.position)
            except (ValueError, RecursionError) as error:
                # It may only be unfinished: the error is then in a string that runs on, or near the end.
                at = getattr(error, "pos", 0)
                may_go_on = "Unterminated" in str(error) or at > len(self.text) - 16
                failure = self.unreadable(describe(error), at)
                if may_go_on and len(self.text) - self.position > MOST_RECORD_BYTES:
                    raise self.unreadable(TOO_LONG) from None
                if may_go_on and len(self.text) - self.position > MOST_VALUES and has_too_many_values(self.text):
                    raise self.unreadable(TOO_MANY) from None
                if not (may_go_on and self.grow()):
                    raise failure from None
            else:
                line = self.line
                self.move_to(end)
                return line, value, None
