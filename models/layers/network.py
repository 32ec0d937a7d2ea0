"""What every family shares: how its parameters are grouped, drawn and counted."""

import math

import torch
from torch import nn

from models.config import ModelConfig
from models.layers.initial import Normal


class Network(nn.Module):
    """Given targets, its forward pass returns their summed loss. The name of a stack of blocks ends in `blocks`."""

    embedding: nn.Embedding

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def all_blocks(self) -> list[nn.Module]:
        return [block for name, stack in self.named_children() if name.endswith("blocks") for block in stack.children()]

    def role(self, name: str) -> str:
        """How a parameter is initialised and trained: as a matrix, an embedding, the head or a vector."""
        if name.endswith(("bias", "norm.weight")):
            return "vector"
        if "blocks." in name:
            return "matrix"
        # A tied table must suit the head, which is far less tolerant of large values and rates.
        return "head" if name.startswith("head.") or self.config.tie_embeddings else "embedding"

    def initial(self, name: str) -> Normal:
        role = self.role(name)
        if name.endswith("lora_up"):  # An adapter starts by changing nothing.
            return Normal(0.0, 0.0)
        if name.endswith("lora_down"):
            return Normal(0.0, (3 * self.get_parameter(name).shape[1]) ** -0.5)
        if role == "vector":
            return Normal(0.0 if name.endswith("bias") else 1.0, 0.0)
        if role == "embedding":
            return Normal(0.0, 1.0)
        if role == "head":
            return Normal(0.0, 0.25 / math.sqrt(self.config.width))
        # Blocks start close to the identity, whatever the depth.
        if name.endswith(("output.weight", "down.weight")):
            return Normal(0.0, 0.1 / math.sqrt(self.config.width * self.config.layers))
        return Normal(0.0, 0.5 / math.sqrt(self.config.width))

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def trained_count(self) -> int:
        return sum(parameter.numel() for parameter in self.trained().values())

    def multiplied_weights(self, shortlist: int) -> int:
        """How many a token meets."""
        in_blocks = sum(parameter.numel() for block in self.all_blocks() for parameter in block.parameters())
        return in_blocks + (shortlist or self.config.vocab_size) * self.config.width

    def flops_per_token(self, shortlist: int = 0) -> int:
        """Forward and backward, counted as in the PaLM paper, which is how MFU is usually stated."""
        config = self.config
        # Examples are seldom as long as the context, and their attention is left out.
        attended = 0 if config.reads_examples else config.context
        attention = 12 * config.layers * config.heads * config.head_width * attended
        return (4 if config.lora else 6) * self.multiplied_weights(shortlist) + attention
