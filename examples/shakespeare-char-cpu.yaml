# nanoGPT's character-level Shakespeare recipe for a CPU. examples/README.md says where the text is.
name: shakespeare-char-cpu
seed: 1337
model:
  arch: gpt2
  layers: 4
  heads: 4
  width: 128
  context: 64
  bias: false
  activation: gelu
data:
  train: data/tinyshakespeare.txt
  validation: 0.1
  tokenizer: chars
train:
  steps: 2000
  batch: 12
  device: cpu
optimizer:
  lr: 1e-3
  min_lr: 1e-4
  betas: [0.9, 0.99]
  warmup: 100
eval: {every: 250, batches: all}
