run_dir: gpt
model: gpt
model_args: {layers: 1, heads: 2, width: 8, context: 8, holdout: 0.1}
data: {train: text.txt}
batch_size: 16
steps: 12
schedule: {value: 3e-2}
checkpoint: {keep: 1}
tensorboard: false
