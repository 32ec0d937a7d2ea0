"""Small models made and saved by transformers itself, with the settings that published ones have."""

import tokenizers
import torch
import transformers
from tokenizers.processors import TemplateProcessing

ROTARY = {
    "vocab_size": 301,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 900.0}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(vocab_size=301, n_embd=64, n_layer=2, n_head=4, n_positions=128),
    "llama3": lambda: transformers.LlamaConfig(
        **ROTARY, rope_parameters=LLAMA3 | {"original_max_position_embeddings": 32}, tie_word_embeddings=True
    ),
    # As in the real one, the heads are wider than their share, and the table is longer than the vocabulary.
    "qwen3": lambda: transformers.Qwen3Config(**ROTARY | {"vocab_size": 320}, head_dim=32),
}


def save_stock_model(name, folder, tokenizer, dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size="200kB")
    tokenizer.save(folder)
    if name == "llama3":
        reference = tokenizers.Tokenizer.from_str(tokenizer.definition)
        start = tokenizer.end_of_text
        reference.post_processor = TemplateProcessing(f"{start} $A", special_tokens=[(start, tokenizer.end_id)])
        reference.save(str(folder / "tokenizer.json"))
    return folder
