# A Llama of 1.04B parameters. Give it text: fromzero run llama-1b data.train=corpus/
out: runs/llama-1b
tokenizer:
  vocab_size: 32768
model:
  family: llama
  layers: 20
  width: 2048
  heads: 16
  kv_heads: 4
  ffn_width: 5632
  context: 2048
train:
  tokens: 2e10
  batch_tokens: 1048576
