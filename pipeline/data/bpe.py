"""Trains a byte-level BPE on a bounded sample of the inputs, less the held-out text."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import models, pre_tokenizers, trainers

from pipeline.console import amount, say
from pipeline.data import holdout
from pipeline.data.inputs import InputFile, find_inputs
from pipeline.data.reader import Span, read_span, spans_of
from pipeline.data.tokenizer import END_OF_TEXT, Tokenizer
from pipeline.data.tokenizer_sources import adopt, byte_level
from pipeline.errors import UserError
from pipeline.files import claim, require_free

# Keeps combining marks with their letters, and digits apart. llama.cpp knows it as `qwen35`.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SAMPLE_BYTES = 64 << 20
WINDOW_BYTES = 256 << 10


def train_tokenizer(inputs: Sequence[str], out: Path, vocab_size: int) -> Tokenizer:
    require_free(out, "tokenizer")
    found = find_inputs(inputs)
    if found.shard_folders:
        raise UserError(f"{found.shard_folders[0]} holds shards, not text. Name the text files instead.")
    tokenizer = learn(found.files, vocab_size)
    with claim(out, "tokenizer"):
        tokenizer.save(out)
    return tokenizer


def learn(files: list[InputFile], vocab_size: int, val_files: Sequence[InputFile] = ()) -> Tokenizer:
    blocks = training_sample(files, val_files)
    say(f"Training a tokenizer of {vocab_size:,} tokens on {amount(sum(map(len, blocks)))} bytes of text.")
    reference = byte_level(models.BPE(), SPLIT_PATTERN)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    reference.train_from_iterator((block.decode() for block in blocks), trainer)
    tokenizer = adopt(reference, END_OF_TEXT)
    if tokenizer.vocab_size < vocab_size:
        say(f"The text is enough for only {tokenizer.vocab_size:,} tokens, so the vocabulary has that many.")
    return tokenizer


def training_sample(files: list[InputFile], val_files: Sequence[InputFile]) -> list[bytes]:
    blocks = [block for span in sample_spans(files) for block in whole_blocks(span)]
    if not blocks:
        raise UserError(f"{files[0].path} holds no text: every record is empty. Name an input with text in it.")
    table = holdout.table_of(blocks)
    if val_files:
        held = np.concatenate([holdout.table_of(whole_blocks(span)) for span in spans_of(val_files)])
    else:
        # What this holds out of a sample includes all that it holds out of the whole.
        held = holdout.choose([table], sum(map(len, blocks)))
    is_held = np.isin(table[:, holdout.HASH], held[:, holdout.HASH])
    return [block for block, left_out in zip(blocks, is_held, strict=True) if not left_out]


def sample_spans(files: list[InputFile]) -> Iterator[Span]:
    """Everything, or else windows spaced evenly over the files laid end to end."""
    total = sum(file.size for file in files)
    if total <= SAMPLE_BYTES:
        yield from spans_of(files)
        return
    stride = total * WINDOW_BYTES // SAMPLE_BYTES
    base = 0
    for file in files:
        for window in range(base - base % stride, base + file.size, stride):
            start, stop = max(window - base, 0), min(window + WINDOW_BYTES - base, file.size)
            if start < stop:
                yield Span(file.path, start, stop)
        base += file.size


def whole_blocks(span: Span) -> list[bytes]:
    """A block that the span's edge cuts could be part of a held-out one, so it is left out."""
    passages = read_span(span)
    blocks = [block for text in passages.texts for block in holdout.blocks_of(text.encode())]
    return blocks[0 if passages.begins else 1 : None if passages.ends else -1]
