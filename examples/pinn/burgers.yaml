# Burgers' equation from the equation alone. Validation compares with the exact (Cole-Hopf) solution.
#   horovodrun -np 2 python -m hvdtrain examples/pinn/burgers.yaml
# To score against PINNacle's reference solution too, add: data.test=burgers1d.dat
run_dir: ../../runs/burgers
model: pinn
model_args: {layers: 5, width: 32, points: 2_048_000}
batch_size: 1024
steps: 20000
optimizer: {name: adam, betas: [0.9, 0.99]}
schedule: {name: cosine, value: 5e-3, floor: 1e-5, warmup: 200}
clip_norm: 1
tester: {every: 10000}   # plots the solution to tests/
log_every: 100
