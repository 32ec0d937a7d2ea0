"""Optimizers for the matrices. Each is a file here that defines `Optimizer`, a `Rule`. This does not import torch."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.train.rules import Rule

OPTIMIZERS = tuple(module.name for module in pkgutil.iter_modules(__path__))


def rule_named(name: str) -> type["Rule"]:
    return importlib.import_module(f"{__name__}.{name}").Optimizer
