run_dir: table
seed: 5
model: model.py:build
loss: mse
metrics: [mae]
data:
  train: ships.csv
  valid_fraction: 0.25
  x: [length, load, port]
  y: speed
  categorical: [port]
  transform: model.py:soften
  normalize: true
batch_size: 8
epochs: 3
schedule: {name: cosine, value: 3e-2, warmup: 2}
checkpoint: {keep: 1}
hooks: [model.py:Halving]
log_every: 2
