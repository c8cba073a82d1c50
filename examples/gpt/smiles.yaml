# A GPT on one molecule per line. `python examples/gpt/molecules.py prepare` writes the data.
#   horovodrun -np 2 python -m hvdtrain examples/gpt/smiles.yaml
run_dir: ../../runs/smiles
model: gpt
model_args: {layers: 3, heads: 4, width: 128, context: 72, lines: true, tokenizer: smiles}
data:
  train: ../../runs/smiles-data/all.smi
  valid_fraction: 0.03
batch_size: 32
epochs: 8
optimizer: {name: adamw, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {name: cosine, value: 3e-3, floor: 1e-4, warmup: 100}
clip_norm: 1
