"""The run folder as one value: its record, checkpoints, metrics and report."""
