# GPT-2 124M on one GPU, on a small corpus. examples/README.md says where the files are.
name: gpt2-124m
model:
  preset: gpt2-124m
data:
  train: data/tinyshakespeare.txt
  validation: 0.1
  tokenizer: data/gpt2/tokenizer.json
train:
  steps: 150
  batch: 8
  device: cuda
optimizer:
  lr: 6e-4
  min_lr: 6e-5
  warmup: 20
eval: {every: 50, batches: all}
