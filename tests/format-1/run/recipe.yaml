out: run
seed: 0
trackers: []
data:
  train:
  - /data/format-1/shards
  val: []
  field: text
  encoding: utf-8
  skip_bad: false
tokenizer:
  special_tokens: []
model:
  family: qwen3
  layers: 1
  width: 8
  heads: 2
  kv_heads: 2
  ffn_width: 8
  context: 16
  dropout: 0.0
  tie_embeddings: false
  qkv_bias: false
  rope_theta: 1000000.0
  norm_eps: 1.0e-05
train:
  steps: 6
  max_epochs: 12
  batch_tokens: 64
  micro_batch: 2
  prime: false
  shortlist: 0
  optimizer: muon
  lr: 0.011
  embedding_lr: 0.073
  head_lr: 0.0044
  vector_lr: 0.0029
  warmup: 1
  decay: 0.5
  weight_decay: 0.02
  clip: 1.0
  spike_factor: 10.0
  precision: fp32
  eval_every: 3
  eval_tokens: 1048576
  ranks: 2
  zero: 1
  offload: false
  activation_checkpointing: false
  compile: false
  deterministic: false
  hang_minutes: 10
checkpoint:
  every_steps: 3
  keep: 3
