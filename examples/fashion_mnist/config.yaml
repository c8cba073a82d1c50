# Zalando's Fashion-MNIST, as Debian installs it: apt-get install dataset-fashion-mnist
#   horovodrun -np 2 python -m hvdtrain examples/fashion_mnist/config.yaml
run_dir: ../../runs/fashion-mnist
model: model.py:build
loss: {name: sparse_categorical_crossentropy, from_logits: true}
metrics: [accuracy]
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  test: /usr/share/datasets/fashion-mnist/t10k-*   # scored once, at the end
  valid_fraction: 0.05
  x: images
  y: labels
  transform: model.py:mirror
batch_size: 128
epochs: 8
optimizer: {name: adamw, weight_decay: 0.05}
schedule: {name: cosine, value: 3e-3, warmup: 200}
