"""Values of a recipe that are each valid, but do not go together."""

from collections.abc import Iterator
from typing import Any

from models.traits import traits_of
from pipeline.recipe.schema import ALTERNATIVES, Recipe

# [CLS], two [SEP], and some text between them.
LEAST_BERT_CONTEXT = 8

# A dotted key, and what is wrong with it.
Conflict = tuple[str, str]


def conflicts(recipe: Recipe) -> Iterator[Conflict]:
    values = recipe.flat()
    for section, names in ALTERNATIVES.items():
        given = [f"{section}.{name}" for name in names if f"{section}.{name}" in values]
        if len(given) > 1:
            yield given[-1], f"{' and '.join(given)} are alternatives. Give only one of them."
    if recipe.tokenizer.special_tokens and recipe.tokenizer.name:
        yield "tokenizer.special_tokens", "a named tokenizer has its own. Leave out one of the two."
    yield from in_data(recipe)
    yield from in_shape(values)
    is_text = not recipe.model.reads_examples and all(recipe.data.reading(e).kind == "text" for e in recipe.data.train)
    batch, context = recipe.train.batch_tokens, recipe.model.context
    if is_text and batch and context and batch % context:
        nearest = max(round(batch / context), 1) * context
        yield "train.batch_tokens", f"{batch} is not a multiple of model.context ({context}). Use {nearest}."


def in_data(recipe: Recipe) -> Iterator[Conflict]:
    data = recipe.data
    for name, entries in (("data.train", data.train), ("data.val", data.val)):
        weighted = [entry.weight for entry in entries]
        if any(weighted) and (name == "data.val" or not all(weighted)):
            yield name, "weights go on every entry of data.train or on none, and never on data.val."
        for entry in entries:
            reading = data.reading(entry)
            if reading.target and (entry.label or data.label):
                yield name, f"{entry.path} has both a target and a label. Leave out one of the two."
            elif (entry.source or data.source) and not reading.target:
                yield name, f"{entry.path} has a source, but no target. Name that field too."
            elif len(set(reading.fields)) < len(reading.fields):
                yield name, f"`{reading.field}` cannot be both the text of {entry.path} and what is to be predicted."


def in_shape(values: dict[str, Any]) -> Iterator[Conflict]:
    if values.get("model.rope_low_turns", 1) >= values.get("model.rope_high_turns", 4):
        yield next(name for name in values if name.endswith("_turns")), "the low turns must be fewer than the high."
    for whole_key, part_key in (("model.width", "model.heads"), ("model.heads", "model.kv_heads")):
        whole, part = values.get(whole_key), values.get(part_key)
        if whole and part and whole % part and not (whole_key == "model.width" and "model.head_width" in values):
            fitting = ", ".join(str(count) for count in range(1, min(whole, 64) + 1) if whole % count == 0)
            yield part_key, f"{part} does not divide {whole_key} ({whole}). Use one of {fitting}."
    width, heads = values.get("model.width"), values.get("model.heads")
    family = values.get("model.family")
    traits = traits_of(family)
    for name, value in traits.fixed.items() if family else ():
        if values.get(f"model.{name}", value) != value:
            yield f"model.{name}", f"in {family} this is always {str(value).lower()}. Leave it out."
    if len(labels := values.get("model.labels", ())) > len(set(labels)):
        yield "model.labels", "a label is given twice. Keep one."
    if traits.is_encoder and values.get("model.context", LEAST_BERT_CONTEXT) < LEAST_BERT_CONTEXT:
        yield "model.context", f"{family} needs at least {LEAST_BERT_CONTEXT}."
    if traits.positions != "rotary":
        if heads and values.get("model.kv_heads", heads) != heads:
            yield "model.kv_heads", f"{family} has no grouped queries. Leave it out, or use llama or qwen3."
        for name in (name for name in values if name.startswith(("model.rope_", "model.head_width"))):
            yield name, f"{family} has no such setting. Leave it out, or use llama or qwen3."
        return
    name = "model.head_width" if "model.head_width" in values else "model.heads"
    head_width = values.get("model.head_width") or (width and heads and width % heads == 0 and width // heads)
    if head_width and head_width % 2:
        yield name, f"rotary positions need an even width per head, not {head_width}. Change it."
