"""A model on disk, whatever its format: a shape, a tokenizer, and weights that are read one at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import models
from models.config import Lora, ModelConfig
from models.layers.network import Network
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.errors import UserError
from pipeline.train.checkpoints.checkpoint import Checkpoint

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
MODEL_NAMES = {
    "next_token": "a model that continues text",
    "pairs": "an encoder-decoder",
    "masked": "an encoder that fills masks",
    "labels": "a classifier",
}


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    tokenizer: Tokenizer
    weight: Callable[[str], Tensor]
    dtype: str  # what it was trained or stored in
    checkpoint: Checkpoint | None = None
    name: str = ""  # of an imported model, and its folder
    folder: Path | None = None
    lacking: frozenset[str] = frozenset()  # heads that an imported encoder was saved without

    @property
    def lead_id(self) -> int:
        """What a document follows."""
        return self.tokenizer.end_id if self.config.start_id is None else self.config.start_id

    @property
    def digest(self) -> str:
        return self.checkpoint.digest if self.checkpoint else ""

    def require(self, what: str, *objectives: str) -> None:
        if self.config.objective not in objectives:
            wanted = " or ".join(MODEL_NAMES[each] for each in objectives)
            raise UserError(f"{what} is for {wanted}, and this is {MODEL_NAMES[self.config.objective]}.")

    def load(self) -> Network:
        """Ready to run: in fp32 on a CPU, and on a GPU in the model's own precision."""
        on_gpu = torch.cuda.is_available()
        device, dtype = ("cuda", DTYPES[self.dtype]) if on_gpu else ("cpu", torch.float32)
        model = models.outline(self.config)
        for name, parameter in model.named_parameters():  # In place, which keeps tied tables tied.
            loaded = nn.Parameter(self.weight(name).to(device, dtype).contiguous())
            torch.utils.swap_tensors(parameter, loaded)
        return model.requires_grad_(False).eval()


def from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    """A LoRA run is the plain model that its adapters make."""
    config, dtype = checkpoint.state.model, checkpoint.recipe.train.precision.replace("fp", "f")
    weight = partial(merged, checkpoint, config.lora) if config.lora else checkpoint.weight
    return StoredModel(replace(config, lora=None), checkpoint.tokenizer, weight, dtype, checkpoint)


def merged(checkpoint: Checkpoint, lora: Lora, name: str) -> Tensor:
    if name in checkpoint.state.shapes:
        return checkpoint.weight(name)
    weight, layer = checkpoint.frozen.weight(name), name.removesuffix(".weight")
    if not (group := next((group for group in lora.groups if layer in group), None)):
        return weight
    up, down = checkpoint.weight(f"{layer}.lora_up"), checkpoint.weight(f"{group[0]}.lora_down")
    return weight.float().addmm(up, down, alpha=lora.scale)
