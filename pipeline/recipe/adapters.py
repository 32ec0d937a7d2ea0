"""From a recipe's `lora` section to the layers that it adapts."""

from dataclasses import replace

import models
from models.config import Lora, ModelConfig
from pipeline.errors import UserError
from pipeline.formats.names import FAMILIES, links
from pipeline.recipe.schema import Recipe

EVERY_LAYER = "all-linear"
# A classifier's own layers have no weights to adapt, or none that are of use.
CLASSIFIER_MODULES = ("pooler", "classifier")


def adaptable(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """The linear layers in the blocks, by their names in transformers if the family has any."""
    model = models.outline(config)
    ours = {name for name, _ in model.named_parameters() if model.role(name) == "matrix"}
    named = (
        {link.theirs: link.ours for link in links(config, ours)}
        if config.family in FAMILIES
        else {name: [name] for name in sorted(ours)}
    )
    return {
        theirs.removesuffix(".weight"): tuple(name.removesuffix(".weight") for name in names)
        for theirs, names in named.items()
    }


def matches(layer: str, target: str) -> bool:
    """As in peft, a target is the end of a layer's name."""
    return target == EVERY_LAYER or f".{layer}".endswith(f".{target}")


def trained_config(recipe: Recipe, vocab_size: int) -> ModelConfig:
    config, lora = recipe.model.config(vocab_size), recipe.lora
    if not lora.enabled:
        return config
    if not recipe.model.init_from:
        raise UserError("lora adapts a trained model. Name one with model.init_from, or leave lora out.")
    layers = adaptable(config)
    for target in lora.targets:
        if not any(matches(layer, target) for layer in layers):
            known = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
            raise UserError(f"lora.targets: {target!r} matches no linear layer in the blocks. Use some of: {known}.")
    groups = tuple(ours for layer, ours in layers.items() if any(matches(layer, target) for target in lora.targets))
    whole = CLASSIFIER_MODULES if config.labels else ()
    return replace(config, lora=Lora(lora.rank, lora.alpha, lora.dropout, groups, whole))
