"""A model on disk, whatever its format: a shape, a tokenizer, and weights that are read one at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import models
from models.config import ModelConfig
from models.layers.decoder import Decoder
from pipeline.data.tokenizer import Tokenizer
from pipeline.train.checkpoint import Checkpoint

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    tokenizer: Tokenizer
    weight: Callable[[str], Tensor]
    dtype: str  # what it was trained or stored in
    checkpoint: Checkpoint | None = None

    @property
    def digest(self) -> str:
        return self.checkpoint.digest if self.checkpoint else ""

    def load(self) -> Decoder:
        """Ready to run: in fp32 on a CPU, and on a GPU in the model's own precision."""
        on_gpu = torch.cuda.is_available()
        model = models.build(self.config).to(DTYPES[self.dtype] if on_gpu else torch.float32).requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.copy_(self.weight(name))
        return model.to("cuda" if on_gpu else "cpu").eval()


def from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    dtype = checkpoint.recipe.train.precision.replace("fp", "f")
    return StoredModel(checkpoint.state.model, checkpoint.tokenizer, checkpoint.weight, dtype, checkpoint)
