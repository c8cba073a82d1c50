base: supervised.yaml
run_dir: sweep
tasks:
  - {name: narrow, model_args.width: 3}
  - {name: wide, model_args.width: 4, stop.step: 4}
devices: [cpu, cpu]
