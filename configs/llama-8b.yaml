# A Llama of 7.95B parameters. Give it text: fromzero run llama-8b data.train=corpus/
out: runs/llama-8b
tokenizer:
  vocab_size: 65536
model:
  family: llama
  layers: 34
  width: 4096
  heads: 32
  kv_heads: 8
  ffn_width: 14336
  context: 4096
train:
  tokens: 1.6e11
  batch_tokens: 4194304
