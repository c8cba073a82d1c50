run_dir: /project/supervised
seed: 0
model: /project/model.py:build
model_args: {}
loss:
  name: SparseCategoricalCrossentropy
  from_logits: true
metrics:
- name: accuracy
data:
  train: /project/train.csv
  valid: /project/valid.csv
  test: null
  valid_fraction: null
  x: null
  y: kind
  weight: null
  classes: null
  transform: null
  shuffle: true
  window: 268435456
  prefetch: true
  memory: 1073741824
  readers: 4
  cache: 0
  stage: null
  csv:
    delimiter: null
    decimal: null
    encoding: null
    header_line: null
    columns: null
  image:
    size: null
    mode: null
  features: {}
batch_size: 8
micro_batch_size: 4
epochs: 3
steps: null
optimizer:
  name: adamw
  weight_decay: 0.1
schedule:
  name: cosine
  unit: steps
  value: 0.02
  values: []
  boundaries: []
  warmup: 3.0
  floor: 0
  end: null
  scale: null
  base_batch_size: null
clip_norm: null
max_skipped: 20
init_from: null
validation:
  every: null
tester: null
best:
  metric: valid_loss
  mode: auto
early_stopping:
  patience: 5
  min_delta: 0
  target: null
checkpoint:
  every: null
  keep: 1
  background: true
  permanent: null
stop:
  step: 7
  after: null
  signals:
  - USR1
accept_changes: false
hooks:
- name: /project/model.py:Counting
reporters: []
log_every: 2
verbosity: normal
tensorboard: true
profile: null
notify: null
backend: auto
precision: float32
exact: false
deterministic: true
sync_batchnorm: false
compression: null
xla: auto
threads: null
watchdog:
  timeout: 60.0
  stall: 3600.0
  drift_every: 1000
