"""Completes a recipe: every value that the user left out is derived, or kept from the run's checkpoint."""

import math

import models
from models.layers import priming
from models.traits import USUAL_FAMILY, traits_of
from pipeline.errors import UserError
from pipeline.recipe.adapters import EVERY_LAYER, trained_config
from pipeline.recipe.conflicts import conflicts
from pipeline.recipe.layout import choose_layout
from pipeline.recipe.schema import Recipe
from pipeline.recipe.sizing import Supply, choose_size, power_of_two
from pipeline.system.hardware import Hardware

LEAST_TRAINING_TOKENS = 256
# Peak rates of the matrices, the embeddings, the head and the vectors, for this width and batch.
MUON_RATES = (0.03, 0.2, 0.012, 0.008)
# Primed weights hold something that high rates would wash out.
PRIMED_MUON_RATES = (0.018, 0.05, 0.006, 0.009)
# Priming saves a fixed amount of learning, which counts for less the larger a run is.
MOST_PRIMED_WIDTH = 256
MOST_SHAMPOO_SIDE = 384
LEAST_SHORTLIST = 768
ADAMW_RATE = 0.004
PRETRAINED_SHARE = 0.25
CLASSIFIER_SHARE = 0.3
# At full rates a new BERT learns masks a little sooner, and the next sentence never.
BERT_SHARE = 0.5
USUAL_LORA = {"rank": 16, "alpha": 32.0, "dropout": 0.0, "targets": [EVERY_LAYER]}
# Over its alpha, how many times the rate of the whole weights an adapter needs, whatever its rank.
LORA_RATE = 160
RATES_WIDTH = 128
RATES_BATCH = 4096
# A shorter run on a CPU has too little time to save, and keeps the exactness of fp32.
CPU_BF16_PAYS_SECONDS = 45
# Compiling takes a fixed time, and repays it in runs that are longer than this.
COMPILE_PAYS_SECONDS = 150
# Evaluation takes about this share of a run's work, and a token costs a third of a trained one.
EVALUATION_SHARE = 0.05
MOST_EVALUATIONS = 40
MOST_EVAL_TOKENS = 1 << 20
# Even the shortest run may spend this long on its last evaluation.
BRIEF_EVALUATION_SECONDS = 30


def derive(given: Recipe, supply: Supply, vocab_size: int, hardware: Hardware) -> Recipe:
    recipe = given.model_copy(deep=True)
    train = recipe.train
    train.fill(ranks=hardware.gpus or 1)
    recipe.model.fill(family=USUAL_FAMILY["text"])
    traits = traits_of(recipe.model.family)
    recipe.model.fill(**traits.fixed, **traits.usual)
    needed = max(LEAST_TRAINING_TOKENS, 0 if recipe.model.reads_examples else (recipe.model.context or 0) + 1)
    for name, tokens in zip(recipe.data.source_names(), supply.sources, strict=True):
        if tokens < needed:
            other_fix = ", or lower model.context" if tokens >= LEAST_TRAINING_TOKENS else ""
            raise UserError(
                f"{name} is too small to train on: it has {tokens:,} tokens besides the held-out text, "
                f"and needs at least {needed:,}. Add more text{other_fix}."
            )
    steps = choose_size(recipe, supply, vocab_size, hardware)
    if problems := [f"{name}: {problem}" for name, problem in conflicts(recipe)]:
        raise UserError("\n  ".join(["No model has the shape that the recipe asks for:", *problems]))
    epochs = steps * train.batch_tokens / sum(supply.sources)
    choose_priming(recipe, vocab_size)
    choose_shortlist(recipe, vocab_size, epochs)
    choose_optimizer(recipe, hardware)
    recipe.lora.fill(**USUAL_LORA if recipe.lora.enabled else {})
    choose_rates(recipe, steps, epochs)

    model = models.outline(trained_config(recipe, vocab_size))
    seconds = steps * train.batch_tokens * model.flops_per_token(train.shortlist) / hardware.training_flops(train.ranks)
    if hardware.gpus:
        train.fill(precision="bf16" if hardware.has_bf16 else "fp16")
    train.fill(precision="bf16" if hardware.has_bf16 and seconds > CPU_BF16_PAYS_SECONDS else "fp32")
    train.fill(compile=hardware.can_compile and seconds > COMPILE_PAYS_SECONDS and not recipe.model.reads_examples)
    choose_layout(train, model, hardware)
    if train.compile and not hardware.can_compile:
        raise UserError("train.compile needs a C++ compiler and Python's headers. Install them, or leave it out.")

    in_a_moment = 3 * BRIEF_EVALUATION_SECONDS * steps * train.batch_tokens / seconds
    train.fill(eval_tokens=min(power_of_two(max(steps * train.batch_tokens / 4, in_a_moment)), MOST_EVAL_TOKENS))
    cost_in_steps = min(supply.heldout, train.eval_tokens) / 3 / train.batch_tokens
    train.fill(eval_every=round_up(max(cost_in_steps / EVALUATION_SHARE, steps / MOST_EVALUATIONS, 10)))
    if not recipe.checkpoint.every_steps:
        recipe.checkpoint.fill(every_minutes=10.0)
    return recipe


def choose_priming(recipe: Recipe, vocab_size: int) -> None:
    lacking = "no model.init_from" if recipe.model.init_from else priming.lacking(recipe.model.config(vocab_size))
    if recipe.train.prime and lacking:
        raise UserError(f"train.prime needs {lacking}. Change the model, or leave train.prime out.")
    recipe.train.fill(
        prime=not lacking and recipe.model.width <= MOST_PRIMED_WIDTH and recipe.train.optimizer != "adamw"
    )


def choose_shortlist(recipe: Recipe, vocab_size: int, epochs: float) -> None:
    """It trades a little of what a token teaches for time, so it is no use once the text is the limit."""
    train = recipe.train
    if (train.shortlist or 0) >= vocab_size:
        raise UserError(f"train.shortlist must be less than the vocabulary's {vocab_size:,} tokens. Use 0 for all.")
    # Somewhat more than the kinds of token that a step of real text holds.
    size = 64 * math.ceil(max(13 * train.batch_tokens**0.6, vocab_size / 5, LEAST_SHORTLIST) / 64)
    is_decoder = recipe.model.config(vocab_size).objective == "next_token"
    train.fill(shortlist=size if train.prime and is_decoder and epochs < 2 and size < 0.55 * vocab_size else 0)


def choose_optimizer(recipe: Recipe, hardware: Hardware) -> None:
    train = recipe.train
    if recipe.model.init_from:  # Nearly every published model was trained with AdamW, and goes on best with it.
        train.fill(optimizer="adamw")
    # Shampoo learns more from a step, but its roots cost the cube of a side. It was tuned on a CPU only.
    is_cheap = not hardware.gpus and max(recipe.model.width, recipe.model.ffn_width) <= MOST_SHAMPOO_SIDE
    train.fill(optimizer="shampoo" if train.prime and is_cheap else "muon")


def choose_rates(recipe: Recipe, steps: int, epochs: float) -> None:
    train = recipe.train
    is_pretrained, whitens = bool(recipe.model.init_from), train.optimizer != "adamw"
    train.fill(clip=1.0, spike_factor=10.0, decay=0.5)
    # Apart from the budget, unless that is very short, so that a branch with a longer one would have had the same.
    warmup = recipe.model.width // (32 if whitens else 8)
    train.fill(warmup=max(min(warmup, steps // 10), 1))
    narrowness = min(math.sqrt(RATES_WIDTH / recipe.model.width), 1)
    for_batch = min((train.batch_tokens / RATES_BATCH) ** 0.25, 1.25)
    if is_pretrained:
        share = PRETRAINED_SHARE * (CLASSIFIER_SHARE if recipe.model.labels else 1)
        share *= LORA_RATE / recipe.lora.alpha if recipe.lora.enabled else 1
        lr = short(share * ADAMW_RATE * for_batch * narrowness**2)
        # Muon's update has about this much less in each element.
        per_element = 0.2 * math.sqrt(recipe.model.width) if whitens else 1
        train.fill(lr=short(lr * per_element))
        train.fill(**dict.fromkeys(("embedding_lr", "head_lr", "vector_lr"), short(train.lr / per_element)))
    elif whitens:
        matrix, embedding, head, vector = PRIMED_MUON_RATES if train.prime else MUON_RATES
        matrix *= math.sqrt(narrowness)
        train.fill(lr=short(matrix * for_batch * (BERT_SHARE if traits_of(recipe.model.family).is_encoder else 1)))
        scale = train.lr / matrix
        train.fill(embedding_lr=short(embedding * scale), head_lr=short(head * scale * narrowness))
        train.fill(vector_lr=short(vector * scale * narrowness))
    else:
        train.fill(lr=short(ADAMW_RATE * for_batch * narrowness**2))
        train.fill(embedding_lr=short(10 * train.lr), head_lr=train.lr, vector_lr=train.lr)
    # A few passes do no harm. Beyond them a model starts to learn its text by heart.
    repeats = max(math.log2(epochs) - 1, 0)
    recipe.model.fill(dropout=0.1 if recipe.model.labels else round(min(0.02 * repeats, 0.2), 2))
    train.fill(weight_decay=short(min(0.02 + 0.07 * repeats, 0.3)))


def short(number: float) -> float:
    return float(f"{number:.2g}")


def round_up(number: float) -> int:
    """To one significant digit."""
    unit = 10 ** math.floor(math.log10(number))
    return math.ceil(number / unit) * unit
