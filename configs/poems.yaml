# The original transformer's blocks as a decoder, with a tokenizer of 1,000 tokens:
# fromzero run poems data.train=poems.jsonl
out: runs/poems
sample: ""
tokenizer:
  vocab_size: 1000
model:
  family: decoder
  layers: 4
  width: 128
  context: 128
train:
  tokens: 2e6
  within_documents: true
