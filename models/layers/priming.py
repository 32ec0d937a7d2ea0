"""Initial weights for Qwen3 that already do what a short run would spend most of its time on learning.

The tables predict each token from the last, and three heads continue a phrase that the context already holds. For
that each token has a short code, and the residual stream is shared out:

    bigram features | a constant | codes: of this token | of the last | of the one to copy | of the last but one
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from models.config import ModelConfig
from models.layers import neighbours
from models.layers.bigrams import factorise, gram_power
from models.layers.positions import rotary_frequencies

LEAST_WIDTH = 128
LEAST_HEAD_WIDTH = 32
CODE_WIDTH = 24
CODE_NOISE = 0.33
# Two places match by this much of the codes of their last token, and of the one before it.
MATCHED = (12, 8)
# Shares of a token's squared length.
CODE_SHARE = 0.25
CONSTANT_SHARE = 0.1
# The highest attention scores: for a position, and for a match.
POSITION_SCORE = 32.0
MATCH_SCORE = 12.0
# What the head adds to the logit of a token that is copied.
COPY_NATS = 4.5
# The other branches start this much nearer to nothing, so as not to drown the codes.
QUIET = 0.1

Weights = dict[str, Tensor]


def lacking(config: ModelConfig) -> str | None:
    """What keeps a model from being primed."""
    if config.family == "bert":
        return neighbours.lacking(config)
    needs = {
        "model.family=qwen3 or bert": config.family == "qwen3",
        "model.tie_embeddings=false": not config.tie_embeddings,
        "a vocabulary no smaller than its width": config.vocab_size >= config.width,
        "at least two layers": config.layers >= 2,
        "at least two key and value heads": config.kv_heads >= 2,
        f"a width of at least {LEAST_WIDTH}": config.width >= LEAST_WIDTH,
        f"heads at least {LEAST_HEAD_WIDTH} wide": config.head_width >= LEAST_HEAD_WIDTH,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def codes_of(features: Tensor, noise: Tensor) -> Tensor:
    """Tokens that are used alike get like codes, so a copied code also tells the other layers something."""
    projected = (features - features.mean(dim=0)) @ noise[: features.shape[1]]
    return F.normalize(F.normalize(projected @ gram_power(projected, -0.5)) + CODE_NOISE * F.normalize(noise))


def primed_weights(config: ModelConfig, windows: Tensor, drawn: Callable[[str], Tensor]) -> Weights:
    """The parameters that differ from what `drawn` gives. `windows` are rows of ids from the training text."""
    sizes = [1, CODE_WIDTH, CODE_WIDTH, CODE_WIDTH, MATCHED[1]]
    features, constant, own, last, copied, earlier = torch.arange(config.width).split(
        [config.width - sum(sizes), *sizes]
    )
    shares = 1 - CODE_SHARE - CONSTANT_SHARE, CONSTANT_SHARE, CODE_SHARE
    feature_length, constant_length, code_length = (math.sqrt(share * config.width) for share in shares)

    noise = drawn("embedding.weight")
    factors = factorise(windows, noise[:, features])
    codes = codes_of(factors.features, noise[:, own])
    table, head = torch.zeros_like(noise), torch.zeros_like(noise)
    table[:, features], head[:, features] = factors.features * feature_length, factors.head / feature_length
    table[:, constant], head[:, constant] = constant_length, factors.bias[:, None] / constant_length
    table[:, own], head[:, copied] = codes * code_length, codes * COPY_NATS / code_length
    # The codes that are added on the way make the last norm shrink everything.
    weights = {"embedding.weight": table, "head.weight": head * math.sqrt(1 + 1.5 * CODE_SHARE)}
    for layer in range(config.layers):
        for name in (f"blocks.{layer}.attention.output.weight", f"blocks.{layer}.feed_forward.down.weight"):
            weights[name] = QUIET * drawn(name)

    def copying_head(layer: int, kv_head: int, pairs: Tensor, score: float, target: Tensor) -> tuple[Tensor, Tensor]:
        """Has a head copy to `target` the code of the token that it looks at. Returns the rows that will aim it."""

        def of(part: str) -> Tensor:
            name = f"blocks.{layer}.attention.{part}.weight"
            return weights.setdefault(name, drawn(name))

        query_head = kv_head * config.heads // config.kv_heads
        query, output = (each.split(config.head_width)[query_head].zero_() for each in (of("query"), of("output").T))
        key, value = (of(part).split(config.head_width)[kv_head].zero_() for part in ("key", "value"))
        carried = torch.arange(len(target))
        value[carried, own[carried]] = output[carried, target] = 1.0
        for part in ("query_norm", "key_norm"):
            of(part).view(2, -1)[:, pairs] = math.sqrt(score / math.sqrt(config.head_width))
        return query, key

    # All queries are alike, and each key is that, turned on by some positions. The fast rotary pairs tell them apart.
    half = config.head_width // 2
    fast = torch.arange(half // 4)
    for back, target in enumerate((last, earlier), 1):
        query, key = copying_head(0, back - 1, fast, POSITION_SCORE, target)
        turn = back * rotary_frequencies(config)[fast]
        query[fast, constant], key[fast, constant], key[fast + half, constant] = 1.0, turn.cos(), turn.sin()

    # This head looks for a place that follows the present two tokens. The slow rotary pairs care least how far it is.
    slow = half - 1 - torch.arange(sum(MATCHED) // 2)
    query, key = copying_head(1, 0, slow, MATCH_SCORE, copied)
    rows = torch.stack([slow, slow + half], dim=1).flatten()
    query[rows, torch.cat([own[: MATCHED[0]], last[: MATCHED[1]]])] = 1.0
    key[rows, torch.cat([last[: MATCHED[0]], earlier])] = 1.0
    return weights
