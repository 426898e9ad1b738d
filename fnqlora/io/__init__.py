"""Weights in, checkpoints and exports out."""
