"""Model families in plain PyTorch. A family is a file here that defines `Model`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from models.config import ModelConfig

if TYPE_CHECKING:
    from models.layers.decoder import Decoder

FAMILIES = tuple(
    module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg and module.name != "config"
)


def build(config: ModelConfig) -> "Decoder":
    """A model whose weights are not yet set: load them, or see `models.layers.initial`."""
    return importlib.import_module(f"models.{config.family}").Model(config)


def outline(config: ModelConfig) -> "Decoder":
    """The model's names and shapes, with no memory behind them."""
    import torch

    with torch.device("meta"):
        return build(config)
