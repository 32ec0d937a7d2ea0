"""The `tokenizer` stage: trains a byte-level BPE on a sample of the inputs."""

import re
import unicodedata
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import rustbpe
from tokenizers import AddedToken, models

from models.traits import MASK
from pipeline.console import amount, say
from pipeline.data.account import account, tell
from pipeline.data.corpus import Corpus
from pipeline.data.pieces import write_bad_records
from pipeline.data.tokenizing.sampling import Sample, draw_sample
from pipeline.data.tokenizing.sources import USUAL_END_TOKENS, adopt, byte_level, spell
from pipeline.data.tokenizing.tokenizer import END_OF_TEXT, Tokenizer
from pipeline.errors import UserError
from pipeline.system.files import claim, require_free

# Keeps combining marks with their letters, and digits apart. llama.cpp knows it as `qwen35`.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The same for text with no marks. More runtimes know it, as `qwen2`.
MARKLESS_PATTERN = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]+", r"\p{L}+").replace(r"\p{M}", "")
# Of a text's characters. Below this, its marks are strays.
LEAST_SHARE_OF_MARKS = 2e-4
LONG_WORD_BYTES = 128


def train_tokenizer(corpus: Corpus, out: Path, vocab_size: int, special_tokens: Sequence[str]) -> dict[str, Any]:
    require_free(out, "tokenizer")
    if corpus.shard_folders:
        raise UserError(f"{corpus.shard_folders[0]} holds shards, not text. Name the text files instead.")
    specials = checked_specials(special_tokens, vocab_size)
    sample = draw_sample(corpus)
    tokenizer = learn(sample, vocab_size, specials)
    with claim(out, "tokenizer"):
        tokenizer.save(out)
        write_bad_records(sample.bad, out)
    figures = account(sample.counts, corpus.left_out)
    tell(figures)
    return {"out": str(out), "vocab_size": tokenizer.vocab_size} | figures


def checked_specials(tokens: Sequence[str], vocab_size: int) -> list[str]:
    """They take the first ids. One of them ends documents, and is added if none of the user's will do."""
    specials = list(dict.fromkeys(tokens if set(tokens) & set(USUAL_END_TOKENS) else [*tokens, END_OF_TEXT]))
    splitter = byte_level(models.BPE(), SPLIT_PATTERN).pre_tokenizer
    for token in specials:
        if len(splitter.pre_tokenize_str(token)) < 2 or re.search(r"\s", token):
            raise UserError(f"The special token {token!r} could also be ordinary text. Write it as <name>, unspaced.")
    if vocab_size < 256 + len(specials):
        raise UserError(f"A vocabulary of {vocab_size} has no room for every byte. Use {256 + len(specials)} or more.")
    return specials


def learn(sample: Sample, vocab_size: int, specials: list[str]) -> Tokenizer:
    say(f"Training a tokenizer of {vocab_size:,} tokens on {amount(sum(map(len, sample.blocks)))} bytes of text.")
    pattern = SPLIT_PATTERN if has_marks(sample.blocks) else MARKLESS_PATTERN
    # The look-ahead forces a backtracking engine, which would be most of the training time. It only parts the last
    # space of a run from the others, so `with_breaks` puts a zero byte there, and this pattern skips those.
    counting_pattern = pattern.replace(r"|\s+(?!\S)", "").replace("[^", r"[^\x00")
    trainer = rustbpe.Tokenizer()
    batches = (b"\0".join(sample.blocks[first : first + 32]) for first in range(0, len(sample.blocks), 32))
    texts = (with_breaks(batch).decode() for batch in batches)
    trainer.train_from_iterator(texts, vocab_size - len(specials), buffer_size=128, pattern=counting_pattern)
    tokens = [spell(bytes(token)) for token, _ in sorted(trainer.get_mergeable_ranks(), key=itemgetter(1))]
    vocabulary = {token: index for index, token in enumerate([*specials, *tokens])}
    reference = byte_level(models.BPE(vocabulary, merges_of(tokens)), pattern)
    # A masked word takes its space with it.
    reference.add_special_tokens([AddedToken(each, special=True, lstrip=each == MASK) for each in specials])
    if len(vocabulary) < vocab_size:
        say(f"The text is enough for only {len(vocabulary):,} tokens, so the vocabulary has that many.")
    return adopt(reference, next(token for token in USUAL_END_TOKENS if token in specials))


def has_marks(blocks: list[bytes]) -> bool:
    some = b"".join(blocks[:: sum(map(len, blocks)) // (8 << 20) + 1])
    others = some.translate(None, bytes(range(128)))
    counts = np.bincount(np.frombuffer(others.decode().encode("utf-32-le"), np.uint32))
    marks = [code for code in np.flatnonzero(counts) if unicodedata.category(chr(code)).startswith("M")]
    return bool(counts[marks].sum() > LEAST_SHARE_OF_MARKS * (len(some) - len(others) + counts.sum()))


def with_breaks(text: bytes) -> bytes:
    """Puts a zero byte before the last space of a run, and into very long words, which would become useless tokens."""
    codes = np.frombuffer(text, np.uint8)
    is_space = (codes == ord(" ")) | (codes == ord("\t"))
    last_spaces = np.flatnonzero(is_space[:-2] & is_space[1:-1] & (codes[2:] > ord(" "))) + 1
    rows = codes[: len(codes) - len(codes) % LONG_WORD_BYTES].reshape(-1, LONG_WORD_BYTES)
    unbroken = np.flatnonzero((rows.min(axis=1) > ord(" ")) | (rows.max(axis=1) <= ord(" ")))
    character_starts = unbroken * LONG_WORD_BYTES + (rows[unbroken, :4] & 0xC0 != 0x80).argmax(axis=1)
    return np.insert(codes, np.concatenate([last_spaces, character_starts]), 0).tobytes()


def merges_of(tokens: list[str]) -> list[tuple[str, str]]:
    """The two halves of each token after the bytes: what the earlier merges make of its spelling."""
    ranks = {token: rank for rank, token in enumerate(tokens[:256])}
    halves: list[tuple[int, int]] = [(-1, -1)] * 256
    made_from: dict[tuple[int, int], int] = {}

    def stay_apart(left: int, right: int) -> bool:
        """Undoes the merges beside the cut, the latest first, and looks for one across it that was due sooner."""
        while left >= 256 or right >= 256:
            if left > right:
                due, left = left, halves[left][1]
            else:
                due, right = right + 1, halves[right][0]  # Of equal merges, the leftmost goes first.
            if made_from.get((left, right), due) < due:
                return False
        return True

    for rank, token in enumerate(tokens[256:], 256):
        for cut in range(len(token) - 1, 0, -1):
            if token[:cut] in ranks and token[cut:] in ranks:
                pair = ranks[token[:cut]], ranks[token[cut:]]
                if stay_apart(*pair):
                    break
        ranks[token] = made_from[pair] = rank
        halves.append(pair)
    return [(tokens[left], tokens[right]) for left, right in halves[256:]]
