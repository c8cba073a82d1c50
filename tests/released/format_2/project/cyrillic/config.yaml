run_dir: /project/cyrillic
seed: 0
model: /project/model.py:build
model_args:
  outputs: 2
loss:
  name: SparseCategoricalCrossentropy
  from_logits: true
loss_weights: null
class_weight: null
metrics:
- name: accuracy
data:
  train: /project/ports_1251.csv
  valid: /project/ports_1251.csv
  test: null
  valid_fraction: null
  split_by: null
  mix: null
  x:
  - length
  - port
  y: kind
  weight: null
  weighted_metrics: true
  classes: null
  per_file: false
  paths: []
  time: null
  patch: null
  transform: null
  missing: null
  categorical:
  - port
  text: []
  tokens:
    split: words
    vocabulary: 20000
    length: null
  normalize: false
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
epochs: 2
steps: null
optimizer:
  name: adam
schedule:
  name: constant
  unit: steps
  value: 0.03
  values: []
  boundaries: []
  warmup: 0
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
  step: 3
  after: null
  signals:
  - USR1
accept_changes: false
hooks: []
callbacks: []
reporters: []
log_every: 10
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
threads: null
watchdog:
  timeout: 60.0
  stall: 3600.0
  drift_every: 1000
