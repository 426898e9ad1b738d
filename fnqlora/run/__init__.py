"""What has effects: settings, the training loop, metrics, reports, plans and sweeps."""
