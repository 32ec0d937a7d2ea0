"""Qwen3: Llama with each query and key normalised, which keeps attention stable at high rates."""

from torch import Tensor

from models import llama
from models.config import ModelConfig
from models.layers.attention import Attention
from models.layers.norm import RMSNorm


class NormalisedAttention(Attention):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query_norm = RMSNorm(config.head_width, eps=config.norm_eps)
        self.key_norm = RMSNorm(config.head_width, eps=config.norm_eps)

    def queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = super().queries_and_keys(x)
        return self.query_norm(queries), self.key_norm(keys)


class Model(llama.Model):
    attention_type = NormalisedAttention
