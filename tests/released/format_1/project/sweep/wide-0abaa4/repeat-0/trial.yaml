run_dir: /project/sweep/wide-0abaa4/repeat-0
model: /project/model.py:build
loss:
  name: SparseCategoricalCrossentropy
  from_logits: true
metrics:
- accuracy
data:
  train: /project/train.csv
  valid: /project/valid.csv
  y: kind
batch_size: 8
micro_batch_size: 4
epochs: 3
optimizer:
  name: adamw
  weight_decay: 0.1
schedule:
  name: cosine
  value: 0.02
  warmup: 3
early_stopping:
  patience: 5
checkpoint:
  keep: 1
hooks:
- /project/model.py:Counting
log_every: 2
model_args:
  width: 4
stop:
  step: 4
seed: 0
