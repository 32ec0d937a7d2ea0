"""CSV and TSV, with a header row that names the columns, or with none and columns that go by their numbers."""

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


def cells_of(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def is_spaced(line: str, delimiter: str) -> bool:
    return 0 < line.count(delimiter) == line.count(f"{delimiter} ")


def find_header(lines: Lines, span: Span) -> tuple[list[str], str, bool]:
    """The column names, spelled as the fields are; the delimiter; and whether a space goes with it."""
    fields = span.file.reading.fields
    head = list(islice(lines, HEADER_WITHIN_LINES))
    missing, place = fields[0], 0
    for number, line in enumerate(head):
        for delimiter in DELIMITERS[span.file.format]:
            names = cells_of(line, delimiter)
            for field in fields:
                if field not in names:
                    names = [field if name.casefold() == field.casefold() else name for name in names]
                if names.count(field) > 1:
                    raise UserError(
                        f"{span.file.path}, line {number + 1}: two columns are named `{field}`. Rename one."
                    )
            if set(fields) <= set(names):
                lines.end_row(number + 1)
                return names, delimiter, is_spaced(line, delimiter)
            if fields[0] in names:
                missing, place = fields[1], number
    raise UserError(
        f"{span.file.path}, line {place + 1}: no column is named `{missing}` (the line is "
        f"{''.join(head[place : place + 1])[:80].strip()!r}). Name the columns, as with --field. With no header row, "
        "give their numbers, from 0."
    )


def number_columns(lines: Lines, span: Span) -> tuple[list[str], str, bool]:
    """As `find_header`. The delimiter is the one that cuts the most rows alike."""
    head = list(islice(lines, HEADER_WITHIN_LINES))

    def rows_of(delimiter: str) -> list[list[str]]:
        rows = [row for row in csv.reader(head, delimiter=delimiter) if "".join(row).strip()]
        return rows or [[""]]

    def agreement(delimiter: str) -> int:
        counts = list(map(len, rows_of(delimiter)))
        return counts.count(counts[0]) * (counts[0] > 1)

    delimiter = max(DELIMITERS[span.file.format], key=agreement)
    first = rows_of(delimiter)[0]
    # In a TSV file that is not quoted, a quotation mark may begin the first text and never close.
    count = head[0].count("\t") + 1 if head and delimiter == "\t" and len(first) == 1 else len(first)
    names = list(map(str, range(count)))
    if missing := [field for field in span.file.reading.fields if field not in names]:
        raise UserError(f"{span.file.path}, line 1: there is no column {missing[0]}. They go from 0 to {count - 1}.")
    lines.end_row(int(first == names))  # pandas writes such a header.
    return names, delimiter, False


def read_delimited(span: Span) -> Iterator[Item]:
    if not span.file.size:
        return
    csv.field_size_limit(MOST_RECORD_BYTES)
    lines = Lines(span)
    names, delimiter, is_spaced = (number_columns if span.file.reading.has_numbered_columns else find_header)(
        lines, span
    )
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
                f"the row has {len(cells)} cells, and the first {len(names)}. "
                f"Put quotes round a text that has {delimiter!r} or a line break in it."
            )
        yield number, Bad(problem) if problem else dict(zip(names, cells, strict=False)), None
