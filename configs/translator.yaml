# A small encoder-decoder, for some tens of thousands of sentence pairs and a CPU:
# fromzero run translator 'data.train={source: train.en, target: train.de}'
out: runs/translator
tokenizer:
  vocab_size: 4096
model:
  family: transformer
  layers: 3
  width: 192
  heads: 4
  ffn_width: 512
train:
  epochs: 3
  batch_tokens: 3072
