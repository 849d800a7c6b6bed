"""A compiled network: running, tuning and quantising it."""
