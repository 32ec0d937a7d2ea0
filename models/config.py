"""The shape of a model. Importing this does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    dropout: float = 0.0
    tie_embeddings: bool = False
    qkv_bias: bool = False
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5

    @property
    def head_width(self) -> int:
        return self.width // self.heads
