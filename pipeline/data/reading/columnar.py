"""Parquet and Arrow. Their rows are counted as lines."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import ipc, parquet

from pipeline.data.reading.model import Item, Span
from pipeline.data.reading.streams import DAMAGE, Unreadable, open_binary
from pipeline.errors import UserError

# Few enough that long documents do not add up to much memory.
BATCH_ROWS = 256
READ_BUFFER = 1 << 20


def read_columnar(span: Span, every_field: bool) -> Iterator[Item]:
    if not span.file.size:
        return
    batches = parquet_batches if span.file.format == "parquet" else arrow_batches
    row = 0
    with open_binary(span.file) as stream:
        try:
            for first_row, batch in batches(stream, span, every_field):
                for row, record in enumerate(batch.to_pylist(), first_row):
                    yield row, record, None
        except (pa.ArrowException, OSError, *DAMAGE) as error:
            # Arrow reports damage as a bare OSError. A failing disk or network has a number or a class of its own.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise Unreadable(f"the file is cut off or damaged from here on ({error}). Copy it again.", row) from None


def wanted_columns(names: list[str], span: Span, every_field: bool) -> list[str]:
    columns = {field if field in names else field.partition(".")[0]: field for field in span.file.reading.fields}
    if every_field or not (missing := [field for column, field in columns.items() if column not in names]):
        return names if every_field else list(columns)
    raise UserError(
        f"{span.file.path} has no column `{missing[0]}` (it has: {', '.join(names)}). Name one, as with --field."
    )


def parquet_batches(stream: Any, span: Span, every_field: bool) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The row groups that begin within the span."""
    file = parquet.ParquetFile(stream, buffer_size=READ_BUFFER, pre_buffer=False)
    columns = wanted_columns(file.schema_arrow.names, span, every_field)
    row = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if not (span.is_whole or span.start <= group.column(0).data_page_offset < span.stop):
            row += group.num_rows
            continue
        for batch in file.iter_batches(BATCH_ROWS, [index], columns, use_threads=False):
            yield row, batch
            row += len(batch)


def arrow_batches(stream: Any, span: Span, every_field: bool) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Both of Arrow's forms: the file, and the stream that `datasets` saves."""
    if stream.peek(6).startswith(b"ARROW1"):
        file = ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = ipc.open_stream(stream)
    row = 0
    for batch in batches:
        batch.validate(full=True)  # Damaged offsets would otherwise crash the process.
        batch = batch.select(wanted_columns(batch.schema.names, span, every_field))
        yield from ((row + first, batch.slice(first, BATCH_ROWS)) for first in range(0, len(batch), BATCH_ROWS))
        row += len(batch)
