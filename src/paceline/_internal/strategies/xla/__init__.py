"""Training on XLA devices."""
