"""The shape of a model. Importing this does not import torch."""

from dataclasses import dataclass

from models.traits import Objective, traits_of


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    # Of linear layers. Those in a group are one matrix to transformers, and so share their first factor.
    groups: tuple[tuple[str, ...], ...]
    whole: tuple[str, ...] = ()  # modules that are trained in full

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    context: int  # of training and evaluation
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    head_width: int = 0  # 0: the width over the heads
    max_context: int = 0  # what an imported model supports, though it may be trained on less
    dropout: float = 0.0
    label_smoothing: float = 0.0
    tie_embeddings: bool = False
    qkv_bias: bool = False
    rope_theta: float = 10_000.0
    # Llama 3's scaling slows the pairs that turn fewer than `low` times in the original context, and spares
    # those that turn more than `high` times.
    rope_factor: float = 1.0
    rope_original_context: int = 8192
    rope_low_turns: float = 1.0
    rope_high_turns: float = 4.0
    norm_eps: float = 1e-5
    start_id: int | None = None  # for an imported model that expects each text to begin with it
    labels: tuple[str, ...] = ()  # of a classifier
    lora: Lora | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_width", self.head_width or self.width // self.heads)
        object.__setattr__(self, "max_context", max(self.max_context, self.context))
        object.__setattr__(self, "labels", tuple(self.labels))

    @property
    def objective(self) -> Objective:
        return "labels" if self.labels else next(iter(traits_of(self.family).objectives.values()))

    @property
    def reads_examples(self) -> bool:
        """Each of its own length, in place of windows that fill the context."""
        return self.objective in ("pairs", "labels")
