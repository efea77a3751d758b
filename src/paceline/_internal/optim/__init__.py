"""The optimizers and schedulers that `prepare` returns."""
