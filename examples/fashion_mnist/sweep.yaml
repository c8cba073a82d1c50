#   hvdtrain sweep examples/fashion_mnist/sweep.yaml epochs=1
base: config.yaml
run_dir: ../../runs/fashion-sweep
grid:
  schedule.value: [1e-3, 3e-3]
  model_args.dropout: [0, 0.3]
repeat: 2
devices: [cpu, cpu]
