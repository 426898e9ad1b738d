"""Judging what a model says: rewards and metrics, labels, figures by class, and lm-evaluation-harness."""
