run_dir: /project/sweep/1e-3-0284f1/repeat-0
seed: 5
model: /project/model.py:build
model_args:
  width: 3
loss:
  name: mse
loss_weights: null
class_weight: null
metrics:
- name: mae
data:
  train: /project/ships.csv
  valid: null
  test: null
  valid_fraction: 0.25
  split_by: null
  mix: null
  x:
  - length
  - load
  - port
  y: speed
  weight: null
  weighted_metrics: true
  classes: null
  per_file: false
  paths: []
  time: null
  patch: null
  transform: /project/model.py:soften
  missing: null
  categorical:
  - port
  text: []
  tokens:
    split: words
    vocabulary: 20000
    length: null
  normalize: true
  channels: null
  pad: null
  pad_multiple: 1
  group_by_length: false
  shuffle: true
  window: 268435456
  prefetch: true
  memory: 1073741824
  readers: 4
  workers: 0
  cache: 0
  stage: null
  replay: true
  csv:
    delimiter: null
    decimal: null
    encoding: null
    header_line: null
    columns: null
  image:
    size: null
    mode: null
    bits: null
  features: {}
batch_size: 8
micro_batch_size: null
recompute: false
epochs: 3
steps: null
optimizer:
  name: adam
schedule:
  name: cosine
  unit: steps
  value: 0.03
  values: []
  boundaries: []
  warmup: 2.0
  floor: 0
  end: null
  scale: null
  base_batch_size: null
  factor: null
  patience: null
  min_delta: null
clip_norm: null
max_skipped: 20
rollback: null
init_from: null
validation:
  every: null
tester: null
best:
  metric: valid_loss
  mode: auto
early_stopping: null
checkpoint:
  every: null
  keep: 1
  background: true
  copy_up_to: 67108864
  permanent: null
stop:
  step: null
  after: null
  signals:
  - USR1
accept_changes: false
hooks:
- name: /project/model.py:Halving
callbacks: []
reporters: []
log_every: 2
verbosity: normal
tensorboard: false
profile: null
notify: null
backend: auto
precision: float32
allow_cpu: false
exact: false
deterministic: true
sync_batchnorm: false
compression: null
shared_update: auto
overlap: auto
xla: auto
threads: 1
watchdog:
  timeout: 60.0
  stall: 3600.0
  drift_every: 1000
