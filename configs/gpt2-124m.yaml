# GPT-2 small. Give it text: fromzero run gpt2-124m data.train=corpus/
out: runs/gpt2-124m
tokenizer:
  name: gpt2
model:
  family: gpt
  layers: 12
  width: 768
  heads: 12
  context: 1024
  tie_embeddings: true
train:
  tokens: 2.5e9
  batch_tokens: 262144
