# CosmoFlow at full size, on files with 3Dmap (N, 128, 128, 128, 12) uint16 and unitPar (N, 4).
#   hvdtrain submit examples/cosmoflow/config.yaml data.train=TRAIN data.valid=VALID \
#     --nodes 16 --gpus-per-node 4 --time 4h
run_dir: ../../runs/cosmoflow
model: cosmoflow
loss: mse
metrics: [mae]
data:
  train: data/train
  valid: data/valid
  x: 3Dmap
  y: unitPar
  memory: 2GB   # a sample is 50 MB
batch_size: 256
micro_batch_size: 2
steps: 3200
optimizer: {name: adam}
schedule: {name: piecewise, boundaries: [1600, 2400], values: [2e-3, 2e-4, 2e-5]}
checkpoint: {every: 15m}
log_every: 1
