"""What transformers calls a model's files, and each family's settings and weights. The tables serve both directions."""

from typing import Any, NamedTuple

from models.config import ModelConfig
from pipeline.errors import UserError

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class Family(NamedTuple):
    architecture: str
    model_type: str
    settings: dict[str, str]  # their key, and our field
    fixed: dict[str, Any]  # their keys that have only one value in our implementation
    defaults: dict[str, Any]  # what a key means when it is absent, where that is not our default
    modules: dict[str, list[str]]  # their module, and those of ours that it joins; {} is a block's number
    transposed: bool = False  # GPT-2 stores the matrices of its blocks as (in, out)
    optional: tuple[str, ...] = ()  # modules of ours that an imported model may be without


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
USUAL_SETTINGS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_context",
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
}
LLAMA = Family(
    "LlamaForCausalLM",
    "llama",
    USUAL_SETTINGS
    | {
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


def post_norm_blocks(theirs: str, ours: str, **attentions: str) -> dict[str, list[str]]:
    """Marian and OPT name these alike."""
    modules = {"fc1": "feed_forward.up", "fc2": "feed_forward.down", "final_layer_norm": "feed_forward_norm"}
    for attention, our_attention in ({"self_attn": "attention"} | attentions).items():
        parts = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}
        modules |= {f"{attention}.{part}": f"{our_attention}.{our_part}" for part, our_part in parts.items()}
        modules[f"{attention}_layer_norm"] = f"{our_attention}_norm"
    return {f"{theirs}.{{}}.{module}": [f"{ours}.{{}}.{our_module}"] for module, our_module in modules.items()}


DECODER = Family(
    "OPTForCausalLM",
    "opt",
    USUAL_SETTINGS | {"word_embed_proj_dim": "width", "ffn_dim": "ffn_width", "dropout": "dropout"},
    {
        "do_layer_norm_before": False,
        "activation_function": "relu",
        "enable_bias": True,
        "layer_norm_elementwise_affine": True,
        "tie_word_embeddings": False,
    },
    {"do_layer_norm_before": True, "tie_word_embeddings": True},
    {"model.decoder.embed_tokens": ["embedding"], "lm_head": ["head"]}
    | post_norm_blocks("model.decoder.layers", "blocks"),
)
TRANSFORMER = Family(
    "MarianMTModel",
    "marian",
    {"vocab_size": "vocab_size", "max_position_embeddings": "max_context", "d_model": "width", "dropout": "dropout"}
    | {
        f"{side}_{theirs}": ours
        for side in ("encoder", "decoder")
        for theirs, ours in {"layers": "layers", "attention_heads": "heads", "ffn_dim": "ffn_width"}.items()
    },
    {
        "activation_function": "relu",
        "scale_embedding": True,
        "share_encoder_decoder_embeddings": True,
        "tie_word_embeddings": True,
        "is_encoder_decoder": True,
    },
    {"activation_function": "gelu", "scale_embedding": False},
    {"model.shared": ["embedding"]}
    | post_norm_blocks("model.encoder.layers", "encoder_blocks")
    | post_norm_blocks("model.decoder.layers", "blocks", encoder_attn="cross_attention"),
)
BERT = Family(
    "BertForPreTraining",
    "bert",
    USUAL_SETTINGS
    | {
        "intermediate_size": "ffn_width",
        "layer_norm_eps": "norm_eps",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "dropout",
    },
    {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "type_vocab_size": 2,
        "is_decoder": False,
        "tie_word_embeddings": True,
    },
    {"layer_norm_eps": 1e-12, "max_position_embeddings": 512},
    {
        "bert.embeddings.word_embeddings": ["embedding"],
        "bert.embeddings.position_embeddings": ["positions"],
        "bert.embeddings.token_type_embeddings": ["segments"],
        "bert.embeddings.LayerNorm": ["embedding_norm"],
        "bert.encoder.layer.{}.attention.self.query": ["blocks.{}.attention.query"],
        "bert.encoder.layer.{}.attention.self.key": ["blocks.{}.attention.key"],
        "bert.encoder.layer.{}.attention.self.value": ["blocks.{}.attention.value"],
        "bert.encoder.layer.{}.attention.output.dense": ["blocks.{}.attention.output"],
        "bert.encoder.layer.{}.attention.output.LayerNorm": ["blocks.{}.attention_norm"],
        "bert.encoder.layer.{}.intermediate.dense": ["blocks.{}.feed_forward.up"],
        "bert.encoder.layer.{}.output.dense": ["blocks.{}.feed_forward.down"],
        "bert.encoder.layer.{}.output.LayerNorm": ["blocks.{}.feed_forward_norm"],
        "bert.pooler.dense": ["pooler"],
        "cls.seq_relationship": ["next_sentence"],
        "cls.predictions.transform.dense": ["transform"],
        "cls.predictions.transform.LayerNorm": ["transform_norm"],
        "cls.predictions": ["head"],
        "classifier": ["classifier"],
    },
    optional=("pooler", "next_sentence", "transform", "transform_norm", "head"),
)
BERT_CLASSIFIER = "BertForSequenceClassification"
FAMILIES = {"gpt": GPT, "llama": LLAMA, "qwen3": QWEN3, "decoder": DECODER, "transformer": TRANSFORMER, "bert": BERT}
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


def family_of(config: ModelConfig) -> Family:
    if config.family not in FAMILIES:
        raise UserError(f"transformers has no class for the {config.family} family. Add its table to formats/names.py.")
    return FAMILIES[config.family]


def links(config: ModelConfig, parameter_names: set[str]) -> list[Link]:
    family = family_of(config)
    found = []
    for theirs, ours in family.modules.items():
        in_block = "{}" in theirs
        for layer in range(config.layers if in_block else 1):
            for kind in ("weight", "bias"):
                names = [f"{module.format(layer)}.{kind}" for module in ours]
                if names[0] in parameter_names:
                    found.append(Link(f"{theirs.format(layer)}.{kind}", names, family.transposed and in_block))
    return found
