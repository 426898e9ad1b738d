# Teach a small model to look a number up with a tool, and to report it, from rewards alone.
#   python examples/warehouse.py > bins.jsonl
#   fnqlora train --config examples/warehouse.yaml --out runs/agent
loss: grpo
data:
  path: bins.jsonl
  eval_fraction: 0.05
  template: chatml  # SmolLM2's own has no place for tools.
grpo:
  tools: examples/warehouse.py:stock
  reward: [last-number, "examples/warehouse.py:steps_taken"]
  max_new_tokens: 48
  max_turns: 2
optim:
  lr: 1.0e-3
batch_size: 4
max_steps: 20
eval_every: 10
