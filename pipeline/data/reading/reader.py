"""Reads documents from spans of files, so that many cores can share one large file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from pipeline.data.reading import aligned, delimited, json_records, text
from pipeline.data.reading.inputs import find_inputs
from pipeline.data.reading.model import (
    MOST_RECORD_BYTES,
    TOO_LONG,
    Bad,
    Fragment,
    InputFile,
    Item,
    Passages,
    Reading,
    Span,
)
from pipeline.data.reading.streams import Unreadable
from pipeline.errors import UserError

SPAN_BYTES = 4 << 20
# A batch ends at this many documents too, for what is kept per document.
MOST_BATCH_DOCUMENTS = 20_000
# As a field: every string in the record.
EVERY_STRING = "*"
# A table with a gap in it saves the label 1 as 1.0.
WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0$")
READERS = {
    "text": text.read_text,
    "aligned": aligned.read_aligned,
    "jsonl": json_records.read_lines,
    "json": json_records.read_json,
    **dict.fromkeys(delimited.DELIMITERS, delimited.read_delimited),
}


def is_divisible(file: InputFile) -> bool:
    """Whether reading can start in the middle of the file."""
    if file.compression or file.format == "parquet":
        return not file.compression
    if file.is_remote or file.reading.encoding != "utf-8":
        return False
    if file.format == "json":
        with suppress(Unreadable):
            return json_records.has_one_record_per_line(file)
    return file.format in ("text", "jsonl")


def whole(file: InputFile) -> Span:
    return Span(file, 0, file.size)


def spans_of(files: Iterable[InputFile], whole_documents: bool = False) -> Iterator[Span]:
    for file in files:
        size = SPAN_BYTES * (8 if file.format == "parquet" else 1)  # Each of its spans reads the footer again.
        is_one_document = file.format == "text" and not file.reading.split
        if file.size > size and is_divisible(file) and not (whole_documents and is_one_document):
            yield from (Span(file, start, min(start + size, file.size)) for start in range(0, file.size, size))
        else:
            yield whole(file)


def measure(span: Span) -> tuple[int, int]:
    """A checksum of the span's bytes, and how many lines come between its start and the next span's."""
    if span.file.is_remote:
        return 0, 0
    partner = span.file.partner
    checksum, lines = xxh3_64(seed=measure(whole(partner))[0] if partner else span.start), 0
    with Path(span.file.path).open("rb") as file:
        file.seek(span.start)
        for start in range(span.start, span.stop, SPAN_BYTES):
            data = file.read(min(SPAN_BYTES, span.stop - start))
            checksum.update(data)
            if span.stop < span.file.size and span.file.format != "parquet":
                lines += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return checksum.intdigest(), lines


def items_of(span: Span, every_field: bool) -> Iterator[Item]:
    """An unreadable file ends in one bad record. If that breaks a long document off, the document is closed."""
    if span.file.format in ("parquet", "arrow"):
        from pipeline.data.reading.columnar import read_columnar

        items = read_columnar(span, every_field)
    else:
        items = READERS[span.file.format](span)
    is_open = False
    try:
        for item in items:
            if type(item[1]) is Fragment:
                is_open = not item[1].ends
            yield item
    except Unreadable as error:
        yield error.line, Bad(error.problem), None
    if is_open and span.is_whole:
        yield 0, Fragment("", begins=False, ends=True), None


def text_of(record: Any, field: str, is_label: bool = False) -> str | Bad | None:
    if type(record) is not dict:
        is_plain = record is None or type(record) in (str, Bad)
        return record if is_plain else Bad(f'expected an object such as {{"{field}": "..."}}.')
    if field == EVERY_STRING:
        return "\0".join(strings_in(record))
    value = record
    for name in [field] if field in record else field.split("."):
        if value is None:
            break
        if type(value) is not dict or name not in value:
            fields = ", ".join(list(value if type(value) is dict else record)[:10])
            return Bad(f"no `{field}` field (it has: {fields or 'none'}). Name the right one, as with --field.")
        value = value[name]
    if is_label and type(value) in (int, bool, float):
        return None if value != value else str(value)
    if type(value) is bytes:
        return value.decode(errors="surrogateescape")
    return (
        value
        if value is None or type(value) is str
        else Bad(f"`{field}` holds a {type(value).__name__}, not a string.")
    )


def strings_in(record: Any) -> Iterator[str]:
    pending = [record]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def undecodable(character: str, encoding: str) -> str:
    if 0xDC80 <= ord(character) <= 0xDCFF:
        byte = ord(character) - 0xDC00
        return f"byte 0x{byte:02x} is not valid {encoding.upper()}. Give the file's --encoding, such as cp1252."
    return "the text holds a lone surrogate, which is half a character. Mend the record."


class Reader:
    """Iterate over it for the documents, in batches. It then knows what it kept and what it dropped."""

    def __init__(self, spans: Sequence[Span], keep_records: bool = False, batch_bytes: int | None = None) -> None:
        self.spans, self.keep_records = spans, keep_records
        self.batch_bytes = batch_bytes or SPAN_BYTES
        self.counts: Counter[str] = Counter()  # "kept", and each reason for dropping
        self.bad: list[tuple[int, int, str]] = []  # which span, the line in it, and the problem

    def __iter__(self) -> Iterator[Passages]:
        batch, size = Passages(), 0
        for index, span in enumerate(self.spans):
            field, is_examples = span.file.reading.field, span.file.reading.kind != "text"
            if is_examples and span.file.format == "text":
                raise UserError(
                    f"{span.file.path} is plain text, which has no column `{span.file.reading.fields[1]}`. If it is a "
                    "table, rename it to end in .tsv or .csv."
                )
            for line, record, own_json in items_of(span, self.keep_records or field == EVERY_STRING):
                if type(record) is Fragment:
                    if batch.texts:
                        yield batch
                        batch, size = Passages(), 0
                    yield self.passage_of(record, index, line)
                    continue
                found = text_of(record, field)
                if not found:
                    self.counts["empty"] += 1
                elif isinstance(found, Bad):
                    self.reject(index, line, found.problem)
                elif encoded := self.encode(found, index, line):
                    if is_examples and not (encoded := self.complete(batch, encoded, record, index, line)):
                        continue
                    self.counts["kept"] += 1
                    batch.texts.append(found)
                    batch.encoded.append(encoded)
                    batch.places.append((index, line))
                    size += len(encoded)
                    if self.keep_records:
                        batch.records.append(own_json if own_json and type(record) is dict else record)
                        size += len(own_json or b"")
                    if size >= self.batch_bytes or len(batch.texts) >= MOST_BATCH_DOCUMENTS:
                        yield batch
                        batch, size = Passages(), 0
        if batch.texts:
            yield batch

    def complete(self, batch: Passages, encoded: bytes, record: Any, index: int, line: int) -> bytes | None:
        """Adds an example's target or label to the batch, and returns the text that the example is known by."""
        file = self.spans[index].file
        is_label, name = bool(file.reading.label), file.reading.fields[1]
        found = text_of(record if type(record) is dict else {file.reading.field: record}, name, is_label)
        if isinstance(found, Bad):
            self.reject(index, line, found.problem)
        elif not found or found.isspace():
            self.counts["empty"] += 1
        elif second := self.encode(found, index, line, f"in {file.partner.path}, " if file.partner else ""):
            (batch.labels if is_label else batch.targets).append(
                WHOLE_NUMBER.sub(r"\1", found.strip()) if is_label else found
            )
            return encoded if is_label else b"%b\n%b" % (encoded, second)
        return None

    def encode(self, found: str, index: int, line: int, where: str = "") -> bytes | None:
        file = self.spans[index].file
        try:
            encoded = found.encode()
        except UnicodeEncodeError as error:
            further = found.count("\n", 0, error.start) if file.format == "text" else 0
            self.reject(index, line + further, where + undecodable(found[error.start], file.reading.encoding))
            return None
        if len(encoded) > MOST_RECORD_BYTES and file.format != "text":
            self.reject(index, line, TOO_LONG)
            return None
        return encoded

    def passage_of(self, fragment: Fragment, index: int, line: int) -> Passages:
        """No reader sees the whole of a very long document, so only its bad lines can be dropped."""
        try:
            encoded = fragment.text.encode()
        except UnicodeEncodeError:
            lines = (self.encode(each + "\n", index, line + at) for at, each in enumerate(fragment.text.split("\n")))
            encoded = b"".join(filter(None, lines))[:-1]
            fragment = fragment._replace(text=encoded.decode())
        self.counts["kept"] += fragment.ends
        return Passages([fragment.text], [encoded], [(index, line)], [], fragment.begins, fragment.ends)

    def reject(self, index: int, line: int, problem: str) -> None:
        span = self.spans[index]
        if not span.file.reading.skip_bad:
            earlier = measure(Span(span.file, 0, span.start))[1]
            raise UserError(f"{span.file.path}, {unit_of(span.file)} {earlier + line + 1}: {problem}")
        self.counts["bad"] += 1
        self.bad.append((index, line, problem))


def unit_of(file: InputFile) -> str:
    return "row" if file.format in ("parquet", "arrow") else "line"


def read_texts(name: str, reading: Reading, blank_lines: bool = False) -> list[str]:
    """Every document of a small input. With `blank_lines`, those of a text file keep their places."""
    texts: list[str] = []
    for file in find_inputs([name], reading).files:
        first, keeps_places = len(texts), blank_lines and file.format == "text" and reading.split == "line"
        for passages in Reader([whole(file)]):
            for found, (_, line) in zip(passages.texts, passages.places, strict=True):
                texts += [""] * (first + line - len(texts)) * keeps_places + [found]
    if not texts:
        raise UserError(f"{name} holds no text. Name an input with text in it.")
    return texts
