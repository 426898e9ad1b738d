# A table and conversations together. Paths are from the directory that the command runs in, as flags' are.
#   fnqlora train --config examples/mixture.yaml
model: smollm2-135m
data:
  eval_fraction: 0.1 # of each source
  max_length: 512
  sources:
    - path: examples/tickets.csv
      prompt: "Which category is this? {text}"
      completion: "{category}"
      weight: 0.5 # an epoch takes half of these rows
    - path: train.jsonl # your own
      weight: 2 # and each of these twice
