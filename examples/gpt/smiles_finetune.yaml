# Fine-tunes the run of smiles.yaml on the sulfonamides among its molecules.
#   horovodrun -np 2 python -m hvdtrain examples/gpt/smiles_finetune.yaml
#   hvdtrain sample runs/smiles-sulfonamides --count 1000 | python examples/gpt/molecules.py judge
run_dir: ../../runs/smiles-sulfonamides
init_from: ../../runs/smiles
model: gpt
model_args: {layers: 3, heads: 4, width: 128, context: 72, lines: true, tokenizer: smiles}
data:
  train: ../../runs/smiles-data/sulfonamides.smi
batch_size: 32
epochs: 4
optimizer: {name: adamw, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {name: cosine, value: 5e-4, floor: 5e-5, warmup: 10}
clip_norm: 1
