base: /project/supervised.yaml
run_dir: /project/sweep
grid: {}
tasks:
- name: narrow
  model_args.width: 3
- name: wide
  model_args.width: 4
  stop.step: 4
repeat: 1
devices:
- cpu
- cpu
ranks: 1
