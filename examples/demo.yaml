# A small Llama that learns from this repository's own text, on two CPU ranks. `make demo` runs it.
name: demo
model:
  arch: llama
  layers: 2
  width: 96
  heads: 3
  context: 64
data:
  train: [../README.md, ../docs/*.md]
  validation: 0.05
  tokenizer: chars
train:
  steps: 1000
  batch: 16
  device: cpu
optimizer:
  lr: 5e-3
  warmup: 30
resources:
  ranks: 2
