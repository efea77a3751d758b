"""A cross-entropy loss that never builds the logits."""
