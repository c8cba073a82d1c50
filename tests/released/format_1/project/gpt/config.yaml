run_dir: /project/gpt
seed: 0
model: gpt
model_args:
  layers: 1
  heads: 2
  width: 8
  context: 8
  dropout: 0.1
  holdout: 0.1
loss: null
metrics: []
data:
  train: /project/text.txt
  valid: null
  test: null
  valid_fraction: null
  x: null
  y: null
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
batch_size: 16
micro_batch_size: null
epochs: null
steps: 12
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
clip_norm: null
max_skipped: 20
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
  permanent: null
stop:
  step: 7
  after: null
  signals:
  - USR1
accept_changes: false
hooks: []
reporters: []
log_every: 10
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
