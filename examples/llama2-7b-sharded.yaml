# QLoRA of Llama-2-7B at rank 8 on Alpaca, with the base sharded over two GPUs.
# The model is gated, and the data needs the datasets extra.
#   torchrun --nproc-per-node 2 train.py --config examples/llama2-7b-sharded.yaml
model: llama2-7b
quantize: nf4
lora:
  rank: 8
  alpha: 16
  targets: [all-linear]
data:
  path: yahma/alpaca-cleaned
  eval_fraction: 0.01
batch_size: 32
epochs: 1
optim:
  lr: 3e-4
  weight_decay: 0.01
  warmup_steps: 100
placement:
  shard: 2
