"""One Accelerator's training loop: what is prepared, when a step ends, and how much each loss counts."""
