# Adapts GPT-2 with 294,912 trained parameters: fromzero run gpt2-lora data.train=notes.txt
out: runs/gpt2-lora
model:
  init_from: openai-community/gpt2
  context: 512
lora:
  rank: 8
  alpha: 32
  dropout: 0.1
  targets: [c_attn]
train:
  epochs: 1
  batch_tokens: 1024
