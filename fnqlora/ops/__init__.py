"""Tensor-level operations: NF4, attention, cross-entropy and their kernels."""
