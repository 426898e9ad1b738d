"""QLoRA fine-tuning in PyTorch, in the style of JAX."""
