# Pretrains a small BERT on a CPU: fromzero run bert-small data.train=corpus/
out: runs/bert-small
tokenizer:
  vocab_size: 2048
model:
  family: bert
  layers: 2
  width: 128
  ffn_width: 256
  context: 64
train:
  tokens: 3e6
