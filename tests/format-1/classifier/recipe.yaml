out: classifier
seed: 0
trackers: []
data:
  train:
  - /data/format-1/ships.tsv
  val: []
  field: text
  label: size
  encoding: utf-8
  skip_bad: false
tokenizer:
  special_tokens: []
model:
  init_from: /data/format-1/base
  family: bert
  layers: 1
  width: 4
  heads: 1
  kv_heads: 1
  ffn_width: 4
  context: 24
  max_context: 24
  vocab_size: 262
  dropout: 0.0
  labels:
  - large
  - small
  tie_embeddings: true
  qkv_bias: true
  norm_eps: 1.0e-12
lora:
  enabled: true
  rank: 2
  alpha: 32.0
  dropout: 0.0
  targets:
  - all-linear
train:
  steps: 6
  max_epochs: 3
  batch_tokens: 64
  micro_batch: 6
  prime: false
  shortlist: 0
  optimizer: adamw
  lr: 0.03
  embedding_lr: 0.03
  head_lr: 0.03
  vector_lr: 0.03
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
