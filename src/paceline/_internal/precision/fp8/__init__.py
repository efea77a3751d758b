"""FP8 training."""
