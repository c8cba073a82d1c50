run_dir: supervised
model: model.py:build
loss: {name: SparseCategoricalCrossentropy, from_logits: true}
metrics: [accuracy]
data: {train: train.csv, valid: valid.csv, y: kind}
batch_size: 8
micro_batch_size: 4
epochs: 3
optimizer: {name: adamw, weight_decay: 0.1}
schedule: {name: cosine, value: 2e-2, warmup: 3}
early_stopping: {patience: 5}
checkpoint: {keep: 1}
hooks: [model.py:Counting]
log_every: 2
