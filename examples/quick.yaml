# A small model on the built-in task, with nothing but the model to download.
#   fnqlora train --config examples/quick.yaml
model: smollm2-135m
lora: {rank: 16}
optim: {lr: 5e-4}
max_steps: 40
eval_every: 10
patience: 2
