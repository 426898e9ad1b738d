"""The placement spec, and the only calls of `fully_shard`."""
