"""Finds a tokenizer by name: a tokenizer.json, a folder with one, a hub name or a tiktoken encoding."""

from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers
from tokenizers import AddedToken, Regex, decoders, pre_tokenizers

from pipeline.data.tokenizing.tokenizer import CONFIG_FILE, END_OF_TEXT, TOKENIZER_FILE, Tokenizer
from pipeline.errors import UserError
from pipeline.system.files import read_json

if TYPE_CHECKING:
    import tiktoken

# The hub has these in a form that needs no conversion, with the same ids.
ON_THE_HUB = {"gpt2": "openai-community/gpt2", "r50k_base": "openai-community/gpt2"}
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def load_tokenizer(name: str | Path) -> Tokenizer:
    path = Path(name).expanduser()
    if path.is_file():
        return from_file(path)
    for folder in (path, path / "tokenizer"):
        if (folder / TOKENIZER_FILE).is_file():
            return from_file(folder / TOKENIZER_FILE)
    if str(name) in ON_THE_HUB:
        return from_hub(ON_THE_HUB[str(name)])
    if path.is_dir() or path.is_absolute() or path.suffix == ".json":
        raise UserError(f"There is no {TOKENIZER_FILE} at {name}. `fromzero tokenizer` trains one.")

    import tiktoken

    if name not in tiktoken.list_encoding_names():
        return from_hub(str(name))
    try:
        return from_tiktoken(tiktoken.get_encoding(str(name)))
    except OSError as error:
        raise UserError(
            f"tiktoken could not download {name} ({type(error).__name__}). Check the network, "
            "or point TIKTOKEN_CACHE_DIR at a copy of its cache."
        ) from None


def from_hub(repository: str) -> Tokenizer:
    from pipeline.system.hub_files import Snapshot, explaining_hub

    with explaining_hub(f"The tokenizer {repository!r} is no file, folder or tiktoken encoding, and the hub gave none"):
        snapshot = Snapshot(repository, TOKENIZER_FILE)
        snapshot.fetch(CONFIG_FILE)  # Not every repository names its special tokens.
    return from_file(snapshot.folder / TOKENIZER_FILE)


def from_file(path: Path) -> Tokenizer:
    try:
        reference = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"{path} is not a {TOKENIZER_FILE} ({error}). Name one, or its folder.") from None
    config = path.with_name(CONFIG_FILE)
    named = read_json(config).get("eos_token") if config.is_file() else None
    candidates = [named["content"] if isinstance(named, dict) else named, *USUAL_END_TOKENS]
    known = (token for token in candidates if token and reference.token_to_id(token) is not None)
    return adopt(reference, next(known, END_OF_TEXT))


def adopt(reference: tokenizers.Tokenizer, end_of_text: str) -> Tokenizer:
    """Drops whatever would add, cut or randomise ids, and adds the end-of-text token if it is new."""
    reference.add_special_tokens([AddedToken(end_of_text, special=True, normalized=False)])
    reference.no_truncation()
    reference.no_padding()
    reference.post_processor = None
    if getattr(reference.model, "dropout", None):
        reference.model.dropout = None
    return Tokenizer(reference, end_of_text)


def byte_level(model: tokenizers.models.Model, split_pattern: str) -> tokenizers.Tokenizer:
    reference = tokenizers.Tokenizer(model)
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split_pattern), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    reference.decoder = decoders.ByteLevel()
    return reference


def spell(token: bytes) -> str:
    """A token as byte-level vocabularies write it: one printable character for each byte."""
    return token.decode("latin-1").translate(STAND_INS)


UNPRINTABLE = [*range(33), *range(127, 161), 173]
STAND_INS = {byte: 256 + index for index, byte in enumerate(UNPRINTABLE)}


def from_tiktoken(encoding: "tiktoken.Encoding") -> Tokenizer:
    """tiktoken joins the neighbours whose union ranks lowest, so each way to halve a token is a merge."""
    ranks = {spell(token): rank for token, rank in encoding._mergeable_ranks.items()}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    # In the regular expressions of `tokenizers`, {1,3}+ repeats and $ matches at every line end.
    pattern = encoding._pat_str.replace("{1,3}+", "{1,3}").replace("$", r"\z")
    model = tokenizers.models.BPE(ranks | encoding._special_tokens, merges, ignore_merges=True)
    reference = byte_level(model, pattern)
    reference.add_special_tokens(list(encoding._special_tokens))
    return adopt(reference, END_OF_TEXT)
