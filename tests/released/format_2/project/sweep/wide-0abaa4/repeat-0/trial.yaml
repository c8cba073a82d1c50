run_dir: /project/sweep/wide-0abaa4/repeat-0
seed: 5
model: /project/model.py:build
loss: mse
metrics:
- mae
data:
  train: /project/ships.csv
  valid_fraction: 0.25
  x:
  - length
  - load
  - port
  y: speed
  categorical:
  - port
  transform: /project/model.py:soften
  normalize: true
batch_size: 8
epochs: 3
schedule:
  name: cosine
  value: 0.03
  warmup: 2
checkpoint:
  keep: 1
hooks:
- /project/model.py:Halving
log_every: 2
model_args:
  width: 4
stop:
  step: 4
tensorboard: false
