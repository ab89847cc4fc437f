# Build the model first:
#     cc -shared -fPIC swish.c $(pkg-config --cflags --libs blutrain) -o swish.so
model:
  library: swish.so
  options: {slope: 1.0}
  layers: 2
  width: 128
  heads: 4
  context: 64
data: {train: swish.c, tokenizer: bytes}
train: {steps: 200, batch: 8}
optimizer: {lr: 3e-3}
