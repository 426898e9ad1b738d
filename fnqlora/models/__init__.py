"""transformers as a skeleton without weights, and the seam through which weights are handed in."""
