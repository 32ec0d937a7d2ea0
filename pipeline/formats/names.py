"""What transformers calls each family's settings and weights. The same tables serve both directions."""

from typing import Any, NamedTuple

from models.config import ModelConfig


class Family(NamedTuple):
    architecture: str
    model_type: str
    settings: dict[str, str]  # their key, and our field
    fixed: dict[str, Any]  # their keys that have only one value in our implementation
    defaults: dict[str, Any]  # what a key means when it is absent, where that is not our default
    modules: dict[str, list[str]]  # their module, and those of ours that it joins; {} is a block's number
    transposed: bool = False  # GPT-2 stores the matrices of its blocks as (in, out)


GPT = Family(
    "GPT2LMHeadModel",
    "gpt2",
    {
        "vocab_size": "vocab_size",
        "n_positions": "max_context",
        "n_layer": "layers",
        "n_embd": "width",
        "n_head": "heads",
        "n_inner": "ffn_width",
        "layer_norm_epsilon": "norm_eps",
        "tie_word_embeddings": "tie_embeddings",
        "embd_pdrop": "dropout",
        "attn_pdrop": "dropout",
        "resid_pdrop": "dropout",
    },
    {
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    {"tie_word_embeddings": True, "n_positions": 1024},
    {
        "transformer.wte": ["embedding"],
        "transformer.wpe": ["positions"],
        "transformer.h.{}.ln_1": ["blocks.{}.attention_norm"],
        "transformer.h.{}.attn.c_attn": [f"blocks.{{}}.attention.{each}" for each in ("query", "key", "value")],
        "transformer.h.{}.attn.c_proj": ["blocks.{}.attention.output"],
        "transformer.h.{}.ln_2": ["blocks.{}.feed_forward_norm"],
        "transformer.h.{}.mlp.c_fc": ["blocks.{}.feed_forward.up"],
        "transformer.h.{}.mlp.c_proj": ["blocks.{}.feed_forward.down"],
        "transformer.ln_f": ["final_norm"],
        "lm_head": ["head"],
    },
    transposed=True,
)
LLAMA = Family(
    "LlamaForCausalLM",
    "llama",
    {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "max_context",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_width",
        "intermediate_size": "ffn_width",
        "rms_norm_eps": "norm_eps",
        "rope_theta": "rope_theta",
        "tie_word_embeddings": "tie_embeddings",
    },
    {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    {
        "model.embed_tokens": ["embedding"],
        "model.layers.{}.input_layernorm": ["blocks.{}.attention_norm"],
        "model.layers.{}.self_attn.q_proj": ["blocks.{}.attention.query"],
        "model.layers.{}.self_attn.k_proj": ["blocks.{}.attention.key"],
        "model.layers.{}.self_attn.v_proj": ["blocks.{}.attention.value"],
        "model.layers.{}.self_attn.o_proj": ["blocks.{}.attention.output"],
        "model.layers.{}.post_attention_layernorm": ["blocks.{}.feed_forward_norm"],
        "model.layers.{}.mlp.gate_proj": ["blocks.{}.feed_forward.gate"],
        "model.layers.{}.mlp.up_proj": ["blocks.{}.feed_forward.up"],
        "model.layers.{}.mlp.down_proj": ["blocks.{}.feed_forward.down"],
        "model.norm": ["final_norm"],
        "lm_head": ["head"],
    },
)
QWEN3 = Family(
    "Qwen3ForCausalLM",
    "qwen3",
    LLAMA.settings,
    {"hidden_act": "silu", "attention_bias": False, "use_sliding_window": False},
    {"rms_norm_eps": 1e-6, "max_position_embeddings": 32_768, "head_dim": 128},
    LLAMA.modules
    | {
        "model.layers.{}.self_attn.q_norm": ["blocks.{}.attention.query_norm"],
        "model.layers.{}.self_attn.k_norm": ["blocks.{}.attention.key_norm"],
    },
)
FAMILIES = {"gpt": GPT, "llama": LLAMA, "qwen3": QWEN3}
LLAMA3_ROPE = {
    "factor": "rope_factor",
    "original_max_position_embeddings": "rope_original_context",
    "low_freq_factor": "rope_low_turns",
    "high_freq_factor": "rope_high_turns",
}


class Link(NamedTuple):
    """One tensor of theirs: ours joined along the outputs, and then perhaps transposed."""

    theirs: str
    ours: list[str]
    transposed: bool

    def shape(self, our_shapes: dict[str, list[int]]) -> list[int]:
        shape = [sum(our_shapes[name][0] for name in self.ours), *our_shapes[self.ours[0]][1:]]
        return shape[::-1] if self.transposed else shape


def links(config: ModelConfig, parameter_names: set[str]) -> list[Link]:
    family = FAMILIES[config.family]
    found = []
    for theirs, ours in family.modules.items():
        in_block = "{}" in theirs
        for layer in range(config.layers if in_block else 1):
            for kind in ("weight", "bias"):
                names = [f"{module.format(layer)}.{kind}" for module in ours]
                if names[0] in parameter_names:
                    found.append(Link(f"{theirs.format(layer)}.{kind}", names, family.transposed and in_block))
    return found
