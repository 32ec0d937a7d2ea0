"""A tokenizer as GGUF holds it. llama.cpp does not read a split pattern: it knows some by name."""

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from pipeline.data.tokenizing.bpe import MARKLESS_PATTERN, SPLIT_PATTERN
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.errors import UserError
from pipeline.formats.stored import StoredModel

LLAMA3_PATTERN = MARKLESS_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# By the steps of the split, and whether a word that is a token skips the merges.
SPLIT_NAMES = {
    ((SPLIT_PATTERN,), False): "qwen35",
    ((MARKLESS_PATTERN,), False): "qwen2",
    ((LLAMA3_PATTERN,), True): "llama-bpe",
    ((LLAMA3_PATTERN,), False): "dbrx",
    (("gpt2",), False): "gpt-2",
    (("digits", "gpt2"), False): "smollm",
}


def step_of(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "gpt2" if step.get("use_regex", True) else None
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex", "other")
    return "digits" if step["type"] == "Digits" and step["individual_digits"] else "other"


def split_name(tokenizer: Tokenizer) -> str:
    settings = tokenizer.settings
    splitter = settings["pre_tokenizer"] or {"type": "none"}
    steps = tuple(filter(None, map(step_of, splitter.get("pretokenizers", [splitter]))))
    name = SPLIT_NAMES.get((steps, bool(settings["model"].get("ignore_merges"))))
    # Qwen's own GGUF files also do without its NFC, which changes next to no text.
    is_plain = settings["normalizer"] is None or (name == "qwen2" and settings["normalizer"]["type"] == "NFC")
    if not (name and is_plain and tokenizer.is_byte_level):
        parts = json.dumps({"model": settings["model"]["type"], "normalizer": settings["normalizer"], "split": steps})
        raise UserError(
            f"A GGUF file cannot express this tokenizer ({parts[:300]}), so llama.cpp would give other ids. It can "
            "those that fromzero trains, and GPT-2's, SmolLM's, Qwen's and Llama 3's. Export with --format hf."
        )
    return name


def add_vocabulary(writer: GGUFWriter, stored: StoredModel) -> None:
    tokenizer = stored.tokenizer
    spellings = {index: token for token, index in tokenizer.reference.get_vocab().items()}
    kinds = dict.fromkeys(spellings, TokenType.NORMAL)
    for added in tokenizer.settings["added_tokens"]:
        kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    rows = range(stored.config.vocab_size)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer.settings["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split_name(tokenizer))
    writer.add_token_list([spellings.get(index, f"[PAD{index}]") for index in rows])
    writer.add_token_types([kinds.get(index, TokenType.UNUSED) for index in rows])
    # llama.cpp needs at least one. This one can never apply.
    writer.add_token_merges(merges or [f"{tokenizer.end_of_text} {tokenizer.end_of_text}"])
    writer.add_bos_token_id(stored.lead_id)
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_add_bos_token(stored.config.start_id is not None)
    writer.add_add_eos_token(False)
