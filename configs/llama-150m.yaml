# A Llama of 151M parameters. Give it text: fromzero run llama-150m data.train=corpus/
out: runs/llama-150m
tokenizer:
  vocab_size: 32768
model:
  family: llama
  layers: 16
  width: 768
  heads: 6
  kv_heads: 2
  ffn_width: 2048
  context: 1024
train:
  tokens: 3e9
  batch_tokens: 262144
