"""A bounded sample of a corpus, drawn from all of it and less its held-out text, for training a tokenizer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.data import holdout
from pipeline.data.corpus import Corpus
from pipeline.data.holdout import BYTES, HASH
from pipeline.data.reading.model import InputFile, Span
from pipeline.data.reading.reader import Reader, is_divisible, measure, spans_of, whole
from pipeline.errors import UserError

SAMPLE_BYTES = 64 << 20
WINDOW_BYTES = 256 << 10
# The trainer's memory goes by the bytes in distinct words. Short words mostly repeat, and from about this
# length on, as in scripts without spaces, hardly any do.
DISTINCT_WORD_BYTES = 48
MOST_DISTINCT_BYTES = 12 << 20
# Part of a corpus cannot tell exactly where the held-out hashes of the whole end. They end below this.
SURELY_NOT_HELD_OUT = np.uint64(int(1.5 * holdout.SHARE * 2**64))


@dataclass
class Sample:
    blocks: list[bytes] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    bad: list[dict[str, Any]] = field(default_factory=list)


def draw_sample(corpus: Corpus, shares: list[float] | None = None) -> Sample:
    """`shares` are those of a mixture's sources."""
    sample = Sample()
    documents: list[list[bytes]] = []
    held = [np.zeros(0, np.uint64)]
    for inputs, share in zip(corpus.sources, shares or [1.0], strict=True):
        own, is_everything = read_documents(inputs.files, int(share * SAMPLE_BYTES), sample)
        table = holdout.table_of([block for blocks in own for block in blocks])
        if not len(table):
            cause = sample.bad[0]["problem"] if sample.bad else "it is empty."
            raise UserError(f"{inputs.files[0].path} holds no text: {cause} Name an input with text in it.")
        if not corpus.val.files or len(corpus.sources) > 1:
            held.append(holdout.choose([table], int(table[:, BYTES].sum()))[:, HASH])
            held += [] if is_everything else [table[table[:, HASH] < SURELY_NOT_HELD_OUT, HASH]]
        documents += own
    for passages in Reader(list(spans_of(corpus.val.files))):
        held.append(holdout.table_of([block for blocks in holdout.blocks_in(passages) for block in blocks])[:, HASH])

    blocks = [block for blocks in documents for block in blocks]
    owners = np.repeat(np.arange(len(documents)), list(map(len, documents)))
    is_free = ~np.isin(holdout.table_of(blocks)[:, HASH], np.concatenate(held))
    is_used = is_free & thinned(blocks)
    sample.blocks = [block for block, used in zip(blocks, is_used, strict=True) if used]
    free, used = len(np.unique(owners[is_free])), len(np.unique(owners[is_used]))
    sample.counts.update({"held_out": len(documents) - free, "beyond_the_sample": free - used})
    sample.counts["kept"] = used
    return sample


def read_documents(files: list[InputFile], budget: int, sample: Sample) -> tuple[list[list[bytes]], bool]:
    """Each document as its blocks, and whether they are all that there is. Adds what was dropped to the sample."""
    documents: list[list[bytes]] = []
    is_everything = sum(file.size for file in files) <= budget
    last: InputFile | None = None
    for spans, quota in windows(files, budget):
        reader = Reader(spans, batch_bytes=WINDOW_BYTES)
        for passages in reader:
            for uncut, (index, _) in zip(holdout.blocks_in(passages), passages.places, strict=True):
                # A block that the span's edge cuts could be part of a held-out one.
                blocks = uncut[0 if passages.begins else 1 : None if passages.ends else -1]
                if passages.begins or last != spans[index].file:
                    documents.append([])
                last = spans[index].file
                for block in blocks:
                    if quota > 0:
                        documents[-1].append(block)
                        quota -= len(block)
                if not documents[-1] and passages.ends:
                    sample.counts["beyond_the_sample"] += 1
                    documents.pop()
                    last = None
            if quota <= 0:
                is_everything = False
                break
        sample.counts.update({reason: count for reason, count in reader.counts.items() if reason != "kept"})
        earlier = {index: measure(Span(spans[index].file, 0, spans[index].start))[1] for index, _, _ in reader.bad}
        for index, line, problem in reader.bad:
            sample.bad.append({"file": spans[index].file.path, "line": earlier[index] + line + 1, "problem": problem})
    return documents, is_everything


def windows(files: list[InputFile], budget: int) -> Iterator[tuple[list[Span], int]]:
    """Spans, and the most text to take from them: windows spaced evenly over the files laid end to end.

    A file that cannot be entered in the middle gives its whole share from its start.
    """
    total = sum(file.size for file in files)
    if total <= budget:
        for file in files:
            yield [whole(file)], max(budget * file.size // total, 1)
        return
    stride = total * WINDOW_BYTES // budget
    base = 0
    for file in files:
        starts = range(base - base % stride, base + file.size, stride)
        ranges = [(max(start - base, 0), min(start + WINDOW_BYTES - base, file.size)) for start in starts]
        spans = [Span(file, start, stop) for start, stop in ranges if start < stop]
        size = sum(span.stop - span.start for span in spans)
        if spans and file.format != "parquet" and is_divisible(file):
            yield spans, 2 * size
        elif spans:
            yield [whole(file)], size
        base += file.size


def thinned(blocks: list[bytes]) -> np.ndarray:
    """Which blocks to use, evenly spread, so that the trainer's memory stays within its bound."""
    distinct = sum(len(block) * min(len(block) / (block.count(b" ") + 1) / DISTINCT_WORD_BYTES, 1) for block in blocks)
    share = min(MOST_DISTINCT_BYTES / max(distinct, 1), 1)
    return np.diff(np.floor(np.arange(len(blocks) + 1) * share)) > 0
