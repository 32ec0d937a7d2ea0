"""A model on disk, whatever its format: a shape, a tokenizer, and weights that are read one at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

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
    name: str = ""  # of an imported model, and its folder
    folder: Path | None = None

    @property
    def lead_id(self) -> int:
        """What a document follows."""
        return self.tokenizer.end_id if self.config.start_id is None else self.config.start_id

    @property
    def digest(self) -> str:
        return self.checkpoint.digest if self.checkpoint else ""

    def load(self) -> Decoder:
        """Ready to run: in fp32 on a CPU, and on a GPU in the model's own precision."""
        on_gpu = torch.cuda.is_available()
        device, dtype = ("cuda", DTYPES[self.dtype]) if on_gpu else ("cpu", torch.float32)
        model = models.outline(self.config)
        weights = {name: self.weight(name).to(device, dtype).contiguous() for name, _ in model.named_parameters()}
        weights.setdefault("head.weight", weights["embedding.weight"])
        model.load_state_dict(weights, assign=True)
        model.head.weight = model.embedding.weight if self.config.tie_embeddings else model.head.weight
        return model.requires_grad_(False).eval()


def from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    dtype = checkpoint.recipe.train.precision.replace("fp", "f")
    return StoredModel(checkpoint.state.model, checkpoint.tokenizer, checkpoint.weight, dtype, checkpoint)
