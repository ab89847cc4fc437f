# nanoGPT's character-level Shakespeare recipe for a GPU. examples/README.md says where the text is.
name: shakespeare-char
seed: 1337
model:
  arch: gpt2
  layers: 6
  heads: 6
  width: 384
  context: 256
  dropout: 0.2
  bias: false
  activation: gelu
data:
  train: data/tinyshakespeare.txt
  validation: 0.1
  tokenizer: chars
train:
  steps: 5000
  batch: 64
  device: cuda
optimizer:
  lr: 1e-3
  min_lr: 1e-4
  betas: [0.9, 0.99]
  warmup: 100
eval: {every: 250, batches: all}
checkpoint: {every: 250, keep: 20} # it overfits, so the best checkpoint is not the last
