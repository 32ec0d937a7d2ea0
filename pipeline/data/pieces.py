"""Divides the inputs into pieces, and turns each piece into one shard. The pieces depend on the inputs alone."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.cores import usable_cores
from pipeline.data import holdout
from pipeline.data.columns import Column, ColumnWriter
from pipeline.data.inputs import InputFile
from pipeline.data.reader import SPAN_BYTES, Passages, Span, read_span, spans_of
from pipeline.data.tokenizer import Ids, Tokenizer
from pipeline.errors import Failure

# A corpus has about this many pieces, within these sizes.
PIECES = 256
LEAST_PIECE_BYTES = 2 * SPAN_BYTES
MOST_PIECE_BYTES = 1 << 30

# The third column of a shard's `blocks`: where the block's ids end.
STOP = 2


class Piece(NamedTuple):
    folder: Path
    spans: list[Span]


class Encoded(NamedTuple):
    columns: dict[str, Column]
    text_bytes: int
    empty_documents: int
    span_checksums: list[int]


def group_spans(files: list[InputFile]) -> Iterator[list[Span]]:
    total = sum(file.size for file in files)
    target = min(max(total // PIECES, LEAST_PIECE_BYTES), MOST_PIECE_BYTES)
    group: list[Span] = []
    size = 0
    for span in spans_of(files):
        group.append(span)
        size += span.stop - span.start
        if size >= target:
            yield group
            group, size = [], 0
    if group:
        yield group


def span_checksum(span: Span) -> int:
    with Path(span.path).open("rb") as file:
        file.seek(span.start)
        return xxh3_64_intdigest(file.read(span.stop - span.start), seed=span.start)


def encode_piece(piece: Piece, tokenizer: Tokenizer) -> Encoded:
    writers = {
        "tokens": ColumnWriter(piece.folder / "tokens", "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"),
        "offsets": ColumnWriter(piece.folder / "offsets", "<i8"),
        "blocks": ColumnWriter(piece.folder / "blocks", "<u8", 3),
    }
    writers["offsets"].append(np.zeros(1))
    text_bytes = empty = 0
    for span in piece.spans:
        passages = read_span(span)
        empty += passages.empty
        if passages.texts:
            ids, document_stops, blocks = encode_passages(passages, tokenizer)
            base = writers["tokens"].rows
            blocks[:, STOP] += np.uint64(base)
            writers["tokens"].append(ids)
            writers["offsets"].append(base + document_stops)
            writers["blocks"].append(blocks)
            text_bytes += int(blocks[:, holdout.BYTES].sum())
    columns = {name: writer.close() for name, writer in writers.items()}
    return Encoded(columns, text_bytes, empty, [span_checksum(span) for span in piece.spans])


def encode_passages(passages: Passages, tokenizer: Tokenizer) -> tuple[Ids, np.ndarray, holdout.Table]:
    """The ids with an end-of-text id after each document, where each document ends, and the blocks."""
    ids, offsets = tokenizer.encode_all(passages.texts)
    bounds = offsets.tolist()
    blocks: list[bytes] = []
    stops: list[int] = []
    for index, text in enumerate(passages.texts):
        parts = holdout.blocks_of(text.encode())
        if len(parts) > 1:
            inner = tokenizer.tokens_before(parts, ids[bounds[index] : bounds[index + 1]])[:-1]
            stops += (bounds[index] + index + inner).tolist()
        stops.append(bounds[index + 1] + index + passages.ends)
        blocks += parts
    ends = offsets[1:] if passages.ends else offsets[:0]
    table = np.column_stack([holdout.table_of(blocks), np.array(stops, np.uint64)])
    return np.insert(ids, ends, tokenizer.end_id), ends + np.arange(1, len(ends) + 1), table


def encode_pieces(pieces: list[Piece], tokenizer: Tokenizer, workers: int | None) -> Iterator[Encoded]:
    """Results in the order of the pieces."""
    workers = min(workers or usable_cores(), len(pieces))
    if workers <= 1 or sum(span.stop - span.start for piece in pieces for span in piece.spans) < LEAST_PIECE_BYTES:
        yield from (encode_piece(piece, tokenizer) for piece in pieces)
        return
    # Not forked: this process may already have run the tokenizers' threads.
    context = multiprocessing.get_context("spawn")
    # Small arguments only: a worker reads them after it starts, and the next would wait for it.
    pool = ProcessPoolExecutor(workers, context, initializer=start_worker, initargs=(pieces[0].folder.parent,))
    try:
        yield from pool.map(encode_in_worker, pieces)
    except BrokenProcessPool:
        raise Failure("A tokenizing process was killed, perhaps for memory. Try fewer with --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


worker_tokenizer: Tokenizer


def start_worker(tokenizer_folder: Path) -> None:
    global worker_tokenizer
    os.environ["RAYON_NUM_THREADS"] = "1"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    worker_tokenizer = Tokenizer.from_folder(tokenizer_folder)


def end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def encode_in_worker(piece: Piece) -> Encoded:
    return encode_piece(piece, worker_tokenizer)
