# A character-level GPT on Tiny Shakespeare (from karpathy/char-rnn), at nanoGPT's CPU size.
#   horovodrun -np 2 python -m hvdtrain examples/gpt/shakespeare.yaml data.train=input.txt
#   hvdtrain sample runs/shakespeare --prompt "ROMEO:"
run_dir: ../../runs/shakespeare
model: gpt
model_args: {layers: 4, heads: 4, width: 128, context: 64, holdout: 0.1}
batch_size: 12
steps: 2000
optimizer: {name: adamw, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {name: cosine, value: 3e-3, floor: 1e-4, warmup: 100}
clip_norm: 1
validation: {every: 500}
tester: {every: 1000}   # writes sample text to tests/
log_every: 20
