base: /project/table.yaml
run_dir: /project/sweep
grid: {}
tasks:
- name: '1e-3'
  model_args.width: 3
  tensorboard: false
- name: wide
  model_args.width: 4
  stop.step: 4
  tensorboard: false
repeat: 1
devices:
- cpu
- cpu
ranks: 1
