# A small model of Python code, trained in a few minutes on two cores. It downloads nothing.
out: runs/demo
sample: "def "
data:
  train: [python:stdlib]
tokenizer:
  vocab_size: 2048
model:
  layers: 4
  width: 128
  context: 128
train:
  tokens: 1.5e6
  ranks: 2
