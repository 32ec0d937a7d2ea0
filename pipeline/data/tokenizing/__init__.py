"""The `tokenizer` stage, and tokenizers as the other stages use them."""
