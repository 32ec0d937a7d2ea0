out: translator
seed: 0
trackers: []
data:
  train:
  - /data/format-1/ships.tsv
  val: []
  field: text
  target: count
  encoding: utf-8
  skip_bad: false
tokenizer:
  vocab_size: 262
  special_tokens: []
model:
  family: transformer
  layers: 1
  width: 4
  heads: 1
  kv_heads: 1
  ffn_width: 4
  context: 24
  dropout: 0.0
  label_smoothing: 0.1
  tie_embeddings: true
  qkv_bias: true
  norm_eps: 1.0e-05
train:
  steps: 6
  max_epochs: 12
  batch_tokens: 64
  micro_batch: 6
  prime: false
  shortlist: 0
  optimizer: shampoo
  lr: 0.011
  embedding_lr: 0.073
  head_lr: 0.0044
  vector_lr: 0.0029
  warmup: 1
  decay: 0.0
  weight_decay: 0.02
  clip: 1.0
  spike_factor: 10.0
  precision: fp32
  eval_every: 3
  eval_tokens: 1048576
  ranks: 1
  zero: 1
  offload: false
  activation_checkpointing: false
  compile: false
  deterministic: false
  hang_minutes: 10
checkpoint:
  every_steps: 3
  keep: 3
