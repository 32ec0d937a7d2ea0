"""What a recipe must know of a family before there is a model. Importing this does not import torch."""

from typing import Any, Literal, NamedTuple

BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
MASK = BERT_TOKENS["mask"]
USUAL_BEAMS = 4

Objective = Literal["next_token", "pairs", "masked", "labels"]


class Traits(NamedTuple):
    """The defaults are Llama's, and hold for any family that is not listed."""

    # For each kind of data that it can train on, what it learns from that.
    objectives: dict[str, Objective] = {"text": "next_token"}  # noqa: RUF012
    # A rotary family also has grouped queries, heads of any width, and a gated feed-forward layer.
    positions: Literal["rotary", "learned", "sinusoids"] = "rotary"
    fixed: dict[str, Any] = {"qkv_bias": False}  # noqa: RUF012
    usual: dict[str, Any] = {}  # noqa: RUF012
    special_tokens: tuple[str, ...] = ()

    @property
    def is_encoder(self) -> bool:
        """Like BERT: it frames a text with [CLS] and [SEP], and its loss is not that of the whole text."""
        return "masked" in self.objectives.values()


TRAITS = {
    "gpt": Traits(positions="learned", fixed={}),
    # Qwen3's own base, whose slow rotations leave room to match tokens at any distance.
    "qwen3": Traits(usual={"rope_theta": 1e6}),
    "decoder": Traits(positions="sinusoids", fixed={"qkv_bias": True, "tie_embeddings": False, "norm_eps": 1e-5}),
    "transformer": Traits(
        {"pairs": "pairs"},
        "sinusoids",
        fixed={"qkv_bias": True, "tie_embeddings": True, "norm_eps": 1e-5},
        usual={"width": 512, "layers": 6, "dropout": 0.1, "label_smoothing": 0.1},
    ),
    "bert": Traits(
        {"text": "masked", "labels": "labels"},
        "learned",
        fixed={"qkv_bias": True, "tie_embeddings": True},
        usual={"norm_eps": 1e-12},
        special_tokens=tuple(BERT_TOKENS.values()),
    ),
}
# For each kind of data.
USUAL_FAMILY = {"text": "qwen3", "pairs": "transformer", "labels": "bert"}


def traits_of(family: str | None) -> Traits:
    return TRAITS.get(family or "", Traits())
