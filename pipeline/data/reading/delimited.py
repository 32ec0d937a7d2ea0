"""CSV and TSV, with a header row that names the text's column."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from itertools import islice

from pipeline.data.reading.model import MOST_RECORD_BYTES, TOO_LONG, Bad, Item, Span
from pipeline.data.reading.streams import LINE_END, Unreadable, chunks
from pipeline.data.reading.text import decode
from pipeline.errors import UserError

# Spreadsheets put a title above the header, and in many countries use semicolons.
HEADER_WITHIN_LINES = 20
DELIMITERS = {"csv": ",;\t|", "tsv": "\t"}


class Lines:
    """A file's lines, where those of a row that failed to parse can be read again."""

    def __init__(self, span: Span) -> None:
        self.unread = self.read(span)
        self.returned: deque[str] = deque()
        self.row: list[str] = []
        self.row_size = 0
        self.number = 0  # of the row's first line

    @staticmethod
    def read(span: Span) -> Iterator[str]:
        for chunk in chunks(span, LINE_END):
            if chunk.data is None:
                raise Unreadable(TOO_LONG, chunk.line)
            yield from io.StringIO(decode(chunk.data))

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        self.row.append(self.returned.popleft() if self.returned else next(self.unread))
        self.row_size += len(self.row[-1])
        if self.row_size > MOST_RECORD_BYTES:
            raise csv.Error(f"the row is over the limit of {MOST_RECORD_BYTES >> 20} MiB")
        return self.row[-1]

    def end_row(self, lines: int | None = None) -> None:
        """The row was this many lines long, by default all that were read. The others will come again."""
        lines = len(self.row) if lines is None else lines
        self.returned.extendleft(reversed(self.row[lines:]))
        self.number, self.row, self.row_size = self.number + lines, [], 0


def find_header(lines: Lines, span: Span) -> tuple[list[str], str, bool]:
    """The column names, with the text's spelled as the field is; the delimiter; and whether a space goes with it."""
    field = span.file.reading.field
    head = list(islice(lines, HEADER_WITHIN_LINES))
    for number, line in enumerate(head):
        for delimiter in DELIMITERS[span.file.format]:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if field not in names:
                names = [field if name.casefold() == field.casefold() else name for name in names]
            if names.count(field) > 1:
                raise UserError(f"{span.file.path}, line {number + 1}: two columns are named `{field}`. Rename one.")
            if field in names:
                lines.end_row(number + 1)
                return names, delimiter, 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    raise UserError(
        f"{span.file.path}, line 1: no column is named `{field}` (the line is {''.join(head[:1])[:80].strip()!r}). "
        "Name the text's column with --field, or add a header row."
    )


def read_delimited(span: Span) -> Iterator[Item]:
    if not span.file.size:
        return
    csv.field_size_limit(MOST_RECORD_BYTES)
    lines = Lines(span)
    names, delimiter, is_spaced = find_header(lines, span)
    needed = len(names)
    while not names[needed - 1]:
        needed -= 1
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        number, problem = lines.number, None
        try:
            cells = next(rows)
            lines.end_row()
        except StopIteration:
            return
        except csv.Error as error:
            # Many TSV files are not quoted at all, and then a text may begin with a quotation mark.
            cells = lines.row[0].rstrip("\n").split("\t")
            if delimiter != "\t" or len(cells) != len(names):
                problem = f"the row cannot be read ({error}). Close its quote, and double each quote inside it."
            lines.end_row(1)
        if not problem and not any(cell.strip() for cell in cells):
            continue
        if not problem and (len(cells) < needed or any(cells[len(names) :])):
            problem = (
                f"the row has {len(cells)} cells, and the header {len(names)}. "
                f"Put quotes round a text that has {delimiter!r} or a line break in it."
            )
        yield number, Bad(problem) if problem else dict(zip(names, cells, strict=False)), None
