run_dir: cyrillic
model: model.py:build
model_args: {outputs: 2}
loss: {name: SparseCategoricalCrossentropy, from_logits: true}
metrics: [accuracy]
data: {train: ports_1251.csv, valid: ports_1251.csv, x: [length, port], y: kind, categorical: [port]}
batch_size: 8
epochs: 2
schedule: {value: 3e-2}
checkpoint: {keep: 1}
tensorboard: false
