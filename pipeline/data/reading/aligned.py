"""Pairs from two text files, in which line N of one goes with line N of the other."""

from collections.abc import Iterator
from itertools import zip_longest

from pipeline.data.reading.model import TOO_LONG, InputFile, Item, Span
from pipeline.data.reading.streams import LINE_END, Unreadable, chunks
from pipeline.errors import UserError


def lines_of(file: InputFile) -> Iterator[str]:
    """Blank ones too. Damage cannot be passed over, since every later pair could be out of step."""
    try:
        for chunk in chunks(Span(file, 0, file.size), LINE_END):
            if chunk.data is None:
                raise Unreadable(TOO_LONG, chunk.line)
            # Parallel corpora have stray carriage returns inside their lines.
            end = "\r" if chunk.begins and b"\n" not in chunk.data else "\n"
            text = chunk.data.decode(errors="surrogateescape").removesuffix(end)
            yield from (line.rstrip("\r") if line.strip() else "" for line in text.split(end))
    except Unreadable as error:
        raise UserError(f"{file.path}, line {error.line + 1}: {error.problem}") from None


def read_aligned(span: Span) -> Iterator[Item]:
    file, partner = span.file, span.file.partner
    assert partner
    pairs = enumerate(zip_longest(lines_of(file), lines_of(partner)))
    for number, (source, target) in pairs:
        if source is not None and target is not None:
            yield number, {file.reading.field: source, file.reading.target: target}, None
        elif source or target:
            longer, shorter = (file, partner) if source else (partner, file)
            raise UserError(
                f"{longer.path} has {number + 1 + sum(1 for _ in pairs):,} lines, but {shorter.path} has "
                f"{sum(1 for _ in lines_of(shorter)):,}. Aligned files need the same number of lines, "
                "with each pair on the same line of both."
            )
