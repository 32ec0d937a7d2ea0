"""Model families in plain PyTorch. A family is a file here that defines `Model`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from models.config import ModelConfig

if TYPE_CHECKING:
    from models.layers.network import Network

FAMILIES = tuple(
    module.name
    for module in pkgutil.iter_modules(__path__)
    if not module.ispkg and module.name not in ("config", "traits")
)


def build(config: ModelConfig) -> "Network":
    """A model whose weights are not yet set: load them, or see `models.layers.initial`."""
    from models.layers.lora import adapt

    model = importlib.import_module(f"models.{config.family}").Model(config)
    if config.lora:
        adapt(model, config.lora)
    return model


def outline(config: ModelConfig) -> "Network":
    """The model's names and shapes, with no memory behind them."""
    import torch

    with torch.device("meta"):
        return build(config)
