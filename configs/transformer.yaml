# The base model of "Attention Is All You Need". Give it pairs:
# fromzero run transformer 'data.train={source: train.en, target: train.de}'
out: runs/transformer
model:
  family: transformer
