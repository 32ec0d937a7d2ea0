"""A tokenizer as the stages use it: text stays text, and one id marks the end of a document."""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import tokenizers
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from models.traits import BERT_TOKENS
from pipeline.errors import UserError
from pipeline.system.files import write_json, write_text

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
END_OF_TEXT = "<|endoftext|>"

# The fast encoder is used only if it gives the reference's ids on this.
PROBE = (
    "It's 2027:  they'LL pay $1,234.50!\n\n\tdef f(x):\r\n        return x  \n"
    "తెలుగు భాష, 日本語。 cafe\u0301 ﬁ 👩‍👩‍👧\u00a0\u2028\x00 <|endoftext|> "
)

Ids = NDArray[np.uint32]


class Tokenizer:
    def __init__(self, reference: tokenizers.Tokenizer, end_of_text: str) -> None:
        """`end_of_text` is one of its special tokens."""
        self.reference, self.end_of_text = reference, end_of_text
        self.reference.encode_special_tokens = True
        self.end_id = cast(int, self.reference.token_to_id(end_of_text))

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets it with each piece, and builds it once."""
        return shared_tokenizer, (self.definition, self.end_of_text)

    @cached_property
    def definition(self) -> str:
        """The text of its tokenizer.json."""
        return self.reference.to_str()

    @cached_property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.definition)

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id: some vocabularies have gaps."""
        return max(self.reference.get_vocab().values()) + 1

    @cached_property
    def digest(self) -> str:
        """Equal for two tokenizers that give the same ids, however their files are laid out."""
        deciding = [self.settings[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return xxh3_64_hexdigest(json.dumps([deciding, self.end_id], sort_keys=True).encode())

    @cached_property
    def controls(self) -> dict[int, str]:
        """The special tokens, which no text may yield. The one for unknown text is not among them."""
        model = self.settings["model"]
        return {
            token["id"]: token["content"]
            for token in self.settings["added_tokens"]
            if token["special"] and token["content"] != model.get("unk_token") and token["id"] != model.get("unk_id")
        }

    @cached_property
    def is_byte_level(self) -> bool:
        return self.settings["model"]["type"] == "BPE" and '"ByteLevel"' in json.dumps(self.settings["decoder"])

    @cached_property
    def fast(self) -> Any:
        """fastokens' form of this tokenizer, or None where it has none or would give other ids."""
        import fastokens

        if not self.is_byte_level:
            return None
        try:
            fast = fastokens.Tokenizer.from_json_str(self.definition)
            ids = fast.encode(PROBE, split_special_tokens=True).ids
        except ValueError:
            return None
        return fast if ids == self.reference.encode(PROBE, add_special_tokens=False).ids else None

    def bert_id(self, role: str) -> int:
        found = next((each for each, token in self.controls.items() if token == BERT_TOKENS[role]), None)
        if found is None:
            raise UserError(
                f"bert needs the special token {BERT_TOKENS[role]}, which this tokenizer lacks. Let the run train its "
                f"own, or train one with --special '{' '.join(BERT_TOKENS.values())}'."
            )
        return found

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0].tolist()

    def encode_each(self, texts: list[str]) -> list[Ids]:
        ids, offsets = self.encode_all(texts)
        return np.split(ids, offsets[1:-1])

    def encode_all(self, texts: list[str]) -> tuple[Ids, NDArray[np.int64]]:
        """Every text's ids in one array, and offsets: text i has `ids[offsets[i]:offsets[i + 1]]`."""
        if self.fast is not None:
            with suppress(ValueError):  # for a byte that has no token, or a million spaces in a row
                flat, bounds = self.fast.encode_batch_flat(texts, split_special_tokens=True)
                ids = np.frombuffer(flat, "<u4")
                if not self.has_controls(ids):
                    return ids, np.frombuffer(bounds, "<u8").astype(np.int64)
        encodings = self.reference.encode_batch_fast(texts, add_special_tokens=False)
        lists = [self.without_controls(text, each.ids) for text, each in zip(texts, encodings, strict=True)]
        return np.fromiter(chain.from_iterable(lists), np.uint32), np.cumsum([0, *map(len, lists)])

    def has_controls(self, ids: Ids) -> bool:
        """They mostly stand at one end of the vocabulary, where the extremes rule them out."""
        if not len(ids) or ids.min() > max(self.controls, default=-1) or ids.max() < min(self.controls):
            return False
        return bool(np.isin(ids, list(self.controls)).any())

    def without_controls(self, text: str, ids: list[int]) -> list[int]:
        """Some vocabularies match `</s>` as an ordinary piece. Its spelling is then encoded in two halves."""
        if self.controls.keys().isdisjoint(ids):
            return ids
        spellings = self.controls.values()
        middles = "|".join(f"(?<={re.escape(word[0])})(?={re.escape(word[1:])})" for word in spellings)
        parts = self.reference.encode_batch_fast(re.split(middles, text), add_special_tokens=False)
        return [token for part in parts for token in part.ids if token not in self.controls]

    def decode(self, ids: list[int]) -> str:
        return self.reference.decode(ids, skip_special_tokens=False)

    @cached_property
    def token_bytes(self) -> NDArray[np.int32]:
        """The length of each id's spelling, which in a byte-level vocabulary is its number of bytes."""
        lengths = np.zeros(self.vocab_size, np.int32)
        vocabulary = self.reference.get_vocab()
        lengths[list(vocabulary.values())] = list(map(len, vocabulary))
        return lengths

    def tokens_before(self, blocks: list[bytes], ids: Ids) -> NDArray[np.int64]:
        """For a text given in blocks, and its ids: how many ids begin before the end of each block."""
        if self.is_byte_level:
            reached = self.token_bytes.take(ids, mode="wrap").cumsum(dtype=np.int32)
            ends = np.cumsum(list(map(len, blocks)), dtype=np.int32)
            if len(ids) and reached[-1] == ends[-1]:
                return reached.searchsorted(ends) + 1
        texts = [block.decode() for block in blocks]
        offsets = self.reference.encode("".join(texts), add_special_tokens=False).offsets
        counts = np.searchsorted([start for start, _ in offsets], np.cumsum(list(map(len, texts))))
        return np.minimum(counts, len(ids))

    def save(self, folder: Path, **transformers_settings: Any) -> None:
        """Writes the two files that AutoTokenizer needs to give the same ids."""
        settings = {
            # Left to itself, transformers would take the split from the model's family instead.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.end_of_text,
            "eos_token": self.end_of_text,
            "pad_token": self.end_of_text,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_json(folder / CONFIG_FILE, settings | transformers_settings)
        write_text(folder / TOKENIZER_FILE, self.definition)


@lru_cache(1)
def shared_tokenizer(definition: str, end_of_text: str) -> Tokenizer:
    return Tokenizer(tokenizers.Tokenizer.from_str(definition), end_of_text)
