"""Chooses the vocabulary, the model and the length of a run from the corpus and the hardware."""

import math
from bisect import bisect_right
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import models
from models.traits import traits_of
from pipeline.recipe.schema import Model, Recipe, Train

if TYPE_CHECKING:
    from pipeline.system.hardware import Hardware

# Layers and width, in order of size.
LADDER = [
    (2, 64), (2, 128), (3, 160), (4, 192), (4, 256), (6, 256), (6, 384), (8, 512), (10, 640), (12, 768),
    (16, 1024), (20, 1280), (24, 1536), (24, 2048), (32, 2560), (32, 3072), (36, 4096), (48, 5120), (64, 6144),
]  # fmt: skip
# Heads and feed-forward width. A primed model this small does best with wide tables, and little work between them.
SLIM = {(2, 128): (2, 128), (3, 160): (2, 128), (4, 192): (2, 128), (4, 256): (3, 256)}
SLIM_HEAD_WIDTH = 32
# A budget goes furthest in the largest model that still sees this many tokens for each of its parameters.
TOKENS_PER_PARAMETER = 8
# A smaller model than this needs ever fewer, since so much of it is its head.
SMALL_PARAMETERS = 5e6
# Where text is the limit and time is not, a larger model does better, down to this many with the repeats.
LEAST_TOKENS_PER_PARAMETER = 4
# With no budget given, a model sees no more than this, and the run should be over in about these hours.
MOST_TOKENS_PER_PARAMETER = 40
HOURS_ON_CPU = 1
HOURS_ON_GPU = 8
MAX_EPOCHS = 12
# A pretrained model soon learns a text by heart.
MAX_EPOCHS_PRETRAINED = 3
LEAST_STEPS = 50
BYTES_PER_TOKEN = 4
# A batch of examples is a multiple of this, in place of the context.
EXAMPLE_TOKENS = 64


class Supply(NamedTuple):
    """How much text there is, in tokens."""

    sources: list[int]
    heldout: int
    before_a_repeat: int  # what a run reads before any source starts over
    earlier: int = 0  # what a branch had read before this mixture

    def repeating(self, times: float) -> float:
        """The run's tokens once the scarcest source has been read this many times."""
        return self.earlier + times * self.before_a_repeat

    def asked_for(self, train: Train) -> float | None:
        """The run's tokens, if its budget is in tokens or in epochs."""
        return train.tokens or (train.epochs and self.earlier + train.epochs * sum(self.sources))

    @classmethod
    def of(cls, sources: list[int], shares: list[Fraction], heldout: int, earlier: int = 0) -> "Supply":
        before_a_repeat = min(tokens / share for tokens, share in zip(sources, shares, strict=True))
        return cls(sources, heldout, int(before_a_repeat), earlier)


def power_of_two(number: float) -> int:
    return 1 << max(round(math.log2(max(number, 1))), 0)


def flops_allowed(recipe: Recipe, hardware: "Hardware") -> float:
    minutes = recipe.train.minutes or 60 * (HOURS_ON_GPU if hardware.gpus else HOURS_ON_CPU)
    return 60 * minutes * hardware.training_flops(recipe.train.ranks or hardware.gpus or 1)


def vocab_size_for(recipe: Recipe, text_bytes: int, hardware: "Hardware") -> int:
    """It grows with the root of the text that the run will read. Rarer tokens would not be learnt."""
    tokens = recipe.train.tokens or math.sqrt(flops_allowed(recipe, hardware) / 6 * TOKENS_PER_PARAMETER)
    size = power_of_two(math.sqrt(min(text_bytes, BYTES_PER_TOKEN * tokens)))
    # A wider head than this would be most of a narrow model's work.
    most = min(32 * (recipe.model.width or 1024), 32_768 if hardware.gpus else 8192)
    return max(min(size, most), 512)


def shaped(given: Model, layers: int, width: int, corpus_tokens: int, batch_tokens: int | None) -> Model:
    """The user's shape, with what it leaves out made to suit this rung of the ladder."""
    model = given.model_copy()
    step = 2 * (given.heads or given.kv_heads or 1)
    model.fill(layers=layers, width=-(-width // step) * step, tie_embeddings=False, norm_eps=1e-5)
    is_free = not (given.width or given.heads or given.kv_heads or given.head_width)
    if is_free and model.family == "qwen3" and (layers, width) in SLIM:
        heads, ffn_width = SLIM[layers, width]
        model.fill(heads=heads, head_width=SLIM_HEAD_WIDTH, ffn_width=ffn_width)
    is_rotary = traits_of(model.family).positions == "rotary"
    head_width = 32 if model.width < 256 else 64 if model.width < 1024 else 128
    fitting = [
        heads
        for heads in range(given.kv_heads or 1, model.width + 1, given.kv_heads or 1)
        if model.width % (2 * heads if is_rotary else heads) == 0
    ]
    model.fill(heads=min(fitting or [given.kv_heads or 1], key=lambda heads: abs(model.width / heads - head_width)))
    context = min(max(power_of_two(model.width * (1 if model.width < 512 else 1.3)), 128), 4096)
    context = max(min(context, power_of_two(corpus_tokens / 64)), 16)
    context = min(context, model.max_context or context)
    if batch_tokens:
        context = next(size for size in range(context, 0, -1) if batch_tokens % size == 0)
    model.fill(kv_heads=model.heads, context=context)
    if is_rotary:
        model.fill(ffn_width=64 * math.ceil(model.width * 8 / 3 / 64), rope_theta=1e4)
    model.fill(ffn_width=4 * model.width, qkv_bias=False)
    return model


def batch_tokens_for(tokens: float, context: int, least: int) -> int:
    """The batch past which a run of this length learns less from each token."""
    return context * power_of_two(max(tokens ** (2 / 3) / 7, least) / context)


def choose_size(recipe: Recipe, supply: Supply, vocab_size: int, hardware: "Hardware") -> int:
    """Fills in the model's shape, the batch and the steps. Returns the steps, estimated if the budget is time."""
    train = recipe.train
    train.fill(max_epochs=MAX_EPOCHS_PRETRAINED if recipe.model.init_from else MAX_EPOCHS)
    is_counted = bool(train.steps or train.tokens or train.epochs)

    def candidate(rung: int) -> tuple[Model, int, float]:
        """A model, its size, and the tokens that it would see."""
        model = shaped(recipe.model, *LADDER[rung], min(supply.sources), train.batch_tokens)
        outline = models.outline(model.config(vocab_size))
        parameters = outline.flops_per_token() // 6
        if train.steps:
            usual_batch = batch_tokens_for(TOKENS_PER_PARAMETER * parameters, model.context, 0)
            return model, parameters, train.steps * (train.batch_tokens or usual_batch)
        if asked := supply.asked_for(train):
            return model, parameters, asked
        tokens = min(flops_allowed(recipe, hardware) / (6 * parameters), supply.repeating(train.max_epochs))
        return (
            model,
            parameters,
            tokens if train.minutes else min(tokens, MOST_TOKENS_PER_PARAMETER * parameters),
        )

    def is_too_large(rung: int) -> bool:
        _, parameters, tokens = candidate(rung)
        most_text = train.max_epochs * sum(supply.sources)
        affordable = tokens if is_counted else flops_allowed(recipe, hardware) / (6 * parameters)
        needed = TOKENS_PER_PARAMETER * parameters * min(parameters / SMALL_PARAMETERS, 1) ** 1.5
        return affordable < needed or most_text < LEAST_TOKENS_PER_PARAMETER * parameters

    if recipe.model.width:
        rung = min(range(len(LADDER)), key=lambda rung: abs(LADDER[rung][1] - recipe.model.width))
    else:
        rung = max(bisect_right(range(len(LADDER)), False, key=is_too_large) - 1, 0)
    recipe.model, _, tokens = candidate(rung)

    unit = EXAMPLE_TOKENS if recipe.model.reads_examples else recipe.model.context
    if train.steps:
        train.fill(batch_tokens=int(tokens) // train.steps)
    else:
        # A GPU does a small batch no faster than a middling one.
        least = min(train.ranks * 8192 if hardware.gpus else 2048, int(tokens) // LEAST_STEPS)
        train.fill(batch_tokens=batch_tokens_for(tokens, unit, least))
    return count_steps(train, tokens)


def count_steps(train: Train, tokens: float) -> int:
    """A budget that is not in minutes becomes one in steps."""
    steps = math.ceil(tokens / train.batch_tokens)
    if not train.minutes:
        train.steps, train.tokens, train.epochs = steps, None, None
    return steps
