# Teach a small model to reply with a JSON object and nothing else, from rewards alone.
#   fnqlora train --config examples/grpo.yaml
loss: grpo
data:
  path: examples/tickets.csv
  prompt: "Ticket: {text}\nReply in JSON, like {{\"topic\": \"...\"}}"
grpo:
  reward: [valid-json, "examples/rewards.py:opens_an_object"]
  max_new_tokens: 24
batch_size: 4
max_steps: 20
