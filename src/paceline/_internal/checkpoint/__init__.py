"""Checkpoints that appear whole or not at all, and that resume exactly."""
