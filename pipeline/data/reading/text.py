"""Plain text: one document per file, or several, cut by line, paragraph or separator."""

import re
from collections.abc import Iterator
from functools import cache

import orjson

from pipeline.data.reading.model import TOO_LONG, Bad, Fragment, Item, Span
from pipeline.data.reading.streams import LINE_END, Unreadable, chunks

# Places where tokenizers start a new token anyway, so that the parts of a document get the ids of the whole:
# before the space that leads a word, after a lone line end, and before an ideographic full stop.
# Each branch starts with a literal, which makes the search ten times as fast.
LETTER = rb"[A-Za-z\xc3-\xe0\xe4-\xef]"
TOKEN_START = re.compile(
    rb" (?<=\S() )(?=%b)|\n(?:(?<=\S\n)|(?<=\S\r\n))(?=%b)|\xe3(?<=[\xe4-\xe9]..()\xe3)(?=\x80\x82)" % (LETTER, LETTER)
)
BLANK_LINE = re.compile(rb"\n[ \t\r]{0,500}\n")
FILLED_LINE = r"[ \t]*+[^\n]++"
DOCUMENTS = {
    "line": re.compile(rf"(?m)^{FILLED_LINE}"),
    "paragraph": re.compile(rf"(?m)^{FILLED_LINE}(?:\n{FILLED_LINE})*+"),
}
ESCAPES = {r"\n": "\n", r"\t": "\t", r"\f": "\f", r"\0": "\0"}


@cache
def separator_of(split: str) -> str:
    return re.sub(r"\\[ntf0]", lambda escape: ESCAPES[escape[0]], split)


@cache
def edge_of(split: str | None) -> re.Pattern[bytes]:
    if split is None:
        return TOKEN_START
    if split in DOCUMENTS:
        return LINE_END if split == "line" else BLANK_LINE
    patterns = []
    for line_end in (b"\n", b"\r\n"):
        word = separator_of(split).encode().replace(b"\n", line_end)
        # In "-----", only a scan from the left can tell where "---" stands, so such a place is no edge.
        overlaps = [word[:shift] for shift in range(1, len(word)) if word.startswith(word[shift:])]
        patterns.append(re.escape(word) + b"".join(b"(?<!%b)" % re.escape(start + word) for start in overlaps))
    return re.compile(b"|".join(dict.fromkeys(patterns)))


def decode(data: bytes) -> str:
    text = data.decode(errors="surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text(span: Span) -> Iterator[Item]:
    split = span.file.reading.split
    is_empty = span.start == 0
    for chunk in chunks(span, edge_of(split)):
        is_empty = False
        if chunk.data is None:
            yield chunk.line, Bad(TOO_LONG), None
            continue
        if chunk.begins and chunk.data.startswith(b"{"):
            refuse_records(chunk.data.partition(b"\n")[0], span.file.reading.field)
        text = decode(chunk.data)
        if split is None:
            yield chunk.line, text if chunk.begins and chunk.ends else Fragment(text, chunk.begins, chunk.ends), None
            continue
        line, counted = chunk.line, 0
        for start, document in documents_of(text, split):
            line, counted = line + text.count("\n", counted, start), start
            yield line, document, None
    if is_empty:
        yield 0, "", None


def documents_of(text: str, split: str) -> Iterator[tuple[int, str]]:
    """Each with its position. Blank stretches are not documents, and line ends beside a separator belong to it."""
    if split in DOCUMENTS:
        yield from ((found.start(), found[0]) for found in DOCUMENTS[split].finditer(text))
        return
    separator, start = separator_of(split), 0
    for stretch in text.split(separator):
        if stretch and not stretch.isspace():
            document = stretch.lstrip("\n")
            yield start + len(stretch) - len(document), document.rstrip("\n")
        start += len(stretch) + len(separator)


def refuse_records(first_line: bytes, field: str) -> None:
    try:
        is_record = field in orjson.loads(first_line)
    except orjson.JSONDecodeError:
        return
    if is_record:
        raise Unreadable("this looks like JSON Lines, but its name says plain text. Rename it to end in .jsonl.")
